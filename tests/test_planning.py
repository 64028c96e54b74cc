"""`plan_training` as a library: its arguments, its result, and parity with the command line."""

import ast
import dataclasses
import math
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from chat_support import create_sft_rows, write_rows
from support import ROOT, TINY_TRAIN_ARGS, assert_close, load_run_weights, save_random_model

from gpt import GPT
from gptconfig import GPTConfig
from langur_gpt.cli.parser import parse_command_line
from langur_gpt.cli.train import format_auto_flags
from langur_gpt.errors import UserError
from langur_gpt.planning import TrainingPlan, plan_training
from langur_gpt.planning.data_config import apply_token_limits, get_training_sources
from langur_gpt.planning.options import TrainArgs
from langur_gpt.runtime.engine import Engine, model_init_context
from langur_gpt.runtime.folder import RunFolder
from training import TextDataset, train

SHAPE = dict(d_model=32, num_heads=2, num_layers=2, max_seq_len=16)
QUICK_FLAGS = SHAPE | dict(preset="tiny", tokenizer="char", device="cpu", precision="fp32")


@pytest.fixture(autouse=True)
def working_directory(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def run_plan(plan):
    train_data, val_data = plan.corpus.build_datasets(TextDataset, plan.config.seed)
    with model_init_context(plan.config, plan.device, has_weights=plan.base is not None):
        model = GPT(plan.config)
    weights = plan.iterate_base_weights(model)
    engine = Engine(model, plan.device, plan.precision, weights)
    loss = plan.create_loss(engine, train_data, val_data)
    with plan.open_run() as run:
        return train(model, train_data, val_data, engine, run, loss=loss)


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("[!.]*") if path.is_file()}


def count_steps(plan, epochs):
    return math.ceil(epochs * plan.corpus.items_per_epoch / plan.config.sequences_per_step)


@pytest.mark.parametrize(
    "flags",
    [
        QUICK_FLAGS | dict(data="book.txt", max_passes=0.2, seed=3, dropout=0.1),
        dict(init="base.pt", data="examples.jsonl", lora_rank=2, max_steps=3, device="cpu"),
        dict(init="base.pt", data="pairs.jsonl", dpo_beta=0.3, max_steps=3, device="cpu"),
        SHAPE | dict(teacher="base.pt", data="book.txt", max_steps=3, device="cpu"),
    ],
    ids=["pretraining", "lora", "dpo", "distillation"],
)
def test_plan_reproduces_command_exactly(cli, book, flags):
    save_random_model(Path("base.pt"), max_seq_len=128)
    write_rows("examples.jsonl", create_sft_rows(20))
    pairs = [{"prompt": f"cat {i}", "chosen": "a dog", "rejected": "a cat"} for i in range(9)]
    write_rows("pairs.jsonl", pairs)
    argv = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
    expected = cli.json(*argv, "--out", "command")
    summary = run_plan(plan_training(**flags, out="library"))
    for name in ("steps", "tokens", "train_loss", "val_loss"):
        assert summary[name] == expected[name]
    assert_close(load_run_weights("library"), load_run_weights("command"), 0)


def test_keywords_options_and_config_file_give_same_plan(book):
    expected = plan_training(
        parse_command_line([*TINY_TRAIN_ARGS, "--data", str(book), "--seed", "4"])
    )
    Path("run.toml").write_text("seed = 4\nd_model = 64")
    plans = [
        plan_training(**QUICK_FLAGS, data=data, seed=4, max_steps=None)
        for data in (book, str(book), [book], (book,))
    ]
    plans.append(plan_training(**QUICK_FLAGS, data=book, config=Path("run.toml")))
    plans.append(plan_training(TrainArgs.from_flags(QUICK_FLAGS | {"seed": 1}), data=book, seed=4))
    for plan in plans:
        assert plan.config == expected.config
        assert plan.checkpoint_info == expected.checkpoint_info


def test_plan_is_frozen(book):
    plan = plan_training(**QUICK_FLAGS, data=book)
    assert isinstance(plan, TrainingPlan) and plan.tokenizer.vocab_size == plan.config.vocab_size
    for value, name in ((plan, "config"), (plan.objective, "group_size")):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(value, name, None)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"max_step": 3}, "'max_step'. Did you mean max_steps"),
        ({"lr": 0.1}, "learning_rate"),
        ({"hyperparameters": {}}, "Unknown option"),
        ({"max_steps": 0}, "--max-steps"),
        ({"data": [3]}, "not 3"),
    ],
)
def test_invalid_keyword_raises_short_user_error(flags, expected):
    with pytest.raises(UserError, match=re.escape(expected)) as error:
        plan_training(**flags)
    assert len(str(error.value)) < 100


def test_positional_path_raises_user_error():
    with pytest.raises(UserError, match="data='books'"):
        plan_training("books")


