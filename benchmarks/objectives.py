"""Compare DPO and GRPO with trl's trainers: LoRA on SmolLM2-135M-Instruct, same data and steps.

Both use `tune_process` and the CPU's faster precision. trl runs without gradient checkpointing,
which is faster. Both timings include the reference model's forward passes.
"""

import argparse
import json
import os
import random
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.common import (
    SMOLLM,
    build_command,
    compute_medians,
    measure_commands,
    print_header,
    print_row,
)
from langur_gpt.evaluation.metrics import score_number_match
from langur_gpt.runtime.device import DTYPES, choose_precision, tune_process

MODEL = f"{SMOLLM}-Instruct"
CPU = torch.device("cpu")
PAIRS_PER_STEP = 8  # DPO
PROMPTS_PER_STEP, GROUP_SIZE, NEW_TOKENS = 2, 8, 32  # GRPO


def create_examples(method: str, pairs_path: Path, steps: int) -> list[dict]:
    """Return rows whose prompts and completions are lists of chat messages."""
    rng = random.Random(0)
    if method == "grpo":
        operands = [(rng.randrange(50), rng.randrange(50)) for _ in range(PROMPTS_PER_STEP * steps)]
        rows = [{"prompt": f"What is {a} + {b}?", "answer": str(a + b)} for a, b in operands]
    else:
        records = json.loads(pairs_path.read_bytes())
        records = [record for record in records if record["chosen"] != record["rejected"]]
        rows = [
            {
                "prompt": f"{record['instruction']}\n\n{record['input']}".strip(),
                "chosen": [{"role": "assistant", "content": record["chosen"]}],
                "rejected": [{"role": "assistant", "content": record["rejected"]}],
            }
            for record in rng.sample(records, PAIRS_PER_STEP * steps)
        ]
    return [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows]


def time_ours(method: str, rows: list[dict], steps: int, output_directory: str) -> float:
    from gpt import GPT
    from langur_gpt.cli.parser import parse_command_line
    from langur_gpt.planning import plan_training
    from langur_gpt.runtime.engine import Engine, model_init_context
    from training import TextDataset, train

    train_path = Path(output_directory, "train.jsonl")
    val_path = Path(output_directory, "valid.jsonl")
    train_path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    val_path.write_text(json.dumps(rows[0] | {"prompt": "Hi"}))
    flags = f"--init {MODEL} --lora-rank 8 --max-steps {steps}"
    flags += f" --data {train_path} --val-data {val_path}"
    if method == "grpo":
        flags += f" --reward number --batch-size {PROMPTS_PER_STEP} --max-new-tokens {NEW_TOKENS}"
    plan = plan_training(parse_command_line(flags.split()), device=CPU, out=output_directory)
    with model_init_context(plan.config, CPU, has_weights=True):
        model = GPT(plan.config)
    engine = Engine(model, CPU, "auto", plan.iterate_base_weights(model))
    data, val_data = plan.corpus.build_datasets(TextDataset)
    start = time.perf_counter()
    train(model, data, None, engine, loss=plan.create_loss(engine, data, val_data))
    return time.perf_counter() - start


def compute_rewards(completions, answer, **_) -> list[float]:
    """Our `score_number_match` metric as a trl reward function. trl passes the `answer` column by name."""
    return [
        score_number_match("", completion[0]["content"], reference)
        for completion, reference in zip(completions, answer, strict=True)
    ]


def time_trl(method: str, rows: list[dict], steps: int, output_directory: str) -> float:
    import trl
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM

    precision = choose_precision(CPU)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=DTYPES[precision])
    lora = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer_kwargs = dict(train_dataset=Dataset.from_list(rows), peft_config=lora)
    args = dict(output_dir=output_directory, max_steps=steps, use_cpu=True, report_to="none")
    args |= dict(bf16=precision == "bf16", gradient_checkpointing=False, save_strategy="no")
    if method == "grpo":
        args |= dict(num_generations=GROUP_SIZE, max_completion_length=NEW_TOKENS)
        args |= dict(per_device_train_batch_size=PROMPTS_PER_STEP * GROUP_SIZE, learning_rate=2e-4)
        trainer = trl.GRPOTrainer(
            model, compute_rewards, args=trl.GRPOConfig(**args), **trainer_kwargs
        )
    else:
        args |= dict(per_device_train_batch_size=PAIRS_PER_STEP, learning_rate=1e-4)
        trainer = trl.DPOTrainer(model, args=trl.DPOConfig(**args), **trainer_kwargs)
    start = time.perf_counter()
    trainer.train()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "pairs", type=Path, help="a JSON file with instruction, input, chosen and rejected"
    )
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs=2, metavar=("dpo|grpo", "ours|trl"))
    args = parser.parse_args()
    if args.only:
        tune_process()
        method, trainer = args.only
        time_training = time_ours if trainer == "ours" else time_trl
        rows = create_examples(method, args.pairs, args.steps)
        with tempfile.TemporaryDirectory() as output_directory:
            # An empty cache, so that the reference log-probabilities are computed and timed.
            os.environ["LANGUR_GPT_CACHE"] = output_directory
            seconds = time_training(method, rows, args.steps, output_directory)
        print(json.dumps({"seconds": seconds}))
        return
    print_header("Method", "Trainer", "Pairs/s or completions/s", "Peak GB")
    command = [*build_command("objectives"), args.pairs.resolve(), "--steps", args.steps]
    for method, batch_size in (("dpo", PAIRS_PER_STEP), ("grpo", PROMPTS_PER_STEP * GROUP_SIZE)):
        commands = {trainer: [*command, "--only", method, trainer] for trainer in ("ours", "trl")}
        for trainer, results in measure_commands(commands, args.rounds).items():
            seconds, peak_gb = compute_medians(results, "seconds", "peak_gb")
            print_row(method, trainer, batch_size * args.steps / seconds, peak_gb)


if __name__ == "__main__":
    main()
