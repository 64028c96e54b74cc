"""Datasets of conversations and preference pairs, tokenized once into a memory-mapped file."""

import hashlib
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, islice
from typing import IO, Any, NamedTuple, cast

import numpy as np

from gpt import IGNORE_INDEX
from langur_gpt.data.cache import create_progress_bar, get_or_create_cache_file, get_tokenizer_key
from langur_gpt.data.chat_formats import Conversation, RecordReader, is_conversation
from langur_gpt.data.chat_template import ChatTemplate, get_completion_end_id
from langur_gpt.data.collator import pad_items
from langur_gpt.data.loss_mask import get_common_prefix_length, get_scored_indices
from langur_gpt.data.preference_dataset import PAIR_COLUMNS, PreferencePair, read_pair
from langur_gpt.data.readers import RECORD_FORMATS
from langur_gpt.data.sources import Source
from langur_gpt.errors import UserError
from langur_gpt.file_utils import get_file_format
from langur_gpt.logging_utils import log_info
from tokenizer import Tokenizer

LOG_INTERVAL = 20_000  # conversations between log lines when the progress bar is disabled


class Example(NamedTuple):
    ids: np.ndarray
    targets: np.ndarray  # IGNORE_INDEX, except where the next token is part of a completion

    @property
    def prompt_ids(self) -> np.ndarray:
        return self.ids[: np.argmax(self.targets >= 0) + 1]


def has_preference_pairs(source: Source) -> bool:
    """--text-column or --answer-column selects one column, so the rows are not read as pairs."""
    has_columns = source.first_row_fields.keys() >= set(PAIR_COLUMNS)
    return has_columns and not (source.column or source.columns.answer)


def contains_conversations(source: Source) -> bool:
    """The first record decides. With --text-column, every source is plain text."""
    row = source.first_row_fields
    if source.column or not row:
        return False
    if not (is_conversation(row, source.columns) or has_preference_pairs(source)):
        return False
    for file in source.files:
        if get_file_format(file) not in RECORD_FORMATS:
            raise UserError(
                f"{source.name} contains conversations, but also {file}. Select only the "
                'conversations with a quoted glob such as "examples/*.jsonl".'
            )
    return True


@dataclass
class ReadStatistics:
    """The count and first location of each kind of skipped, truncated or suspect record."""

    counts: dict[str, tuple[int, str]] = field(default_factory=dict)
    unused_fields: set[str] = field(default_factory=set)

    def add(self, outcome: str, location: str) -> None:
        count, first_location = self.counts.get(outcome, (0, location))
        self.counts[outcome] = count + 1, first_location

    def format_lines(self) -> list[str]:
        lines = [
            f"{count:,} {outcome} (first at {location})"
            for outcome, (count, location) in self.counts.items()
        ]
        if self.unused_fields:
            lines.append(f"Unused fields: {', '.join(sorted(self.unused_fields)[:30])}")
        return lines


def read_conversations(
    source: Source, stats: ReadStatistics | None = None
) -> Iterator[tuple[str, Any]]:
    """Yield each preference pair, or each conversation with a completion, and its location."""
    reader, stats = RecordReader(source.columns), stats or ReadStatistics()
    reader.unused_fields, has_pairs = stats.unused_fields, has_preference_pairs(source)
    for location, row in source.iterate_records():
        if has_pairs:
            yield location, read_pair(reader, location, row)
            continue
        conversation = reader.read_conversation(location, row)
        if reader.is_labelled_false(location, row):
            stats.add("skipped: label is false", location)
        elif not get_scored_indices(conversation):
            stats.add("skipped: no completion to train on", location)
        else:
            if any(m["role"] == "user" and not m["content"].strip() for m in conversation):
                stats.add("kept with an empty user message", location)
            yield location, conversation


class MappedExamples(Sequence[Example]):
    """Each index row holds an example's offset, length, conversation number and content hash."""

    def __init__(self, buffer: np.ndarray, index_rows: np.ndarray) -> None:
        self.buffer, self.index_rows = buffer, index_rows

    def __len__(self) -> int:
        return len(self.index_rows)

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, int | np.integer):
            return MappedExamples(self.buffer, self.index_rows[index])
        offset, length = self.index_rows[index, :2]
        return Example(*np.array(self.buffer[offset : offset + 2 * length]).reshape(2, -1))


