"""Compare training tokens/s with `transformers` on the same computation (exact softmax, AdamW).

Each trainer runs in a separate process, which isolates its peak memory. Rounds are interleaved.
"""

import argparse
import json
import multiprocessing
import resource
import time
from dataclasses import replace

import torch

from benchmarks.common import convert_max_rss_to_gb, print_header, print_row, time_calls
from gpt import GPT
from gptconfig import GPTConfig
from langur_gpt.hardware import get_hardware
from langur_gpt.runtime.device import DTYPES, choose_device, choose_precision, tune_process
from langur_gpt.runtime.engine import Engine
from langur_gpt.runtime.memory import count_training_flops
from training import TextDataset, train


def run_worker(
    pipe, name: str, config: GPTConfig, device_name: str, precision: str, steps: int
) -> None:
    """For each message on `pipe`, train for `steps` steps and reply with the peak memory in GB."""
    device = choose_device(device_name)
    tune_process()
    tokens = torch.randint(config.vocab_size, (200 * config.tokens_per_step + 1,))

    def pause_after_round(step: int, _loss: float | None = None) -> None:
        if step % steps:
            return
        if device.type == "cuda":
            torch.cuda.synchronize()
            pipe.send(torch.cuda.max_memory_allocated() / 1e9)
        else:
            pipe.send(convert_max_rss_to_gb(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))
        pipe.recv()

    pipe.recv()
    if name.startswith("ours"):
        model = GPT(replace(config, compile="on" if "compiled" in name else "off"))
        data, engine = TextDataset(tokens, config.max_seq_len), Engine(model, device, precision)
        # On a GPU, `on_step` adds one synchronization per step, which the baseline does not have.
        train(model, data, None, engine, on_step=pause_after_round)
    else:
        from benchmarks.peer import TransformersTrainer

        trainer = TransformersTrainer(config, device, precision, "compiled" in name)
        windows = tokens.unfold(0, config.max_seq_len + 1, config.max_seq_len)
        for step, batch in enumerate(windows.split(config.sequences_per_step), 1):
            trainer.train_step(batch, config.micro_batch or config.sequences_per_step)
            pause_after_round(step)


def compare_throughput(
    configs: dict[str, GPTConfig],
    device: torch.device,
    precision: str,
    steps: int,
    rounds: int,
    warmup_rounds: int = 1,
) -> None:
    context = multiprocessing.get_context("spawn")
    peak_gb, calls, workers = {}, {}, []
    for name, config in configs.items():
        parent_pipe, child_pipe = context.Pipe()
        worker_args = (child_pipe, name, config, str(device), precision, steps)
        workers.append(context.Process(target=run_worker, args=worker_args))
        workers[-1].start()
        child_pipe.close()

        def run_round(pipe=parent_pipe, name=name) -> None:
            pipe.send(None)
            peak_gb[name] = pipe.recv()

        calls[name] = run_round
    try:
        seconds = time_calls(calls, rounds, warmup_rounds)
    finally:
        for worker in workers:
            worker.kill()
            worker.join()
    peak_flops = get_hardware(device).peak_flops or measure_peak_flops(device, precision)
    print(f"\n{precision} on {device}; peak {peak_flops / 1e9:,.0f} GFLOP/s")
    print_header("Trainer", "Tokens/s", "FLOPs utilization", "Peak GB")
    for name, config in configs.items():
        speed = steps * config.tokens_per_step / seconds[name]
        utilization = f"{speed * count_training_flops(config) / peak_flops:.0%}"
        print_row(name, speed, "" if config.sampled_tokens else utilization, peak_gb[name])


def measure_peak_flops(device: torch.device, precision: str) -> float:
    matrix = torch.randn(2048, 2048, device=device, dtype=DTYPES[precision])
    min_seconds = float("inf")
    for _ in range(30):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        min_seconds = min(min_seconds, time.perf_counter() - start)
    return 2 * 2048**3 / min_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", default="tiny")
    parser.add_argument(
        "--set", type=json.loads, default={}, help='config fields as JSON: {"batch_size": 1}'
    )
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--steps", type=int, default=3, help="steps per round")
    parser.add_argument("--warm-up", type=int, default=1, help="untimed rounds")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--contenders",
        default="ours;ours, compiled;ours, default recipe;transformers;transformers, compiled",
        help="trainers to compare, separated by semicolons",
    )
    args = parser.parse_args()
    configs = {}
    for name in args.contenders.split(";"):
        recipe = "fast" if "default" in name else "plain"
        config = GPTConfig.from_preset(args.preset, recipe=recipe, **args.set)
        if "dense" in name:  # match the active parameter count of the mixture of experts
            ffn_hidden = config.ffn_hidden * config.experts_per_token
            config = replace(config, num_experts=0, ffn_hidden=ffn_hidden)
        configs[name] = config
    device = choose_device("cpu")
    precision = choose_precision(device, args.precision)
    compare_throughput(configs, device, precision, args.steps, args.rounds, args.warm_up)


if __name__ == "__main__":
    main()
