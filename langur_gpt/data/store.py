"""The token store: tokenize a source once, on all cores, into a memory-mapped file.

The file holds the id that starts a document, then each document followed by its end-of-text id.
"""

import os
import re
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from copy import deepcopy
from itertools import chain, islice
from typing import IO, NamedTuple

import numpy as np

from langur_gpt.data.cache import create_progress_bar, get_or_create_cache_file, get_tokenizer_key
from langur_gpt.data.learned_bpe import TiktokenBPE, can_use_tiktoken
from langur_gpt.data.sources import Source
from langur_gpt.errors import UserError
from tokenizer import END_OF_TEXT, BPETokenizer, CharTokenizer, GPT2Tokenizer, Tokenizer

MAX_CHARACTERS_PER_TOKEN = 8  # as a mean over a text
CHUNK_CHARACTERS = 2**18  # encoded in one call
MAX_UNBROKEN_CHARACTERS = 2**19  # without a chunk boundary
# In order of preference. No token spans the end of a word, so a boundary there changes no id. The
# second pattern is for text without spaces; it omits the apostrophe, which may continue a word.
CHUNK_BOUNDARIES = [
    re.compile(r".*[^\W_](?=[ \n])", re.DOTALL),
    re.compile(r".*[^\W_](?=[,.;:!?\"\t，。、！？])", re.DOTALL),
    re.compile(r".*\S(?=[ \n])", re.DOTALL),
]


class TextChunk(NamedTuple):
    text: str
    is_first: bool  # in its document
    is_last: bool


class Tokens(NamedTuple):
    ids: np.ndarray
    digest: str  # of the ids, so moving or copying the corpus does not change it


def find_chunk_boundary(text: str) -> int:
    matches = (pattern.match(text) for pattern in CHUNK_BOUNDARIES)
    return next((match.end() for match in matches if match), 0)


def iterate_text_chunks(
    source: Source, ignore_word_boundaries: bool = False
) -> Iterator[TextChunk]:
    """Yield chunks that encode to the same ids as their documents. Skip blank documents."""
    # Counted in characters, because tokenizer training cannot count tokens yet.
    remaining = MAX_CHARACTERS_PER_TOKEN * source.limit if source.limit else sys.maxsize
    for document in source.iterate_documents():
        if remaining <= 0:
            return
        pending, is_first = "", True
        for block in document:
            if remaining <= 0:
                break
            remaining -= len(block)
            for start in range(0, len(block), CHUNK_CHARACTERS):
                if len(pending) >= CHUNK_CHARACTERS:
                    end = len(pending) if ignore_word_boundaries else find_chunk_boundary(pending)
                    if end:
                        yield TextChunk(pending[:end], is_first, is_last=False)
                        pending, is_first = pending[end:], False
                    elif len(pending) > MAX_UNBROKEN_CHARACTERS:
                        raise UserError(
                            f"{source.name} has over {MAX_UNBROKEN_CHARACTERS:,} characters without "
                            "a word boundary. Add line breaks, or pass --tokenizer char."
                        )
                pending += block[start : start + CHUNK_CHARACTERS]
        if not is_first or pending.strip():
            yield TextChunk(pending, is_first, is_last=True)


def encode_chunks(chunks: list[TextChunk], tokenizer: Tokenizer) -> np.ndarray:
    # Some imported tokenizers prepend a space to every text. In the middle of a document, a dummy
    # prefix receives that space, and its ids are dropped.
    prefix = "a" if isinstance(tokenizer, BPETokenizer) else ""
    prefix_length = len(tokenizer.encode(prefix))
    texts = [chunk.text if chunk.is_first else prefix + chunk.text for chunk in chunks]
    bos = np.array([] if tokenizer.bos_id is None else [tokenizer.bos_id], dtype=np.uint32)
    eot = np.array([tokenizer.eot_id], dtype=np.uint32)
    parts = []
    for chunk, ids in zip(chunks, tokenizer.encode_many(texts), strict=True):
        # With --special-tokens, the text may already contain its BOS and end-of-text tokens.
        if chunk.is_first and tokenizer.bos_id not in ids[:1]:
            parts.append(bos)
        parts.append(ids if chunk.is_first else ids[prefix_length:])
        if chunk.is_last and tokenizer.eot_id not in ids[-1:]:
            parts.append(eot)
    return np.concatenate(parts, dtype=get_id_dtype(tokenizer), casting="unsafe")