class ConversationDataset:
    """Examples with a masked prompt, to be packed into rows of `max_length` tokens."""

    def __init__(self, examples: Sequence[Example], max_length: int) -> None:
        self.examples, self.packed_seq_len = examples, max_length

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> Example:
        return self.examples[index]

    def exclude_examples(self, other: "ConversationDataset") -> "ConversationDataset":
        examples = cast(MappedExamples, self.examples)
        excluded_hashes = cast(MappedExamples, other.examples).index_rows[:, 3]
        is_excluded = np.isin(examples.index_rows[:, 3], excluded_hashes)
        return type(self)(examples[~is_excluded], self.packed_seq_len)

    def get_preview_prompts(self) -> list[list[int]]:
        return [example.prompt_ids.tolist() for example in self.examples[:16]]

    @property
    def digest(self) -> str:
        digest = hashlib.sha256()
        for field_name in ("ids", "targets"):
            for example in self.examples:
                digest.update(getattr(example, field_name).tobytes())
        return digest.hexdigest()


class PreferenceDataset(ConversationDataset):
    """`examples` alternates between chosen and rejected."""

    def __len__(self) -> int:
        return len(self.examples) // 2

    def __getitem__(self, index: int) -> Any:
        batch = pad_items([self.examples[2 * index], self.examples[2 * index + 1]])
        return PreferencePair(batch.ids.T.numpy(), batch.targets.T.numpy())


def encode_conversation(
    conversation: Conversation, template: ChatTemplate, max_length: int
) -> tuple[list[Example], bool]:
    """Return the examples, and whether the conversation was truncated to `max_length`."""
    tokenizer, examples, is_truncated = template.tokenizer, [], False
    end_of_turn_id = tokenizer.added_ids.get(template.completion_splitter.end_of_turn_token or "")
    for all_ids, loss_mask in template.encode_for_training(conversation):
        ids = np.array(all_ids[: max_length + 1], dtype=np.int32)
        targets = np.where(loss_mask[1 : max_length + 1], ids[1:], IGNORE_INDEX)
        if "end_id" in tokenizer.state:  # replaces an end-of-turn token that is not learnable
            targets[targets == end_of_turn_id] = get_completion_end_id(tokenizer)
        is_truncated |= len(all_ids) > len(ids)
        if (targets == IGNORE_INDEX).all():
            break
        examples.append(Example(ids[:-1], targets))
    return examples, is_truncated


def encode_pair(
    pair: list[Any], template: ChatTemplate, max_length: int
) -> tuple[list[Example], bool]:
    """Like `encode_conversation`, but return the chosen and the rejected example, or neither."""
    if not isinstance(pair[0], str):
        results = [encode_conversation(conversation, template, max_length) for conversation in pair]
        groups, truncated = zip(*results, strict=True)
        return [examples[-1] for examples in groups] if all(groups) else [], any(truncated)
    tokenizer, examples = template.tokenizer, []
    sequences = [[*tokenizer.encode_prompt(text), tokenizer.eot_id] for text in pair]
    prompt_length = max(1, get_common_prefix_length(*sequences))  # the implicit prompt
    for sequence in sequences:
        ids = np.array(sequence[: max_length + 1], np.int32)
        if len(ids) <= prompt_length:
            return [], False
        targets = ids[1:].copy()
        targets[: prompt_length - 1] = IGNORE_INDEX
        examples.append(Example(ids[:-1], targets))
    return examples, max(map(len, sequences)) > max_length + 1


