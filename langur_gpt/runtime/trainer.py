"""Everything around the training step: logging, validation, checkpoints and stopping."""

import math
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from typing import Any, NoReturn, NotRequired, Self, TypedDict

import torch
from torch import Tensor

from gptconfig import GPTConfig
from langur_gpt.checkpoint.best_model import BestModel
from langur_gpt.checkpoint.manager import CheckpointManager, TrainerState
from langur_gpt.checkpoint.resume import PreviousRun
from langur_gpt.data.collator import Dataset
from langur_gpt.errors import CheckpointAndExit, UserError
from langur_gpt.logging_utils import log_info
from langur_gpt.nn.shards import unshard
from langur_gpt.optim.ema import WeightEMA
from langur_gpt.runtime.distributed import all_reduce_max, all_reduce_sum, get_world_size
from langur_gpt.runtime.integrations import create_trackers
from langur_gpt.runtime.memory import count_training_flops
from langur_gpt.runtime.metrics import MetricsLogger, MetricsRow, format_extra_metrics
from langur_gpt.runtime.micro_batching import MicroBatcher
from langur_gpt.runtime.run import Run, open_run
from langur_gpt.runtime.signals import Interrupted, SignalHandler, ValidationInterrupted
from langur_gpt.runtime.time_limit import TimeLimit
from langur_gpt.runtime.validation import ValidationResult, Validator

MAX_SKIPPED_STEPS = 20  # consecutive; an fp16 scaler may need 16 halvings to find its scale
GPU_LOG_INTERVAL = 20  # reading a loss synchronizes with the GPU, so rows are buffered


class Summary(TypedDict):
    steps: int
    tokens: int
    train_loss: float | None
    train_loss_is_estimate: bool
    val_loss: float | None
    best_step: int
    seconds: float
    tokens_per_second: float
    history: list[MetricsRow]
    val_losses: NotRequired[dict[str, float]]  # of each source
    val_loss_before: NotRequired[float]
    utilization: NotRequired[float]


