"""What the `train` command prints before and after a run."""

import math
import shlex
from dataclasses import asdict
from typing import Any

from gpt import GPT
from langur_gpt.cli.common import print_json
from langur_gpt.data.collator import estimate_mean_length, sample_tokens
from langur_gpt.data.corpus import Corpus
from langur_gpt.data.mixture import MixedCorpus
from langur_gpt.formats import load_model
from langur_gpt.hardware import get_hardware
from langur_gpt.inference.text import Result
from langur_gpt.logging_utils import escape_control_characters, format_duration, log_info
from langur_gpt.nn.lora import is_adapter
from langur_gpt.planning import TrainingPlan
from langur_gpt.planning.hyperparameters import UNLIMITED_STEPS
from langur_gpt.planning.resuming import PLANNED_FIELDS
from langur_gpt.runtime import memory
from langur_gpt.runtime.device import DTYPES
from langur_gpt.runtime.distributed import get_world_size, uses_fsdp
from langur_gpt.runtime.folder import RunFolder
from langur_gpt.runtime.trainer import Summary
from options import format_flag
from training import TextDataset

MIN_BYTES_PER_TOKEN = 2.6  # below this, GPT-2's vocabulary is a poor fit for the corpus
METRIC_LABELS = {
    "preference_accuracy": "Validation preference accuracy",
    "margin": "Reward margin",
    "chosen_logprob": "Log-probability of the chosen completion",
    "val_reward": "Validation reward",
    "val_length": "Tokens per completion",
}


def get_example_text(corpus: Corpus | MixedCorpus) -> str:
    """Return a few tokens of validation text, without special tokens or partial characters."""
    special_ids = set(corpus.tokenizer.special_ids.values())
    ids = [token_id for token_id in corpus.get_example_prompts()[0] if token_id not in special_ids]
    return corpus.tokenizer.decode(ids[:8]).replace("\ufffd", "")


def log_plan(plan: TrainingPlan, model: GPT) -> None:
    config, corpus, device = plan.config, plan.corpus, plan.device
    item_count = config.max_steps * config.sequences_per_step
    epochs, token_count = corpus.count_epochs(item_count), 0
    for part, part_epochs in zip(corpus.parts, epochs, strict=True):
        unit = "examples" if part.has_conversations else "tokens"
        item_length = estimate_mean_length(part.train) if part.has_conversations else part.context
        token_count += round(part_epochs * part.items_per_epoch * item_length)
        sizes = f"{len(part.train):,} {unit} for training, {len(part.val):,} for validation"
        if len(epochs) > 1:
            sizes += f"; {part_epochs * part.items_per_epoch / item_count:.0%} of the mix"
        log_info(f"Data:     {part.name}: {sizes}")

    adapter_count = sum(p.numel() for name, p in model.named_parameters() if is_adapter(name))
    parameter_count = sum(p.numel() for p in model.parameters()) - adapter_count
    adapters = f", and {adapter_count:,} in adapters" if adapter_count else ""
    log_info(
        f"Model:    {parameter_count:,} parameters{adapters}; {config.num_layers} layers, "
        f"d_model {config.d_model}, vocabulary {config.vocab_size:,}"
    )

    batch = f"{config.tokens_per_step:,} tokens"
    if corpus.has_conversations:
        batch = f"{config.sequences_per_step} examples"
    if config.max_minutes:
        limit = "" if config.max_steps == UNLIMITED_STEPS else f" or {config.max_steps:,} steps"
        length = f"{config.max_minutes:g} minutes{limit}, at {batch} per step"
    else:
        epoch_counts = " and ".join(f"{count:,.2f}" for count in epochs)
        totals = f"{token_count:,} tokens, {epoch_counts} epochs"
        length = f"{config.max_steps:,} steps of {batch}: {totals}"
    log_info(
        f"Training: {length}; {config.optimizer}, learning rate {config.learning_rate:.2g}, "
        f"dropout {config.dropout:g}, weight decay {config.weight_decay:g}"
    )

    micro_batch = memory.choose_micro_batch(config, device, plan.precision)
    gigabytes = memory.estimate_memory(config, device, plan.precision, micro_batch) / 1e9
    ranks = f" x {get_world_size()} ({config.parallel})" if get_world_size() > 1 else ""
    log_info(f"Device:   {device}{ranks}, {plan.precision}; about {gigabytes:.1f} GB for tensors")
    if not config.max_minutes:
        seconds = memory.estimate_seconds(config, token_count, device, DTYPES[plan.precision])
        seconds *= plan.objective.estimate_slowdown(config)
        log_info(f"Time:     expect about {format_duration(seconds)}; --max-minutes sets a limit")
    has_default_tokenizer = not (plan.base or plan.options.tokenizer or plan.options.teacher)
    if plan.auto_flags:
        log_info(f"Chosen:   {format_auto_flags(plan)}")
    elif has_default_tokenizer and plan.tokenizer.state["kind"] == "gpt2":
        warn_if_poorly_compressed(corpus.parts[0])


