"""`plan_training`: resolve the training options to a base model, a corpus and a config."""

import math
import time
from contextlib import suppress
from dataclasses import replace
from datetime import date
from functools import partial
from importlib import import_module
from typing import Any

import torch

from gptconfig import PRESETS, GPTConfig, get_field_names
from langur_gpt.checkpoint.resume import PreviousRun
from langur_gpt.checkpoint.serialization import CheckpointInfo, load_checkpoint, read_run_metadata
from langur_gpt.data.corpus import Corpus, load_corpus, load_task_corpus
from langur_gpt.data.mixture import MixedCorpus, load_mixture
from langur_gpt.data.sft_dataset import contains_conversations
from langur_gpt.data.sources import Source
from langur_gpt.data.vocabulary import get_tokenizer
from langur_gpt.errors import UserError
from langur_gpt.formats.base_resolver import get_finetuning_tokenizer
from langur_gpt.hub import HubUnreachable
from langur_gpt.logging_utils import log_info
from langur_gpt.planning import auto_preset, hyperparameters, objective_config, resuming
from langur_gpt.planning.base_model import open_base, open_teacher
from langur_gpt.planning.data_config import apply_token_limits, get_training_sources
from langur_gpt.planning.device_defaults import get_device_defaults
from langur_gpt.planning.hyperparameters import LENGTH_FIELDS, PRESET_MAX_EPOCHS
from langur_gpt.planning.options import TrainArgs, merge_config_file
from langur_gpt.planning.plan import TrainingPlan
from langur_gpt.runtime.device import DTYPES, choose_device, choose_precision
from langur_gpt.runtime.distributed import broadcast_object, get_world_size
from langur_gpt.runtime.folder import RunFolder
from langur_gpt.runtime.memory import choose_micro_batch, estimate_seconds
from tokenizer import Tokenizer

# These flags request specific data or a specific model, so they disable the offline fallback.
NO_FALLBACK_FLAGS = {"data", "val_data", "data_config", "split", "val_split"}
NO_FALLBACK_FLAGS |= {"preset", "tokenizer", "teacher", *get_field_names("model")}


def plan_training(options: TrainArgs | None = None, /, **flags: Any) -> TrainingPlan:
    """Plan a run as the command line does: `plan_training(data="books/", max_steps=100)`.

    The keywords are the flags, with the same defaults, and they override `options`. Planning
    tokenizes the data into the cache, and copies an `init` checkpoint into the output directory.
    It changes no results there, and locks the directory only until it returns.
    """
    start_time = time.perf_counter()
    if not isinstance(options, TrainArgs | None):
        raise UserError(f"plan_training takes keywords, as in plan_training(data={options!r}).")
    if isinstance(flags.get("device"), torch.device):
        flags["device"] = str(flags["device"])
    options = TrainArgs.from_flags(merge_config_file((options or TrainArgs()).to_flags() | flags))
    device = choose_device(options.device)
    with RunFolder(options.out) as directory:
        checkpoint_stats = resuming.get_checkpoint_stats(directory)
        previous = PreviousRun(directory, options.resume, options.restart)
        has_new_length = options.resume and bool(LENGTH_FIELDS & options.hyperparameters.keys())
        if options.resume:
            options = resuming.merge_stored_flags(options, previous)
        for package in ("tensorboard", "wandb"):
            if getattr(options, package):
                import_module(package)  # reports a missing package before any slow work
        create_planner = partial(Planner, device, previous, has_new_length, start_time)
        try:
            return create_planner(options).create_plan(checkpoint_stats)
        except HubUnreachable as error:
            is_specific = NO_FALLBACK_FLAGS & options.to_flags().keys()
            if is_specific or get_world_size() > 1 or has_wikitext_run(previous):
                raise
            log_info(f"{error}\nFalling back from WikiText-103 to --data sample --preset tiny.")
        options = replace(options, data=["sample"], preset="tiny")
        return create_planner(options).create_plan(checkpoint_stats)


def has_wikitext_run(previous: PreviousRun) -> bool:
    with suppress(UserError):
        info = previous.info or load_checkpoint(previous.directory.model)["info"]
        info = info | read_run_metadata(previous.directory.model, info)
        return bool(info.get("data") == Source("wikitext").name)
    return False


