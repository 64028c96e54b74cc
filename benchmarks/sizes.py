"""Measure time and peak memory of every command and main Python call, at 1x and 10x input size."""

import argparse
import json
import re
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Callable
from itertools import cycle
from pathlib import Path

from benchmarks.common import MAIN, SMOLLM, measure_command, print_header, print_row

LOAD_MODEL = """
from langur_gpt.formats import load_model
model, tokenizer = load_model({model!r}, precision='auto')
"""
SET_UP_TRAINING = """
import numpy as np, torch
from gpt import GPT
from gptconfig import GPTConfig
from training import TextDataset, train
config = GPTConfig.from_preset('classic', vocab_size=99, max_steps={count})
"""
# Each snippet runs in a new process, and is timed from its `start = ` line.
SNIPPETS = {
    "load_tokens": """
from langur_gpt.data.sources import Source
from langur_gpt.data.store import load_tokens
from langur_gpt.data.vocabulary import get_tokenizer
tokenizer = get_tokenizer('gpt2', [])
start = time.time()
load_tokens(Source({data!r}), tokenizer)""",
    "load_examples": f"""{LOAD_MODEL}
from langur_gpt.data.chat_template import ChatTemplate
from langur_gpt.data.sft_dataset import load_examples
from langur_gpt.data.sources import Source
start = time.time()
load_examples(Source({{data!r}}), ChatTemplate(tokenizer), 10**6)""",
    "GPT.generate": f"""{LOAD_MODEL}
import torch
start = time.time()
model.generate(torch.tensor([[13]]), {{count}}, seed=0)""",
    "evaluate": f"""{LOAD_MODEL}
from langur_gpt.inference.perplexity import evaluate
start = time.time()
evaluate(model, tokenizer, {{data!r}})""",
    "chat": f"""{LOAD_MODEL}
from langur_gpt.inference.chat import Chat
chat = Chat(model, tokenizer, max_new_tokens=10)
start = time.time()
for _ in range({{count}}):
    list(chat.reply('Good morning'))""",
    "generate": f"""{LOAD_MODEL}
from langur_gpt.inference.text import generate
start = time.time()
generate(model, tokenizer, ['It was a dark'] * {{count}}, max_new_tokens=30)""",
    "train": f"""{SET_UP_TRAINING}
start = time.time()
train(GPT(config), TextDataset(np.arange(10**6) % 99, 64))""",
    "custom_loss": f"""{SET_UP_TRAINING}
model = GPT(config)
start = time.time()
train(model, TextDataset(np.arange(10**6) % 99, 64), loss=GPT.loss,
      optimizer=torch.optim.SGD(model.parameters(), 0.1), on_step=lambda *_: None)""",
    "save_model": f"""{LOAD_MODEL}
from gpt import GPT
from gptconfig import GPTConfig
from langur_gpt.formats import save_model
model = GPT(GPTConfig.from_preset('tiny', num_layers={{count}}))
start = time.time()
save_model(model, tokenizer, {{path!r}})
load_model({{path!r}})""",
    "serve": """
from concurrent.futures import ThreadPoolExecutor
from benchmarks.serving import CLIENT_COUNT, MAIN, request_completion, run_server
with run_server([*MAIN, 'serve', {model!r}]) as (port, _), ThreadPoolExecutor(CLIENT_COUNT) as pool:
    start = time.time()
    prompts = (json.loads(line)['prompt'] for line in open({data!r}))
    list(pool.map(lambda prompt: request_completion(port, prompt, 16), prompts))""",
}


def build_snippet_command(name: str, **values) -> list:
    report = "print(json.dumps({'call_seconds': time.time() - start}))"
    return [sys.executable, "-c", f"import json, time\n{SNIPPETS[name].format(**values)}\n{report}"]


