"""Choosing the training objective from the flags and the data, and that objective's defaults."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from gptconfig import GPTConfig
from langur_gpt.data.collator import estimate_mean_length, sample_items
from langur_gpt.data.corpus import Corpus
from langur_gpt.data.mixture import MixedCorpus
from langur_gpt.data.sft_dataset import has_preference_pairs
from langur_gpt.errors import UserError
from langur_gpt.evaluation.metrics import Metric, check_references, load_metric
from langur_gpt.formats.stored import StoredModel
from langur_gpt.logging_utils import log_info
from langur_gpt.objectives.dpo import DPOLoss
from langur_gpt.objectives.grpo import GRPOLoss
from langur_gpt.planning import hyperparameters
from langur_gpt.planning.data_config import Sources
from langur_gpt.planning.device_defaults import get_device_defaults
from langur_gpt.planning.options import TrainArgs
from langur_gpt.runtime.distributed import uses_fsdp
from langur_gpt.runtime.memory import count_forward_flops, count_training_flops
from options import format_flag

OBJECTIVE_FLAGS = {
    "rewards": ("group_size", "max_new_tokens"),
    "preferences": ("dpo_beta", "chosen_weight"),
}
# Relative to supervised fine-tuning. GRPO has no target text to keep the model's output fluent.
LEARNING_RATE_FACTORS = {"preferences": 1.0, "rewards": 0.4}
FULL_FINETUNING_FACTOR = 0.25  # a further factor without LoRA


@dataclass(frozen=True)
class ObjectiveConfig:
    name: str  # imitation (cross-entropy), preferences (DPO), rewards (GRPO) or teacher
    teacher: StoredModel | None = None
    reward: Metric | None = None
    reward_name: str | None = None
    uses_chat_template: bool = False  # for GRPO's prompts
    group_size: int = GRPOLoss.group_size
    max_new_tokens: int = 0  # 0: `fit_to_corpus` derives it from the corpus
    dpo_beta: float = DPOLoss.beta
    chosen_weight: float = DPOLoss.chosen_weight

    def to_checkpoint_info(self) -> dict[str, Any]:
        if self.name == "imitation":
            return {}
        info = {name: getattr(self, name) for name in ("name", *OBJECTIVE_FLAGS.get(self.name, ()))}
        if self.reward_name:
            info["reward"] = self.reward_name
        if self.teacher:
            info["teacher"] = self.teacher.hash
        return info

    def estimate_teacher_slowdown(self, config: GPTConfig) -> float:
        """Account for the teacher's forward pass, at a typical context length."""
        teacher_flops = count_forward_flops(self.teacher.config, 256) if self.teacher else 0
        return 1 + teacher_flops / count_training_flops(config)

    def estimate_slowdown(self, config: GPTConfig) -> float:
        """Return the time per example, relative to cross-entropy training."""
        if self.name == "rewards":
            return 1.5 * self.group_size
        return 1.5 if self.name == "preferences" else self.estimate_teacher_slowdown(config)

    def get_defaults(self, settings: dict[str, Any], device: torch.device) -> dict[str, Any]:
        """Return the defaults that differ from the supervised fine-tuning `settings`."""
        if self.name not in LEARNING_RATE_FACTORS:
            return {}
        factor = LEARNING_RATE_FACTORS[self.name]
        if not settings.get("lora_rank"):
            factor *= FULL_FINETUNING_FACTOR
        defaults = {"learning_rate": settings["learning_rate"] * factor}
        if self.name == "rewards":
            defaults["batch_size"] = get_device_defaults(device).grpo_prompts_per_step
        return defaults

    def cap_max_steps(
        self,
        config: GPTConfig,
        overrides: dict[str, Any],
        corpus: Corpus | MixedCorpus,
        device: torch.device,
    ) -> GPTConfig:
        steps = config.max_steps
        if self.name == "rewards" and not overrides.keys() & hyperparameters.LENGTH_FIELDS:
            # GRPO need not complete an epoch, and the prompt set can be arbitrarily large.
            steps = min(steps, get_device_defaults(device).finetuning_max_steps)
        if self.name == "preferences" and steps == hyperparameters.UNLIMITED_STEPS:
            # The reference model scores pairs in advance, so limit them to what max_minutes allows.
            token_count = hyperparameters.estimate_required_tokens(config, overrides, device) or 0
            pair_count = token_count / estimate_mean_length(corpus.parts[0].train)
            if pair_count <= corpus.items_per_epoch:
                steps = math.ceil(pair_count / config.sequences_per_step)
        return config if steps == config.max_steps else replace(config, max_steps=steps)

    def fit_to_corpus(
        self, config: GPTConfig, corpus: Corpus | MixedCorpus, device: torch.device
    ) -> "ObjectiveConfig":
        """Validate the objective against the config and the corpus, and derive `max_new_tokens`."""
        teacher = self.teacher
        if teacher and not teacher.shares_vocabulary(corpus.tokenizer):
            raise UserError(
                "The teacher's tokenizer differs from the student's. Choose a teacher of the same "
                "model family, or omit --init and --tokenizer."
            )
        if teacher and config.train_seq_len > (limit := teacher.config.max_seq_len):
            raise UserError(
                f"train_seq_len={config.train_seq_len} exceeds the teacher's max_seq_len={limit}. "
                f"Pass --train-seq-len {limit}."
            )
        if self.name in ("preferences", "rewards") and config.token_noise:
            raise UserError(f"--token-noise does not support training on {self.name}. Omit it.")
        if not self.reward:
            return self
        if uses_fsdp(config):
            raise UserError("--reward needs unsharded weights to sample. Omit --parallel fsdp.")
        for part in corpus.parts:
            check_references(self.reward, [*part.train.tasks, *part.val.tasks])  # type: ignore[union-attr]
        if self.max_new_tokens:
            return self
        references = [task[1] for part in corpus.parts for task in sample_items(part.train, 256)]
        max_length = max(len(corpus.tokenizer.encode(text)) if text else 32 for text in references)
        limit = max(2 * max_length, get_device_defaults(device).grpo_min_new_tokens)
        log_info(f"Completions are truncated at {limit} tokens; --max-new-tokens sets this limit.")
        return replace(self, max_new_tokens=limit)


def choose_objective(
    options: TrainArgs, sources: Sources, base: StoredModel | None, teacher: StoredModel | None
) -> ObjectiveConfig:
    has_pairs = [has_preference_pairs(source) for source in sources.train]
    if any(has_pairs) and (options.reward or teacher or not all(has_pairs)):
        raise UserError(
            "Preference pairs cannot be combined with --reward, --teacher or other kinds of data. "
            "To fine-tune on the chosen completions, pass --answer-column chosen."
        )
    name = "preferences" if any(has_pairs) else "teacher" if teacher else "imitation"
    if options.reward:
        name = "rewards"
    if name in ("preferences", "rewards") and not base:
        raise UserError(f"Training on {name} requires a base model. Pass --init MODEL.")
    flags, kwargs = options.to_flags(), {}
    for objective_name, flag_names in OBJECTIVE_FLAGS.items():
        for flag in sorted(flags.keys() & flag_names):
            if objective_name != name:
                raise UserError(
                    f"{format_flag(flag)} applies only to training on {objective_name}. Omit it."
                )
            kwargs[flag] = flags[flag]
    if options.reward:
        kwargs["reward"] = load_metric(options.reward)
        kwargs["reward_name"] = options.reward.rpartition(":")[2]
        kwargs["uses_chat_template"] = bool(base and base.supports_chat)
    return ObjectiveConfig(name, teacher, **kwargs)
