"""Build the training and validation sets of a run from its sources."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import date
from itertools import groupby, islice

import numpy as np

from langur_gpt.data import sft_dataset
from langur_gpt.data.chat_template import ChatTemplate, add_turn_end_stop_ids
from langur_gpt.data.collator import ConcatenatedSpans, Dataset, TokenArray, get_cached_permutation
from langur_gpt.data.decontamination import (
    BLOCK_TOKENS,
    Span,
    find_duplicate_documents,
    find_duplicate_passages,
    subtract_spans,
)
from langur_gpt.data.prompt_dataset import PromptBuilder, TaskDataset
from langur_gpt.data.sft_dataset import ConversationDataset
from langur_gpt.data.sources import Source, split_document
from langur_gpt.data.store import load_tokens
from langur_gpt.errors import UserError
from langur_gpt.file_utils import compute_digest
from langur_gpt.logging_utils import log_info
from tokenizer import Tokenizer

MAX_VALIDATION_ITEMS = 256  # windows; half as many tasks, a quarter as many conversations
SAME_SOURCE_MESSAGE = "--val-data contains all training data, so a part of it is held out instead."


@dataclass
class Corpus:
    name: str
    tokenizer: Tokenizer
    train: TokenArray | ConversationDataset
    val: np.ndarray | ConversationDataset
    context: int
    digest: str  # depends on the tokens, not on their path

    @property
    def parts(self) -> list["Corpus"]:
        return [self]

    @property
    def has_conversations(self) -> bool:
        return isinstance(self.train, ConversationDataset)

    @property
    def items_per_epoch(self) -> int:
        """The number of windows or conversations in one epoch."""
        return len(self.train) if self.has_conversations else (len(self.train) - 1) // self.context

    def count_epochs(self, item_count: float) -> list[float]:
        return [item_count / self.items_per_epoch]

    def exclude_overlap(self, other: "Corpus") -> None:
        """Remove the validation data of `other` from this training set."""
        train, val = self.train, other.val
        if isinstance(train, ConcatenatedSpans) and isinstance(val, np.ndarray):
            duplicates = [*find_duplicate_documents(train.tokens, val, self.tokenizer)]
            duplicates += find_duplicate_passages(train.tokens, val)[0]
            self.train = ConcatenatedSpans(train.tokens, subtract_spans(train.spans, duplicates))
        elif isinstance(train, ConversationDataset) and isinstance(val, ConversationDataset):
            self.train = train.exclude_examples(val)
        unit = "examples" if self.has_conversations else "tokens"
        log_removed_duplicates(len(train) - len(self.train), unit, self.name)

    def build_datasets(
        self, create_windows: Callable[[TokenArray, int], Dataset], seed: int = 0
    ) -> list[Dataset]:
        """Return the training and validation sets. `create_windows` applies only to plain text."""
        return [
            data if isinstance(data, ConversationDataset) else create_windows(data, self.context)
            for data in (self.train, self.val)
        ]

    def get_example_prompts(self) -> list[list[int]]:
        """Return three prompts from the validation set, so that they match its language."""
        if isinstance(self.val, ConversationDataset):
            distinct_prompts = dict.fromkeys(map(tuple, self.val.get_preview_prompts()))
            prompts = sorted(map(list, distinct_prompts), key=len)
            return [prompts[index % len(prompts)] for index in range(3)]
        samples = [self.val[index * len(self.val) // 3 :][:2000] for index in range(3)]
        return [extract_prompt(ids.tolist(), self.tokenizer) for ids in samples]


def extract_prompt(ids: list[int], tokenizer: Tokenizer) -> list[int]:
    """Return the start of a line in `ids`, preferably a long one that starts in uppercase."""
    groups = groupby(ids, set(tokenizer.special_ids.values()).__contains__)
    documents = [list(group) for is_special, group in groups if not is_special]
    # The first document, or else the first line, is probably truncated.
    document = max(documents[1:4] or documents, key=len, default=[])
    text = tokenizer.decode(document).replace("\ufffd", "")
    lines = [line.strip() for line in text.strip().split("\n")]
    if len(documents) < 2:
        lines = lines[1:] or lines
    line = min(lines, key=lambda line: (len(line) < 30, not line[:1].isupper()))
    if " " in line[:32]:
        return tokenizer.encode_prompt(line[:32].rsplit(" ", 1)[0])
    return tokenizer.encode_prompt(line[: min(8, (len(line) + 1) // 2)])


def log_removed_duplicates(count: int, unit: str, name: str) -> None:
    if count > 0:
        log_info(f"Removed {count:,} {unit} from {name} that also occur in the validation data.")


def load_corpus(
    train: Source, val: Source | None, tokenizer: Tokenizer, context: int, today: date | None = None
) -> Corpus:
    checks = {"pairs": sft_dataset.has_preference_pairs}
    checks["conversations"] = sft_dataset.contains_conversations
    for kind, has_kind in checks.items():
        if val and has_kind(val) != has_kind(train):
            raise UserError(
                f"Of {train.name} and {val.name}, only one contains {kind}. Pass --val-data of the "
                "same kind."
            )
    if sft_dataset.contains_conversations(train):
        return load_conversation_corpus(train, val, tokenizer, context, today)
    check_reading_options(train)
    tokens, digest = load_tokens(train, tokenizer)
    held_out, val_digest = load_tokens(val, tokenizer) if val else (None, "")
    spans, duplicates = [(0, len(tokens))], []
    if held_out is not None:
        duplicates = [*find_duplicate_documents(tokens, held_out, tokenizer)]
        if len(ConcatenatedSpans(tokens, subtract_spans(spans, duplicates))) <= 1:
            log_info(SAME_SOURCE_MESSAGE)
            held_out = None
    window_count = 2 if held_out is None else 1  # one more to hold out
    if len(tokens) < window_count * (context + 1):
        raise UserError(
            f"{train.name} has {len(tokens) - 1:,} tokens, but a sequence length of {context} needs "
            f"at least {window_count * (context + 1) - 1:,}. Add text, or lower --max-seq-len."
        )
    if held_out is None:
        (start, end), duplicates = select_validation_span(tokens, tokenizer, context)
        spans, held_out = [(end, len(tokens)), (0, start)], tokens[start:end]
    passages, overlap_fraction = find_duplicate_passages(tokens, held_out)
    unfiltered = ConcatenatedSpans(tokens, spans)
    filtered = ConcatenatedSpans(tokens, subtract_spans(spans, duplicates + passages))
    if len(filtered) <= context or (overlap_fraction > 0.9 and len(filtered) > len(unfiltered) / 2):
        log_info(
            "Note: the text only repeats the validation text: val_loss cannot show overfitting."
        )
        filtered = unfiltered
    log_removed_duplicates(len(unfiltered) - len(filtered), "tokens", train.name)
    return Corpus(train.name, tokenizer, filtered, held_out, context, digest + val_digest)


def load_task_corpus(
    train: Source, val: Source | None, tokenizer: Tokenizer, context: int, chat: bool | None
) -> Corpus:
    """Load prompts for RL. Rewards are noisier than losses, so 10% is held out instead of 5%."""
    tokenizer = add_turn_end_stop_ids(tokenizer) if chat else tokenizer

    def load_tasks(source: Source) -> TaskDataset:
        prompt_builder = PromptBuilder(tokenizer, source.columns, chat)
        return TaskDataset(prompt_builder.load_tasks(source, context=context), context)

    tasks, held_out = load_tasks(train), load_tasks(val) if val else None
    if held_out is not None and not len(tasks.exclude_examples(held_out)):
        log_info(SAME_SOURCE_MESSAGE)
        held_out = None
    if held_out is None:
        distinct = [*{task.ids.tobytes(): task for task in tasks.tasks}.values()]
        if len(distinct) < 2:
            raise UserError(f"{train.name} has one distinct prompt. Add more: one is held out.")
        count = min(max(len(distinct) // 10, 1), MAX_VALIDATION_ITEMS // 2)
        indices = get_cached_permutation(len(distinct), 0, 0)[:count]
        held_out = TaskDataset([distinct[index] for index in indices], context)
    filtered = tasks.exclude_examples(held_out)
    duplicate_count = len(tasks) - len(filtered) - (0 if val else len(held_out))
    log_removed_duplicates(duplicate_count, "tasks", train.name)
    log_info(f"The first prompt:\n{tokenizer.decode(filtered[0].ids)}")
    digest = compute_digest([filtered.digest, held_out.digest])
    return Corpus(train.name, tokenizer, filtered, held_out, context, digest)


def select_validation_span(
    tokens: np.ndarray, tokenizer: Tokenizer, context: int
) -> tuple[Span, list[Span]]:
    """Return the span to hold out, and the spans of all duplicates of its documents.

    The span is in the middle, because a book often starts or ends with a license or an index.
    """
    length = min(max(len(tokens) // 20, context), MAX_VALIDATION_ITEMS * context)
    margin = 4 * BLOCK_TOKENS
    while True:
        start = (len(tokens) - length - 1) // 2
        end = start + length + 1
        # Extend the span to the boundaries of any short document that it truncates.
        before = np.flatnonzero(tokens[max(0, start - margin) : start][::-1] == tokenizer.eot_id)
        after = np.flatnonzero(tokens[end : end + margin] == tokenizer.eot_id)
        documents = tokens[start - sum(before[:1]) : end + sum(after[:1] + 1)]
        duplicates = list(find_duplicate_documents(tokens, documents, tokenizer))
        if length == context or len(ConcatenatedSpans(tokens, duplicates)) < len(tokens) / 4:
            return (start, end), duplicates
        # If each document occurs many times, 5% of the corpus contains most distinct documents.
        length = max(context, length // 2)


def check_reading_options(source: Source) -> None:
    """Log the unused fields, and reject a separator that never occurs."""
    fields, separator = source.first_row_fields.keys(), source.separator
    if source.text_column in fields and (unused := sorted(fields - {source.text_column})):
        log_info(f"Fields of {source.name} that are not used: {', '.join(unused[:30])}")
    if separator and not source.is_streamed:
        documents = source.iterate_unsplit_documents()
        if not any(list(islice(split_document(blocks, separator), 1, 2)) for blocks in documents):
            raise UserError(f"{source.name} does not contain {separator!r}. Check --separator.")


def load_conversation_corpus(
    train: Source, val: Source | None, tokenizer: Tokenizer, context: int, today: date | None
) -> Corpus:
    tokenizer = add_turn_end_stop_ids(tokenizer)
    examples, system = sft_dataset.load_examples(train, ChatTemplate(tokenizer, today), context)
    if system:
        log_info("All examples share one system prompt, which becomes the model's default.")
        tokenizer = tokenizer.with_state(system=system)
    _, _, record_ids, keys = examples.index_rows.T  # equal conversations have equal keys
    template = ChatTemplate(tokenizer, today)
    held_out = sft_dataset.load_examples(val, template, context)[0] if val else None
    if held_out is not None and np.isin(keys, held_out.index_rows[:, 3]).all():
        log_info(SAME_SOURCE_MESSAGE)
        held_out = None
    moved_count = 0
    if held_out is None:  # sample at random, because files are often sorted by category
        distinct_ids = record_ids[np.sort(np.unique(keys, return_index=True)[1])]
        if len(distinct_ids) < 2:
            raise UserError(f"{train.name} has one distinct example. Add more: one is held out.")
        count = min(max(len(distinct_ids) // 20, 1), MAX_VALIDATION_ITEMS // 4)
        selected_ids = distinct_ids[get_cached_permutation(len(distinct_ids), 0, 0)[:count]]
        held_out = examples[np.concatenate([np.flatnonzero(record_ids == i) for i in selected_ids])]
        moved_count = len(held_out)
    filtered = examples[~np.isin(keys, held_out.index_rows[:, 3])]
    log_removed_duplicates(len(examples) - len(filtered) - moved_count, "examples", train.name)
    preview = sft_dataset.mark_scored_turns(examples[0], tokenizer)
    log_info(f"The first example, with the target tokens in [[ ]]:\n{preview}")
    has_pairs = sft_dataset.has_preference_pairs(train)
    dataset_class = sft_dataset.PreferenceDataset if has_pairs else ConversationDataset
    train_set, val_set = dataset_class(filtered, context), dataset_class(held_out, context)
    digest = compute_digest([train_set.digest, val_set.digest])
    return Corpus(train.name, tokenizer, train_set, val_set, context, digest)
