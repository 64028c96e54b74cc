"""Compare LoRA instruction tuning with `transformers` and `peft`, on the same examples.

The baseline's batches are grouped by length, which minimizes its padding.
"""

import argparse
import json
import time
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence

from benchmarks.common import (
    SMOLLM,
    build_command,
    compute_medians,
    measure_commands,
    print_header,
    print_row,
)
from gptconfig import GPTConfig
from langur_gpt.data.collator import get_step_indices
from langur_gpt.data.corpus import load_corpus
from langur_gpt.data.sources import Source
from langur_gpt.formats.loader import open_model
from langur_gpt.nn.empty_init import build_empty_model
from langur_gpt.planning.hyperparameters import get_finetuning_settings
from langur_gpt.runtime.device import DTYPES, choose_precision, tune_process
from langur_gpt.runtime.engine import Engine
from training import CosineWarmupScheduler, train

CPU = torch.device("cpu")
VALIDATION_EXAMPLES = 16


def collate_examples(examples) -> tuple[torch.Tensor, torch.Tensor]:
    """Return ids and targets, padded on the right, where causal attention needs no mask."""
    ids = [torch.tensor(example.ids).long() for example in examples]
    targets = [torch.tensor(example.targets).long() for example in examples]
    return pad_sequence(ids, True, 0), pad_sequence(targets, True, -100)


@torch.no_grad()
def compute_validation_loss(compute_loss, dataset) -> float:
    """Return the mean of `compute_loss(ids, targets)` per target, on evenly spaced examples."""
    total_loss, total_targets = 0.0, 0
    for example in dataset.examples[:: len(dataset) // VALIDATION_EXAMPLES]:
        target_count = int((example.targets >= 0).sum())
        total_loss += compute_loss(*collate_examples([example])).item() * target_count
        total_targets += target_count
    return total_loss / total_targets


def train_ours(stored_model, config, corpus) -> dict:
    model, precision = build_empty_model(config), choose_precision(CPU)
    engine = Engine(model, CPU, precision, stored_model.weights())
    summary = train(model, corpus.train, None, engine)
    with torch.autocast("cpu", DTYPES[precision], enabled=precision != "fp32"):
        loss = compute_validation_loss(model.eval().loss, corpus.val)
    return {"seconds": summary["tokens"] / summary["tokens_per_second"], "loss": loss}


def train_peft(stored_model, config, corpus) -> dict:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    dtype = DTYPES[choose_precision(CPU)]
    model = get_peft_model(
        AutoModelForCausalLM.from_pretrained(stored_model.source, dtype=dtype),
        LoraConfig(r=config.lora_rank, lora_alpha=config.lora_alpha, target_modules="all-linear"),
    )
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(
        trainable, config.learning_rate, (config.beta1, config.beta2), weight_decay=0, fused=True
    )
    scheduler = CosineWarmupScheduler(optimizer, config.warmup_steps, config.max_steps)

    def compute_loss(ids: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return model(input_ids=ids, labels=targets, shift_labels=targets, use_cache=False).loss

    batch_size = config.sequences_per_step
    indices = get_step_indices(0, batch_size * config.max_steps, len(corpus.train), config.seed)
    examples = [corpus.train.examples[index] for _, index in indices]
    examples.sort(key=lambda example: len(example.ids))
    start = time.perf_counter()
    for batch_index in torch.randperm(config.max_steps):
        batch = examples[batch_index * batch_size :][:batch_size]
        compute_loss(*collate_examples(batch)).backward()
        torch.nn.utils.clip_grad_norm_(trainable, 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "loss": compute_validation_loss(compute_loss, corpus.val)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("examples", type=Path, help="a file with at least 1,280 examples")
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["ours", "theirs"], help="run one trainer and print JSON")
    args = parser.parse_args()
    if args.only:
        tune_process()
        torch.manual_seed(0)
        stored_model = open_model(SMOLLM)
        overrides = {"lora_rank": 8, "max_steps": args.steps}
        config = GPTConfig(**get_finetuning_settings(stored_model.config, overrides, True, CPU))
        source = Source(str(args.examples))
        corpus = load_corpus(source, None, stored_model.tokenizer, config.train_seq_len)
        run_training = train_ours if args.only == "ours" else train_peft
        print(json.dumps(run_training(stored_model, config, corpus)))
        return
    print_header("Trainer", "Examples/s", "Validation loss", "Peak GB")
    command = [*build_command("finetuning"), args.examples.resolve(), "--steps", args.steps]
    commands = {
        "ours": [*command, "--only", "ours"],
        "transformers with peft": [*command, "--only", "theirs"],
    }
    for name, results in measure_commands(commands, args.rounds).items():
        seconds, loss, peak_gb = compute_medians(results, "seconds", "loss", "peak_gb")
        print_row(name, 8 * args.steps / seconds, loss, peak_gb)


if __name__ == "__main__":
    main()
