"""Compare time to a validation loss with other trainers: interleaved processes, warm caches."""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks.common import (
    MAIN,
    build_command,
    compute_medians,
    measure_command,
    print_header,
    print_row,
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("valid", type=Path)
    parser.add_argument(
        "rivals", nargs="+", help="baselines: transformers, or checkouts of nanochat and nanoGPT"
    )
    parser.add_argument("--steps", type=int, default=500, help="steps of our trainer")
    parser.add_argument("--rival-steps", type=int, default=500, help="steps of each baseline")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    train_path, val_path = args.train.resolve(), args.valid.resolve()
    baselines = [name if name == "transformers" else Path(name).resolve() for name in args.rivals]
    baseline_command = build_command("rivals")
    for baseline in baselines:  # warm the compiler cache and the token cache
        measure_command(*baseline_command, baseline, train_path, "--steps", 3)
    results = defaultdict(list)
    for seed in range(args.seeds):
        with tempfile.TemporaryDirectory() as output_directory:
            flags = f"--preset tiny --device cpu --max-steps {args.steps} --seed {seed} --json"
            flags += f" --eval-every {args.steps}"  # the baselines also validate only at the end
            paths = ["--data", train_path, "--val-data", val_path, "--out", output_directory]
            results["ours", args.steps].append(measure_command(*MAIN, *flags.split(), *paths))
        for baseline in baselines:
            flags = ["--steps", args.rival_steps, "--seed", seed]
            result = measure_command(*baseline_command, baseline, train_path, val_path, *flags)
            results[Path(baseline).name, args.rival_steps].append(result)
    print_header("Trainer", "Steps", "Validation loss", "Wall seconds", "Peak GB", "By seed")
    for (name, steps), runs in results.items():
        medians = compute_medians(runs, "val_loss", "wall_seconds", "peak_gb")
        by_seed = ", ".join(f"{run['val_loss']:.3f} in {run['wall_seconds']:.0f} s" for run in runs)
        print_row(name, steps, *medians, by_seed)


if __name__ == "__main__":
    main()