def write_examples(
    stream: IO[bytes], source: Source, template: ChatTemplate, max_length: int
) -> dict[str, Any]:
    """Write the int32 ids and targets of each example, then the int64 index. Return metadata."""
    index, stats, offset = array("q"), ReadStatistics(), 0
    system_prompts: set[str] = set()
    has_pairs = has_preference_pairs(source)
    encode = encode_pair if has_pairs else encode_conversation
    with create_progress_bar(" conversations") as progress_bar:
        for number, (location, record) in enumerate(read_conversations(source, stats), 1):
            try:
                examples, is_truncated = encode(record, template, max_length)
            except UserError as error:
                raise UserError(f"{location}: {error}") from error
            if has_pairs and record[0] == record[1]:
                stats.add("skipped: chosen and rejected are identical", location)
                continue
            if has_pairs and not examples:
                stats.add(f"skipped: a completion is empty or past token {max_length}", location)
                continue
            if not examples:
                stats.add(f"skipped: no completion starts within {max_length} tokens", location)
            elif is_truncated:
                stats.add(f"truncated to {max_length} tokens", location)
            chunks = [example.ids.tobytes() + example.targets.tobytes() for example in examples]
            # Pairs with the same prompt get the same hash, and so stay in the same split.
            content = examples[0].prompt_ids.tobytes() if has_pairs else b"".join(chunks)
            content_hash = int.from_bytes(hashlib.sha256(content).digest()[:7])
            for chunk in chunks:
                index.extend([offset, len(chunk) // 8, number, content_hash])
                offset += stream.write(chunk) // 4
            if len(system_prompts) < 2:
                system_prompts.add(get_system_prompt(record[0] if has_pairs else record))
            progress_bar.update()
            if source.limit and offset >= 2 * source.limit:
                break
            if progress_bar.disable and number % LOG_INTERVAL == 0:
                log_info(f"Tokenized {number:,} conversations.")
    if not index:
        reasons = "; ".join(stats.format_lines()) or "it is empty"
        raise UserError(
            f"{source.name} has no completion to train on: {reasons}. "
            "Add completions, or raise --max-seq-len."
        )
    stream.write(index.tobytes())
    for name in template.completion_splitter.ignored_fields:
        stats.unused_fields.add(f"{name} (the chat template ignores it)")
    system_prompt = system_prompts.pop() if len(system_prompts) == 1 else ""
    return {"size": offset, "lines": stats.format_lines(), "system": system_prompt}


def get_system_prompt(conversation: Conversation | str) -> str:
    if isinstance(conversation, str) or conversation[0]["role"] != "system":
        return ""
    return conversation[0]["content"]


def load_examples(
    source: Source, template: ChatTemplate, max_length: int
) -> tuple[MappedExamples, str]:
    """Return examples truncated to `max_length`, and the system prompt if they all share one."""
    key = [source.get_cache_key(), get_tokenizer_key(template.tokenizer), max_length]
    # A template may render the current date, which must invalidate the cache.
    rendered = template.render([{"role": "user", "content": "a"}], add_generation_prompt=True)
    version = [source.get_version(), rendered]
    write = partial(write_examples, source=source, template=template, max_length=max_length)
    path, metadata, _ = get_or_create_cache_file("examples", key, version, write)
    buffer = np.memmap(path, np.int32, mode="r").view(np.ndarray)
    examples = MappedExamples(buffer, buffer[metadata["size"] :].view(np.int64).reshape(-1, 4))
    count = len(examples)
    summary = f"{count // 2:,} pairs" if has_preference_pairs(source) else f"{count:,} examples"
    log_info("\n  ".join([f"{source.name}: {summary}", *metadata["lines"]]))
    return examples, metadata["system"]


def mark_scored_turns(example: Example, tokenizer: Tokenizer) -> str:
    """Decode the first six spans of `example`, with the scored ones in [[ ]]."""
    loss_mask = [False, *(example.targets != IGNORE_INDEX)]
    ids = np.where(loss_mask, [0, *example.targets], [*example.ids, 0]).tolist()
    if not loss_mask[-1]:  # an unscored last token is in neither `ids` nor `targets`
        loss_mask.pop()
    spans, end = [], 0
    for is_scored, group in islice(groupby(loss_mask), 6):
        start, end = end, end + len(list(group))
        text = tokenizer.decode(ids[:end])[len(tokenizer.decode(ids[:start])) :]
        if len(text) >= 400:
            text = f"{text[:200]} ... {text[-200:]}"
        spans.append(f"[[{text}]]" if is_scored else text)
    return "".join(spans)