def get_id_dtype(tokenizer: Tokenizer) -> str:
    return "<u2" if tokenizer.vocab_size <= 2**16 else "<u4"


def batch_chunks(chunks: Iterable[TextChunk]) -> Iterator[list[TextChunk]]:
    """Group short chunks, to amortize the overhead of a thread pool task."""
    batch, length = [], 0
    for chunk in chunks:
        batch.append(chunk)
        length += len(chunk.text)
        if length >= CHUNK_CHARACTERS:
            yield batch
            batch, length = [], 0
    if batch:
        yield batch


def encode_source(source: Source, tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    if tokenizer.bos_id is None:
        yield np.array([tokenizer.eot_id], dtype=get_id_dtype(tokenizer))
    if source.special_tokens and isinstance(tokenizer, BPETokenizer):
        tokenizer = deepcopy(tokenizer)
        tokenizer.backend.encode_special_tokens = False
    batches = batch_chunks(iterate_text_chunks(source, isinstance(tokenizer, CharTokenizer)))
    if not (first_batch := next(batches, None)):
        return
    sample_texts = [chunk.text for chunk in first_batch]
    use_tiktoken = not source.special_tokens and can_use_tiktoken(tokenizer, sample_texts)
    thread_count = min(os.cpu_count() or 1, 16)  # each uses memory, and one reader feeds them all
    thread_state = threading.local()

    def encode_batch(batch: list[TextChunk]) -> np.ndarray:
        # Threads that share a tiktoken encoder contend for it, and can be slower than one thread.
        if not hasattr(thread_state, "tokenizer"):
            encoder = TiktokenBPE(tokenizer) if use_tiktoken else tokenizer
            is_shared = isinstance(tokenizer, GPT2Tokenizer)
            thread_state.tokenizer = deepcopy(encoder) if is_shared else encoder
        return encode_chunks(batch, thread_state.tokenizer)

    # The tokenizers release the GIL, so threads run in parallel. The short queue bounds memory.
    with ThreadPoolExecutor(thread_count) as pool:
        queue: deque[Future[np.ndarray]] = deque()
        for batch in chain([first_batch], batches):
            queue.append(pool.submit(encode_batch, batch))
            if len(queue) > 2 * thread_count:
                yield queue.popleft().result()
        while queue:
            yield queue.popleft().result()


def load_tokens(source: Source, tokenizer: Tokenizer) -> Tokens:
    """Return the ids of `source`, from the cache if the text and the tokenizer are unchanged."""

    def write_tokens(stream: IO[bytes]) -> None:
        check_special_tokens(source, tokenizer)
        remaining = source.limit or sys.maxsize
        with create_progress_bar("tok") as progress_bar:
            for ids in encode_source(source, tokenizer):
                stream.write(ids[:remaining].data)
                progress_bar.update(len(ids))
                remaining -= len(ids)
                if remaining <= 0:
                    break
        if stream.tell() <= np.dtype(get_id_dtype(tokenizer)).itemsize:
            raise UserError(f"{source.name} is empty. Add text, or pass --data sample.")

    key = [source.get_cache_key(), get_tokenizer_key(tokenizer)]
    path, _, digest = get_or_create_cache_file("tokens", key, source.get_version(), write_tokens)
    return Tokens(np.memmap(path, get_id_dtype(tokenizer), mode="r"), digest)


def check_special_tokens(source: Source, tokenizer: Tokenizer) -> None:
    """Reject preformatted chats, where most documents have special tokens, unless a flag is set."""
    tokens = [name for name in tokenizer.special_ids if name not in (END_OF_TEXT, "<unk>")]
    if not tokens or source.special_tokens is not None or source.is_wikitext:
        return
    documents = islice(source.iterate_documents(), 20)
    prefixes = [next(iter(document), "")[:2000] for document in documents]
    pattern = re.compile("|".join(map(re.escape, tokens)))
    matches = [match[0] for match in map(pattern.search, prefixes) if match]
    if 2 * len(matches) > len(prefixes):
        raise UserError(
            f"{source.name} contains special tokens such as {matches[0]}. Pass --special-tokens to "
            "encode them as token ids, or --no-special-tokens to encode them as plain text. To "
            "train only on the completions, provide the conversations as messages."
        )
