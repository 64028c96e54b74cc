"""Measure validation bits per byte for a time budget, in this checkout or another."""

import argparse
import shlex
import sys
import tempfile
from pathlib import Path

from benchmarks.common import ROOT, compute_medians, measure_command, print_header, print_row


def run_trial(checkout: Path, corpus: Path, flags: list[str]) -> dict:
    """Caches start empty, so that tokenizer training, tokenization and compilation are timed."""
    command = [sys.executable, checkout / "main.py"]
    train_path, val_path = corpus / "train", corpus / "valid"
    with tempfile.TemporaryDirectory() as output_directory:
        env = {
            name: tempfile.mkdtemp(dir=output_directory)
            for name in ("LANGUR_GPT_CACHE", "TORCHINDUCTOR_CACHE_DIR")
        }
        paths = ["--data", train_path, "--val-data", val_path, "--out", output_directory]
        summary = measure_command(*command, *flags, *paths, "--json", env=env)
        evaluation = measure_command(
            *command, "eval", output_directory, "--data", val_path, "--json", env=env
        )
    return summary | {"bits_per_byte": evaluation["bits_per_byte"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="+", type=Path, help="directories with `train` and `valid`")
    parser.add_argument("--checkout", type=Path, default=ROOT)
    parser.add_argument("--flags", default="--preset auto")
    parser.add_argument("--minutes", type=float, nargs="+", default=[1, 5])
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    columns = ("bits_per_byte", "val_loss", "steps", "wall_seconds")
    print_header("Corpus", "Minutes", *columns, "bits_per_byte by seed")
    for minutes in args.minutes:
        for corpus in args.texts:
            flags = shlex.split(f"{args.flags} --max-minutes {minutes}")
            results = [
                run_trial(args.checkout.resolve(), corpus.absolute(), [*flags, "--seed", str(seed)])
                for seed in range(args.seeds)
            ]
            by_seed = " ".join(f"{result['bits_per_byte']:.3f}" for result in results)
            print_row(corpus.name, minutes, *compute_medians(results, *columns), by_seed)


if __name__ == "__main__":
    main()
