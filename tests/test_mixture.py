"""Training on a mixture of sources."""

from collections import Counter
from pathlib import Path

import pytest
from chat_support import create_sft_rows, write_rows
from support import TINY_TRAIN_ARGS, assert_close, generate_prose, get_small_bpe, load_run_weights
from test_resume import run_until_interrupted

from langur_gpt.data.collator import fetch_items, get_step_indices
from langur_gpt.data.corpus import load_corpus
from langur_gpt.data.mixture import Mixture, load_mixture
from langur_gpt.data.sources import Source
from langur_gpt.runtime.metrics import read_metrics


@pytest.fixture
def two_source_args(cli):
    Path("a.txt").write_text(generate_prose(20_000), encoding="utf-8")
    Path("b.txt").write_text("".join(f"{n * n} " for n in range(1500)), encoding="utf-8")
    return [*TINY_TRAIN_ARGS, "--data", "a.txt", "--data", "b.txt", "--max-steps", "6"]


def test_mixture_keeps_proportions_and_completes_epochs_per_source():
    mixture = Mixture([[("a", i) for i in range(70)], [("b", i) for i in range(9)]], [30, 10])
    items = fetch_items(mixture, get_step_indices(0, 400, len(mixture), None))
    for start in range(0, 400, 8):
        assert Counter(kind for kind, _ in items[start : start + 8]) == {"a": 6, "b": 2}
    for kind, size in (("a", 70), ("b", 9)):
        indices = [i for name, i in items if name == kind]
        assert sorted(indices[:size]) == sorted(indices[size : 2 * size]) == list(range(size))
        assert indices[:size] != indices[size : 2 * size]


def test_val_loss_is_reported_per_source(cli, two_source_args):
    for name, text in (("va.txt", generate_prose(900, 1)), ("vb.txt", "12 345 6789 " * 30)):
        Path(name).write_text(text, encoding="utf-8")
    result = cli.json(
        *two_source_args, "--val-data", "va.txt", "--val-data", "vb.txt", "--mix", "3,1"
    )
    assert "75% of the mix" in cli.err
    a, b = (
        cli.json("eval", "--data", f, "--precision", "fp32")["loss"] for f in ("va.txt", "vb.txt")
    )
    assert result["val_losses"] == pytest.approx({"a.txt": a, "b.txt": b}, abs=1e-4)
    assert result["val_loss"] == pytest.approx((3 * a + b) / 4, abs=1e-4)
    assert read_metrics(Path("metrics.jsonl"))[-1]["val_losses"] == result["val_losses"]
    result = cli.json(*two_source_args, "--val-data", "vb.txt")
    assert result["val_loss"] == result["val_losses"]["vb.txt"] and len(result["val_losses"]) == 3


def test_higher_mix_weight_lowers_loss_of_that_source(cli, two_source_args):
    first, second = (
        cli.json(*two_source_args, "--max-steps", 40, "--mix", mix)["val_losses"]
        for mix in ("20,1", "1,20")
    )
    assert first["a.txt"] < second["a.txt"] and first["b.txt"] > second["b.txt"]


def test_validation_text_is_excluded_from_other_sources(two_source_args):
    Path("c.txt").write_text(generate_prose(9000, 5) + generate_prose(20_000), encoding="utf-8")
    sources = [(Source("a.txt"), None), (Source("c.txt"), None)]
    a, c = load_mixture(
        sources, None, None, lambda *pair: load_corpus(*pair, get_small_bpe(), 32)
    ).parts
    held_out = get_small_bpe().decode(a.val)[50:-50]
    assert held_out in generate_prose(20_000) and held_out not in get_small_bpe().decode(c.train[:])


def test_mixture_resumes_exactly_and_matches_toml_config(cli, two_source_args):
    Path("run.toml").write_text('data = ["a.txt", "b.txt"]\nmix = [1, 2]\nmax_steps = 6')
    cli(*TINY_TRAIN_ARGS, "--config", "run.toml", "--out", "uninterrupted")
    run_until_interrupted(cli, [*two_source_args, "--mix", "1,2"], 3)
    cli("--resume")
    assert_close(load_run_weights("."), load_run_weights("uninterrupted"), 0)


def test_mixture_accepts_text_and_conversations(cli, two_source_args):
    examples = write_rows("examples.jsonl", create_sft_rows(40))
    result = cli.json(*two_source_args, "--data", examples, "--max-seq-len", 64)
    assert list(result["val_losses"]) == ["a.txt", "b.txt", examples]


@pytest.mark.parametrize(
    "flags",
    ["--mix 1", "--mix 1,0", "--mix 1,nan", "--mix a,b", "--data a.txt", "--val-data x " * 3],
)
def test_invalid_mixture_flags_are_rejected(cli, two_source_args, flags):
    assert flags.split()[0] in cli.error(*two_source_args, *flags.split())