@pytest.mark.parametrize(("preset", "epochs"), [("tiny", 5), ("small", 15), ("medium", 15)])
def test_preset_epoch_cap_is_resolved_to_max_steps(book, preset, epochs):
    plan = plan_training(**QUICK_FLAGS | {"preset": preset}, data=book, batch_size=16)
    assert plan.config.max_steps == count_steps(plan, epochs)
    assert plan.config.max_passes == GPTConfig().max_passes


def test_smaller_of_max_steps_and_max_passes_applies(book):
    plan = plan_training(**QUICK_FLAGS, data=book, max_steps=10_000, max_passes=2)
    assert plan.config.max_steps == count_steps(plan, 2)
    assert plan.config.max_passes == GPTConfig().max_passes
    assert plan_training(**QUICK_FLAGS, data=book, max_steps=7, max_passes=2).config.max_steps == 7


def test_auto_flags_reproduce_epoch_limit(book):
    flags = QUICK_FLAGS | {"preset": "auto"}
    plan = plan_training(**flags, data=book, max_passes=0.5)
    assert plan.config.max_steps == count_steps(plan, 0.5)
    options = parse_command_line(shlex.split(format_auto_flags(plan)))
    # An explicit --batch-size also sets the micro-batch size, unless that is given too.
    assert plan_training(options, data=book, device="cpu", micro_batch=0).config == plan.config


def test_planning_creates_no_output_directory(book):
    plan_training(**QUICK_FLAGS, data=book, out="run")
    assert not Path("run").exists()


@pytest.mark.parametrize(
    "flags",
    [
        QUICK_FLAGS | {"seed": 1},
        QUICK_FLAGS | {"restart": True},
        {"resume": True, "max_steps": 9},
        {"init": "run", "lora_rank": 2},
    ],
    ids=["new run", "restart", "resume", "init"],
)
def test_unused_plan_leaves_directory_unlocked_and_results_unchanged(cli, book, flags):
    cli(*TINY_TRAIN_ARGS, "--data", book, "--max-steps", 2, "--out", "run")
    before = read_files("run")
    plan = plan_training(**flags, data=book, out="run")
    after = read_files("run")
    assert before.items() <= after.items()
    assert all(path.name.startswith("base_") for path in after.keys() - before.keys())
    with RunFolder(plan.output_directory) as directory:
        directory.lock()


def test_open_run_excludes_other_runs_until_it_exits(cli, book):
    plan = plan_training(**QUICK_FLAGS, data=book, max_steps=2)
    run_plan(plan)
    with plan.open_run():
        assert "--out" in cli.error(*TINY_TRAIN_ARGS, "--data", book)
        with pytest.raises(UserError, match="--out"):
            run_plan(plan)
    assert run_plan(plan)["steps"] == 2 and Path("earlier_runs/1/checkpoints/model.pt").exists()


def test_automatic_token_limit_applies_only_to_streams(book):
    options = TrainArgs(data=["owner/dataset", str(book)])
    sources = apply_token_limits(get_training_sources(options), options, 100, [])
    assert [source.limit for source in sources.train] == [100, None]


def test_allow_modified_code_is_not_stored_and_not_offered_by_export(cli, book):
    plan = plan_training(**QUICK_FLAGS, data=book, allow_modified_code=True)
    assert plan.options.allow_modified_code
    assert "allow_modified_code" not in plan.checkpoint_info["options"]
    for command in ("train", "generate", "chat", "serve", "inspect", "eval --data sample"):
        assert parse_command_line([*command.split(), "--allow-modified-code"]).allow_modified_code
    message = cli.error("export", "--format", "hf", "--out", "hf", "--allow-modified-code")
    assert "unknown argument --allow-modified-code" in message


def test_planning_does_not_import_cli():
    for path in (ROOT / "langur_gpt" / "planning").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not re.search(r"\bcli\b", ast.unparse(node)), path


def test_help_imports_neither_torch_nor_numpy():
    command = [sys.executable, "-X", "importtime", ROOT / "main.py", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--allow-modified-code" in result.stdout
    assert not re.search(r"\| +(torch|numpy)$", result.stderr, re.MULTILINE)


def test_resume_verifies_checkpoint_once(cli, book, monkeypatch):
    cli(*TINY_TRAIN_ARGS, "--data", book, "--max-steps", 2)
    calls, load = [], RunFolder.load_latest_checkpoint

    def record_call(directory, verify=True):
        calls.append(verify)
        return load(directory, verify)

    monkeypatch.setattr(RunFolder, "load_latest_checkpoint", record_call)
    assert cli.json("--resume", "--max-steps", 4, "--device", "cpu")["steps"] == 4
    assert calls == [True]


def test_open_run_rereads_checkpoint_written_after_planning(cli, book):
    cli(*TINY_TRAIN_ARGS, "--data", book, "--max-steps", 2)
    plan = plan_training(resume=True, max_steps=9, device="cpu")
    cli("--resume", "--max-steps", 4, "--device", "cpu")
    with plan.open_run() as run:
        assert run.previous.saved["progress"]["step"] == 4
    assert run_plan(plan)["steps"] == 9
