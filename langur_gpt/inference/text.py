"""Generation from text prompts, with each piece of text streamed as soon as it is final."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, NamedTuple

import torch

from gpt import GPT
from kv_cache import get_context_start
from langur_gpt.errors import UserError
from langur_gpt.inference.decoding_properties import supports_kv_cache
from langur_gpt.inference.engine import decode
from langur_gpt.inference.model_runner import ModelRunner
from langur_gpt.inference.sampling_params import SamplingParams
from langur_gpt.logging_utils import log_info
from langur_gpt.nn.fused_attention import fused_attention
from langur_gpt.nn.hooks import get_hook_ids
from langur_gpt.runtime.device import get_model_device
from tokenizer import Tokenizer

Prompt = str | list[int]


class Chunk(NamedTuple):
    """One new token of sequence `row`. Its `text` may be empty, or include earlier tokens'."""

    row: int
    text: str
    id: int
    logprob: float | None
    finish: str | None  # "stop" or "length" on a sequence's last chunk


@dataclass
class Result:
    prompt: str
    text: str = ""
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] | None = None
    finish: str = "length"


class Detokenizer:
    """Buffers text while it may be part of a character, or the start of a stop string."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], stops: Sequence[str]) -> None:
        self.tokenizer, self.stops = tokenizer, stops
        # Some tokenizers decode a token differently at the start of a text, so a few earlier
        # tokens are decoded along with the new ones.
        # They must start at a character, or some tokenizers corrupt all the bytes that follow.
        suffixes = (prompt[-count:] for count in range(4, 12))
        valid_suffixes = (ids for ids in suffixes if "\ufffd" not in tokenizer.decode(ids))
        self.context_ids = next(valid_suffixes, [])
        self.buffer, self.stopped = "", False
        self.new_ids: list[int] = []

    def add(self, ids: list[int], last: bool) -> str:
        self.new_ids += ids
        text = self.tokenizer.decode(self.context_ids + self.new_ids)
        if text.endswith("\ufffd") and not last:
            return ""
        context = self.tokenizer.decode(self.context_ids)
        is_aligned = text.startswith(context) and not context.endswith("\ufffd")
        new_text = text[len(context) :] if is_aligned else self.tokenizer.decode(self.new_ids)
        text = self.buffer + new_text
        self.context_ids, self.new_ids = self.new_ids or self.context_ids, []
        if stop_indices := [text.index(stop) for stop in self.stops if stop in text]:
            self.stopped = True
            return text[: min(stop_indices)]
        starts = (n for stop in self.stops for n in range(1, len(stop)) if text.endswith(stop[:n]))
        final_length = len(text) - (0 if last else max(starts, default=0))
        self.buffer = text[final_length:]
        return text[:final_length]


def repeat_prompts(prompts: str | Sequence[Prompt], samples: int) -> list[Any]:
    if samples < 1:
        raise UserError(f"The number of samples must be 1 or more, not {samples}.")
    prompts = [prompts] if isinstance(prompts, str) else prompts
    return [prompt for prompt in prompts for _ in range(samples)]


def stream(
    model: GPT,
    tokenizer: Tokenizer,
    prompts: str | Sequence[Prompt],
    *,
    samples: int = 1,
    stop: str | Sequence[str] = (),
    draft_model: GPT | None = None,
    runner: ModelRunner | None = None,
    **settings: Any,
) -> Iterator[Chunk]:
    """Sample s of prompt p is row `p * samples + s`. `settings` are the fields of `SamplingParams`."""
    stops, stop_ids = [stop] if isinstance(stop, str) else stop, tokenizer.stop_ids
    if not all(stops):
        raise UserError("A stop string cannot be empty.")
    if draft_model and draft_model.config.vocab_size != model.config.vocab_size:
        raise UserError("The draft model has another vocabulary. Use one with the same tokenizer.")
    repeated = repeat_prompts(prompts, samples)
    encoded = [tokenizer.encode_prompt(p) if isinstance(p, str) else p for p in repeated]
    context = model.config.max_seq_len
    if too_long := [len(ids) for ids in encoded[::samples] if len(ids) > context]:
        kept_count = too_long[0] - get_context_start(too_long[0], context)
        log_info(
            f"Note: {len(too_long):,} of the prompts exceed the context of {context:,} tokens. Of the "
            f"first one's {too_long[0]:,}, the model reads only the last {kept_count:,}."
        )
    detokenizers = [Detokenizer(tokenizer, ids, stops) for ids in encoded]
    params, vocab_size = SamplingParams(**settings), tokenizer.vocab_size
    for sequence in decode(model, encoded, params, stop_ids, draft_model, runner, vocab_size):
        token, detokenizer = sequence.tokens[-1], detokenizers[sequence.index]
        text = detokenizer.add([] if token in stop_ids else [token], last=bool(sequence.finish))
        sequence.finish = "stop" if detokenizer.stopped else sequence.finish
        yield Chunk(sequence.index, text, token, sequence.logprob, sequence.finish)


def generate(
    model: GPT,
    tokenizer: Tokenizer,
    prompts: str | Sequence[Prompt],
    *,
    samples: int = 1,
    **options: Any,
) -> list[Result]:
    """Collect all of `stream`. `ids` exclude an end-of-text token, but not a stop string's."""
    repeated = repeat_prompts(prompts, samples)
    results = [Result(p if isinstance(p, str) else tokenizer.decode(p)) for p in repeated]
    stop_ids = tokenizer.stop_ids
    for result in results:
        result.logprobs = [] if options.get("logprobs") else None
    for chunk in stream(model, tokenizer, prompts, samples=samples, **options):
        result = results[chunk.row]
        result.text += chunk.text
        result.finish = chunk.finish or result.finish
        if chunk.id not in stop_ids:
            result.ids.append(chunk.id)
            if result.logprobs is not None and chunk.logprob is not None:
                result.logprobs.append(chunk.logprob)
    return results


def generate_preview(tokenizer: Tokenizer, prompt: list[int], model: GPT) -> str:
    """One line from a model in training, from `GPT.generate` and with the same seed each time."""
    count = 60 if tokenizer.state["kind"] == "char" else 20
    ids = torch.tensor([prompt], device=get_model_device(model))
    use_cache = supports_kv_cache(model) and not get_hook_ids(model.modules())
    with fused_attention(model):
        try:
            ids = model.generate(ids, count, 0.8, 50, use_cache=use_cache, seed=0)
        except (IndexError, ValueError):  # its logits are not finite, which the trainer reports
            return "  (no sample)"
    new_ids = takewhile(lambda i: i not in tokenizer.stop_ids, ids[0, len(prompt) :].tolist())
    return "  > " + " ".join(tokenizer.decode([*prompt[-16:], *new_ids]).split())
