"""Recovery from signals, closed pipes and changed files; privacy of saved models."""

import os
import shutil
import signal
import subprocess
import zipfile
from pathlib import Path

import pytest
import torch
from chat_support import CPU_FP32_FLAGS, create_sft_rows, write_rows
from support import (
    MAIN_COMMAND,
    TINY_TRAIN_ARGS,
    assert_close,
    generate_prose,
    load_run_weights,
    save_random_model,
)
from test_formats import save_random_hf_model
from test_resume import (
    SINGLE_THREAD_ENV,
    corrupt_file,
    read_train_losses,
    run_until_interrupted,
    wait_for_step,
)

from langur_gpt.formats import export_model, load_model
from langur_gpt.runtime.folder import RunFolder
from langur_gpt.runtime.metrics import read_metrics
from langur_gpt.runtime.trainer import Trainer
from langur_gpt.runtime.validation import Validator


@pytest.fixture
def train_args(book):
    return [*TINY_TRAIN_ARGS, "--data", str(book), "--max-steps", "12"]


@pytest.fixture
def default_sighup():
    """`nohup pytest` ignores SIGHUP, and training and child processes would inherit that."""
    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, previous)


def load_weights(model):
    return {name: tensor.clone() for name, tensor in load_model(model)[0].state_dict().items()}