def format_auto_flags(plan: TrainingPlan) -> str:
    """Return flags that, with the data flags, reproduce the config on any machine."""
    config, given = plan.config, {**plan.auto_flags, **plan.options.hyperparameters}
    tokenizer = plan.options.tokenizer or plan.auto_flags.get("tokenizer")
    planned = [name for name in PLANNED_FIELDS if not config.is_derived(name)]
    values = {"preset": "tiny", "tokenizer": tokenizer, "max_minutes": config.max_minutes}
    for name in [*given, *planned]:
        if name != "tokenizer":  # the config has max_passes only as max_steps
            values[name] = given[name] if name == "max_passes" else getattr(config, name)
    argv = []
    for name, value in values.items():
        if isinstance(value, bool):
            argv.append(format_flag(name if value else f"no_{name}"))
        elif value is not None:
            argv += [format_flag(name), str(value)]
    return shlex.join(argv)


def warn_if_poorly_compressed(corpus: Corpus) -> None:
    ids = sample_tokens(corpus.build_datasets(TextDataset)[0], 2**17)
    bytes_per_token = len(corpus.tokenizer.decode(ids).encode()) / len(ids)
    if bytes_per_token < MIN_BYTES_PER_TOKEN:
        log_info(
            f"Note: GPT-2's tokenizer gives {bytes_per_token:.1f} bytes per token on this data, "
            "against 4 on English. --preset auto trains a tokenizer that fits it."
        )


def get_unsharded_model(plan: TrainingPlan, model: GPT) -> GPT | None:
    """Return `model`, or under FSDP the saved model if it fits on one device."""
    if not uses_fsdp(plan.config):
        return model
    if 4 * memory.count_parameters(plan.config) > (get_hardware(plan.device).memory or math.inf):
        log_info("Skipping the samples: the unsharded model does not fit on one device.")
        return None
    return load_model(RunFolder(plan.output_directory).model, str(plan.device))[0]


def print_summary(plan: TrainingPlan, summary: Summary, samples: list[Result]) -> None:
    corpus, directory = plan.corpus, RunFolder(plan.output_directory)
    metrics: dict[str, Any] = {name: value for name, value in summary.items() if name != "history"}
    if plan.options.reward and not any(row.get("grad_norm") for row in summary["history"]):
        log_info(
            "Note: all completions in each group had the same reward, so every gradient was zero. "
            "Use easier tasks, a larger --group-size, or a reward that gives partial credit."
        )
    if plan.options.json:
        paths = {"data": corpus.name, "model": str(directory.model.resolve())}
        print_json(metrics | paths | {"samples": [asdict(sample) for sample in samples]})
        return
    utilization = f", {summary['utilization']:.0%} MFU" if "utilization" in summary else ""
    epochs = min(corpus.count_epochs(summary["steps"] * plan.config.sequences_per_step))
    fraction = f"{min(epochs, 0.99):.0%} of " if epochs < 1 else ""
    lines = [
        f"Trained on {fraction}{corpus.name} for {summary['steps']:,} steps in "
        f"{summary['seconds']:,.0f} s ({summary['tokens_per_second']:,.0f} tokens/s{utilization})."
    ]
    best_step = f"step {summary['best_step']:,}"
    if summary["val_loss"] is None:
        lines.append(f"Kept the weights of {best_step}.")
    else:
        initial_loss = summary.get("val_loss_before")
        before = "" if initial_loss is None else f" (before: {initial_loss:.4f})"
        lines.append(f"Validation loss {summary['val_loss']:.4f}{before}, at {best_step}.")
    for name, label in METRIC_LABELS.items():
        if f"{name}_before" in metrics:
            lines.append(f"{label} {metrics[name]:.3f} (before: {metrics[f'{name}_before']:.3f}).")
    for source, value in metrics.get("val_losses", metrics.get("val_rewards", {})).items():
        lines.append(f"  {value:.4f} on {source}")
    lines.append(f"Saved {directory.model}, {directory.plot} and {directory.metrics}.")
    lines += [f"\n> {sample.prompt}{sample.text}" for sample in samples]
    print(escape_control_characters("\n".join(lines)))
