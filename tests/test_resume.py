"""Checkpointing and resuming, in one process and under DDP and FSDP."""

import errno
import os
import pickle
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from processes import PythonProcess, run_python, run_two_ranks
from support import MAIN_COMMAND, TINY_TRAIN_ARGS, assert_close, load_run_weights

from langur_gpt.runtime.folder import RunFolder
from langur_gpt.runtime.metrics import read_metrics
from langur_gpt.runtime.trainer import Trainer

SINGLE_THREAD_ENV = os.environ | {"OMP_NUM_THREADS": "1"}


@pytest.fixture
def train_args(book):
    return [*TINY_TRAIN_ARGS, "--data", str(book), "--max-steps", "12", "--checkpoint-every", "3"]


def run_until_interrupted(cli, train_args, step, signal_number=signal.SIGINT):
    """Start training, raise `signal_number` during `step`, and check the exit code."""
    original_end_step = Trainer.end_step

    def end_step(self, *args):
        if self.state.step + 1 == step:
            signal.raise_signal(signal_number)
        original_end_step(self, *args)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as exit_info:
        patch.setattr(Trainer, "end_step", end_step)
        cli(*train_args)
    assert exit_info.value.code == 128 + signal_number
    assert "same command" in cli.err


def read_train_losses(run_directory):
    """Return the (step, train_loss) pairs in the run's metrics.jsonl."""
    metrics = read_metrics(Path(run_directory) / "metrics.jsonl")
    return [(row["step"], row["train_loss"]) for row in metrics]


def corrupt_file(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "extra_flags",
    ["--dropout 0.1 --sampled-tokens 8", "--recipe plain --precision fp16", "--num-experts 3"],
)
def test_interrupted_run_resumes_exactly_from_last_valid_checkpoint(cli, train_args, extra_flags):
    train_args += extra_flags.split()
    cli(*train_args, "--out", "uninterrupted")
    run_until_interrupted(cli, train_args, 4)
    run_until_interrupted(cli, train_args, 8, signal.SIGTERM)
    corrupt_file(Path("checkpoints/checkpoint_step_8.pt"))
    cli(*train_args)
    assert "damaged" in cli.err
    assert "Resuming from step 6" in cli.err
    assert_close(load_run_weights("."), load_run_weights("uninterrupted"), 0)
    assert read_train_losses(".") == read_train_losses("uninterrupted")


def test_resume_hint_says_to_remove_restart_flag(cli, train_args):
    run_until_interrupted(cli, [*train_args, "--restart"], 4)
    assert "without --restart" in cli.err


def wait_for_step(run_directory, step, process):
    metrics_path = Path(run_directory) / "metrics.jsonl"
    while not metrics_path.exists() or metrics_path.read_bytes().count(b"\n") < step:
        assert process.poll() is None
        time.sleep(0.002)


def test_killed_run_resumes_exactly(cli, train_args):
    train_args += ["--max-steps", "80", "--checkpoint-every", "1", "--dropout", "0.1"]
    run_python(MAIN_COMMAND[1], *train_args, "--out", "uninterrupted")
    rng = random.Random(0)
    for step in (10, 35):
        process = PythonProcess(MAIN_COMMAND[1], *train_args)
        wait_for_step(".", step, process)
        assert process.wait_for_result(timeout=rng.random() / 50).returncode
    run_python(MAIN_COMMAND[1], *train_args)
    assert_close(load_run_weights("."), load_run_weights("uninterrupted"), 0)
    assert read_train_losses(".") == read_train_losses("uninterrupted")
    assert not Path("earlier_runs").exists()


def test_new_run_archives_previous_outputs_only_after_input_validation(cli, train_args):
    cli(*train_args)
    Path("checkpoints/notes.txt").write_text("user notes")
    previous_model_bytes = Path("checkpoints/model.pt").read_bytes()
    cli.error(*train_args, "--data", "missing.txt")
    assert not Path("earlier_runs").exists()
    cli(*train_args, "--seed", 1)
    assert "earlier_runs" in cli.err
    assert Path("checkpoints/notes.txt").exists()
    assert Path("earlier_runs/1/checkpoints/model.pt").read_bytes() == previous_model_bytes
    assert Path("earlier_runs/1/loss_curve.png").exists()


def test_changed_config_or_data_prevents_resume(cli, train_args, book):
    run_until_interrupted(cli, train_args, 4)
    assert "--d-model was 32" in cli.error(*train_args, "--resume", "--d-model", 64)
    book.write_text(book.read_text(encoding="utf-8")[::-1], encoding="utf-8")
    assert "data" in cli.error(*train_args, "--resume")
    cli(*train_args)
    assert "not resuming" in cli.err
    assert Path("earlier_runs/1/checkpoints/checkpoint_step_4.pt").exists()


def test_finished_run_resumes_with_larger_max_steps(cli, train_args):
    initial_result = cli.json(*train_args)
    assert "Raise --max-steps" in cli.error("--resume")
    resumed_result = cli.json("--resume", "--max-steps", 30, "--device", "cpu")
    assert resumed_result["val_loss"] < initial_result["val_loss"]
    assert [step for step, _ in read_train_losses(".")] == list(range(1, 31))


