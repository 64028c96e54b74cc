"""Comparison of training runs. Runs that differ only in their seed are aggregated."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

import numpy as np

from gptconfig import get_field_names
from langur_gpt.inspection.plot_utils import create_figure, save_figure, smooth_series
from langur_gpt.runtime.metrics import MetricsRow
from options import format_flag

X_AXIS_KEYS = {"step": "step", "tokens": "tokens", "time": "seconds"}


class RunRecord(NamedTuple):
    name: str
    flags: dict[str, Any] | None  # None if the run has no checkpoint
    rows: list[MetricsRow]
    config: dict[str, Any]  # the resolved GPTConfig fields
    is_unfinished: bool
    validation_digest: str | None  # of the tokenizer, validation data and objective

    def get_last_value(self, key: str) -> float | None:
        return next((row[key] for row in reversed(self.rows) if row.get(key) is not None), None)


def format_option(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return format_flag(name if value else f"no_{name}")
    value = float(f"{value:.6g}") if isinstance(value, float) else value
    values = value if isinstance(value, list) else [value]
    return " ".join(f"{format_flag(name)} {item}" for item in values)


def group_runs(runs: Sequence[RunRecord]) -> dict[str, list[RunRecord]]:
    """Group `runs` by the flags whose values differ between them."""
    names = {name for run in runs for name in run.flags or ()}
    names -= {"seed", "tensorboard", "wandb", *get_field_names("routine")}
    settings = [run.flags | run.config for run in runs if run.flags is not None]
    differing = sorted(name for name in names if len({repr(s.get(name)) for s in settings}) > 1)
    runs_by_label = defaultdict(list)
    for run in runs:
        values = (run.flags or {}) | run.config
        flags = " ".join(format_option(name, values[name]) for name in differing if name in values)
        label = run.name if run.flags is None or len(runs) == 1 else flags or "(defaults)"
        runs_by_label[f"{label}, unfinished" if run.is_unfinished else label].append(run)
    # Runs with equal flags and seeds differ in another way, such as their code: do not aggregate.
    groups: dict[str, list[RunRecord]] = {}
    for label, members in runs_by_label.items():
        has_distinct_seeds = len({run.config.get("seed") for run in members}) == len(members)
        groups |= {label: members} if has_distinct_seeds else {run.name: [run] for run in members}
    return groups


def interpolate_curves(curves: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return an x grid over the range common to all (x, y) `curves`, and their values on it."""
    start, end = max(x[0] for x, _ in curves), min(x[-1] for x, _ in curves)
    grid = np.unique(curves[0][0].clip(start, end))
    return grid, np.array([np.interp(grid, x, y) for x, y in curves])


def get_metric_keys(groups: dict[str, list[RunRecord]]) -> tuple[str, str]:
    has_rewards = all("reward" in run.rows[0] for runs in groups.values() for run in runs)
    return ("reward", "val_reward") if has_rewards else ("train_loss", "val_loss")


def plot_groups(groups: dict[str, list[RunRecord]], x_axis: str, path: str | Path) -> None:
    figure, keys = create_figure(10, 4 + 0.22 * min(len(groups), 40)), get_metric_keys(groups)
    panels = figure.subplots(1, 2, sharey=True)
    for index, (name, runs) in enumerate(groups.items()):
        label = name[:110] + (f" (mean and range of {len(runs)} runs)" if len(runs) > 1 else "")
        color = f"C{index}"
        style = {"color": color, "linestyle": ("-", "--", ":")[index // 10 % 3]}
        panels[0].plot([], [], label=f" {label}", **style)  # matplotlib hides labels starting "_"
        for axes, key, marker in zip(panels, keys, ("", "."), strict=True):
            series = (smooth_series(run.rows, X_AXIS_KEYS[x_axis], key) for run in runs)
            if curves := [curve for curve in series if curve is not None]:
                grid, values = interpolate_curves(curves)
                axes.plot(grid, values.mean(0), marker=marker, **style)
                axes.fill_between(grid, values.min(0), values.max(0), color=color, alpha=0.2, lw=0)
    for axes, title in zip(panels, ("training", "validation"), strict=True):
        axes.set(xlabel=X_AXIS_KEYS[x_axis], title=title)
        axes.grid(alpha=0.25)
    panels[0].set_ylabel("reward" if "reward" in keys else "loss (nats)")
    figure.legend(loc="outside lower left", frameon=False, ncols=1 + (len(groups) - 1) // 40)
    save_figure(figure, path)


def format_table(groups: dict[str, list[RunRecord]]) -> str:
    _, metric = get_metric_keys(groups)
    rows = [["Flags", "Runs", f"Last {metric} ± s.d.", "Steps", "Tokens", "Seconds"]]
    for name, runs in groups.items():
        values = [value for run in runs if (value := run.get_last_value(metric)) is not None]
        summary = f"{fmean(values):.4f}" if values else "none"
        if len(values) > 1:
            summary += f" ± {stdev(values):.4f}"
        totals = [fmean(r.get_last_value(key) or 0 for r in runs) for key in X_AXIS_KEYS.values()]
        rows.append([name, str(len(runs)), summary, *(f"{total:,.0f}" for total in totals)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
