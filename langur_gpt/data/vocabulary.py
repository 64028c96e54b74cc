"""Load or train the tokenizer that `--tokenizer` names, or read a Hugging Face tokenizer."""

import heapq
import inspect
import json
import random
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from langur_gpt import hub
from langur_gpt.data.cache import get_or_create_cache_file
from langur_gpt.data.sft_dataset import contains_conversations, read_conversations
from langur_gpt.data.sources import Source
from langur_gpt.data.store import iterate_text_chunks
from langur_gpt.errors import UserError, summarize_error
from langur_gpt.file_utils import read_json
from tokenizer import END_OF_TEXT, BPETokenizer, CharTokenizer, GPT2Tokenizer, Tokenizer

DEFAULT_BPE_SIZE = 8192
SAMPLE_CHARACTERS_PER_TOKEN = 400  # a BPE's rarest tokens then occur about a dozen times
MIN_SAMPLE_CHARACTERS = 2**21
SLICE_CHARACTERS = 2**12


def get_tokenizer(
    name: str, sources: list[Source], vocab_size: int | None = None, val: Sequence[Source] = ()
) -> Tokenizer:
    """`name` is `gpt2`, a path, or `char` or `bpe`, which are trained on `sources`."""
    if name == "gpt2":
        repo, files = GPT2Tokenizer.REPO, ["merges.txt", "vocab.json"]
        directory = hub.find_cached_model(repo, *files) or hub.download_model_files(repo, files)
        return read_gpt2_tokenizer(directory)
    if name == "char":  # the vocabulary must also cover the validation text
        return train_tokenizer(name, [*sources, *val], 0)
    if name == "bpe":
        if vocab_size is not None and vocab_size < 257:
            raise UserError(
                f"--vocab-size must be 257 or more (256 bytes and end-of-text), got {vocab_size}."
            )
        return train_tokenizer(name, sources, vocab_size or DEFAULT_BPE_SIZE)
    if not Path(name).exists():
        raise UserError(f"--tokenizer takes gpt2, char, bpe or a path, and {name} does not exist.")
    return read_tokenizer(Path(name))


def iterate_texts(source: Source, ignore_word_boundaries: bool) -> Iterator[str]:
    if not contains_conversations(source):
        return (chunk.text for chunk in iterate_text_chunks(source, ignore_word_boundaries))
    conversations = islice(read_conversations(source), source.limit)
    contents = (turn["content"] for _, turns in conversations for turn in turns)
    return chain(["System:\nUser:\nAssistant:\na"], contents)  # text of the default template


def subsample_texts(texts: Iterable[str], max_characters: int) -> tuple[list[str], int]:
    """Return random slices of `texts`, up to `max_characters`, and the total length of `texts`."""
    heap: list[tuple[float, int, str]] = []  # random priority, offset, text; the lowest is evicted
    rng, sample_length, total_length = random.Random(0), 0, 0
    for text in texts:
        for part in re.findall(rf".{{1,{SLICE_CHARACTERS}}}\S{{0,64}}", text, re.DOTALL):
            heapq.heappush(heap, (rng.random(), total_length, part))
            sample_length, total_length = sample_length + len(part), total_length + len(part)
            while sample_length > max_characters:
                sample_length -= len(heapq.heappop(heap)[2])
    return [part for _, _, part in sorted(heap, key=lambda entry: entry[1])], total_length


