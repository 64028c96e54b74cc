"""Measure two-process scaling, activation checkpointing memory, and resuming after 20 SIGKILLs."""

import argparse
import random
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch.profiler import profile

from benchmarks.common import MAIN, measure_command, print_header, print_row
from gpt import GPT
from gptconfig import GPTConfig
from langur_gpt.checkpoint.serialization import load_checkpoint
from langur_gpt.runtime.engine import Engine
from training import TextDataset, train

ONE_THREAD = {"OMP_NUM_THREADS": "1"}
BASE_FLAGS = ["--data", "sample", "--preset", "tiny", "--tokenizer", "char", "--device", "cpu"]


def benchmark_processes(temp_directory: Path, tokens_per_step: int) -> None:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    torchrun += ["--local-addr", "127.0.0.1", MAIN[1]]
    flags = [*BASE_FLAGS, "--json", "--grad-accum-steps", tokens_per_step // 512]
    flags += ["--max-steps", 98_304 // tokens_per_step]

    def measure_speed(command: list) -> float:
        output_directory = tempfile.mkdtemp(dir=temp_directory)
        summary = measure_command(*command, *flags, "--out", output_directory, env=ONE_THREAD)
        return summary["tokens_per_second"]

    concurrent_commands = {
        "1": [MAIN],
        "2, DDP": [torchrun],
        "2, FSDP2": [[*torchrun, "--parallel", "fsdp"]],
        "2 independent runs (upper bound)": [MAIN, MAIN],
    }
    speeds = {name: [] for name in concurrent_commands}
    with ThreadPoolExecutor(2) as pool:
        for _ in range(3):
            for name, commands in concurrent_commands.items():
                speeds[name].append(sum(pool.map(measure_speed, commands)))
    title = f"Processes, one thread each; {tokens_per_step:,} tokens per step"
    print_header(title, "Tokens/s", "Speedup")
    medians = {name: statistics.median(values) for name, values in speeds.items()}
    for name, speed in medians.items():
        print_row(name, speed, speed / medians["1"])


def measure_activation_bytes(checkpointing: bool) -> int:
    """Return the memory that `GPT.features` saves for the backward pass in one training step."""
    saved_bytes = []

    def profile_features(model: GPT, ids: torch.Tensor, _targets: torch.Tensor) -> torch.Tensor:
        with profile(profile_memory=True) as profiler:
            features = model.features(ids)
        saved_bytes.append(sum(event.self_cpu_memory_usage for event in profiler.key_averages()))
        return features.float().mean()

    one_step = dict(max_steps=1, batch_size=1, grad_accum_steps=1, recipe="plain", compile="off")
    model = GPT(GPTConfig(activation_checkpointing=checkpointing, **one_step))
    engine = Engine(model, torch.device("cpu"), "auto")
    train(model, TextDataset([0] * 1025, 1024), None, engine, loss=profile_features)
    return saved_bytes[0]


def count_lines(path: Path) -> int:
    return path.read_bytes().count(b"\n") if path.exists() else 0


def check_resume_after_kills(temp_directory: Path) -> None:
    command = [*MAIN, *BASE_FLAGS, "--d-model", "64", "--max-steps", "150"]
    command += ["--checkpoint-every", "1", "--dropout", "0.1", "--out"]
    reference_run, killed_run = temp_directory / "uninterrupted", temp_directory / "killed"
    measure_command(*command, reference_run)
    rng, interrupted_saves = random.Random(0), 0
    for kill_step in range(7, 141, 7):
        with subprocess.Popen([*command, killed_run], stderr=subprocess.DEVNULL) as process:
            while process.poll() is None and count_lines(killed_run / "metrics.jsonl") < kill_step:
                time.sleep(0.001)
            time.sleep(rng.random() * 0.06)
            process.kill()
        if any(path.name.endswith("partial") for path in (killed_run / "checkpoints").iterdir()):
            interrupted_saves += 1
    measure_command(*command, killed_run)
    actual, expected = (
        load_checkpoint(run / "checkpoints/checkpoint_step_150.pt")["weights"]
        for run in (killed_run, reference_run)
    )
    was_restarted = (killed_run / "earlier_runs").exists()
    is_exact = not was_restarted and all(actual[name].equal(expected[name]) for name in actual)
    print(f"\n20 kills, {interrupted_saves} during a save; resumed bit-identically: {is_exact}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tokens", type=int, nargs="*", default=[4096, 16_384], help="tokens per step"
    )
    parser.add_argument("--no-kills", action="store_true", help="skip the SIGKILL check")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temp_directory:
        for tokens_per_step in args.tokens:
            benchmark_processes(Path(temp_directory), tokens_per_step)
        print_header("small, one sequence", "MB saved for backward")
        for label, checkpointing in (("without", False), ("with checkpointing", True)):
            print_row(label, measure_activation_bytes(checkpointing) / 1e6)
        if not args.no_kills:
            check_resume_after_kills(Path(temp_directory))


if __name__ == "__main__":
    main()
