"""Helpers shared by several commands."""

import json
import math
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from gpt import GPT
from langur_gpt.cli.args import EvalArgs, GenerateArgs, GenerationArgs
from langur_gpt.data.prompt_dataset import PromptBuilder
from langur_gpt.data.readers import Columns
from langur_gpt.errors import UserError
from langur_gpt.formats.loader import open_model
from langur_gpt.formats.model_builder import build_model
from langur_gpt.formats.stored import StoredModel
from langur_gpt.inference.sampling_params import SamplingParams
from langur_gpt.runtime.device import choose_device


def load_model_from_args(options: GenerationArgs | EvalArgs) -> tuple[GPT, StoredModel]:
    device, stored = choose_device(options.device), open_model(options.model, options.base)
    is_decoding = isinstance(options, GenerationArgs) or bool(options.metric)
    allow = options.allow_modified_code
    model = build_model(stored, device, options.precision, is_decoding, allow_modified_code=allow)
    return model, stored


def create_prompt_builder(
    options: GenerateArgs | EvalArgs, stored: StoredModel, columns: Columns
) -> PromptBuilder:
    chat = (stored.supports_chat or None) if options.chat is None else options.chat
    return PromptBuilder(stored.tokenizer, columns, chat, options.system)


def get_generation_kwargs(options: GenerationArgs, target: StoredModel) -> dict[str, Any]:
    """Return the keyword arguments of `stream`, loading any draft model."""
    kwargs = {field.name: getattr(options, field.name) for field in fields(SamplingParams)}
    if options.draft:
        draft_options = replace(options, model=options.draft, base=None)
        kwargs["draft_model"], stored = load_model_from_args(draft_options)
        if not stored.shares_vocabulary(target.tokenizer):
            raise UserError(
                f"--draft {options.draft} has a different vocabulary. Use a model with the same tokenizer."
            )
    return kwargs | {"stop": options.stop or []}


def replace_non_finite(row: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity, so those become null."""
    return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()}


def print_json(result: Mapping[str, Any]) -> None:
    print(json.dumps(replace_non_finite(result)))


def format_json_line(row: dict[str, Any]) -> bytes:
    """Parquet types that JSON lacks, such as dates, become strings."""
    line = json.dumps(replace_non_finite(row), ensure_ascii=False, default=str) + "\n"
    return line.encode(errors="backslashreplace")
