"""Tasks for evaluation and rewards: a prompt, an optional reference answer, optional choices."""

import math
import string
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from langur_gpt.data import chat_formats
from langur_gpt.data.chat_formats import Conversation, FieldReader, RecordReader
from langur_gpt.data.chat_template import ChatTemplate
from langur_gpt.data.readers import Columns, Record, normalize_column_name
from langur_gpt.data.sft_dataset import ConversationDataset, ReadStatistics
from langur_gpt.data.sources import Source
from langur_gpt.errors import UserError
from langur_gpt.file_utils import compute_digest
from langur_gpt.logging_utils import log_info
from tokenizer import Tokenizer

CHOICE_COLUMNS = ("choices", "options")
REFERENCE_COLUMNS = (*chat_formats.COMPLETION_COLUMNS, "label", "answerkey", "solution", "target")
MAX_TASKS = 2_000_000  # all tasks are held in memory


class Task(NamedTuple):
    ids: np.ndarray  # the encoded prompt
    answer: str | None  # the reference
    prompt: str  # the last message's content, which a reward function receives
    choices: list[str]
    location: str


class TaskRecord(NamedTuple):
    messages: Conversation
    answer: str | None
    choices: list[str]
    is_labelled_false: bool  # if so, `answer` is not a valid reference


def pop_choices(record: FieldReader) -> tuple[list[Any], Sequence[Any]]:
    """Return the choices and their labels."""
    choices: Any = {}
    if name := record.find_key(*CHOICE_COLUMNS):
        choices = record.remaining.pop(name)
    else:  # MMLU has the columns A, B, C and D, and one of those letters as the answer
        letters = list(takewhile(record.remaining.__contains__, string.ascii_lowercase))
        if len(letters) > 1 and normalize_column_name(record.remaining.get("answer")) in letters:
            choices = {key.upper(): text for key in letters if (text := record.pop_text(key))}
    labels: Sequence[Any] = string.ascii_uppercase
    if isinstance(choices, dict):  # ARC's {"text": [...], "label": [...]}, or {"A": ..., "B": ...}
        labels = choices.get("label", list(choices))
        choices = choices.get("text", list(choices.values()))
    return FieldReader(record.location, {"choices": choices}).pop_list("choices"), labels


def parse_task_record(reader: RecordReader, location: str, row: dict[str, Any]) -> TaskRecord:
    """The reference is the final assistant message, or else a reference column."""
    explicit = reader.explicit_columns
    has_prompt = row.keys() & chat_formats.PROMPT_OR_MESSAGE_COLUMNS
    if "text" in row and not (has_prompt or explicit.keys() & {"prompt", "messages"}):
        row = {"prompt" if name == "text" else name: value for name, value in row.items()}
    explicit_cells = {name: row[name] for name in explicit.values() if name in row}
    record = FieldReader(location, {k: v for k, v in row.items() if k not in explicit_cells})
    raw_choices, labels = pop_choices(record)
    choices = [str(choice) for choice in raw_choices]
    record.remaining |= explicit_cells
    messages = reader.read_conversation(location, record.remaining, require_completion=False)
    answer = None
    while messages and messages[-1]["role"] == "assistant":
        answer = answer or messages[-1]["content"]
        messages.pop()
    if not any(message["content"].strip() for message in messages):
        raise UserError(f"{location} has no prompt. Add one, or remove the record.")
    is_false = bool(answer and not choices and reader.is_labelled_false(location, row))
    reference_key = explicit.get("answer") or record.find_key(*REFERENCE_COLUMNS)
    if not answer and reference_key:
        answer = record.pop_text(reference_key)
        reader.unused_fields.discard(reference_key)
    # With string choices, even numeric ones, a JSON integer is an index.
    value = row.get(reference_key or "")
    is_index = isinstance(value, int) and 0 <= value < len(choices)
    is_index = is_index and isinstance(raw_choices[0], str)
    if choices and answer and (is_index or answer not in choices):
        choice_by_key = {str(index): choice for index, choice in enumerate(choices)}
        choice_by_key |= dict(zip(map(str, labels), choices, strict=False))
        if answer.strip().upper() not in choice_by_key:
            raise UserError(
                f"{location}: answer={answer[:40]!r} must be a choice, its letter or a 0-based index."
            )
        answer = choice_by_key[answer.strip().upper()]
    return TaskRecord(messages, answer or None, choices, is_false)


