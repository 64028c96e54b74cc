"""Run the CUDA tests, then benchmark the `small` preset. Needs no network; takes under 8 minutes.

Each section runs in a separate process with a timeout, so one failure does not hide the rest.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from benchmarks.common import ROOT, build_command, print_header, print_row
from gpt import GPT
from gptconfig import GPTConfig
from langur_gpt.data.sft_dataset import ConversationDataset, Example
from langur_gpt.formats import load_model, save_model
from langur_gpt.hardware import get_hardware
from langur_gpt.runtime.device import DTYPES, choose_device, tune_process
from langur_gpt.runtime.engine import Engine
from langur_gpt.runtime.folder import RunFolder
from langur_gpt.runtime.run import Run
from tokenizer import CharTokenizer
from training import TextDataset, train

SMALL_CONFIG = GPTConfig(max_steps=25, compile="off")
DRY_RUN_CONFIG = GPTConfig(
    99, 64, 1, 2, max_seq_len=32, batch_size=2, grad_accum_steps=1, max_steps=4, compile="off"
)


class SimulatedCrash(Exception):
    """Interrupts a run, so that it can be resumed."""


def create_random_dataset(config: GPTConfig) -> TextDataset:
    tokens = np.random.default_rng(0).zipf(1.2, 10**6) % config.vocab_size
    return TextDataset(tokens, config.max_seq_len)


def report_training_speed(
    name: str, config: GPTConfig, device: torch.device, precision: str = "auto", data=None
) -> None:
    """Print tokens/s over the second half of the steps, which excludes warmup and allocation."""
    model, end_times = GPT(config), []
    history = train(
        model,
        data or create_random_dataset(config),
        None,
        Engine(model, device, precision),
        on_step=lambda *_: end_times.append(time.perf_counter()),
    )["history"]
    middle = len(end_times) // 2
    token_count = history[-1]["tokens"] - history[middle]["tokens"]
    speed = token_count / (end_times[-1] - end_times[middle])
    skipped_steps = sum(row["grad_norm"] is None for row in history)
    print_header("Workload", "Tokens/s", "First loss", "Last loss", "Steps skipped")
    print_row(name, speed, history[0]["train_loss"], history[-1]["train_loss"], skipped_steps)


def run_tests(_device: torch.device, _config: GPTConfig) -> None:
    import pytest

    sys.exit(pytest.main(["-q", "--tb=short", str(ROOT / "tests" / "test_cuda.py")]))


def benchmark_training(device: torch.device, config: GPTConfig) -> None:
    from benchmarks.throughput import compare_throughput

    # Both models are in memory at once. The baseline materializes all logits, so its micro-batch
    # is half the size.
    hardware = get_hardware(device)
    micro_batch = 16 if (hardware.memory or 0) > 70e9 else 2
    suffix, steps, rounds = (", compiled", 10, 5) if config is SMALL_CONFIG else ("", 1, 1)
    config = replace(config, max_steps=1000)
    configs = {
        f"ours{suffix}, default recipe": replace(config, micro_batch=2 * micro_batch),
        f"transformers{suffix}": replace(config, recipe="plain", micro_batch=micro_batch),
    }
    compare_throughput(configs, device, hardware.precision, steps, rounds)


def benchmark_fp16(device: torch.device, config: GPTConfig) -> None:
    report_training_speed("fp16 with loss scaling, uncompiled", config, device, "fp16")


def benchmark_experts(device: torch.device, config: GPTConfig) -> None:
    config = replace(config, num_experts=8, ffn_hidden=config.ffn_hidden // 2)
    report_training_speed("8 experts, uncompiled", config, device)


def benchmark_lora(device: torch.device, config: GPTConfig) -> None:
    windows = create_random_dataset(config)
    lengths = np.random.default_rng(0).integers(4, config.max_seq_len // 2, 200)
    examples = [
        Example(*(tensor[:length].numpy().copy() for tensor in windows[index]))
        for index, length in enumerate(lengths)
    ]
    for example in examples:
        example.targets[: len(example.ids) // 2] = -100  # the first half is the prompt
    config = replace(
        config, lora_rank=8, recipe="plain", num_kv_heads=2, batch_size=8, grad_accum_steps=1
    )
    data = ConversationDataset(examples, config.max_seq_len)
    report_training_speed("LoRA on conversations", config, device, data=data)


def check_resume(device: torch.device, config: GPTConfig) -> None:
    config = replace(config, max_steps=4, checkpoint_every=2)

    def crash_at_step_3(step: int, _loss: float) -> None:
        if step == 3:
            raise SimulatedCrash

    def compute_final_loss(run_directory: Path, on_step=None) -> float:
        torch.manual_seed(0)
        model, run = GPT(config), Run(RunFolder(run_directory))
        data = create_random_dataset(config)
        summary = train(model, data, None, Engine(model, device), run, on_step=on_step)
        return summary["history"][-1]["train_loss"]

    with tempfile.TemporaryDirectory() as temp_directory:
        with suppress(SimulatedCrash):
            compute_final_loss(Path(temp_directory, "resumed"), crash_at_step_3)
        resumed_loss = compute_final_loss(Path(temp_directory, "resumed"))
        expected_loss = compute_final_loss(Path(temp_directory, "uninterrupted"))
    print_header("Last loss, resumed", "Uninterrupted")
    print_row(f"{resumed_loss:.5f}", f"{expected_loss:.5f}")
    assert abs(resumed_loss - expected_loss) < 0.01


def benchmark_decoding(device: torch.device, config: GPTConfig) -> None:
    from benchmarks.generation import prepare_ours, prepare_transformers, report_speeds
    from benchmarks.peer import create_baseline_model

    with tempfile.TemporaryDirectory() as temp_directory:
        path = save_model(GPT(config), CharTokenizer.train("a"), Path(temp_directory, "model.pt"))
        model = load_model(path, str(device), "auto")[0]
    dtype = DTYPES[get_hardware(device).precision]
    baseline = create_baseline_model(config).to(device, dtype).eval()
    print_header("Workload", "Implementation", "Tokens/s")
    for batch_size in (1, 16):
        prompts, new_tokens = [[13] * 8] * batch_size, config.max_seq_len // 8
        calls = {
            "ours": prepare_ours(model, prompts, new_tokens, compile="off"),
            "transformers": prepare_transformers(baseline, prompts, new_tokens, use_cache=True),
        }
        report_speeds(f"batch size {batch_size}", new_tokens * batch_size, calls)


SECTIONS = {  # name: (function, timeout in seconds)
    "tests": (run_tests, 120),
    "training": (benchmark_training, 170),
    "fp16": (benchmark_fp16, 30),
    "resume": (check_resume, 45),
    "lora": (benchmark_lora, 30),
    "experts": (benchmark_experts, 35),
    "decoding": (benchmark_decoding, 45),
}


def run_all_sections(flags: list[str]) -> list[str]:
    """Run each section in a subprocess, and return the names of those that failed."""
    failed_sections = []
    for name, (_, timeout) in SECTIONS.items():
        print(f"\n## {name}", flush=True)
        command = [*build_command("cuda"), name, *flags]
        with subprocess.Popen(command, cwd=ROOT, start_new_session=True) as process:
            try:
                process.wait(timeout)
            except subprocess.TimeoutExpired:
                print(f"Timed out after {timeout} seconds.")
                if hasattr(os, "killpg"):
                    os.killpg(process.pid, signal.SIGKILL)
                else:
                    process.kill()
        if process.returncode:
            failed_sections.append(name)
    return failed_sections


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "section", nargs="?", choices=list(SECTIONS), help="run one section, with no timeout"
    )
    parser.add_argument("--rehearse", action="store_true", help="dry run: a toy model on the CPU")
    args = parser.parse_args()
    if not (args.rehearse or torch.cuda.is_available()):
        raise SystemExit("CUDA is not available. Run `python cudatest.py` for the cause.")
    if args.section:
        tune_process()
        device = choose_device("cpu" if args.rehearse else "cuda")
        print(get_hardware(device).name or "CPU", torch.__version__, flush=True)
        run_section, _ = SECTIONS[args.section]
        run_section(device, DRY_RUN_CONFIG if args.rehearse else SMALL_CONFIG)
    elif failed_sections := run_all_sections(["--rehearse"] if args.rehearse else []):
        raise SystemExit(f"\nFailed: {', '.join(failed_sections)}")


if __name__ == "__main__":
    main()
