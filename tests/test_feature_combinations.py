"""Each pair of training features, and each command on each model type, works or names the conflict."""

import io
import re
import sys
from itertools import combinations
from pathlib import Path

import pytest
from chat_support import CPU_FP32_FLAGS, create_sft_rows, write_rows
from support import generate_prose, save_random_model
from test_objectives import REWARD_SOURCE, create_preference_rows
from test_serving import run_server

import main
from langur_gpt.data.chat_formats import create_message
from langur_gpt.formats import load_model

FEATURES = {
    "auto": "--preset auto",
    "mix": "--data second.txt --mix 2,1",
    "lora": "--init base.pt --lora-rank 2",
    "teacher": "--teacher base.pt",
    "pairs": "--init base.pt --data pairs.jsonl",
    "reward": "--init base.pt --data tasks.jsonl --reward reward.py:count_letter_t --max-new-tokens 3",
    "conversations": "--data examples.jsonl",
    "experts": "--num-experts 3",
    "regularization": "--average 0.5 --token-noise 0.1 --dropout 0.1",
    "pmi init": "--counted-start",
    "sampled softmax": "--sampled-tokens 20 --exact-end 0.5 --optimizer muon",
    "activation checkpointing": "--activation-checkpointing --precision fp16",
    "time limit": "--max-minutes 1",
}
FEATURES_WITH_DATA = {"pairs", "reward", "conversations"}
PRETRAINING_ONLY = {"auto", "experts", "pmi init"}
INCOMPATIBLE = {
    "lora": PRETRAINING_ONLY,
    "reward": PRETRAINING_ONLY | {"teacher", "regularization"},
    "pairs": PRETRAINING_ONLY | {"teacher", "regularization", "reward", "mix", "conversations"},
}


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("feature_combinations")
    save_random_model(directory / "base.pt", max_seq_len=1024, num_layers=1)
    for seed, name in enumerate(("first.txt", "second.txt")):
        (directory / name).write_text(generate_prose(3000, seed), encoding="utf-8")
    (directory / "reward.py").write_text(REWARD_SOURCE)
    for name, rows in {
        "pairs": create_preference_rows(9),
        "tasks": create_sft_rows(9),
        "examples": create_sft_rows(9, 50),
    }.items():
        write_rows(directory / f"{name}.jsonl", rows)
    return directory


@pytest.mark.parametrize("pair", list(combinations(FEATURES, 2)), ids=" + ".join)
def test_feature_pair_trains_or_error_names_flag(cli, data_directory, pair):
    for path in data_directory.glob("*.*"):
        Path(path.name).write_bytes(path.read_bytes())
    flags = " ".join(FEATURES[name] for name in pair)
    flags += " --device cpu --max-steps 2 --batch-size 2 --max-seq-len 64 --grad-accum-steps 1"
    if FEATURES_WITH_DATA.isdisjoint(pair):
        flags += " --data first.txt"
    if "--init" not in flags:
        flags += " --d-model 16 --num-heads 2 --num-layers 1"
        if "teacher" not in pair:
            flags += " --tokenizer bpe"
    if pair[1] in INCOMPATIBLE.get(pair[0], ()) or pair[0] in INCOMPATIBLE.get(pair[1], ()):
        assert re.search(r"--[a-z]", cli.error(*flags.split()))
    else:
        assert cli.json(*flags.split())["steps"] == 2


# Each model is trained for two steps, or exported from another one.
PRETRAINING_FLAGS = "--data first.txt --d-model 32 --num-heads 2 --num-layers 1 --max-seq-len 128"
MODELS = {
    "default": f"{PRETRAINING_FLAGS} --tokenizer bpe",
    "characters": f"{PRETRAINING_FLAGS} --tokenizer char --data examples.jsonl",
    "classic": f"{PRETRAINING_FLAGS} --tokenizer bpe --preset classic",
    "experts": f"{PRETRAINING_FLAGS} --tokenizer bpe --num-experts 3",
    "window": f"{PRETRAINING_FLAGS} --tokenizer bpe --sliding-window 4 --no-qk-norm --num-kv-heads 1",
    "untied": f"{PRETRAINING_FLAGS} --tokenizer bpe --no-tie-embeddings --average 0.5",
    "adapter": "--init default --data examples.jsonl --lora-rank 2",
    "preferences": "--init adapter --data pairs.jsonl --lora-rank 2",
    "grpo": "--init default --data tasks.jsonl --reward reward.py:count_letter_t --max-new-tokens 3",
    "student": f"{PRETRAINING_FLAGS} --teacher default",
    "hf": "export default --format hf",
    "peft": "export adapter --format peft",
}
GREEDY_FLAGS = "--temperature 0 --max-new-tokens 4"
COMMANDS = {
    "generate": f"generate MODEL --prompt the --prompt cat --samples 2 {GREEDY_FLAGS}",
    "int8": f"generate MODEL --prompt the --precision int8 --chat {GREEDY_FLAGS}",
    "draft": f"generate MODEL --prompt the --draft MODEL --precision fp16 {GREEDY_FLAGS}",
    "batch": f"generate MODEL --data tasks.jsonl --out OUT.jsonl {GREEDY_FLAGS}",
    "text": "eval MODEL --data first.txt --stride 64",
    "examples": "eval MODEL --data examples.jsonl --precision int8",
    "pairs": "eval MODEL --data pairs.jsonl",
    "metric": "eval MODEL --data tasks.jsonl --metric exact --max-new-tokens 4",
    "choice": "eval MODEL --data tasks.jsonl --metric choice",
    "inspect": "inspect MODEL",
    "hf": "export MODEL --format hf --out OUT",
    "gguf": "export MODEL --format gguf --out OUT.gguf",
    "peft": "export MODEL --format peft --out OUT",
    "init": "--init MODEL --data pairs.jsonl --lora-rank 2 --max-steps 1 --out OUT",
    "teacher": f"{PRETRAINING_FLAGS} --teacher MODEL --max-steps 1 --out OUT",
}
# (command, model) -> the substring of the error message that names the cause.
EXPECTED_ERRORS = {("gguf", "characters"): "character", ("gguf", "window"): "window"}
EXPECTED_ERRORS |= {
    ("peft", name): "adapter" for name in MODELS.keys() - {"adapter", "preferences"}
}


@pytest.fixture(scope="module")
def model_directory(data_directory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(data_directory)
        for name, arguments in MODELS.items():
            training_flags = "" if arguments.startswith("export") else "--max-steps 2 --device cpu"
            main.main(f"{arguments} {training_flags} --out {name}".split())
    return data_directory


@pytest.mark.parametrize("model", MODELS)
def test_every_command_supports_model_or_names_cause(
    cli, model_directory, monkeypatch, tmp_path, model
):
    monkeypatch.chdir(model_directory)
    for command, arguments in COMMANDS.items():
        argv = arguments.replace("MODEL", model).replace("OUT", str(tmp_path / command)).split()
        if (command, model) in EXPECTED_ERRORS:
            assert EXPECTED_ERRORS[command, model] in cli.error(*argv), command
        else:
            assert cli.json(*argv), command
    monkeypatch.setattr(sys, "stdin", io.StringIO("the cat\n"))
    completion = cli("chat", model, *GREEDY_FLAGS.split(), *CPU_FP32_FLAGS)
    with run_server(*load_model(model)) as server:
        request = dict(
            model=model, messages=[create_message("user", "the cat")], temperature=0, max_tokens=4
        )
        assert (
            server.client.chat.completions.create(**request).choices[0].message.content + "\n"
            == completion
        )
