"""Run comparison, training progress output, the top-level help and the notebook."""

import statistics
from pathlib import Path

import pytest
from support import ROOT, TINY_TRAIN_ARGS
from test_resume import run_until_interrupted


def test_plot_groups_seeds_by_differing_flags(cli, book):
    runs = {
        f"{ffn}{seed}": ["--ffn", ffn, "--seed", seed]
        for ffn in ("gelu", "swiglu")
        for seed in (1, 2)
    }
    losses = [
        cli.json(*TINY_TRAIN_ARGS, "--data", book, "--max-steps", 4, "--out", out, *flags)[
            "val_loss"
        ]
        for out, flags in runs.items()
    ]
    for axis in ("step", "tokens", "time"):
        _, gelu, swiglu, path = cli("plot", *runs, "--x", axis, "--out", "a.svg").splitlines()
    mean, stdev = statistics.mean(losses[:2]), statistics.stdev(losses[:2])
    assert gelu.split()[:6] == ["--ffn", "gelu", "2", f"{mean:.4f}", "±", f"{stdev:.4f}"]
    assert swiglu.startswith("--ffn swiglu")
    assert Path(path).read_text("utf-8").count("of 2 runs)") == 2


def test_plot_does_not_aggregate_unfinished_or_incomparable_runs(cli, book):
    argv = [*TINY_TRAIN_ARGS, "--data", book, "--max-steps", 4]
    cli(*argv, "--out", "a")
    cli(
        *argv, "--out", "b", "--seed", 1, "--batch-size", 4, "--eval-every", 2
    )  # resolves to equal settings
    run_until_interrupted(cli, [*argv, "--out", "c", "--seed", 2], 2)
    cli(*argv, "--out", "d", "--tokenizer", "bpe")
    lines = cli("plot", "a", "./a", "b", "c", "d").splitlines()
    assert [line.split()[:3] for line in lines[1:3]] == [
        ["--tokenizer", "char", "2"],
        ["--tokenizer", "char,", "unfinished"],
    ]
    assert "cannot be compared" in cli.err


def test_each_validation_logs_a_sample(cli, book):
    cli(*TINY_TRAIN_ARGS, "--data", book, "--max-steps", 9, "--eval-every", 3)
    assert cli.err.count("\n  > ") == 2  # the final validation prints the run's 3 samples instead


def test_wandb_receives_metrics_but_no_text(cli, book, monkeypatch, tmp_path):
    pytest.importorskip("wandb")
    for name, value in {
        "MODE": "offline",
        "ERROR_REPORTING": "false",
        "CACHE_DIR": tmp_path,
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    cli(*TINY_TRAIN_ARGS, "--data", book, "--max-steps", 4, "--eval-every", 2, "--wandb")
    [log] = [path.read_bytes() for path in Path().glob("checkpoints/wandb/offline-*/*.wandb")]
    assert log.count(b"train_loss") >= 4 and b"val_loss" in log and b"d_model" in log
    assert b"book.txt" not in log and b"  > " not in log


def test_help_lists_commands_and_common_flags_first(cli):
    with pytest.raises(SystemExit):
        cli("--help")
    offsets = [
        cli.out.index(fragment)
        for fragment in ("  serve ", "examples", "--preset {", "--rope-theta")
    ]
    assert offsets == sorted(offsets)


def test_notebook_executes_and_reduces_validation_loss(tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbformat.read(ROOT / "docs" / "notebook.ipynb", 4)
    notebook.cells.append(nbformat.v4.new_code_cell('assert result["val_loss"] < unigram_loss - 1'))
    nbclient.NotebookClient(
        notebook, timeout=280, resources={"metadata": {"path": ROOT / "docs"}}
    ).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) >= 6