class Trainer:
    """A context manager that locks the run's directory. Only it changes `state`."""

    def __init__(
        self,
        config: GPTConfig,
        run: Run,
        batcher: MicroBatcher,
        scheduler: Any,
        scaler: torch.amp.GradScaler,
        val_data: Dataset | None,
        on_step: Callable[[int, float], Any] | None,
    ) -> None:
        self.config, self.run, self.batcher, self.on_step = config, run, batcher, on_step
        self.engine, self.objective, self.scheduler = batcher.engine, batcher.objective, scheduler
        model, optimizer = self.engine.model, scheduler.optimizer
        self.ema, self.state = WeightEMA(model), TrainerState(seconds=run.setup_seconds)
        self.checkpoints: CheckpointManager | None = None
        self.pending_rows: list[tuple[MetricsRow, Tensor, Tensor | None]] = []
        self.last_full_result: ValidationResult | None = None
        self.signals, self.resume_hint, self.learning_rate = SignalHandler(), "", 0.0
        self.validator = None
        if val_data is not None:
            self.validator = Validator(val_data, batcher, self.should_interrupt_validation)

        with ExitStack() as resources:
            resources.enter_context(torch.random.fork_rng(devices=[]))  # each step sets the seed
            resources.enter_context(self.engine.configure_optimizer(optimizer))
            trackers = []
            if run.folder:
                resources.enter_context(run.folder).lock_and_verify()
                previous = run.previous or PreviousRun(run.folder)
                self.checkpoints, self.state = open_run(
                    run, previous, config, batcher, optimizer, scaler, self.ema.tensors
                )
                self.resume_hint = previous.resume_hint
                trackers = create_trackers(run, self.checkpoints, self.state.step)
            metrics_path = run.folder.metrics if run.folder else None
            self.metrics = MetricsLogger(metrics_path, self.state.step, trackers)
            resources.enter_context(closing(self.metrics))
            self.best = BestModel(model, self.checkpoints, rescore=self.objective.has_validation)
            if self.validator:
                self.prepare_validation(self.validator)
            self.time_limit = TimeLimit(config, scheduler) if config.max_minutes else None
            with warnings.catch_warnings(action="ignore"):  # about the missing optimizer.step()
                for _ in range(self.state.step):
                    scheduler.step()
            if self.time_limit:
                self.time_limit.update(self.state.step, self.state.seconds)
            resources.enter_context(self.signals)
            self.resources = resources.pop_all()
        self.last_step_time = self.last_save_time = self.interval_start = time.perf_counter()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        with self.resources:
            if isinstance(error, CheckpointAndExit):
                self.flush_metrics()
                self.save()
                saved = f" Step {self.state.step} is saved." if self.checkpoints else ""
                raise UserError(f"{error}{saved}") from error

    def should_interrupt_validation(self) -> bool:
        return self.state.step > 0 and bool(self.signals.get_pending())

    def prepare_validation(self, validator: Validator) -> None:
        state = self.state
        if not state.val_items and "base" in self.run.info:
            state.before = validator.evaluate(validator.item_count).metrics
            state.val_loss_before = state.before.pop("val_loss", None)
            if state.val_loss_before is not None:
                log_info(f"Validation loss before fine-tuning: {state.val_loss_before:.4f}")
            if extra_metrics := format_extra_metrics(state.before):
                log_info(f"Before training: {extra_metrics}")
        item_count = state.val_items or validator.count_periodic_items(self.config)
        state.val_items = min(item_count, validator.item_count)

    @property
    def max_steps(self) -> int:
        return self.time_limit.max_steps if self.time_limit else self.config.max_steps

    def iterate_steps(self) -> Iterator[int]:
        self.validate_if_due()  # the run may have been interrupted during a validation
        while self.state.step < self.max_steps:
            self.learning_rate = float(self.scheduler.optimizer.param_groups[0]["lr"])
            self.objective.set_step(self.state.step, self.max_steps)
            yield self.state.step

    def end_step(self, loss: Tensor, grad_norm: Tensor) -> None:
        state, config, load = self.state, self.config, self.batcher.expert_load
        state.step += 1
        state.tokens += self.batcher.token_count
        self.ema.update(state.step)
        row = {"step": state.step, "tokens": state.tokens, "learning_rate": self.learning_rate}
        row |= {"train_loss_is_estimate": False, **self.objective.figures}
        loss = all_reduce_sum(loss) / get_world_size()
        load = None if load is None else all_reduce_sum(load) / get_world_size()
        self.pending_rows.append((row, torch.stack([loss, unshard(grad_norm).to(loss)]), load))
        if self.on_step:
            self.on_step(state.step, loss.item())

        now = time.perf_counter()
        state.seconds, unsaved_seconds = all_reduce_max(
            state.seconds + now - self.last_step_time, now - self.last_save_time
        )
        self.last_step_time = now
        if self.time_limit:
            self.time_limit.update(state.step, state.seconds)
        should_save = (
            state.step % config.checkpoint_every == 0
            or unsaved_seconds >= 60 * config.checkpoint_minutes
            or state.step >= self.max_steps  # the last validation can be long
        )
        should_stop = self.signals.get_pending()
        should_log = self.engine.hardware.is_cpu or len(self.pending_rows) >= GPU_LOG_INTERVAL
        if should_stop or should_save or should_log or self.is_validation_due():
            self.flush_metrics()
            if should_stop:
                self.save_and_exit()
            if should_save and not state.skipped:
                self.save()
            self.validate_if_due()

    def flush_metrics(self) -> None:
        state, rows = self.state, []
        for row, values, load in self.pending_rows:
            row["train_loss"], row["grad_norm"] = values.tolist()
            state.skipped = 0 if math.isfinite(row["grad_norm"]) else state.skipped + 1
            rows.append(row if load is None else row | {"expert_load": load.tolist()})
        self.pending_rows = []
        state.step_seconds += time.perf_counter() - self.interval_start
        if state.skipped >= MAX_SKIPPED_STEPS:
            raise UserError(
                f"The loss or its gradient was not finite for {state.skipped} steps, up to step "
                f"{state.step}. Saved checkpoints are intact. Lower --learning-rate."
            )
        timing = {"seconds": state.seconds, "tokens_per_second": state.tokens / state.step_seconds}
        will_validate = bool(self.validator) and self.is_validation_due()
        for row in rows:
            self.metrics.record(row | timing, self.max_steps, will_validate and row is rows[-1])

    def is_validation_due(self) -> bool:
        interval = self.config.eval_every
        if self.time_limit and self.config.is_derived("eval_every"):
            interval = min(interval, max(10, self.max_steps // 10))
        if self.state.step >= self.max_steps:
            interval = 1
        return self.state.step - self.state.validated_at >= interval

    def validate_if_due(self) -> None:
        if self.is_validation_due():
            if self.validator:
                self.validate(self.validator)
            else:
                self.save_unvalidated_model()
            self.state.validated_at = self.state.step
        self.interval_start = time.perf_counter()

    def validate(self, validator: Validator) -> None:
        """Score the validation data, and save these weights if they are the best so far."""
        state, is_last = self.state, self.state.step >= self.max_steps
        try:
            with self.ema.use_averaged_weights():
                result = self.best.update_best(state.step, validator, state.val_items)
                state.val_items = result.item_count
                if is_last and result.item_count < validator.item_count:
                    result = validator.evaluate(validator.item_count)
        except ValidationInterrupted:
            self.save_and_exit()
        is_partial = result.item_count < validator.item_count
        row = {"step": state.step, **result.metrics, "val_loss_is_partial": is_partial}
        self.metrics.add_validation(row, self.max_steps)
        self.last_full_result = None if is_partial else result
        if self.run.preview and not is_last:
            with self.ema.use_averaged_weights():
                self.metrics.print_message(self.run.preview(self.engine.model))

    def save(self) -> None:
        if self.checkpoints:
            self.metrics.sync()
            self.checkpoints.save(self.state)
            if self.best.score is None and self.state.step:  # so that `generate` has a model
                self.save_unvalidated_model()
        self.last_save_time = time.perf_counter()

    def save_unvalidated_model(self) -> None:
        with self.ema.use_averaged_weights():
            self.best.save(self.state.step)

    def save_and_exit(self) -> NoReturn:
        self.save()
        self.metrics.bar.close()
        saved = f" and saved. {self.resume_hint}" if self.checkpoints else ""
        log_info(f"Stopped at step {self.state.step}{saved}.")
        raise Interrupted(128 + self.signals.get_pending())

    def finish(self) -> Summary:
        """Score the best weights on all validation data, mark the run finished, and load them."""
        state, best, validator = self.state, self.best, self.validator
        if not best.step or (validator and best.score is None):  # model.pt may have been deleted
            state.validated_at = state.step - 1
            self.validate_if_due()
        self.metrics.bar.close()
        if validator and best.score is None:
            raise UserError("The validation loss was never finite. Lower --learning-rate.")
        result = self.last_full_result if best.step == state.step else None
        if validator and result is None:
            try:
                result = best.get_full_result(validator)
            except ValidationInterrupted:
                self.save_and_exit()
        state.finished = True
        self.save()
        if best.step != state.step or self.config.average:
            best.load()
        self.engine.model.zero_grad()
        return self.create_summary(result.metrics if result else {})

    def create_summary(self, val_metrics: dict[str, Any]) -> Summary:
        state, history = self.state, self.metrics.history
        losses = [row["train_loss"] for row in history[-10:] if row["train_loss"] is not None]
        throughput, peak_flops = state.tokens / state.step_seconds, self.engine.hardware.peak_flops
        summary: Any = Summary(
            steps=state.step,
            tokens=state.tokens,
            train_loss=sum(losses) / len(losses) if losses else None,
            train_loss_is_estimate=any(row["train_loss_is_estimate"] for row in history[-10:]),
            val_loss=None,
            best_step=self.best.step,
            seconds=state.seconds + time.perf_counter() - self.last_step_time,
            tokens_per_second=throughput,
            history=history,
        )
        summary |= val_metrics | {f"{name}_before": value for name, value in state.before.items()}
        if state.val_loss_before is not None:
            summary["val_loss_before"] = state.val_loss_before
        is_exact = not any(row["train_loss_is_estimate"] for row in history)
        if peak_flops and self.engine.mixed_precision and is_exact:
            flops = throughput * count_training_flops(self.config)
            summary["utilization"] = flops / (peak_flops * get_world_size())
        return summary
