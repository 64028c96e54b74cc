"""Compare the speed of `eval` with `transformers` at context length 1,024, in separate processes."""

import argparse
import json
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.common import (
    MAIN,
    SMOLLM,
    build_command,
    compute_medians,
    measure_commands,
    print_header,
    print_row,
    write_excerpt,
)
from langur_gpt.data.sources import Source
from langur_gpt.data.store import load_tokens
from langur_gpt.formats.loader import open_model
from langur_gpt.runtime.device import DTYPES, choose_precision, tune_process


def load_token_ids(path: Path, tokenizer) -> torch.Tensor:
    return torch.from_numpy(load_tokens(Source(str(path)), tokenizer).ids.astype("int64"))


@torch.no_grad()
def compute_transformers_loss(model, ids: torch.Tensor) -> float:
    total_loss = 0.0
    for start in range(0, len(ids) - 1, 1024):
        window = ids[None, start : start + 1025]
        targets = window[:, 1:].contiguous()
        loss = model(window[:, :-1], labels=targets, shift_labels=targets, use_cache=False).loss
        total_loss += loss.item() * targets.numel()
    return total_loss / (len(ids) - 1)


def measure_transformers(path: Path, precision: str) -> dict:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=DTYPES[precision])
    ids = load_token_ids(path, open_model(SMOLLM).tokenizer)
    start = time.perf_counter()
    loss = compute_transformers_loss(model, ids)
    return {"loss": loss, "tokens_per_second": (len(ids) - 1) / (time.perf_counter() - start)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--characters", type=int, default=55_000, help="max characters; 0 uses all")
    parser.add_argument("--peer", action="store_true", help="run only transformers and print JSON")
    args = parser.parse_args()
    precision = choose_precision(torch.device("cpu"))
    if args.peer:
        tune_process()
        print(json.dumps(measure_transformers(args.text, precision)))
        return
    with tempfile.TemporaryDirectory() as temp_directory:
        path = write_excerpt(args.text, args.characters, Path(temp_directory, "text.txt"))
        flags = ["--device", "cpu", "--precision", precision, "--json"]
        commands = {
            "ours": [*MAIN, "eval", SMOLLM, "--data", path, *flags],
            "transformers": [*build_command("scoring"), path, "--peer"],
        }
        print_header(f"Implementation, {precision}", "Tokens/s", "Loss", "Peak GB")
        for name, results in measure_commands(commands, rounds=3).items():
            print_row(name, *compute_medians(results, "tokens_per_second", "loss", "peak_gb"))


if __name__ == "__main__":
    main()
