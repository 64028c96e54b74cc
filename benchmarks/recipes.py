"""Run ablations: the validation loss of several sets of training flags on one corpus."""

import argparse
import shlex
import tempfile

from benchmarks.common import MAIN, measure_command, print_header, print_row


def main() -> None:
    example = 'Example: "--data book.txt --max-minutes 1" -- "" "--recipe plain"'
    parser = argparse.ArgumentParser(description=__doc__, epilog=example)
    parser.add_argument("common", help="flags for every run")
    parser.add_argument("variants", nargs="+", help="additional flags, one string per run")
    args = parser.parse_args()
    print(f"\n{args.common}")
    print_header("Flags", "Steps", "Tokens/s", "Validation loss")
    for variant in args.variants:
        flags = shlex.split(f"{args.common} {variant}")
        with tempfile.TemporaryDirectory() as output_directory:
            summary = measure_command(*MAIN, *flags, "--out", output_directory, "--json")
        label = variant or "(defaults)"
        print_row(label, summary["steps"], summary["tokens_per_second"], summary["val_loss"])


if __name__ == "__main__":
    main()