def train_tokenizer(kind: str, sources: list[Source], vocab_size: int) -> Tokenizer:
    def write_state(stream: IO[bytes]) -> None:
        source_texts = [iterate_texts(source, kind == "char") for source in sources]
        if kind == "char":
            state = CharTokenizer.train(chain(*source_texts)).state
        else:
            budget = max(MIN_SAMPLE_CHARACTERS, SAMPLE_CHARACTERS_PER_TOKEN * vocab_size)
            samples = [subsample_texts(texts, budget // len(sources))[0] for texts in source_texts]
            state = BPETokenizer.train(list(chain(*samples)), vocab_size).state
        stream.write(json.dumps(state).encode())

    source_code = Path(inspect.getfile(Tokenizer)).read_text("utf-8")
    key = [kind, vocab_size, [source.get_cache_key() for source in sources], source_code]
    version = [source.get_version() for source in sources]
    path, _, _ = get_or_create_cache_file("tokenizer", key, version, write_state)
    return Tokenizer.from_state(read_json(path))


def read_gpt2_tokenizer(directory: Path) -> Tokenizer:
    """Read `merges.txt` and `vocab.json`. The ids must be in merge order, as in GPT-2."""
    lines = (directory / "merges.txt").read_text(encoding="utf-8").split("\n")
    merges = [line for line in lines if line and not line.startswith("#version")]
    vocab = read_json(directory / "vocab.json")
    if len(vocab) == 257 + len(merges):
        tokenizer = GPT2Tokenizer({"kind": "gpt2", "merges": "\n".join(merges)})
        if vocab == {symbol: i for i, symbol in enumerate([*tokenizer.symbols, END_OF_TEXT])}:
            return tokenizer
    raise UserError(f"{directory} has no GPT-2 vocabulary. Pass a tokenizer.json instead.")


def get_merges(spec: dict[str, Any]) -> list[str]:
    """Return each merge as "a b". Newer files store it as ["a", "b"]."""
    return [m if isinstance(m, str) else " ".join(m) for m in spec["model"].get("merges", [])]


def read_tokenizer(path: Path) -> Tokenizer:
    """Read a `tokenizer.json`, or a directory with one or with `vocab.json` and `merges.txt`."""
    directory, file = (path, path / "tokenizer.json") if path.is_dir() else (path.parent, path)
    if not file.exists():
        if (directory / "merges.txt").exists():
            return read_gpt2_tokenizer(directory)
        raise UserError(f"{directory} has no tokenizer.json. Save the model's tokenizer there.")
    serialized = json.dumps(read_json(file), ensure_ascii=False)
    try:
        tokenizer = BPETokenizer({"kind": "bpe", "json": serialized, "eot_id": 0})
    except ImportError:
        raise
    except Exception as error:  # `tokenizers` raises nothing more specific
        raise UserError(f"{file} is not a valid tokenizer: {summarize_error(error)}.") from error
    return BPETokenizer(tokenizer.state | read_tokenizer_config(directory, tokenizer))


def read_tokenizer_config(directory: Path, tokenizer: BPETokenizer) -> dict[str, Any]:
    """Read the special tokens and the chat template from the model's configuration files."""
    settings, generation, config = (
        read_json(directory / name) if (directory / name).exists() else {}
        for name in ("tokenizer_config.json", "generation_config.json", "config.json")
    )
    token_names = {}
    for role in ("bos_token", "eos_token"):
        if token := settings.get(role):
            token_names[role] = token["content"] if isinstance(token, dict) else token
    backend = tokenizer.backend
    eos_ids = generation.get("eos_token_id", config.get("eos_token_id"))
    stop_ids: list[Any] = [backend.token_to_id(token_names.get("eos_token", END_OF_TEXT))]
    stop_ids += eos_ids if isinstance(eos_ids, list) else [eos_ids]
    stop_ids = [i for i in stop_ids if i is not None and i < tokenizer.vocab_size]
    # A chat model's EOS ends a turn. Documents still end with the base model's EOS.
    candidate_ids = [backend.token_to_id(name) for name in (END_OF_TEXT, "<|end_of_text|>", "</s>")]
    eot_ids = [i for i in candidate_ids if i in tokenizer.special_ids.values()]
    if not eot_ids + stop_ids:
        raise UserError(
            f"{directory} defines no end-of-text token. Set eos_token in tokenizer_config.json."
        )
    # The tokenizer's own post-processor determines whether texts start with a BOS.
    probe = backend.encode("a")
    bos_id = probe.ids[0] if probe.ids and probe.special_tokens_mask[0] else None

    template = settings.get("chat_template")
    if (directory / "chat_template.jinja").exists():
        template = (directory / "chat_template.jinja").read_text(encoding="utf-8")
    elif isinstance(template, list):
        template = next((t["template"] for t in template if t["name"] == "default"), None)
    state = {"eot_id": (eot_ids + stop_ids)[0], "bos_id": bos_id, "stop_ids": sorted(set(stop_ids))}
    return state | token_names | {"chat_template": template}
