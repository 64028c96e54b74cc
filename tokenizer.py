"""Tokenizers: text to integer ids, and back.

A token is a unit of text, the vocabulary is the list of all tokens, and a token's id is its index
in that list. The simplest tokenizer makes each character a token, but its sequences are long.
Byte-pair encoding (BPE) starts from the 256 bytes and repeatedly merges the most frequent
adjacent pair of tokens into a new token:

    l o w   l o w e r   l o t        "l o" is the most frequent pair, so it becomes "lo"
    lo w    lo w e r    lo t         now "lo w" is
    low     low e r     lo t

Common words become one token and rare words several. Any text can be encoded, because the single
bytes remain in the vocabulary. The merging is done by libraries, for speed.

A special token is one that only the program inserts. The end-of-text (EOT) token, `<|endoftext|>`,
separates documents; the same string in the input is encoded as ordinary text.

Create one with `CharTokenizer.train(text)`, `BPETokenizer.train(text, 1000)` or `GPT2Tokenizer()`.

>>> tokenizer = CharTokenizer.train("hello")
>>> tokenizer.encode("hole"), tokenizer.decode([1, 0]), tokenizer.eot_id
([1, 3, 2, 0], 'he', 4)
"""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from copy import copy
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tiktoken

from options import UserError

END_OF_TEXT = "<|endoftext|>"


class Tokenizer(ABC):
    """The interface of all tokenizers. `state` is JSON data, so a checkpoint can store it."""

    state: dict[str, Any]
    vocab_size: int
    eot_id: int  # ends every document
    bos_id: int | None = None  # beginning-of-sequence token: some imported models expect one

    @abstractmethod
    def encode_many(self, texts: Sequence[str]) -> list[np.ndarray]: ...

    @abstractmethod
    def decode_list(self, ids: list[int]) -> str: ...

    def decode(self, ids: Any) -> str:
        """`ids` is one sequence: a list, a tensor or an array."""
        if hasattr(ids, "shape") and sum(size > 1 for size in ids.shape) > 1:
            raise UserError(f"ids has shape {tuple(ids.shape)}. Decode sequences one at a time.")
        return self.decode_list(ids.reshape(-1).tolist() if hasattr(ids, "shape") else list(ids))

    def encode(self, text: str) -> list[int]:
        return self.encode_many([text])[0].tolist()

    def encode_prompt(self, text: str) -> list[int]:
        """Encode a prompt, the text that the model continues. An empty one starts a document."""
        ids = self.encode(text)
        return (ids or [self.eot_id]) if self.bos_id is None else [self.bos_id, *ids]

    @property
    def start_id(self) -> int:
        """The id that precedes a document's first token."""
        return self.eot_id if self.bos_id is None else self.bos_id

    @property
    def stop_ids(self) -> set[int]:
        """The ids that end generation."""
        return {self.eot_id, *self.state.get("stop_ids", [])}

    @cached_property
    def special_ids(self) -> dict[str, int]:
        """The id of each special token."""
        return {END_OF_TEXT: self.eot_id}

    @cached_property
    def added_ids(self) -> dict[str, int]:
        """The ids of added tokens: the special tokens, and any others that BPE never splits."""
        return self.special_ids

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(json.dumps(self.state, sort_keys=True).encode()).hexdigest()

    def with_state(self, **overrides: Any) -> "Tokenizer":
        """Return a copy with `overrides` in its state, such as other stop ids or a system prompt."""
        updated = copy(self)
        updated.state = self.state | overrides
        vars(updated).pop("fingerprint", None)
        return updated

    @staticmethod
    def from_state(state: dict[str, Any]) -> "Tokenizer":
        classes: Any = {"char": CharTokenizer, "gpt2": GPT2Tokenizer, "bpe": BPETokenizer}
        return classes[state["kind"]](state)


class CharTokenizer(Tokenizer):
    """One id for each character in the corpus."""

    def __init__(self, state: dict[str, Any]) -> None:
        self.state = state
        self.symbols = [*state["characters"], END_OF_TEXT]
        self.vocab_size, self.eot_id = len(self.symbols), len(self.symbols) - 1
        # Maps a code point (a character's Unicode number) to its id, or to -1 if it has none.
        # Encoding a text is then one array lookup.
        self.id_lookup = np.full(0x110000, -1, dtype=np.int32)
        self.id_lookup[list(map(ord, state["characters"]))] = np.arange(self.eot_id)

    @classmethod
    def train(cls, texts: Iterable[str]) -> "CharTokenizer":
        characters: set[str] = set()
        for text in [texts] if isinstance(texts, str) else texts:
            characters.update(text)
        return cls({"kind": "char", "characters": "".join(sorted(characters))})

    def encode_many(self, texts: Sequence[str]) -> list[np.ndarray]:
        encoded = [self.id_lookup[np.frombuffer(text.encode("utf-32-le"), "<u4")] for text in texts]
        for text, ids in zip(texts, encoded, strict=True):
            if text and ids.min() < 0:
                raise UserError(
                    f"The character {text[ids.argmin()]!r} is not in this model's vocabulary. "
                    "Remove it, or train with --tokenizer bpe, which can encode any text."
                )
        return encoded

    def decode_list(self, ids: list[int]) -> str:
        return "".join(self.symbols[i] for i in ids)


