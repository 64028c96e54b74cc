"""An adapter for lm-evaluation-harness: `lm_eval.simple_evaluate(LangurLM(MODEL), tasks=[...])`."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs

from gpt import IGNORE_INDEX
from langur_gpt.data.chat_template import ChatTemplate, get_export_template
from langur_gpt.data.collator import Batch, iterate_scoring_windows
from langur_gpt.formats.loader import DEFAULT_MODEL, load_model
from langur_gpt.inference.perplexity import score_tokens
from langur_gpt.inference.text import generate

BATCH_TOKENS = 2048
SAMPLING_KWARGS = ("top_k", "top_p", "min_p", "repetition_penalty")


@register_model("langur")
class LangurLM(LM):
    def __init__(
        self,
        model: str = DEFAULT_MODEL,
        device: str = "auto",
        precision: str = "fp32",
        context: int = 2048,
        base: str | None = None,
        allow_modified_code: bool = False,
        **_: Any,
    ) -> None:
        super().__init__()
        self.model, self.tokenizer = load_model(
            model, device or "auto", precision, base, allow_modified_code=allow_modified_code
        )
        self.context = min(context, self.model.config.max_seq_len)
        self.template = ChatTemplate(self.tokenizer)

    @property
    def tokenizer_name(self) -> str:
        return self.tokenizer.fingerprint[:16]

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return get_export_template(self.tokenizer) if chat_template else None

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """Without `add_generation_prompt`, the last message is a prefix of the completion."""
        if add_generation_prompt:
            return self.template.render(chat_history, add_generation_prompt=True)
        return (
            self.template.render(chat_history[:-1], add_generation_prompt=True)
            + chat_history[-1]["content"]
        )

    def encode_text(self, text: str) -> list[int]:
        """The harness passes rendered conversations as text, so detect their special tokens."""
        is_chat = self.template.special_token_pattern.search(text)
        return (
            self.template.encode_rendered(text) if is_chat else self.tokenizer.encode_prompt(text)
        )

    def encode_pair(self, prompt: str, completion: str) -> tuple[list[int], int]:
        """Return all ids and the completion's length, including the prompt's trailing spaces."""
        prompt_ids = self.encode_text(prompt.rstrip())
        ids = self.encode_text(prompt + completion)
        if not prompt.strip():
            ids = prompt_ids + self.tokenizer.encode(prompt + completion)
        completion_length = max(0, len(ids) - len(prompt_ids))
        if completion_length > self.context:
            raise ValueError(f"{completion_length} target tokens exceed context={self.context}.")
        return ids[-self.context - 1 :], completion_length

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        pairs = [self.encode_pair(*request.args) for request in requests]
        pending = sorted(range(len(pairs)), key=lambda i: -len(pairs[i][0]))  # minimizes padding
        results = [(0.0, True)] * len(pairs)
        while pending:
            max_length = len(pairs[pending[0]][0])
            indices = pending[: max(1, BATCH_TOKENS // max_length)]
            del pending[: len(indices)]
            ids = torch.zeros(len(indices), max_length, dtype=torch.long)
            targets = torch.full_like(ids, IGNORE_INDEX)
            for row, (tokens, length) in enumerate(pairs[i] for i in indices):
                ids[row, : len(tokens)] = torch.tensor(tokens)
                completion = slice(len(tokens) - length, len(tokens))
                targets[row, completion] = ids[row, completion]
            batch, lengths = Batch(ids[:, :-1], targets[:, 1:]), [pairs[i][1] for i in indices]
            logprobs, is_greedy = score_tokens(self.model, batch, greedy=True)
            rows = zip(indices, logprobs.split(lengths), is_greedy.split(lengths), strict=True)
            for index, row_logprobs, row_is_greedy in rows:
                results[index] = row_logprobs.sum().item(), bool(row_is_greedy.all())
        return results

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        results, batch_size = [], max(1, BATCH_TOKENS // self.context)
        for request in requests:
            tokens = np.array([self.tokenizer.start_id, *self.tokenizer.encode(request.args[0])])
            batches = iterate_scoring_windows(tokens, self.context, self.context, batch_size)
            logprobs = (score_tokens(self.model, batch)[0].sum().item() for batch in batches)
            results.append(sum(logprobs) if len(tokens) > 1 else 0.0)
        return results

    def generate_until(self, requests: list[Any]) -> list[str]:
        results, indices_by_kwargs = [""] * len(requests), defaultdict(list)
        for index, request in enumerate(requests):
            indices_by_kwargs[repr(request.args[1])].append(index)
        for indices in indices_by_kwargs.values():  # requests with equal kwargs are batched
            kwargs = normalize_gen_kwargs(requests[indices[0]].args[1])
            completions = generate(
                self.model,
                self.tokenizer,
                [self.encode_text(requests[index].args[0]) for index in indices],
                stop=[stop for stop in kwargs["until"] if stop],
                max_new_tokens=kwargs["max_gen_toks"],
                temperature=kwargs.get("temperature", 1.0) if kwargs["do_sample"] else 0.0,
                **{name: kwargs[name] for name in SAMPLING_KWARGS if kwargs.get(name) is not None},
            )
            for index, completion in zip(indices, completions, strict=True):
                results[index] = completion.text
        return results
