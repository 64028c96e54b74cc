"""Logging a run: the progress bar, `metrics.jsonl` and any trackers."""

import json
import math
import os
import sys
from collections.abc import Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from tqdm import tqdm

from langur_gpt.errors import UserError
from langur_gpt.file_utils import atomic_write
from langur_gpt.logging_utils import format_duration, is_main_process, log_info
from langur_gpt.runtime.integrations import Tracker

MetricsRow = dict[str, Any]
LOG_INTERVAL_WITHOUT_TTY = 100
ETA_AFTER_STEPS, LONG_RUN_SECONDS = 10, 1800


def read_metrics(path: Path) -> list[MetricsRow]:
    """A kill can truncate the last line, and a power failure can leave NUL bytes for some lines."""
    parts = (line.rpartition(b"\0") for line in path.read_bytes().split(b"\n")[:-1])
    lines = (x for _, nul, x in parts if x.startswith(b'{"step"') or (x.strip() and not nul))
    try:
        return [row | {"step": int(row["step"])} for row in map(json.loads, lines)]
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{path} is not a run's metrics. If it was edited, remove the invalid lines."
        ) from error


def format_extra_metrics(metrics: MetricsRow) -> str:
    """An objective's additional metrics, for the terminal."""
    values = {n: v for n, v in metrics.items() if isinstance(v, float) and n != "val_loss"}
    return ", ".join(
        f"{n.replace('val_', 'held-out ').replace('_', ' ')} {v:.3f}" for n, v in values.items()
    )


def format_validation(metrics: MetricsRow) -> str:
    label = "partial validation" if metrics["val_loss_is_partial"] else "validation"
    text = f", {label} {metrics['val_loss']:.3f}" if "val_loss" in metrics else ""
    if extra_metrics := format_extra_metrics(metrics):
        text += f", {extra_metrics}"
    if source_losses := metrics.get("val_losses"):
        text += f" ({', '.join(f'{loss:.3f}' for loss in source_losses.values())})"
    return text


class MetricsLogger:
    def __init__(self, path: Path | None, step: int, trackers: Sequence[Tracker] = ()) -> None:
        """Rows after `step` are dropped: a resumed run is about to repeat them."""
        self.history: list[MetricsRow] = []
        self.file: Any = None
        self.trackers = trackers
        if path and is_main_process():
            if step and path.exists():
                self.history = [row for row in read_metrics(path) if row["step"] <= step]
            with atomic_write(path) as stream:
                stream.writelines(json.dumps(row).encode() + b"\n" for row in self.history)
            self.file = path.open("ab", buffering=0)
        interactive = is_main_process() and sys.stderr.isatty()
        bar_format = "{percentage:3.0f}%|{bar}| {n}/{total} [{elapsed}, {remaining} left{postfix}]"
        self.bar = tqdm(
            initial=step, total=step + 1, bar_format=bar_format, disable=not interactive
        )
        self.validation_status, self.has_logged_eta = "", False
        self.first_row: tuple[int, float] | None = None

    def record(self, row: MetricsRow, total_steps: int, quiet: bool) -> None:
        self.write_row(row)
        self.bar.total = total_steps
        self.bar.update()
        self.log_eta(row, total_steps)
        is_log_step = row["step"] % LOG_INTERVAL_WITHOUT_TTY == 0 or row["step"] == 1
        if not quiet and (is_log_step or not self.bar.disable):
            self.print_status(self.history[-1])

    def log_eta(self, row: MetricsRow, total_steps: int) -> None:
        """Log a long run's end time, once. The first row's time may include compilation."""
        self.first_row = self.first_row or (row["step"], row["seconds"])
        steps, seconds = row["step"] - self.first_row[0], row["seconds"] - self.first_row[1]
        if not self.has_logged_eta and steps >= ETA_AFTER_STEPS and seconds > 0:
            self.has_logged_eta = True
            remaining_seconds = seconds / steps * (total_steps - row["step"])
            if remaining_seconds > LONG_RUN_SECONDS:
                end = datetime.now() + timedelta(seconds=min(remaining_seconds, 1e9))
                log_info(
                    f"At this throughput the run ends in {format_duration(remaining_seconds)}, "
                    f"on {end:%A at %H:%M}. "
                    "To shorten it, stop it and add --resume --max-minutes M, or start with --preset tiny."
                )

    def add_validation(self, metrics: MetricsRow, total_steps: int) -> None:
        """Update the step's row, which was written first so that a save need not wait."""
        self.bar.total = total_steps
        if self.history and self.history[-1]["step"] == metrics["step"]:
            row = self.history.pop()
            if self.file:
                self.file.truncate(self.file.seek(0, os.SEEK_END) - len(json.dumps(row)) - 1)
            self.write_row(row | metrics, new_values=metrics)
            self.validation_status = format_validation(metrics)
            self.print_status(self.history[-1])

    def write_row(self, row: MetricsRow, new_values: MetricsRow | None = None) -> None:
        row = {
            k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()
        }
        self.history.append(row)
        if self.file:
            self.file.write(json.dumps(row).encode() + b"\n")
        logged_names = new_values or row
        scalars = {n: v for n, v in row.items() if isinstance(v, float) and n in logged_names}
        for index, value in enumerate((new_values or {}).get("val_losses", {}).values(), 1):
            scalars[f"val_loss_{index}"] = value
        for tracker in self.trackers:
            tracker.log(row["step"], scalars)

    def print_status(self, row: MetricsRow) -> None:
        loss = "not finite" if row["train_loss"] is None else f"{row['train_loss']:.3f}"
        label = "sampled loss" if row["train_loss_is_estimate"] else "loss"
        if "reward" in row:  # that loss is always near 0
            label, loss = "reward", f"{row['reward']:.3f}"
        status = f"{label} {loss}{self.validation_status}, {row['tokens_per_second']:,.0f} tokens/s"
        self.bar.set_postfix_str(status, refresh=False)
        if self.bar.disable:
            remaining_seconds = row["seconds"] / row["step"] * max(0, self.bar.total - row["step"])
            log_info(
                f"step {row['step']}/{self.bar.total}: {status}, "
                f"{tqdm.format_interval(remaining_seconds)} left"
            )

    def print_message(self, text: str) -> None:
        with self.bar.external_write_mode(sys.stderr):
            log_info(text)

    def sync(self) -> None:
        """A checkpoint must never be ahead of the metrics on disk."""
        if self.file:
            os.fsync(self.file.fileno())

    def close(self) -> None:
        outputs: list[Any] = [self.bar, *self.trackers, self.file]
        for output in outputs:
            if output is not None:
                output.close()