def test_checkpoint_minutes_triggers_saves(cli, train_args):
    train_args += ["--checkpoint-every", 999, "--checkpoint-minutes", 1e-9]
    cli(*train_args, "--keep-checkpoints", 3)
    assert RunFolder(".").list_saved_steps() == [12, 11, 10]


def test_disk_full_error_is_reported_and_preserves_last_checkpoint(cli, train_args, monkeypatch):
    run_until_interrupted(cli, train_args, 4)

    def simulate_disk_full(checkpoint, stream):
        stream.write(b"partial")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", simulate_disk_full)
        assert "disk is full" in cli.error(*train_args)
    assert not list(Path("checkpoints").glob(".*partial"))
    cli(*train_args)
    assert "Resuming from step 4" in cli.err


def test_locked_output_directory_is_rejected(cli, train_args):
    with RunFolder(".") as run_directory:
        run_directory.lock()
        assert "Another run" in cli.error(*train_args)


class UnsafePickle:
    """Creates the directory `executed` if it is unpickled without restrictions."""

    def __reduce__(self):
        return os.mkdir, ("executed",)


def test_corrupt_unsafe_unrecognized_and_newer_checkpoints_are_rejected(cli, train_args):
    cli(*train_args)
    valid_bytes = Path("checkpoints/model.pt").read_bytes()
    Path("truncated.pt").write_bytes(valid_bytes[:-999])
    Path("corrupt.pt").write_bytes(valid_bytes)
    corrupt_file(Path("corrupt.pt"))
    torch.save({"format": "langur-gpt", "x": UnsafePickle()}, "unsafe.pt")
    torch.save({"weight": torch.ones(1)}, "unrecognized.pt")
    for file_name in ("truncated.pt", "corrupt.pt", "unsafe.pt", "unrecognized.pt"):
        assert "damaged" in cli.error("generate", file_name)
    torch.save({"format": "langur-gpt", "version": 99}, "newer.pt")
    assert "Upgrade" in cli.error("generate", "newer.pt")
    assert not Path("executed").exists()


def test_sharded_checkpoint_metadata_cannot_execute_code(cli):
    from langur_gpt.checkpoint.distributed import load_shards
    from langur_gpt.checkpoint.serialization import DamagedCheckpoint

    Path(".metadata").write_bytes(pickle.dumps(UnsafePickle()))
    with pytest.raises(DamagedCheckpoint):
        load_shards(Path("."), {"x": torch.ones(1)})
    assert not Path("executed").exists()


def start_torchrun(train_args):
    launcher_args = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [sys.executable, *launcher_args, "--nproc-per-node=2", MAIN_COMMAND[1], *train_args]
    return subprocess.Popen(
        command, env=SINGLE_THREAD_ENV, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )


@pytest.mark.parametrize(
    ("parallel", "extra_flags"),
    [
        ("ddp", "--recipe plain --num-experts 4 --balance-weight 0"),
        ("ddp", "--sampled-tokens 8"),
        ("fsdp", "--recipe plain --activation-checkpointing"),
        ("fsdp", "--num-layers 3 --ffn-hidden 33"),  # neither is divisible by the world size
        ("fsdp", "--num-experts 4 --balance-weight 0 --sampled-tokens 8"),
    ],
)
def test_resume_across_world_sizes_matches_single_process(cli, train_args, parallel, extra_flags):
    # The 5 sequences of a step split unevenly between the ranks: 3 and 2.
    train_args += [*extra_flags.split(), "--batch-size", "1", "--grad-accum-steps", "5"]
    cli(*train_args, "--out", "reference")
    run_until_interrupted(cli, train_args, 2)
    result = run_two_ranks(MAIN_COMMAND[1], *train_args, "--parallel", parallel, "--json")
    assert result.stdout.count("val_loss") == result.stderr.count("Resuming") == 1
    assert dict(read_train_losses(".")) == pytest.approx(
        dict(read_train_losses("reference")), abs=1e-4
    )
    assert_close(load_run_weights("."), load_run_weights("reference"), 2e-3)
    # A single process resumes from the checkpoint that two ranks saved.
    resume_args = ["--resume", "--max-steps", 15, "--device", "cpu", "--precision", "fp32"]
    for run_directory in (".", "reference"):
        cli(*resume_args, "--out", run_directory)
    assert dict(read_train_losses(".")) == pytest.approx(
        dict(read_train_losses("reference")), abs=1e-4
    )


def test_distributed_run_exits_and_resumes_after_rank_is_killed(cli, train_args):
    import psutil

    train_args += ["--max-steps", "60", "--parallel", "fsdp"]
    process = start_torchrun(train_args)
    wait_for_step(".", 8, process)
    psutil.Process(process.pid).children()[-1].kill()
    _, stderr = process.communicate(timeout=60)
    assert process.returncode
    assert "lost contact" in stderr
    assert "Resuming" in run_two_ranks(MAIN_COMMAND[1], *train_args).stderr
    assert [step for step, _ in read_train_losses(".")] == list(range(1, 61))
