"""Default hyperparameters, and those derived from the corpus size.

`overrides` are the `GPTConfig` fields that the user gave. `settings` are those merged with the
defaults of the preset or the base model: the keyword arguments of `GPTConfig`.
"""

import math
from typing import Any

import numpy as np
import torch

from gptconfig import GPTConfig, get_field_names
from langur_gpt.data.corpus import MAX_VALIDATION_ITEMS, Corpus
from langur_gpt.data.mixture import MixedCorpus
from langur_gpt.errors import UserError
from langur_gpt.planning.device_defaults import get_device_defaults
from langur_gpt.runtime.memory import count_training_flops
from options import format_flag

LENGTH_FIELDS = {"max_steps", "max_minutes", "max_passes"}
UNLIMITED_STEPS = 10**9
MIN_STEPS = 10  # a default epoch cap never shortens a run below this
PRESET_MAX_EPOCHS = {"tiny": 5, "small": 15, "medium": 15, "classic": 120}

MAX_UNREGULARIZED_EPOCHS = 1.5
MEMORIZATION_STEPS = 500  # a shorter run cannot memorize its corpus, however small
MAX_DECAY_PER_STEP = 0.016  # above this fraction, the weights also lose what generalizes
MIN_SUBWORD_VOCAB_SIZE = 1000  # a smaller vocabulary is mostly single characters


def get_finetuning_settings(
    base: GPTConfig, overrides: dict[str, Any], has_conversations: bool, device: torch.device
) -> dict[str, Any]:
    """Return the base's architecture, with a short schedule and a low learning rate."""
    architecture = {name: getattr(base, name) for name in get_field_names("model")}
    overrides = dict(overrides)
    if overrides.get("counted_start"):
        raise UserError("--counted-start would overwrite the embedding of --init. Omit it.")
    # --max-seq-len sets the training sequence length. It never shrinks the model's context.
    if max_seq_len := overrides.pop("max_seq_len", None):
        overrides.setdefault("train_seq_len", max_seq_len)
        if base.positions == "rope":
            architecture["max_seq_len"] = max(max_seq_len, base.max_seq_len)
    for name, value in architecture.items():
        if overrides.get(name, value) != value:
            raise UserError(f"The --init model has {name}={value}. Leave out {format_flag(name)}.")
    defaults = get_device_defaults(device)
    seq_len = overrides.get("train_seq_len", min(base.max_seq_len, defaults.finetuning_seq_len))
    text_batch_size = max(1, defaults.finetuning_tokens_per_step // seq_len)
    settings = {
        "recipe": "plain",
        "train_seq_len": seq_len,
        "batch_size": 8 if has_conversations else text_batch_size,
        "grad_accum_steps": 1,
        "max_steps": defaults.finetuning_max_steps,
        "learning_rate": 5e-4 if overrides.get("lora_rank") else 3e-5 * 768 / base.d_model,
        "weight_decay": 0.0,  # it would decay towards zero, not towards the base weights
        "dropout": 0.0,
    }
    return settings | architecture | overrides


def resolve_max_steps(
    config: GPTConfig,
    overrides: dict[str, Any],
    item_count: int,
    default_max_epochs: float,
    is_finetuning: bool,
) -> int:
    """Convert the epoch limit to steps, for a corpus of `item_count` sequences."""
    steps_per_epoch = item_count / config.sequences_per_step
    if "max_passes" in overrides:
        steps = math.ceil(overrides["max_passes"] * steps_per_epoch)
        return min(steps, overrides.get("max_steps", steps))
    if "max_steps" in overrides:
        return config.max_steps
    if config.max_minutes:
        return UNLIMITED_STEPS
    steps = min(config.max_steps, max(math.ceil(default_max_epochs * steps_per_epoch), MIN_STEPS))
    # A fine-tune trains on all of its data at least once.
    return max(steps, math.ceil(steps_per_epoch)) if is_finetuning else steps


def estimate_required_tokens(
    config: GPTConfig, overrides: dict[str, Any], device: torch.device
) -> int | None:
    """Return the corpus size at which no token repeats, or None if the length is in epochs."""
    if "max_passes" in overrides:
        return None
    token_count = config.max_steps * config.tokens_per_step
    if config.max_minutes and "max_steps" not in overrides:
        # The factor of 5 is a margin for faster hardware.
        flops = 5 * config.max_minutes * get_device_defaults(device).flops_per_minute
        token_count = round(flops / count_training_flops(config))
    return token_count + 2 * MAX_VALIDATION_ITEMS * config.train_seq_len


def compute_mean_epochs(corpus: Corpus | MixedCorpus, item_count: int) -> float:
    """Return the geometric mean of the sources' epochs, weighted by the items drawn from each."""
    epochs = corpus.count_epochs(item_count)
    weights = np.multiply(epochs, [part.items_per_epoch for part in corpus.parts])
    return math.exp(np.average(np.log(epochs), weights=weights))


def derive_regularization(config: GPTConfig, steps: int, epochs: float) -> dict[str, Any]:
    """Return the regularization for pretraining. docs/benchmarks.md has the measurements.

    One epoch cannot overfit, so regularization would only slow it down. Each doubling of the
    epochs needs about the same additional amount.
    """
    if config.recipe == "plain":
        return {"dropout": 0.0 if epochs <= 3 else 0.1 if epochs <= 8 else 0.2}
    doublings = max(0.0, math.log2(epochs / MAX_UNREGULARIZED_EPOCHS))
    doublings *= min(1, steps / MEMORIZATION_STEPS)
    has_subwords = config.vocab_size >= MIN_SUBWORD_VOCAB_SIZE
    # Weights decay by `learning_rate * weight_decay` per step. An example's update should have
    # decayed before the example recurs, so the decay is specified per epoch.
    decay_per_epoch = min(doublings, 2.5)
    decay_per_step = min(decay_per_epoch * epochs / steps, MAX_DECAY_PER_STEP)
    settings = {
        "weight_decay": max(0.1, decay_per_step / config.learning_rate),
        # Character models memorize more slowly, and lose more to dropout.
        "dropout": min(0.03 * (doublings if has_subwords else max(0, doublings - 2)), 0.2),
        # Replacing a subword leaves a readable sentence. Replacing a character corrupts a word.
        "token_noise": min(0.06 * doublings, 0.2) if has_subwords else 0.0,
        # In one epoch the learning rate should decay to about 0. In many, that overfits, so it
        # stays higher and a moving average of the weights removes the noise.
        "min_lr_ratio": min(0.02 + 0.05 * doublings, 0.2),
        "average": 0.1 if doublings > 0 else 0.0,
    }
    # PMI initialization takes a second or two, which a short run does not amortize and a long
    # run does not need. In a small corpus, the co-occurrence counts are mostly noise.
    token_count = steps * config.tokens_per_step
    pmi_helps = 2e5 <= token_count <= 5e7 and token_count / epochs >= 5e5 and epochs < 3
    rounded = {name: float(f"{value:.2g}") for name, value in settings.items()}
    return rounded | {"counted_start": has_subwords and pmi_helps and config.d_model <= 512}