@pytest.mark.parametrize("signal_number", [signal.SIGHUP, signal.SIGINT, None])
def test_closed_stdout_does_not_prevent_checkpoint(cli, train_args, signal_number, default_sighup):
    command = [*MAIN_COMMAND, *train_args, "--max-steps", "9999", "--eval-every", "5"]
    with subprocess.Popen(
        command, env=SINGLE_THREAD_ENV, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        wait_for_step(".", 3, process)
        process.stdout.close()
        if signal_number:
            process.send_signal(signal_number)
        assert process.wait(60) in (128 + (signal_number or 13), 141)
    assert RunFolder(".").list_saved_steps() == [read_train_losses(".")[-1][0]]


def test_closed_stderr_before_first_step_saves_checkpoint(cli, book):
    save_random_model(Path("m.pt"))
    with subprocess.Popen(
        [*MAIN_COMMAND, "--init", "m.pt", "--data", book],
        env=SINGLE_THREAD_ENV,
        stderr=subprocess.PIPE,
    ) as process:
        process.stderr.close()
    assert process.returncode == 141 and RunFolder(".").list_saved_steps() == [1]


def test_run_interrupted_before_validation_can_generate(cli, train_args, default_sighup):
    run_until_interrupted(cli, train_args, 2, signal.SIGHUP)
    expected = cli("generate", "--seed", 1)
    Path("checkpoints/model.pt").unlink()  # as in a run of the first release
    assert cli("generate", "--seed", 1) == expected


def test_ignored_sighup_does_not_stop_training(cli, train_args, monkeypatch, default_sighup):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # as nohup does
    end_step = Trainer.end_step

    def send_sighup(*args):
        signal.raise_signal(signal.SIGHUP)
        end_step(*args)

    monkeypatch.setattr(Trainer, "end_step", send_sighup)
    assert cli.json(*train_args)["steps"] == 12


@pytest.mark.parametrize("crash", [True, False])
@pytest.mark.parametrize("validation_number", [1, 2, 3])  # periodic, last step, full validation set
def test_run_interrupted_during_validation_resumes(
    cli, train_args, monkeypatch, validation_number, crash
):
    Path("b.txt").write_text(generate_prose(13_000, 1), encoding="utf-8")
    train_args += ["--val-data", "b.txt", "--checkpoint-every", "5"]
    expected, loss, calls = cli.json(*train_args, "--out", "uninterrupted"), Validator.evaluate, []

    def interrupt_validation(self, limit=None):
        calls.append(limit)
        if len(calls) == validation_number:
            if crash:
                raise ZeroDivisionError
            signal.raise_signal(signal.SIGINT)
        return loss(self, limit)

    monkeypatch.setattr(Validator, "evaluate", interrupt_validation)
    with pytest.raises(ZeroDivisionError if crash else SystemExit):
        cli(*train_args)
    assert len(calls) == validation_number
    resume_flags = ["--resume"] if crash else []
    assert cli.json(*train_args, *resume_flags)["val_loss"] == expected["val_loss"]
    assert f"Resuming from step {10 if validation_number == 1 else 12}" in cli.err
    curves = [
        [row.get("val_loss") for row in read_metrics(Path(run, "metrics.jsonl"))]
        for run in (".", "uninterrupted")
    ]
    assert curves[0] == curves[1]


def test_original_command_restores_archived_run(cli, train_args):
    cli(*train_args, "--out", "uninterrupted")
    run_until_interrupted(cli, train_args, 5)
    cli(*train_args, "--max-steps", 2)
    run_until_interrupted(cli, [*train_args, "--seed", 9], 3)
    cli(*train_args)
    assert "Restoring this command" in cli.err and "Resuming from step 5" in cli.err
    assert_close(load_run_weights("."), load_run_weights("uninterrupted"), 0)
    assert (
        read_train_losses(".") == read_train_losses("uninterrupted")
        and len(RunFolder(".").list_earlier_runs()) == 2
    )


def test_run_excludes_its_log_from_data_and_reports_changed_files(cli, train_args, book):
    train_args = [*TINY_TRAIN_ARGS, "--data", "."]
    with open("anything.txt", "w") as log:
        log.write("Started by hand.\n")
        log.flush()
        subprocess.run(
            [*MAIN_COMMAND, *train_args, "--max-steps", "3"],
            stdout=log,
            stderr=log,
            env=SINGLE_THREAD_ENV,
            check=True,
        )
    Path("anything.txt").rename("train.log")
    assert cli.json("--resume", "--max-steps", 4)["steps"] == 4
    Path("notes.log").write_text("The cat.")
    assert "notes.log is new" in cli.error("--resume", "--max-steps", 5)
    book.write_text(generate_prose(9999), encoding="utf-8")
    assert "book.txt was edited" in cli.error("--resume", "--max-steps", 5)


def test_resume_archives_model_file_from_another_run(cli, train_args):
    cli(*train_args, "--out", "uninterrupted")
    cli(*train_args, "--out", "better", "--max-steps", 40)
    run_until_interrupted(cli, train_args, 11)
    shutil.copy("better/checkpoints/model.pt", "checkpoints/model.pt")
    cli(*train_args)
    assert "belongs to another run" in cli.err
    assert_close(load_run_weights("."), load_run_weights("uninterrupted"), 0)
    assert_close(load_run_weights("earlier_runs/1"), load_run_weights("better"), 0)


def test_resume_tolerates_corrupt_metrics_and_cache(cli, train_args, monkeypatch, tmp_path):
    monkeypatch.setenv("LANGUR_GPT_CACHE", str(tmp_path / ".cache"))
    cli(*train_args, "--out", "uninterrupted")
    run_until_interrupted(cli, train_args, 6)
    content = Path("metrics.jsonl").read_bytes()
    Path("metrics.jsonl").write_bytes(content[:300] + bytes(200) + content[500:] + bytes(99))
    corrupt_file(next(Path(".cache").glob("*.tokens")))
    os.truncate(next(Path(".cache").glob("*.tokenizer")), 9)
    cli(*train_args)
    assert (
        "Resuming from step 6" in cli.err
        and read_train_losses(".")[-6:] == read_train_losses("uninterrupted")[-6:]
    )
    for summary in Path(".cache").glob("*.json"):
        summary.write_text("{}")
    cli(*train_args)
    assert_close(load_run_weights("."), load_run_weights("uninterrupted"), 0)


@pytest.mark.parametrize("base", ["base", "base/checkpoints/checkpoint_step_4.pt"])
def test_adapter_loads_after_base_is_trained_or_deleted(
    cli, train_args, base, monkeypatch, tmp_path
):
    train_args += ["--out", "base", "--eval-every", "2", "--checkpoint-every", "2"]
    run_until_interrupted(cli, train_args, 4)
    lora_args = [
        "--init",
        base,
        "--data",
        "book.txt",
        "--lora-rank",
        2,
        "--max-steps",
        4,
        *CPU_FP32_FLAGS,
    ]
    cli(*lora_args, "--out", "uninterrupted")
    expected = load_weights("uninterrupted")
    run_until_interrupted(cli, lora_args, 2)
    cli(*train_args)
    cli(*lora_args)
    assert "Resuming from step 2" in cli.err
    shutil.rmtree("base")
    shutil.move("uninterrupted", "moved")
    monkeypatch.setenv("LANGUR_GPT_CACHE", str(tmp_path / "another"))
    assert_close([load_weights("."), load_weights("moved")], [expected] * 2, 0)


def test_new_finetune_uses_current_base_and_earlier_finetune_resumes(cli, train_args):
    train_args += ["--out", "base", "--eval-every", "2"]
    run_until_interrupted(cli, train_args, 4)
    lora_args = [
        "--init",
        "base",
        "--data",
        "book.txt",
        "--lora-rank",
        2,
        "--max-steps",
        4,
        *CPU_FP32_FLAGS,
    ]
    run_until_interrupted(cli, lora_args, 2)
    best_loss = cli.json(*train_args)["val_loss"]
    assert cli.json(*lora_args, "--max-steps", 1)["val_loss_before"] == pytest.approx(best_loss)
    cli(*lora_args)
    assert "Resuming from step 2" in cli.err


def test_stacked_adapter_loads_after_all_bases_are_deleted(cli, train_args):
    cli(*train_args, "--out", "a0")
    for depth in range(3):
        cli(
            "--init",
            f"a{depth}",
            "--out",
            f"a{depth + 1}",
            "--data",
            "book.txt",
            "--lora-rank",
            2,
            "--max-steps",
            1,
        )
    expected = load_weights("a3")
    for depth in range(3):
        shutil.rmtree(f"a{depth}")
    assert_close(load_weights("a3"), expected, 0)


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_model_file_contains_no_training_text_or_paths(cli, tmp_path, lora_rank):
    save_random_hf_model(tmp_path / "secret_directory" / "base", "llama")
    rows = [row | {"prompt": f"secret {row['prompt']}"} for row in create_sft_rows(9)]
    cli(
        "--init",
        "secret_directory/base",
        "--data",
        write_rows("secret.jsonl", rows),
        "--lora-rank",
        lora_rank,
        "--max-steps",
        2,
        *CPU_FP32_FLAGS,
    )
    assert "secret" in cli("generate", "--max-new-tokens", 1)
    Path("sent").mkdir()
    shutil.copy("checkpoints/model.pt", "sent")
    assert "secret" not in cli("generate", "sent", "--max-new-tokens", 1) + cli("inspect", "sent")
    with zipfile.ZipFile("sent/model.pt") as archive:
        file_contents = [archive.read(name) for name in archive.namelist()]
    file_contents += [
        path.read_bytes()
        for path in export_model(".", "out", "peft" if lora_rank else "hf").iterdir()
    ]
    assert not [
        data for data in file_contents if b"secret" in data or str(tmp_path).encode() in data
    ]
    info = torch.load("sent/model.pt", weights_only=True)["info"]
    assert info.keys() <= {
        "run",
        "conversations",
        "base",
        "step",
        "val_loss",
        "val_items",
        "probe",
    }
