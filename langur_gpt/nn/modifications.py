"""The modification check: whether two versions of the model code compute the same logits.

A checkpoint stores a `Probe`, the logits of a fixed input under synthetic weights. A comment, a
print or a refactoring leaves it unchanged.
"""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import NotRequired, TypedDict

import torch
from torch import Tensor

from gpt import GPT
from gptconfig import GPTConfig
from langur_gpt.logging_utils import log_info
from langur_gpt.nn.hooks import suspend_hooks
from langur_gpt.nn.reference import compute_reference_logits
from langur_gpt.nn.synthetic import (
    count_probe_tokens,
    create_probe_ids,
    create_synthetic_weights,
    get_noise,
    run_on_synthetic_weights,
    use_exact_fp32,
)

TOLERANCE = 3e-4  # of the logits' root mean square; fp32 rounding is about 1e-5
# Saving and exporting can afford a long probe, which finds edits that affect only distant tokens.
# Loading compares a prefix of it.
FULL_PROBE_FLOPS, QUICK_PROBE_FLOPS = 3e11, 1e10
MIN_LENGTH, MAX_LENGTH = 32, 1024
MAX_LENGTH_WITH_EXPERTS = 64
PROJECTION_COUNT = 2  # numbers stored for each position
UNVERIFIED_TOKENIZER = "modified"  # stored instead of a digest


class Probe(TypedDict):
    """Without `logits` or `unverified`, it describes the unmodified code."""

    logits: NotRequired[list[list[list[float]]]]  # (rows, length, PROJECTION_COUNT)
    is_modified: NotRequired[bool]  # whether they differ from the reference's
    tokenizer: NotRequired[str]  # a digest of the ids of a fixed text
    unverified: NotRequired[str]  # describes a modification for which there are no logits
    hook: NotRequired[str]  # the same for a hook, which prevents only export


def get_probe_input(config: GPTConfig, flops: float) -> Tensor:
    token_count = count_probe_tokens(flops, config.d_model, config.num_layers, config.vocab_size)
    length = min(max(MIN_LENGTH, token_count), MAX_LENGTH, config.max_seq_len)
    if config.num_experts:  # rounding can flip a token's expert, so one of two rows must match
        return create_probe_ids(config.vocab_size, 2, min(length, MAX_LENGTH_WITH_EXPERTS))
    return create_probe_ids(config.vocab_size, 1, length)


def project_logits(logits: Tensor) -> Tensor:
    """Random projections, each of which depends on every token's logit."""
    vocab_size, noise = logits.shape[-1], torch.from_numpy(get_noise())
    indices = torch.arange(vocab_size * PROJECTION_COUNT).view(vocab_size, -1) % len(noise)
    return logits.float() @ noise[indices] / vocab_size**0.5


def run_probe(model: GPT, ids: Tensor) -> Tensor:
    return run_on_synthetic_weights(model, lambda model: project_logits(model(ids)[0]))


def compute_probe(model: GPT, flops: float = FULL_PROBE_FLOPS) -> Probe:
    try:
        logits = run_probe(model, get_probe_input(model.config, flops))
        return Probe(logits=logits.tolist(), is_modified=not is_unmodified(model))
    except Exception as error:  # such as GPU-only code, whose weights must still be saved
        return Probe(unverified=f"its probe raised {type(error).__name__} on the CPU")


def compute_loss_probe(model: GPT, loss: Callable[..., Tensor]) -> float | None:
    """`loss` in training mode on a fixed input, or None if it cannot run on one."""
    ids = create_probe_ids(model.config.vocab_size, 2, min(8, model.config.max_seq_len))
    with suppress(Exception), suspend_hooks(model):
        return run_on_synthetic_weights(model, lambda m: loss(m.train(), ids, ids.flip(0)).item())
    return None


def matches_probe(model: GPT, probe: Probe, flops: float = QUICK_PROBE_FLOPS) -> bool:
    """Whether `model` computes the logits of `probe`, or the reference's if `probe` has none."""
    ids = get_probe_input(model.config, flops)
    if "logits" in probe:
        expected = torch.tensor(probe["logits"])
        length = min(ids.shape[1], expected.shape[1])
        ids = create_probe_ids(model.config.vocab_size, len(expected), length)
    else:
        try:
            with use_exact_fp32():
                weights = create_synthetic_weights(model)
                expected = project_logits(compute_reference_logits(model.config, weights, ids))
        except (KeyError, RuntimeError):  # the model's parameters have other names or shapes
            return False
    try:
        actual = run_probe(model, ids)
    except Exception:  # then it differs from any code that has a probe
        return False
    if has_matching_row(actual, expected[:, : ids.shape[1]]):
        return True
    # Modified code may make a token's logits depend on the sequence length.
    is_prefix = ids.shape[1] < expected.shape[1] and flops < FULL_PROBE_FLOPS
    return is_prefix and matches_probe(model, probe, FULL_PROBE_FLOPS)


def has_matching_row(actual: Tensor, expected: Tensor) -> bool:
    tolerance = TOLERANCE * expected.nan_to_num(0, 0, 0).square().mean().sqrt().item()
    is_close = actual.isclose(expected, rtol=0, atol=tolerance, equal_nan=True)
    return bool(is_close.flatten(1).all(dim=1).any())


def is_unmodified(model: GPT, flops: float = QUICK_PROBE_FLOPS) -> bool:
    return matches_probe(model, Probe(), flops)


def is_compatible(model: GPT, probe: Probe, flops: float = QUICK_PROBE_FLOPS) -> bool:
    """Whether `model` can be the one that `probe` was recorded from."""
    if "unverified" in probe:
        is_modified = not is_unmodified(model, FULL_PROBE_FLOPS)
        if is_modified:
            log_info(
                f"Note: the checkpoint was saved with modified code ({probe['unverified']}), and "
                "has no probe. Check that the current code has the same modification."
            )
        return is_modified
    with suspend_hooks(model) if "hook" in probe else nullcontext():
        return matches_probe(model, probe, flops)
