"""Helpers that time subprocesses and function calls, and print Markdown tables."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).parent.parent
MAIN = [sys.executable, ROOT / "main.py"]
SMOLLM = "HuggingFaceTB/SmolLM2-135M"


def build_command(benchmark: str) -> list:
    return [sys.executable, "-m", f"benchmarks.{benchmark}"]


def convert_max_rss_to_gb(max_rss: float) -> float:
    """`ru_maxrss` is in bytes on macOS and in KiB on Linux."""
    return max_rss * (1 if sys.platform == "darwin" else 1024) / 1e9


def measure_command(*command, env: dict | None = None) -> dict:
    """Return `wall_seconds`, `peak_gb`, and any JSON object on the command's last output line."""
    argv = [str(argument) for argument in command]
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        start = time.perf_counter()
        process = subprocess.Popen(
            argv, cwd=ROOT, env=os.environ | (env or {}), stdout=stdout, stderr=stderr
        )
        _, status, usage = os.wait4(process.pid, 0)
        wall_seconds = time.perf_counter() - start
        if status:
            stderr.seek(0)
            raise SystemExit(f"{' '.join(argv)} failed:\n{stderr.read().decode()[-3000:]}")
        stdout.seek(0)
        last_line = stdout.read().strip().rsplit(b"\n", 1)[-1]
    metrics = json.loads(last_line) if last_line.startswith(b'{"') else {}
    peak_gb = convert_max_rss_to_gb(usage.ru_maxrss)
    return metrics | {"wall_seconds": wall_seconds, "peak_gb": peak_gb}


def compute_medians(results: list[dict], *keys: str) -> list[float]:
    return [statistics.median(result[key] for result in results) for key in keys]


def measure_commands(commands: dict[str, list], rounds: int) -> dict[str, list[dict]]:
    """Return each command's results. Runs are interleaved, so that drift affects all equally."""
    results: dict[str, list[dict]] = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            results[name].append(measure_command(*command))
    return results


def time_calls(
    calls: dict[str, Callable[[], object]], rounds: int, warmup_rounds: int = 1
) -> dict[str, float]:
    """Return each call's median seconds. Calls are interleaved, so drift affects all equally."""
    durations: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds + warmup_rounds):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            durations[name].append(time.perf_counter() - start)
    return {name: statistics.median(values[warmup_rounds:]) for name, values in durations.items()}


def format_cell(cell) -> str:
    if isinstance(cell, float):
        return f"{cell:,.0f}" if abs(cell) >= 100 else f"{cell:.4g}"
    return str(cell)


def print_row(*cells) -> None:
    print("| " + " | ".join(map(format_cell, cells)) + " |", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


def write_excerpt(source: Path, max_characters: int, destination: Path) -> Path:
    """Copy the complete lines within `max_characters` of the start of `source`; 0 copies all."""
    text = source.read_text(encoding="utf-8-sig")
    if max_characters:
        text = text[: text.rindex("\n", 0, max_characters) + 1]
    destination.write_text(text, encoding="utf-8")
    return destination