def create_cases(text: str, run_directory: Path, temp: Path) -> dict[str, Callable[[int], list]]:
    """Return each workload as a function of scale k that writes inputs and returns the command."""
    model = str(run_directory)

    def write_corpus(character_count: int) -> str:
        with (temp / "corpus.txt").open("w", encoding="utf-8") as file:
            for start in range(0, character_count, len(text)):
                file.write(text[: character_count - start])
        return file.name

    def write_files(file_count: int) -> str:
        directory = Path(tempfile.mkdtemp(dir=temp))
        for index in range(file_count):
            (directory / f"{index}.txt").write_text(text[index * 100 :][:500], encoding="utf-8")
        return str(directory)

    def write_archive(directory_count: int) -> str:
        with zipfile.ZipFile(temp / "archive.zip", "w") as archive:
            for index in range(directory_count):
                archive.writestr(f"{index}/a.txt", text[index * 100 : index * 100 + 500])
        return str(temp / "archive.zip")

    def write_conversations(conversation_count: int, exchange_count: int) -> str:
        with (temp / "conversations.jsonl").open("w") as file:
            for index in range(conversation_count):
                starts = (50 * (index + turn) for turn in range(2 * exchange_count))
                messages = [
                    {"role": role, "content": text[start : start + 80]}
                    for role, start in zip(cycle(["user", "assistant"]), starts)
                ]
                print(json.dumps({"messages": messages}), file=file)
        return file.name

    def write_records(row_count: int, **column_lengths: int) -> str:
        with (temp / "records.jsonl").open("w") as file:
            for row_index in range(row_count):
                record = {
                    name: text[900 * row_index + 300 * column_index :][:length]
                    for column_index, (name, length) in enumerate(column_lengths.items())
                }
                print(json.dumps(record), file=file)
        (temp / "completions.jsonl").unlink(missing_ok=True)  # or `generate` would resume
        return file.name

    def write_pairs(row_count: int) -> str:
        return write_records(row_count, prompt=80, chosen=60, rejected=60)

    def write_tasks(row_count: int) -> str:
        return write_records(row_count, prompt=80, answer=20)

    def write_sources(source_count: int) -> list:
        flags = []
        for index in range(source_count):
            path = temp / f"{index}.txt"
            path.write_text(text[index * 10**5 :][: 10**5], encoding="utf-8")
            flags += ["--data", path]
        return flags

    def write_prompts(prompt_count: int) -> Path:
        (temp / "prompts.txt").write_text("It was a dark\n" * prompt_count)
        return temp / "prompts.txt"

    def copy_runs(run_count: int) -> list[Path]:
        directories = [Path(tempfile.mkdtemp(dir=temp)) for _ in range(run_count)]
        for directory in directories:
            shutil.copy(run_directory / "metrics.jsonl", directory)
            (directory / "checkpoints").symlink_to(run_directory / "checkpoints")
        return directories

    def build_cli(*argv) -> list:
        return [*MAIN, *argv]

    def build_train(*flags) -> list:
        return build_cli("--preset", "tiny", "--out", temp / "out", "--max-steps", 3, *flags)

    def build_finetune(*flags) -> list:
        return build_cli("--init", model, "--out", temp / "out", "--max-steps", 3, *flags)

    def build_export(num_layers: int, file_format: str) -> list:
        source = temp / f"{num_layers}_layers"
        if not source.exists():
            flags = ["--num-layers", num_layers, "--max-steps", 1, "--out", source]
            measure_command(*build_train("--data", write_corpus(9999), *flags))
        destination = source.with_suffix(f".{file_format}")
        return build_cli("export", source, "--format", file_format, "--out", destination)

    return {
        "`load_tokens`, 50 MB": lambda k: build_snippet_command(
            "load_tokens", data=write_corpus(k * 50_000_000)
        ),
        "`load_tokens`, 2,000 files": lambda k: build_snippet_command(
            "load_tokens", data=write_files(k * 2000)
        ),
        "`load_tokens`, a zip of 1,000 directories": lambda k: build_snippet_command(
            "load_tokens", data=write_archive(k * 1000)
        ),
        "`load_examples`, 10,000 conversations": lambda k: build_snippet_command(
            "load_examples", model=model, data=write_conversations(k * 10_000, 1)
        ),
        "`load_examples`, 20 conversations of 50 exchanges": lambda k: build_snippet_command(
            "load_examples", model=model, data=write_conversations(20, k * 50)
        ),
        "`train` command, 10 MB of text": lambda k: build_train(
            "--data", write_corpus(k * 10**7), "--val-data", write_files(2)
        ),
        "`train` command, context 128": lambda k: build_train(
            "--data", write_corpus(10**5), "--max-seq-len", 128 * k, "--batch-size", 1
        ),
        "`train()`, 10 steps of `classic`": lambda k: build_snippet_command("train", count=10 * k),
        "The same with a custom loss and optimizer": lambda k: build_snippet_command(
            "custom_loss", count=10 * k
        ),
        "`save_model` and `load_model`, 2 layers": lambda k: build_snippet_command(
            "save_model", model=model, count=2 * k, path=str(temp / f"{k}.pt")
        ),
        "`generate` command, 20 prompts": lambda k: build_cli(
            "generate", model, "--prompt-file", write_prompts(20 * k), "--max-new-tokens", 30
        ),
        "`generate()`, 20 prompts": lambda k: build_snippet_command(
            "generate", model=model, count=20 * k
        ),
        "`generate` SmolLM2, 32 short completions, `--max-new-tokens 400`": lambda k: [
            *build_cli("generate", SMOLLM, "--prompt-file", write_prompts(32)),
            *["--stop", "e", "--max-new-tokens", 400 * k],
        ],
        "`GPT.generate`, 200 tokens": lambda k: build_snippet_command(
            "GPT.generate", model=model, count=200 * k
        ),
        "`Chat.reply`, 10 turns": lambda k: build_snippet_command(
            "chat", model=model, count=10 * k
        ),
        "`eval` command, 10 kB": lambda k: build_cli(
            "eval", model, "--data", write_corpus(k * 10**4)
        ),
        "`evaluate()`, 10 kB": lambda k: build_snippet_command(
            "evaluate", model=model, data=write_corpus(k * 10**4)
        ),
        "`--preset auto`, 10 MB of text": lambda k: build_train(
            "--preset", "auto", "--data", write_corpus(k * 10**7), "--val-data", write_files(2)
        ),
        "`--data`, 2 sources": lambda k: build_train(*write_sources(2 * k)),
        "DPO, 1,000 pairs": lambda k: build_finetune("--data", write_pairs(1000 * k)),
        "`--reward`, 1,000 tasks": lambda k: build_finetune(
            "--data", write_tasks(1000 * k), "--reward", "exact"
        ),
        "`--teacher`, 2 sequences per step": lambda k: build_train(
            "--data", write_corpus(10**5), "--teacher", model, "--batch-size", k
        ),
        "`eval --metric`, 100 tasks": lambda k: [
            *build_cli("eval", model, "--data", write_tasks(100 * k)),
            *["--metric", "exact", "--max-new-tokens", 16],
        ],
        "`eval`, 100 pairs": lambda k: build_cli("eval", model, "--data", write_pairs(100 * k)),
        "`generate --data`, 100 rows": lambda k: [
            *build_cli("generate", model, "--data", write_records(100 * k, prompt=80)),
            *["--out", temp / "completions.jsonl", "--max-new-tokens", 16],
        ],
        "`serve`, 50 requests": lambda k: build_snippet_command(
            "serve", model=model, data=write_records(50 * k, prompt=80)
        ),
        "`serve` SmolLM2, 4 prompts of 600 characters": lambda k: build_snippet_command(
            "serve", model=SMOLLM, data=write_records(4, prompt=600 * k)
        ),
        "`export` as hf, 2 layers": lambda k: build_export(2 * k, "hf"),
        "`export` as gguf, 2 layers": lambda k: build_export(2 * k, "gguf"),
        "`inspect`, 10 tokens": lambda k: build_cli(
            "inspect", model, "--prompt", " word" * 10 * k, "--out", temp / "plots"
        ),
        "`plot`, 2 runs": lambda k: build_cli(
            "plot", *copy_runs(2 * k), "--out", temp / "plot.png"
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "books", type=Path, help="a directory of text files, repeated to make the corpora"
    )
    parser.add_argument("run", type=Path, help="a finished run of the tiny preset")
    parser.add_argument("--only", default="", help="run only workloads that match this regex")
    args = parser.parse_args()
    text = "".join(path.read_text(encoding="utf-8-sig") for path in sorted(args.books.iterdir()))
    print_header("Workload", "Seconds", "Peak GB", "Seconds at 10x", "Peak GB at 10x")
    with tempfile.TemporaryDirectory() as temp_directory:
        env = {"LANGUR_GPT_CACHE": str(Path(temp_directory, "cache"))}
        cases = create_cases(text, args.run.resolve(), Path(temp_directory))
        for name, prepare_command in cases.items():
            if not re.search(args.only, name):
                continue
            cells = []
            for scale in (1, 10):
                result = measure_command(*prepare_command(scale), env=env)
                cells += [result.get("call_seconds", result["wall_seconds"]), result["peak_gb"]]
            print_row(name, *(f"{cell:.2f}" for cell in cells))


if __name__ == "__main__":
    main()