def parse_prompt_record(reader: RecordReader, location: str, row: dict[str, Any]) -> TaskRecord:
    """Parse `row` for generation, without its reference. --prompt-column is the entire prompt."""
    if (prompt_column := reader.explicit_columns.get("prompt")) in row:
        row = {name: value for name, value in row.items() if name == prompt_column}
    else:
        row = {k: v for k, v in row.items() if k not in (*CHOICE_COLUMNS, *REFERENCE_COLUMNS)}
    return parse_task_record(reader, location, row)


def iterate_task_rows(source: Source) -> Iterator[Record]:
    """Yield the records of a tabular source, or one prompt per line of a text source."""
    if source.first_row_fields:
        yield from source.iterate_records()
        return
    texts = ("".join(document) for document in source.iterate_documents())
    lines = (line for text in texts for line in text.split("\n"))
    for line_number, line in enumerate(lines, 1):
        if line.strip():
            yield f"{source.name}, line {line_number}", {"prompt": line}


class PromptBuilder:
    """`chat` selects the chat template or plain text. If None, only multi-message prompts use it."""

    def __init__(
        self, tokenizer: Tokenizer, columns: Columns, chat: bool | None, system: str | None = None
    ) -> None:
        self.tokenizer, self.system, self.reader = tokenizer, system, RecordReader(columns)
        self.template, self.chat = ChatTemplate(tokenizer), chat

    def encode_row(self, location: str, row: dict[str, Any]) -> list[int]:
        record = parse_prompt_record(self.reader, location, row)
        return self.build_task(location, record).ids.tolist()

    def build_task(self, location: str, record: TaskRecord) -> Task:
        messages, answer, choices, _ = record
        if self.system is not None and messages[0]["role"] != "system":
            messages.insert(0, chat_formats.create_message("system", self.system))
        try:
            if self.chat or (self.chat is None and len(messages) > 1):
                ids = self.template.encode(messages, add_generation_prompt=True)
            else:
                ids = self.tokenizer.encode_prompt("\n\n".join(m["content"] for m in messages))
        except UserError as error:
            raise UserError(f"{location}: {error}") from error
        return Task(np.array(ids, np.int32), answer, messages[-1]["content"], choices, location)

    def load_tasks(
        self, source: Source, limit: int | None = None, context: float = math.inf
    ) -> list[Task]:
        """Load up to `limit` tasks with prompts shorter than `context`, and log the skipped ones."""
        tasks: list[Task] = []
        token_budget = source.limit or math.inf
        stats = ReadStatistics(unused_fields=self.reader.unused_fields)
        for location, row in iterate_task_rows(source):
            if len(tasks) == limit or token_budget <= 0:
                break
            if len(tasks) == MAX_TASKS:
                raise UserError(f"{source.name} has over {MAX_TASKS:,} tasks. Use a subset.")
            record = parse_task_record(self.reader, location, row)
            task = self.build_task(location, record)
            token_budget -= len(task.ids)
            if record.is_labelled_false:
                stats.add("skipped: label is false", location)
            elif len(task.ids) >= context:
                stats.add(f"skipped: the prompt fills --max-seq-len {context}", location)
            else:
                tasks.append(task)
        if not tasks:
            reasons = "; ".join(stats.format_lines()) or "Add records with a prompt and an answer"
            raise UserError(f"{source.name} has no tasks. {reasons}.")
        log_info("\n  ".join([f"{source.name}: {len(tasks):,} tasks", *stats.format_lines()]))
        return tasks


class TaskDataset(ConversationDataset):
    def __init__(self, tasks: list[Task], max_length: int) -> None:
        self.tasks, self.packed_seq_len = tasks, max_length

    def __len__(self) -> int:
        return len(self.tasks)

    def __getitem__(self, index: int) -> Any:
        return self.tasks[index]

    def exclude_examples(self, other: Any) -> "TaskDataset":
        excluded = {task.ids.tobytes() for task in other.tasks}
        tasks = [task for task in self.tasks if task.ids.tobytes() not in excluded]
        return TaskDataset(tasks, self.packed_seq_len)

    def get_preview_prompts(self) -> list[list[int]]:
        return [task.ids.tolist() for task in self.tasks[:16]]

    @property
    def digest(self) -> str:
        return compute_digest([[task.ids.tolist(), task.answer] for task in self.tasks])