class Planner:
    """The constructor resolves what is known before the data is tokenized."""

    def __init__(
        self,
        device: torch.device,
        previous: PreviousRun,
        has_new_length: bool,  # --resume with a length flag
        start_time: float,
        options: TrainArgs,
    ) -> None:
        self.options, self.device, self.previous = options, device, previous
        self.has_new_length, self.start_time = has_new_length, start_time
        preset = options.preset or get_device_defaults(device).preset
        self.is_auto = preset == "auto"
        self.preset = "tiny" if self.is_auto else preset  # auto overrides the tiny preset
        self.stored_flags = resuming.get_stored_flags(options, preset)
        self.base = open_base(options, previous, self.stored_flags)
        teacher = open_teacher(options.teacher, previous, self.stored_flags)
        sources = get_training_sources(options)
        self.precision = choose_precision(device, options.precision or "auto")
        self.objective = objective_config.choose_objective(options, sources, self.base, teacher)
        self.has_conversations = bool(self.base) and any(map(contains_conversations, sources.train))
        self.checkpoint = resuming.find_resumable_checkpoint(previous, self.stored_flags, sources)
        self.overrides = dict(options.hyperparameters)
        if self.is_auto and not LENGTH_FIELDS & self.overrides.keys():
            self.overrides["max_minutes"] = get_device_defaults(device).auto_minutes
        required_tokens, limits = self.estimate_data_tokens(), previous.info.get("limits", [])
        self.sources = apply_token_limits(sources, options, required_tokens, limits)

    def create_plan(self, checkpoint_stats: resuming.FileStats) -> TrainingPlan:
        options, previous = self.options, self.previous
        auto_flags, throughput = self.resolve_auto_flags()
        overrides = {n: value for n, value in auto_flags.items() if n != "tokenizer"}
        overrides |= self.overrides
        settings = self.get_settings(overrides)

        # A chat template may render the date, which must not change when the run resumes.
        stored_date = previous.is_resumable and not options.restart and previous.info.get("date")
        template_date = date.fromisoformat(stored_date) if stored_date else date.today()
        tokenizer = self.load_tokenizer(auto_flags, self.checkpoint)
        corpus = self.load_data(tokenizer, GPTConfig(**settings).train_seq_len, template_date)
        config = self.fit_config(settings, overrides, corpus, throughput)
        objective = self.objective.fit_to_corpus(config, corpus, self.device)
        is_chat = objective.uses_chat_template if options.reward else corpus.has_conversations
        info = CheckpointInfo(
            data=corpus.name,
            data_digest=corpus.digest,
            files=resuming.get_file_stats(self.sources),
            limits=[source.limit for source in self.sources.train],
            date=template_date.isoformat(),
            options=self.stored_flags,
            auto=auto_flags,
            prompts=corpus.get_example_prompts(),
            conversations=is_chat,
            preferences=objective.name == "preferences",
            method=objective.to_checkpoint_info(),
        )
        if self.base:
            info["base"] = {"source": self.base.source, "hash": self.base.hash}
        return TrainingPlan(
            config=config,
            corpus=corpus,
            device=self.device,
            precision=self.precision,
            base=self.base,
            objective=objective,
            output_directory=previous.directory.path,
            options=options,
            auto_flags=auto_flags,
            checkpoint_info=info,
            planning_seconds=self.get_planning_seconds(config.max_minutes),
            previous=previous,
            checkpoint_stats=checkpoint_stats,
        )

    def get_settings(self, overrides: dict[str, Any]) -> dict[str, Any]:
        """Merge `overrides` with the defaults of the base model or the preset."""
        if self.base:
            settings = hyperparameters.get_finetuning_settings(
                self.base.config, overrides, self.has_conversations, self.device
            )
            defaults = self.objective.get_defaults(settings, self.device)
            settings |= {name: value for name, value in defaults.items() if name not in overrides}
        elif overrides.get("lora_rank"):
            raise UserError("--lora-rank requires a base model. Pass --init MODEL.")
        else:
            settings = PRESETS[self.preset] | overrides
        settings.pop("max_passes", None)  # `fit_config` converts it to max_steps
        return settings

    def get_default_max_epochs(self) -> float:
        if self.base:
            return 50 if self.objective.reward else 3 if self.has_conversations else 1
        return PRESET_MAX_EPOCHS.get(self.preset, PRESET_MAX_EPOCHS["small"])

    def estimate_data_tokens(self) -> int | None:
        """Return the number of tokens that the run can use, or None to read all the data."""
        shape = auto_preset.get_minimal_shape(self.overrides) if self.is_auto else {}
        settings: dict[str, Any] = {"vocab_size": 1} | self.get_settings(self.overrides) | shape
        config = GPTConfig(**settings)
        choose_micro_batch(config, self.device, self.precision)  # rejects an oversized model
        if self.base and "max_steps" not in self.overrides:  # a fine-tune completes an epoch
            return None
        if shape:  # a lower bound on the FLOPs per token: the smallest shape, a typical vocabulary
            config = replace(config, vocab_size=2**14)
        return hyperparameters.estimate_required_tokens(config, self.overrides, self.device)

    def get_planning_seconds(self, max_minutes: float) -> float:
        """With `--preset auto`, planning counts towards `max_minutes`, up to half of it."""
        if not self.is_auto:
            return 0.0
        return broadcast_object(min(time.perf_counter() - self.start_time, 30 * max_minutes))

    def resolve_auto_flags(self) -> tuple[dict[str, Any], float]:
        """Return the flags that `--preset auto` chooses, and any measured tokens per second."""
        flags, throughput = {}, 0.0
        if self.checkpoint:
            progress = self.checkpoint["progress"]
            throughput = progress["tokens"] / max(progress["seconds"], 1e-9)
            flags = self.checkpoint["info"].get("auto", {})
        if not self.is_auto:
            return {}, throughput
        if not flags:
            sources, teacher = self.sources.train, self.objective.teacher
            text = auto_preset.CorpusSample.from_sources(sources)
            if not teacher:
                flags = auto_preset.choose_tokenizer(text, sources, self.options.to_flags())
                flags = broadcast_object(flags)
            tokenizer = self.load_tokenizer(flags, checkpoint={})
            teacher_config = teacher.config if teacher else None
            search = auto_preset.ShapeSearch(
                text, tokenizer, self.overrides, self.device, self.precision, teacher_config
            )
            minutes = self.overrides.get("max_minutes", 0)
            seconds = 60 * minutes - self.get_planning_seconds(minutes) if minutes else 1e9
            settings, throughput = search.choose_settings(seconds)
            flags = flags | settings
        if self.has_new_length:
            flags = {name: value for name, value in flags.items() if name not in LENGTH_FIELDS}
        return flags, throughput

    def load_tokenizer(self, auto_flags: dict[str, Any], checkpoint: dict[str, Any]) -> Tokenizer:
        name, previous, sources = self.options.tokenizer, self.previous, self.sources
        if self.base:
            learns_turn_end = self.has_conversations and not self.objective.reward
            return get_finetuning_tokenizer(self.base) if learns_turn_end else self.base.tokenizer
        if self.objective.teacher and not name:
            return self.objective.teacher.tokenizer
        is_same_name = checkpoint and checkpoint["info"].get("options", {}).get("tokenizer") == name
        if is_same_name and (previous.resume or name == "bpe" or auto_flags):
            return Tokenizer.from_state(checkpoint["tokenizer"])
        default = auto_flags.get("tokenizer", "char" if self.preset == "classic" else "gpt2")
        vocab_size = (auto_flags | self.overrides).get("vocab_size")
        try:
            return get_tokenizer(name or default, sources.train, vocab_size, sources.val)
        except HubUnreachable as error:
            if previous.saved and previous.saved["tokenizer"]["kind"] == "gpt2":
                return Tokenizer.from_state(previous.saved["tokenizer"])
            if name or self.options.data != ["sample"]:
                remedy = "--tokenizer bpe and --data sample need no download."
                raise HubUnreachable(f"{error} {remedy}") from error
        log_info("Cannot download GPT-2's vocabulary. Falling back to --tokenizer char.")
        return get_tokenizer("char", sources.train, val=sources.val)

    def load_data(self, tokenizer: Tokenizer, seq_len: int, today: date) -> Corpus | MixedCorpus:
        def load_pair(train: Source, val: Source | None) -> Corpus:
            if self.objective.reward:
                chat = self.objective.uses_chat_template or None
                return load_task_corpus(train, val, tokenizer, seq_len, chat)
            return load_corpus(train, val, tokenizer, seq_len, today)

        pairs, shared_val_source = self.sources
        if len(pairs) == 1:
            return load_pair(*pairs[0])
        return load_mixture(pairs, shared_val_source, self.options.mix_weights or None, load_pair)

    def fit_config(
        self,
        settings: dict[str, Any],
        overrides: dict[str, Any],
        corpus: Corpus | MixedCorpus,
        throughput: float,
    ) -> GPTConfig:
        """Add what depends on the corpus. `throughput` is in tokens per second, or 0 if unknown."""
        vocab_size, is_bpe = corpus.tokenizer.vocab_size, corpus.tokenizer.state["kind"] == "bpe"
        if not is_bpe and overrides.get("vocab_size", vocab_size) != vocab_size:
            raise UserError(
                f"This tokenizer has vocab_size={vocab_size}. --vocab-size requires --tokenizer bpe."
            )
        settings = settings | {"vocab_size": vocab_size}
        if self.checkpoint:
            planned = resuming.get_planned_settings(self.checkpoint, self.has_new_length)
            settings = planned | settings
        if "batch_size" in self.options.hyperparameters:  # it may have been set to limit memory
            settings.setdefault("micro_batch", overrides["batch_size"])
        draft = GPTConfig(**settings)
        steps = settings["max_steps"] = hyperparameters.resolve_max_steps(
            draft, overrides, corpus.items_per_epoch, self.get_default_max_epochs(), bool(self.base)
        )
        if not self.base:
            if draft.max_minutes:
                throughput = throughput or self.estimate_throughput(draft)
                token_count = 60 * draft.max_minutes * throughput
                steps = min(steps, math.ceil(token_count / draft.tokens_per_step))
            epochs = hyperparameters.compute_mean_epochs(corpus, steps * draft.sequences_per_step)
            settings = hyperparameters.derive_regularization(draft, steps, epochs) | settings
        config = self.objective.cap_max_steps(GPTConfig(**settings), overrides, corpus, self.device)
        choose_micro_batch(config, self.device, self.precision)  # again, with the real vocabulary
        return config

    def estimate_throughput(self, config: GPTConfig) -> float:
        seconds_per_token = estimate_seconds(config, 1, self.device, DTYPES[self.precision])
        slowdown = self.objective.estimate_teacher_slowdown(config)
        return broadcast_object(1 / seconds_per_token) / slowdown
