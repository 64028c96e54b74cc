"""Train one baseline's model and optimizer with the dimensions and batch size of our `tiny` preset.

The baseline uses `tune_process`, the CPU's faster precision, and `torch.compile`.
"""

import argparse
import json
import math
import os
import sys
from pathlib import Path

import torch
import torch.nn.functional as F

from gptconfig import GPTConfig
from langur_gpt.data.collator import iterate_scoring_windows
from langur_gpt.data.sources import Source
from langur_gpt.data.store import load_tokens
from langur_gpt.data.vocabulary import get_tokenizer
from langur_gpt.runtime.device import DTYPES, choose_precision, tune_process

CPU = torch.device("cpu")


class NanochatTrainer:
    """Uses the learning rate and momentum schedules of nanochat's `base_train.py`."""

    LR_SCALE = 0.25  # the default learning rates are for batches 500 times as large

    def __init__(self, config: GPTConfig, precision: str) -> None:
        os.environ["NANOCHAT_DTYPE"] = str(DTYPES[precision]).removeprefix("torch.")
        from nanochat import gpt

        heads = config.num_heads
        shape = config.max_seq_len, config.vocab_size, config.num_layers, heads, heads
        self.model = gpt.GPT(gpt.GPTConfig(*shape, config.d_model, window_pattern="L"))
        self.model.init_weights()
        lrs = {"unembedding_lr": 0.008, "embedding_lr": 0.3, "matrix_lr": 0.02, "scalar_lr": 0.5}
        self.optimizer = self.model.setup_optimizer(
            **{name: lr * self.LR_SCALE for name, lr in lrs.items()}
        )
        self.compute_loss = torch.compile(self.model, dynamic=False)
        self.max_steps = config.max_steps
        self.step = 0

    def train_step(self, windows: torch.Tensor, _micro_batch_size: int) -> None:
        self.compute_loss(windows[:, :-1].contiguous(), windows[:, 1:].contiguous()).backward()
        decay = min(1, (1 - self.step / self.max_steps) / 0.65)
        factor = min((self.step + 1) / 40, 0.05 + 0.95 * decay)
        for group in self.optimizer.param_groups:
            group["lr"] = group["initial_lr"] * factor
            if group["kind"] == "muon":
                group["momentum"] = min(0.85 + 0.12 * self.step / 400, 0.9 + 0.07 * decay)
        self.optimizer.step()
        self.model.zero_grad()
        self.step += 1

    def compute_logits(self, ids: torch.Tensor) -> torch.Tensor:
        return self.model(ids)


class NanoGPTTrainer:
    """Uses the learning rates of nanoGPT's Shakespeare config."""

    def __init__(self, config: GPTConfig, precision: str) -> None:
        import model

        shape = config.max_seq_len, 50304, config.num_layers, config.num_heads, config.d_model
        self.model = model.GPT(model.GPTConfig(*shape, bias=False))
        self.config = config
        self.step = 0
        self.optimizer = self.model.configure_optimizers(0.1, 1e-3, (0.9, 0.99), "cuda")  # fused
        self.forward = torch.compile(self.model)
        self.autocast = torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16")

    def train_step(self, windows: torch.Tensor, _micro_batch_size: int) -> None:
        with self.autocast:
            _, loss = self.forward(windows[:, :-1].contiguous(), windows[:, 1:].contiguous())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.step += 1
        cosine = 0.55 + 0.45 * math.cos(math.pi * self.step / self.config.max_steps)
        for group in self.optimizer.param_groups:
            group["lr"] = 1e-3 * min(self.step / max(1, self.config.warmup_steps), cosine)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def compute_logits(self, ids: torch.Tensor) -> torch.Tensor:
        with self.autocast:
            return self.model(ids, ids)[0]  # without targets, it returns only the last position


def create_trainer(baseline: str, config: GPTConfig):
    precision = choose_precision(CPU)
    if baseline == "transformers":
        from benchmarks.peer import TransformersTrainer

        return TransformersTrainer(config, CPU, precision, use_compile=True)
    sys.path.insert(0, baseline)
    trainer_class = NanochatTrainer if Path(baseline, "nanochat").is_dir() else NanoGPTTrainer
    return trainer_class(config, precision)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rival", help="transformers, or a checkout of nanochat or nanoGPT")
    parser.add_argument(
        "texts", nargs="+", help="the training text and, optionally, the validation text"
    )
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    tune_process()
    torch.manual_seed(args.seed)
    config = GPTConfig.from_preset("tiny", max_steps=args.steps, recipe="plain")
    tokenizer = get_tokenizer("gpt2", [])
    context = config.max_seq_len
    batch_size = config.sequences_per_step
    train_ids, *val_ids = (load_tokens(Source(path), tokenizer).ids for path in args.texts)
    windows = torch.from_numpy(train_ids.astype("int64")).unfold(0, context + 1, context)
    trainer = create_trainer(args.rival, config)
    for indices in torch.randperm(len(windows)).split(batch_size)[: args.steps]:
        trainer.train_step(windows[indices], batch_size)
    total_loss, target_count = 0.0, 0
    with torch.no_grad():
        for batch in iterate_scoring_windows(val_ids[0], context, context, 2) if val_ids else ():
            logits = trainer.compute_logits(batch.ids).flatten(0, 1).float()
            total_loss += F.cross_entropy(logits, batch.targets.flatten(), reduction="sum").item()
            target_count += batch.target_count
    print(json.dumps({"val_loss": total_loss / max(target_count, 1)}))


if __name__ == "__main__":
    main()
