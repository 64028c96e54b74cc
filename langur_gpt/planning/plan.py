"""`TrainingPlan`: every decision about a run, and the `train()` arguments that follow from them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch

from gpt import GPT
from gptconfig import GPTConfig
from langur_gpt.checkpoint.resume import PreviousRun
from langur_gpt.checkpoint.serialization import CheckpointInfo
from langur_gpt.data.collator import Dataset, TokenArray
from langur_gpt.data.corpus import Corpus
from langur_gpt.data.mixture import MixedCorpus
from langur_gpt.formats.base_resolver import record_base_path
from langur_gpt.formats.compatibility import iterate_checked_weights
from langur_gpt.formats.model_builder import build_model
from langur_gpt.formats.stored import StoredModel
from langur_gpt.inference.text import generate_preview
from langur_gpt.nn.empty_init import Weights
from langur_gpt.objectives.base import Loss
from langur_gpt.objectives.distillation import DistillationLoss
from langur_gpt.objectives.dpo import DPOLoss
from langur_gpt.objectives.grpo import GRPOLoss
from langur_gpt.planning.objective_config import ObjectiveConfig
from langur_gpt.planning.options import TrainArgs
from langur_gpt.planning.reference_scores import compute_reference_scores
from langur_gpt.planning.resuming import FileStats, get_checkpoint_stats
from langur_gpt.runtime.distributed import get_rank, uses_fsdp
from langur_gpt.runtime.engine import Engine
from langur_gpt.runtime.folder import RunFolder
from langur_gpt.runtime.run import Run
from tokenizer import Tokenizer


@dataclass(frozen=True, eq=False)
class TrainingPlan:
    """The result of `plan_training`. It holds no lock, and can be run more than once."""

    config: GPTConfig
    corpus: Corpus | MixedCorpus  # the tokenized training and validation data
    device: torch.device
    precision: str
    base: StoredModel | None  # the model to fine-tune
    objective: ObjectiveConfig
    output_directory: Path
    options: TrainArgs  # with --resume, merged with the checkpoint's flags
    auto_flags: Mapping[str, Any]  # chosen by `--preset auto`
    checkpoint_info: CheckpointInfo  # identifies the run in its checkpoints
    planning_seconds: float  # the part of `max_minutes` that planning used
    previous: PreviousRun  # the output directory's checkpoint, as planning read it
    checkpoint_stats: FileStats  # `previous` is current while these are unchanged

    @property
    def tokenizer(self) -> Tokenizer:
        return self.corpus.tokenizer

    @property
    def token_ids(self) -> tuple[TokenArray, TokenArray] | None:
        """The training and validation token ids, or None unless the data is one text source."""
        corpus = self.corpus
        if isinstance(corpus, MixedCorpus) or corpus.has_conversations:
            return None
        return cast(tuple[TokenArray, TokenArray], (corpus.train, corpus.val))

    def iterate_base_weights(self, model: GPT) -> Weights | None:
        """Return the `weights` of `Engine`: the base model's, or None to train from scratch."""
        base, allow = self.base, self.options.allow_modified_code
        return iterate_checked_weights(base, model, allow, fine_tune=True) if base else None

    def create_loss(self, engine: Engine, data: Dataset, val_data: Dataset) -> Loss | None:
        """Return the `loss` of `train()`, or None for `model.loss`. Call it before training."""
        objective, allow = self.objective, self.options.allow_modified_code
        if teacher := objective.teacher:
            model = build_model(
                teacher, engine.device, engine.precision, decoding=False, allow_modified_code=allow
            )
            return DistillationLoss(model.requires_grad_(False), self.tokenizer.vocab_size)
        if objective.reward:
            return GRPOLoss(
                self.tokenizer, objective.reward, objective.group_size, objective.max_new_tokens
            )
        if objective.name == "preferences":
            assert self.base
            scores = compute_reference_scores(engine, self.base.hash, self.corpus, data, val_data)
            return DPOLoss(scores, objective.dpo_beta, objective.chosen_weight)
        return None

    @contextmanager
    def open_run(self) -> Iterator[Run]:
        """Yield the `run` of `train()`. Its lock on the output directory is released on exit."""
        options, info = self.options, self.checkpoint_info.copy()
        preview = None
        # GRPO logs its own completions, and under FSDP no rank has the unsharded model.
        if get_rank() == 0 and not (options.reward or uses_fsdp(self.config)):
            preview = partial(generate_preview, self.tokenizer, info["prompts"][0])
        if self.base and get_rank() == 0:
            record_base_path(self.base.hash, self.base.source)
        with RunFolder(self.output_directory) as directory:
            # The directory has been unlocked since planning, so another run may have written to it.
            if get_checkpoint_stats(directory) == self.checkpoint_stats:
                previous = copy(self.previous)
                previous.directory = directory
            else:
                previous = PreviousRun(directory, options.resume, options.restart)
            trackers = options.tensorboard, options.wandb
            yield Run(
                directory,
                self.tokenizer,
                info,
                previous,
                *trackers,
                preview,
                self.planning_seconds,
                options.allow_modified_code,
            )
