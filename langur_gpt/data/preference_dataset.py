"""Preference pairs, a chosen and a rejected completion, in TRL, ShareGPT or Alpaca format."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpt import IGNORE_INDEX
from langur_gpt.data import chat_formats
from langur_gpt.data.chat_formats import Conversation, FieldReader, Message, RecordReader
from langur_gpt.data.collator import MAX_PACKED_TOKENS, Batch, pad_items
from langur_gpt.data.loss_mask import get_common_prefix_length
from langur_gpt.errors import UserError

PAIR_COLUMNS = ("chosen", "rejected")
MIN_IMPLICIT_PROMPT_LENGTH = 16  # characters in the common prefix of two plain texts


class PreferencePair(NamedTuple):
    ids: np.ndarray  # (T, 2): prompt + chosen, and prompt + rejected
    targets: np.ndarray

    @property
    def key(self) -> bytes:
        return hashlib.sha256(self.ids.tobytes() + self.targets.tobytes()).digest()


def collate_pairs(pairs: Sequence[PreferencePair], row_count: int = 4) -> list[Batch]:
    """Group `pairs` in order into (pairs, 2, T) batches of about `row_count` packed rows."""
    groups: list[list[PreferencePair]] = []
    group_tokens = 0
    for pair in pairs:
        token_count = len(pair.ids) + int((pair.targets[:, 1] != IGNORE_INDEX).sum())
        if not groups or group_tokens + token_count > MAX_PACKED_TOKENS * row_count:
            groups.append([])
            group_tokens = 0
        groups[-1].append(pair)
        group_tokens += token_count
    batches = (pad_items([*group]) for group in groups)
    return [Batch(batch.ids.mT, batch.targets.mT, weight=len(batch.ids)) for batch in batches]


def read_pair_column(
    reader: RecordReader, location: str, row: dict[str, Any], name: str
) -> list[Message]:
    """The column `name` holds a string, a message or a list of messages."""
    if name not in row:
        raise UserError(f"{location} has no {name!r}. Add it, or remove the record.")
    value = chat_formats.normalize_cell(row[name])
    fields = FieldReader(location, {name: [value] if isinstance(value, dict) else value})
    if chat_formats.is_message_list(fields.remaining[name]):
        return reader.read_messages(fields, name)
    return [chat_formats.create_message("assistant", fields.pop_text(name))]


def read_pair(
    reader: RecordReader, location: str, row: dict[str, Any]
) -> list[Conversation] | list[str]:
    """Return two conversations with a masked prompt, or two texts if the row has no prompt."""
    pair = [read_pair_column(reader, location, row, name) for name in PAIR_COLUMNS]
    prompt_keys = row.keys() & chat_formats.PROMPT_OR_MESSAGE_COLUMNS
    completion_keys = row.keys() & chat_formats.COMPLETION_COLUMNS
    cells = {k: v for k, v in row.items() if k not in (*PAIR_COLUMNS, *completion_keys)}
    reader.unused_fields |= completion_keys
    if all(messages[0]["role"] != "assistant" for messages in pair):  # both include the prompt
        prompt_length = get_common_prefix_length(pair[0][:-1], pair[1][:-1])
        if not prompt_length:
            raise UserError(f"{location}: 'chosen' and 'rejected' must start with the same prompt.")
        cells = {name: value for name, value in cells.items() if name not in prompt_keys}
        cells["messages"] = pair[0][:prompt_length]
        pair = [messages[prompt_length:] for messages in pair]
    elif not (reader.explicit_columns or prompt_keys):
        texts = [messages[0]["content"] for messages in pair]
        candidates = [name for name, value in cells.items() if isinstance(value, str) and value]
        if candidates and get_common_prefix_length(*texts) < MIN_IMPLICIT_PROMPT_LENGTH:
            names = ", ".join(candidates)
            raise UserError(f"{location} has no prompt. Pass --prompt-column with one of: {names}.")
        reader.unused_fields |= cells.keys()
        return texts
    prompt = reader.read_conversation(location, cells, require_completion=False)
    while prompt and prompt[-1]["role"] == "assistant" and not chat_formats.is_scored(prompt[-1]):
        prompt.pop()
    masked_prompt = chat_formats.mask_completions(prompt)
    return [prompt.with_messages(masked_prompt + messages) for messages in pair]
