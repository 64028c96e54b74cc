"""Attention weights, token losses and per-layer predictions for one prompt."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gpt import GPT, evaluation_mode
from langur_gpt.errors import UserError
from langur_gpt.logging_utils import log_info
from langur_gpt.runtime.device import get_model_device
from tokenizer import Tokenizer

MAX_PROMPT_TOKENS = 256  # the attention weights are quadratic in the prompt length


@dataclass
class Trace:
    ids: list[int]
    tokens: list[str]
    attention: Tensor  # (layers, heads, T, T): the weight of query i on key j
    surprise: list[float | None]  # negative log-likelihood in nats; None for the first token
    next_tokens: list[tuple[str, float]]  # the top-k next tokens and their probabilities
    by_layer: list[list[tuple[str, float]]]  # [layer][position]: the logit lens's top prediction


def get_token_labels(tokenizer: Tokenizer, ids: list[int]) -> list[str]:
    """Decode each token. The tokens of a split character are labelled "X 1/3", "X 2/3", ..."""
    labels: list[str] = []
    for end in range(1, len(ids) + 1):
        text, count = tokenizer.decode(ids[len(labels) : end]), end - len(labels)
        if not text.endswith("\ufffd") or end == len(ids):
            labels += [text] if count == 1 else [f"{text} {i + 1}/{count}" for i in range(count)]
    return labels


def decode_predictions(tokenizer: Tokenizer, probs: Tensor, ids: Tensor) -> list[tuple[str, float]]:
    return [(tokenizer.decode([i]), p) for i, p in zip(ids.tolist(), probs.tolist(), strict=True)]


class AttentionRecorder(TorchFunctionMode):
    """Records attention weights from SDPA and matmul calls, so custom attention is covered too."""

    def __init__(self, length: int) -> None:
        self.length = length
        self.weights: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, T = kwargs or {}, self.length
        if func is F.scaled_dot_product_attention:  # with one-hot values, it returns its weights
            q, k, v, *other_args = args
            one_hot = torch.eye(v.shape[-2]).to(v).expand(*v.shape[:-1], -1)
            self.weights = func(q, k, one_hot, *other_args, **kwargs)
        elif getattr(func, "__name__", "") in ("matmul", "bmm", "einsum"):
            left = next((arg for arg in args if isinstance(arg, Tensor)), torch.empty(0))
            # With one token, a group's heads may be folded into the query dimension.
            if left.shape[-2:] == (T, T) or (T == 1 and left.shape[-1:] == (1,)):
                self.weights = left
        return func(*args, **kwargs)

    def pop_weights(self, head_count: int) -> Tensor:
        weights, self.weights, T = self.weights, None, self.length
        if weights is None:
            log_info("An attention layer computes no pairwise weights, so its plot is blank.")
            return torch.zeros(head_count, T, T)
        return weights[..., -T:].reshape(-1, T, T).float().cpu()


def substitute_hidden_state(hidden_state: Tensor, _block: Any, _inputs: Any, output: Any) -> Any:
    hidden_state = hidden_state.clone()  # later layers may modify it in place
    return hidden_state if isinstance(output, Tensor) else (hidden_state, *output[1:])


def iterate_lens_logits(
    model: GPT, input_ids: Tensor, hidden_states: list[Tensor], logits: Tensor
) -> Iterator[Tensor]:
    """The logit lens: yield, for each block, the logits that result from its output."""
    final_norm = getattr(model, "final_norm", None) or torch.nn.Identity()
    is_head_sufficient = torch.equal(model.logits(final_norm(hidden_states[-1])), logits)
    for hidden_state in hidden_states[:-1]:
        if is_head_sufficient:
            yield model.logits(final_norm(hidden_state))
        else:  # a subclass or hook adds steps after the blocks, which only a forward pass includes
            hook = partial(substitute_hidden_state, hidden_state)
            with model.blocks[-1].register_forward_hook(hook):
                lens_logits = model(input_ids)[0]
            yield lens_logits
    yield logits


@torch.no_grad()
def trace(model: GPT, tokenizer: Tokenizer, prompt: str, top: int = 10) -> Trace:
    """Run `model` on `prompt`. `top` is the number of next-token candidates to return."""
    ids, limit = tokenizer.encode_prompt(prompt), min(MAX_PROMPT_TOKENS, model.config.max_seq_len)
    if len(ids) > limit:
        raise UserError(f"The prompt has {len(ids)} tokens, but the limit is {limit}. Shorten it.")
    input_ids = torch.tensor([ids], device=get_model_device(model))
    recorder = AttentionRecorder(len(ids))
    attention, hidden_states, by_layer = [], [], []

    def record_block(_block: Any, _inputs: Any, output: Any) -> None:
        attention.append(recorder.pop_weights(model.config.num_heads))
        hidden_states.append((output if isinstance(output, Tensor) else output[0]).clone())

    with evaluation_mode(model):
        with ExitStack() as hooks, recorder:
            for block in set(model.blocks):  # a shared block needs only one hook
                hooks.enter_context(block.register_forward_hook(record_block))
            logits = model(input_ids)[0]
        for lens_logits in iterate_lens_logits(model, input_ids, hidden_states, logits):
            probs = lens_logits[0].float().softmax(dim=-1).cpu()  # (T, V)
            by_layer.append(decode_predictions(tokenizer, *probs.max(dim=-1)))
    losses = F.cross_entropy(logits[0, :-1].float(), input_ids[0, 1:], reduction="none").tolist()
    next_tokens = decode_predictions(tokenizer, *probs[-1].topk(min(top, probs.shape[1])))
    tokens = get_token_labels(tokenizer, ids)
    return Trace(ids, tokens, torch.stack(attention), [None, *losses], next_tokens, by_layer)
