"""Parse OpenAI, ShareGPT, Alpaca and prompt-completion records into one conversation format."""

import json
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from langur_gpt.data.readers import Columns, get_text_field, normalize_column_name
from langur_gpt.errors import UserError

Message = dict[str, Any]  # role and content; optionally weight, reasoning_content, tool_calls

MESSAGE_COLUMNS = ("messages", "conversations", "conversation")
COMPLETION_COLUMNS = ("output", "response", "completion", "answer")
PROMPT_COLUMNS = ("instruction", "prompt", "question", "query", "input")
PROMPT_OR_MESSAGE_COLUMNS = {*MESSAGE_COLUMNS, *PROMPT_COLUMNS}  # every format has one of these
ROLE_ALIASES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "function_call"),
    "tool": ("tool", "function", "observation", "function_response", "ipython"),
}
BOOLEANS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


class Conversation(list[Message]):
    """Messages, and the tools that the assistant may call. A `weight` of 0 masks a message."""

    def __init__(self, messages: Iterable[Message] = (), tools: list[Any] | None = None) -> None:
        super().__init__(messages)
        self.tools = tools

    def with_messages(self, messages: Iterable[Message]) -> "Conversation":
        return Conversation(messages, self.tools)


def create_message(role: str, content: Any) -> Message:
    return {"role": role, "content": content}


def is_scored(message: Message) -> bool:
    has_content = bool(message["content"].strip() or message.get("tool_calls"))
    return message["role"] == "assistant" and has_content and message.get("weight") != 0


def mask_completions(messages: list[Message]) -> list[Message]:
    return [m | {"weight": 0} if m["role"] == "assistant" else m for m in messages]


def wrap_functions(items: list[Any]) -> list[Any]:
    """Convert bare function definitions or calls to OpenAI's tool format."""
    return [i if "function" in i else {"type": "function", "function": i} for i in items]


def is_message_list(value: Any) -> bool:
    return isinstance(value, list) and any(
        isinstance(item, dict) and item.keys() & {"role", "from"} for item in value
    )


def is_conversation(row: dict[str, Any], columns: Columns) -> bool:
    if columns.prompt or columns.answer or columns.messages:
        return True
    has_pair = bool(row.keys() & PROMPT_COLUMNS and row.keys() & COMPLETION_COLUMNS)
    if "text" in row:  # a question column next to a text column is usually metadata
        is_example = has_pair and bool(row.keys() & {"instruction", "prompt"})
        return is_example or bool(row.keys() & {"messages", "conversations"})
    return has_pair or bool(row.keys() & {*MESSAGE_COLUMNS, "instruction"})


def drop_nulls(value: Any) -> Any:
    """Parquet fills in null for every key that another object in the same column has."""
    if isinstance(value, dict):
        return {key: drop_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [drop_nulls(item) for item in value if item is not None]
    return value


def normalize_cell(value: Any) -> Any:
    """Decode a JSON message list, unwrap a list of one string, and convert NaN to None."""
    if isinstance(value, str) and re.match(r'\[\s*\{\s*"(role|from|content|value)"', value):
        with suppress(ValueError):
            return json.loads(value)
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str):
        return value[0]
    return None if isinstance(value, float) and math.isnan(value) else value


def get_part_text(location: str, part: Any) -> str:
    part = part if isinstance(part, dict) else {"text": part}
    if part.get("type", "text") not in ("text", "input_text", "output_text"):
        raise UserError(f"{location}: content type {part['type']!r} is not text. Remove that part.")
    return get_text_field(location, part, "text")


@dataclass
class FieldReader:
    """The fields of a record or message. Reading removes a field, so the unused ones remain."""

    location: str
    remaining: dict[str, Any]

    def find_key(self, *names: str) -> str | None:
        """Return the first of `names` with a value, or else the first that is present."""
        present = [name for name in names if name in self.remaining]
        non_empty = [name for name in present if self.remaining[name] not in (None, "")]
        return next(iter(non_empty or present), None)

    def pop_text(self, name: str | None) -> str:
        value = self.remaining.pop(name, None) if name else None
        if isinstance(value, list):
            return "".join(get_part_text(self.location, part) for part in drop_nulls(value))
        if isinstance(value, int | float):
            return getattr(value, "literal", None) or json.dumps(value)
        return get_text_field(self.location, {name or "": value}, name or "")

    def pop_list(self, name: str | None) -> list[Any]:
        """A string is parsed as JSON, which is how a CSV cell stores a list."""
        value = (self.remaining.pop(name, None) if name else None) or []
        try:
            value = json.loads(value) if isinstance(value, str) else value
        except ValueError as error:
            raise UserError(f"{self.location}: {name!r} must be a JSON list.") from error
        return drop_nulls(value if isinstance(value, list) else [value])

    def get_unused_keys(self) -> set[str]:
        return {name for name, value in self.remaining.items() if value not in (None, "", [])}


