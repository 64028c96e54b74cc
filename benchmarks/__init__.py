"""Run each module from the repository root on an idle machine: `python -m benchmarks.race --help`."""