def get_byte_alphabet() -> dict[str, int]:
    """Map the printable characters of BPE files to bytes (Ġ is a space), in id order."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in visible]
    return {chr(b): b for b in visible} | {chr(256 + i): b for i, b in enumerate(others)}


class GPT2Tokenizer(Tokenizer):
    """GPT-2's BPE, run by tiktoken: 256 bytes, 50,000 merges and the EOT token."""

    # Pre-tokenization splits the text into pieces that merges never cross: a contraction; a word,
    # a number or punctuation, with its leading space; or whitespace. So "dog", "dog." and "dog!"
    # share a token. The outer group changes no match, but lets tiktoken run those four as one search.
    SPLIT_PATTERN = r"(?:'(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+)|\s+(?!\S)|\s+"

    REPO = "openai-community/gpt2"

    def __init__(self, state: dict[str, Any] | None = None) -> None:
        """Without a `state`, download GPT-2's merges from the Hugging Face Hub, once."""
        if state is None:
            from huggingface_hub import hf_hub_download

            lines = Path(hf_hub_download(self.REPO, "merges.txt")).read_text("utf-8").splitlines()
            state = {"kind": "gpt2", "merges": "\n".join(lines[1:])}  # line 0 is a header
        self.state = state
        alphabet = get_byte_alphabet()
        # Each merge ("Ġt he") creates the next token ("Ġthe"), so the merges are the vocabulary.
        self.symbols = [*alphabet, *state["merges"].replace(" ", "").split("\n")]
        to_bytes = str.maketrans(alphabet)
        # A token's rank is its merge priority, and also its id.
        ranks = {s.translate(to_bytes).encode("latin-1"): i for i, s in enumerate(self.symbols)}
        self.vocab_size, self.eot_id = len(ranks) + 1, len(ranks)
        self.encoding = tiktoken.Encoding(
            "gpt2",
            pat_str=self.SPLIT_PATTERN,
            mergeable_ranks=ranks,
            special_tokens=self.special_ids,
        )

    def encode_many(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [self.encoding.encode_to_numpy(text, disallowed_special=()) for text in texts]

    def decode_list(self, ids: list[int]) -> str:
        return self.encoding.decode(ids)


class BPETokenizer(Tokenizer):
    """A `tokenizer.json`, run by the `tokenizers` library: trained here or imported."""

    def __init__(self, state: dict[str, Any]) -> None:
        import tokenizers

        self.state = state
        self.backend = tokenizers.Tokenizer.from_str(state["json"])
        self.backend.encode_special_tokens = True  # encode <|endoftext|> as ordinary text
        self.backend.no_truncation()
        self.backend.no_padding()
        added = self.backend.get_added_tokens_decoder()
        self.special_ids = {token.content: i for i, token in added.items() if token.special}
        self.added_ids = {token.content: i for i, token in added.items()}
        self.vocab_size = max(self.backend.get_vocab_size(False), max(added, default=0) + 1)
        self.eot_id, self.bos_id = state["eot_id"], state.get("bos_id")

    @classmethod
    def train(cls, texts: Iterable[str], vocab_size: int) -> "BPETokenizer":
        """Learn the merges from your own corpus: its common words become single tokens."""
        from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)  # as in GPT-2
        backend.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=vocab_size,
            min_frequency=2,  # a token that occurs once cannot be learned
            initial_alphabet=list(get_byte_alphabet()),  # all bytes, even those the corpus lacks
            special_tokens=[END_OF_TEXT],
            show_progress=False,
        )
        backend.train_from_iterator([texts] if isinstance(texts, str) else texts, trainer)
        eot_id = backend.token_to_id(END_OF_TEXT)
        return cls({"kind": "bpe", "json": backend.to_str(), "eot_id": eot_id})

    def encode_many(self, texts: Sequence[str]) -> list[np.ndarray]:
        try:
            encoded = self.backend.encode_batch_fast(list(texts), add_special_tokens=False)
        except Exception as error:  # `tokenizers` has no exception class of its own
            raise UserError(
                f"This model's tokenizer cannot encode the text ({error}). Remove any character "
                "that is not in its vocabulary."
            ) from error
        return [np.array(encoding.ids, dtype=np.uint32) for encoding in encoded]

    def encode_with_special_tokens(self, text: str) -> list[int]:
        """Encode the output of a chat template, in which a special token's string is that token."""
        self.backend.encode_special_tokens = False
        try:
            return self.encode(text)
        finally:
            self.backend.encode_special_tokens = True

    def decode_list(self, ids: list[int]) -> str:
        return self.backend.decode(ids, skip_special_tokens=False)