class RecordReader:
    """Parses records into conversations, and collects the names of unused fields."""

    def __init__(self, columns: Columns) -> None:
        self.explicit_columns = {role: name for role, name in asdict(columns).items() if name}
        self.unused_fields: set[str] = set()
        self.has_zero_label = False

    def parse_label(self, row: dict[str, Any]) -> bool | None:
        """Return whether the completion is desirable, or None without a boolean label."""
        if "label" in self.explicit_columns.values():
            return None
        return BOOLEANS.get(str(row.get("label", row.get("kto_tag"))).strip().lower())

    def is_labelled_false(self, location: str, row: dict[str, Any]) -> bool:
        """Call after `read_conversation`, which records a non-boolean label as unused."""
        is_false = self.parse_label(row) is False
        self.has_zero_label |= is_false and str(row.get("label")).startswith("0")
        if self.has_zero_label and "label" in self.unused_fields:
            raise UserError(
                f"{location}: label=0 excludes a record, but 'label' holds classes. Rename it."
            )
        return is_false

    def read_conversation(
        self, location: str, row: dict[str, Any], require_completion: bool = True
    ) -> Conversation:
        explicit, row_keys = self.explicit_columns, ", ".join(map(repr, row))
        if missing := [name for name in explicit.values() if name not in row]:
            raise UserError(f"{location} has no {missing[0]!r}, only {row_keys}. Check the name.")
        # Key each explicit column by its flag, so that its original name has no second meaning.
        cells = {name: value for name, value in row.items() if name not in explicit.values()}
        cells |= {f"--{role}-column": row[name] for role, name in explicit.items()}
        record = FieldReader(location, {name: normalize_cell(cell) for name, cell in cells.items()})
        if "prompt" in explicit:
            messages_key = record.find_key("--messages-column")
            prompt_key = record.find_key("--prompt-column")
        else:
            messages_key = record.find_key("--messages-column", *MESSAGE_COLUMNS)
            prompt_key = record.find_key(*PROMPT_COLUMNS)
        completion_keys = ["--answer-column"] if "answer" in explicit else COMPLETION_COLUMNS
        completion_key = record.find_key(*completion_keys)
        if messages_key and (record.remaining[messages_key] or not prompt_key):
            messages = self.read_messages(record, messages_key)
        elif prompt_key and (completion_key or not require_completion):
            messages = self.read_history(record) + self.read_prompt(record, prompt_key)
            messages += self.read_completion(record, completion_key)
        else:
            raise UserError(
                f"{location} has {row_keys or 'no fields'}. Expected messages, conversations, "
                "instruction with output, prompt with completion, or question with answer. "
                "For other columns, pass --prompt-column and --answer-column."
            )
        if not (messages and messages[0]["role"] == "system"):
            system = record.pop_text(record.find_key("--system-column", "system", "system_prompt"))
            if system.strip():
                messages.insert(0, create_message("system", system))
        tools = wrap_functions(record.pop_list("tools") + record.pop_list("functions"))
        label_keys = set() if self.parse_label(row) is None else {"label", "kto_tag"}
        self.unused_fields |= record.get_unused_keys() - label_keys
        return Conversation(messages, tools or None)

    def read_prompt(self, record: FieldReader, name: str) -> list[Message]:
        if is_message_list(record.remaining[name]):
            return mask_completions(self.read_messages(record, name))
        parts = [record.pop_text(key) for key in (name, "input", "context")]
        return [create_message("user", "\n\n".join(part for part in parts if part.strip()))]

    def read_completion(self, record: FieldReader, name: str | None) -> list[Message]:
        value = record.remaining[name] if name else None
        if isinstance(value, list) and value and isinstance(value[0], str):
            raise UserError(f"{record.location} has several completions. Use one record for each.")
        if is_message_list(value):
            return self.read_messages(record, name)
        return [create_message("assistant", record.pop_text(name))]

    def read_history(self, record: FieldReader) -> list[Message]:
        """Alpaca's `history` is a list of [prompt, completion] pairs."""
        messages = []
        for item in record.pop_list("history"):
            if isinstance(item, list) and len(item) == 2:
                messages += [create_message("user", item[0]), create_message("assistant", item[1])]
            else:
                messages.append(item)
        return self.read_messages(FieldReader(record.location, {"history": messages}), "history")

    def read_messages(self, record: FieldReader, name: str | None) -> list[Message]:
        """Parse the list of messages in the field `name`."""
        messages = []
        for item in record.pop_list(name):
            entries = item.items() if isinstance(item, dict) else ()
            fields = FieldReader(record.location, {normalize_column_name(k): v for k, v in entries})
            if not fields.find_key("role", "from"):
                raise UserError(
                    f'{record.location}: each item of {name} needs "role" and "content".'
                )
            messages.append(parse_message(fields))
            self.unused_fields |= {f"{name}.{key}" for key in fields.get_unused_keys()}
        return messages


def parse_message(fields: FieldReader) -> Message:
    alias = normalize_column_name(fields.pop_text(fields.find_key("role", "from")))
    role = next((role for role, aliases in ROLE_ALIASES.items() if alias in aliases), None)
    if role is None:
        roles = ", ".join(ROLE_ALIASES)
        raise UserError(f"{fields.location}: unknown role {alias!r}. Use one of {roles}.")
    content_key = fields.find_key("content", "value", "text")
    calls = fields.pop_list("tool_calls")
    calls += fields.pop_list(content_key if alias == "function_call" else "function_call")
    message = create_message(role, fields.pop_text(content_key))
    if calls:
        message["tool_calls"] = wrap_functions(calls)
    if reasoning := fields.pop_text(fields.find_key("reasoning_content", "thinking", "reasoning")):
        message["reasoning_content"] = reasoning
    for key in ("tool_call_id", "name"):
        if role == "tool" and key in fields.remaining:
            message[key] = fields.pop_text(key)
    weight = fields.pop_text(fields.find_key("weight", "train", "training")).lower() or "1"
    if weight not in BOOLEANS:
        raise UserError(f"{fields.location}: weight must be 0 or 1, not {weight}.")
    return message if BOOLEANS[weight] else message | {"weight": 0}
