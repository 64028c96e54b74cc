"""Compare speed and peak memory with a baseline checkout, such as the last release.

Each workload runs in one worker process per checkout, in interleaved rounds.
"""

# A worker runs this file with its checkout on PYTHONPATH. It may therefore use only the public API
# that both checkouts have, and must not import `benchmarks.common`.

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

SMOLLM = "HuggingFaceTB/SmolLM2-135M"
TRAINING_WORKLOADS = {
    "train tiny": dict(name="tiny", max_steps=12),
    "train tiny, plain": dict(name="tiny", max_steps=6, recipe="plain"),
    "train small": dict(name="small", max_steps=3, batch_size=1, grad_accum_steps=1),
}
DECODING_WORKLOADS = {  # name: (precision, batch size, compile mode)
    "16 streams": ("auto", 16, "on"),
    "16 streams, no compiler": ("auto", 16, "off"),
    "one stream, 16 bits": ("auto", 1, "on"),
    "one stream, int8": ("int8", 1, "on"),
    "one stream, 16 bits, no compiler": ("auto", 1, "off"),
}


def iterate_speeds(workload: str, text_path: Path) -> Iterator[float]:
    """Repeat `workload` indefinitely, and yield the tokens/s of each repetition."""
    import numpy as np

    from gpt import GPT
    from gptconfig import GPTConfig
    from langur_gpt.formats import load_model
    from langur_gpt.inference.perplexity import evaluate
    from langur_gpt.inference.text import generate
    from langur_gpt.runtime.device import tune_process
    from training import TextDataset, train

    tune_process()
    if workload in TRAINING_WORKLOADS:
        model = GPT(GPTConfig.from_preset(**TRAINING_WORKLOADS[workload], compile="off"))
        tokens = np.random.default_rng(0).zipf(1.2, 10**6) % 50257
        data = TextDataset(tokens, model.config.max_seq_len)
        while True:
            yield train(model, data)["tokens_per_second"]
    precision, batch_size, compile_mode = DECODING_WORKLOADS.get(workload, ("auto", 0, "off"))
    model, tokenizer = load_model(SMOLLM, precision=precision)
    ids = tokenizer.encode(text_path.read_text(encoding="utf-8"))
    prompts = [ids[100 * index :][:8] for index in range(batch_size)]
    settings = dict(max_new_tokens=64, temperature=0, speculate=0, compile=compile_mode)
    while True:
        start = time.perf_counter()
        if workload == "scoring":
            token_count = evaluate(model, tokenizer, text_path)["tokens"]
        else:
            completions = generate(model, tokenizer, prompts, **settings)
            token_count = sum(len(completion.ids) for completion in completions)
        yield token_count / (time.perf_counter() - start)


def run_worker(workload: str, text_path: Path) -> None:
    """For each line on stdin, run `workload` once and print its metrics as a line of JSON."""
    speeds = iterate_speeds(workload, text_path)
    for _ in sys.stdin:
        speed = next(speeds)
        max_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        print(json.dumps({"speed": speed, "max_rss": max_rss}), flush=True)


def measure_workload(
    workload: str, text_path: Path, checkouts: list[Path], rounds: int
) -> list[list[dict]]:
    """Return each checkout's metrics for each round, after one warmup round."""
    with tempfile.TemporaryFile() as log:
        workers = [
            subprocess.Popen(
                [sys.executable, "-P", __file__, "--serve", workload, text_path],
                env=os.environ | {"PYTHONPATH": str(checkout.resolve())},
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
            )
            for checkout in checkouts
        ]
        results: list[list[dict]] = [[] for _ in workers]
        for _ in range(rounds + 1):
            for checkout, worker, metrics in zip(checkouts, workers, results, strict=True):
                worker.stdin.write(b"\n")
                if not (line := worker.stdout.readline()):
                    log.seek(0)
                    error = log.read().decode()[-3000:]
                    raise SystemExit(f"{workload!r} failed in {checkout}:\n{error}")
                metrics.append(json.loads(line))
        for worker in workers:
            worker.communicate()
    return [metrics[1:] for metrics in results]


def main() -> None:
    from benchmarks.common import (
        ROOT,
        compute_medians,
        convert_max_rss_to_gb,
        print_header,
        print_row,
        write_excerpt,
    )

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="the baseline checkout")
    parser.add_argument("text", type=Path, help="a text file for prompts and scoring")
    parser.add_argument("--only", default="", help="run only workloads whose name contains this")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    print_header(
        "Workload", "Tokens/s", "Baseline tokens/s", "Median ratio", "Peak GB", "Baseline peak GB"
    )
    with tempfile.TemporaryDirectory() as temp_directory:
        text_path = write_excerpt(args.text, 13_000, Path(temp_directory, "text.txt"))
        for workload in [*TRAINING_WORKLOADS, "scoring", *DECODING_WORKLOADS]:
            if args.only not in workload:
                continue
            results = measure_workload(workload, text_path, [ROOT, args.checkout], args.rounds)
            speeds = [compute_medians(metrics, "speed")[0] for metrics in results]
            ratio = statistics.median(
                current["speed"] / baseline["speed"]
                for current, baseline in zip(*results, strict=True)
            )
            peaks = [convert_max_rss_to_gb(metrics[-1]["max_rss"]) for metrics in results]
            print_row(workload, *speeds, f"{ratio:.2f}", *peaks)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        run_worker(sys.argv[2], Path(sys.argv[3]))
    else:
        main()
