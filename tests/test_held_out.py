"""Validation data is excluded from training, and noise does not select the best weights."""

import random
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from chat_support import create_sft_rows, write_rows
from support import TINY_TRAIN_ARGS, create_small_config, generate_prose, get_small_bpe

from gpt import GPT
from langur_gpt.cli.args import TrainArgs
from langur_gpt.data.collator import ConcatenatedSpans
from langur_gpt.data.corpus import load_corpus
from langur_gpt.data.sources import Source
from langur_gpt.formats import load_model
from langur_gpt.planning.data_config import get_training_sources
from langur_gpt.runtime.metrics import read_metrics
from langur_gpt.runtime.validation import Validator
from training import TextDataset, train


def build_corpus(data, val_data=None, **flags):
    [pair] = get_training_sources(
        TrainArgs.from_flags(dict(data=data, val_data=val_data, **flags))
    ).pairs
    return load_corpus(*pair, get_small_bpe(), 32)


def decode_splits(corpus):
    return [get_small_bpe().decode(part[:]) for part in (corpus.train, corpus.val)]


def decode_examples(data):
    return [get_small_bpe().decode(example.ids) for example in data]


def write_file(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text, encoding="utf-8")
    return name


def test_duplicate_conversations_do_not_cross_splits(cli):
    corpus = build_corpus(write_rows("a.jsonl", create_sft_rows(60) * 3))
    train_data, held_out = decode_examples(corpus.train), decode_examples(corpus.val)
    assert (len(train_data), len(set(held_out))) == (171, 3) and not set(train_data) & set(held_out)
    question_rows = [
        {"question": row["prompt"], "answer": row["completion"]} for row in create_sft_rows(20, 50)
    ]
    corpus = build_corpus("a.jsonl", write_rows("b.jsonl", question_rows))
    assert (len(corpus.train), len(corpus.val)) == (150, 20)
    assert "Removed 30 examples" in cli.capsys.readouterr().err


@pytest.mark.parametrize("size", [30, 300, 3000])
def test_duplicate_documents_do_not_cross_splits(cli, size):
    documents = [f"{i} {generate_prose(size, i)}" for i in range(6000 // size + 9)]
    train_data, held_out = decode_splits(
        build_corpus(write_rows("a.jsonl", [{"text": text} for text in documents * 3]))
    )
    parts = [part for part in held_out.split("<|endoftext|>") if len(part) > 25]
    assert parts and not any(part in train_data for part in parts)
    assert len(train_data) > 0.75 * 3 * sum(map(len, documents))


def test_deduplication_handles_frequent_documents_and_trailing_whitespace(cli):
    rows = [
        {"text": f"{i} {generate_prose(40, i).strip()}" + " " * (n % 2)}
        for n in range(30)
        for i in range(60)
    ]
    train_data, held_out = decode_splits(build_corpus(write_rows("a.jsonl", rows)))
    assert (
        held_out.split("<|endoftext|>")[1].strip() not in train_data
        and "repeats" not in cli.capsys.readouterr().err
    )
    corpus = build_corpus(write_rows("b.jsonl", rows[:60]), write_rows("c.jsonl", rows[:60][::-1]))
    assert len(corpus.val) < len(corpus.train) / 9


def test_shared_preamble_is_kept_as_boilerplate(cli):
    preamble = generate_prose(700, 999)
    train_data, _ = decode_splits(
        build_corpus(
            write_rows("a.jsonl", [{"text": preamble + generate_prose(400, i)} for i in range(60)])
        )
    )
    assert train_data.count(preamble) >= 55


def test_validation_passage_is_removed_from_training_file(cli):
    before, inside, after = (
        generate_prose(size, seed) for seed, size in enumerate([3000, 2000, 3000])
    )
    train_data, _ = decode_splits(
        build_corpus(write_file("a.txt", before + inside + after), write_file("b.txt", inside))
    )
    assert train_data == f"<|endoftext|>{before}{after}<|endoftext|>"


def test_validation_subdirectory_is_excluded_from_training(cli):
    write_file("books/a.txt", generate_prose(900))
    write_file("books/later/b.txt", "A short book.")
    train_data, held_out = decode_splits(build_corpus("books", "books/later"))
    assert "short book" in held_out and "short book" not in train_data
    assert "b.txt" in cli.capsys.readouterr().err


def test_identical_sources_are_split_and_repetitive_text_is_reported(cli, book):
    assert decode_splits(
        build_corpus(str(book), str(shutil.copy(book, "copy.txt")))
    ) == decode_splits(build_corpus(str(book)))
    assert decode_splits(build_corpus(str(book), str(book))) == decode_splits(
        build_corpus(str(book))
    )
    assert cli.capsys.readouterr().err.count("a part of it is held out") == 2
    assert len(build_corpus(write_file("a.txt", "the cat sees\n" * 2000)).train) > 7000
    assert "only repeats" in cli.capsys.readouterr().err


@pytest.mark.parametrize(
    "names",
    [
        "train.jsonl valid.jsonl test.jsonl",
        "a/b/train.jsonl c/d/val.jsonl c/d/test.jsonl",
        "x.train.jsonl x.dev.jsonl x.test.jsonl",
        "train/0.jsonl validation/0.jsonl test/0.jsonl",
    ],
)
def test_file_names_determine_splits(cli, names):
    for name, rows in zip(
        names.split(),
        (create_sft_rows(9), create_sft_rows(3, 10), create_sft_rows(2, 20)),
        strict=True,
    ):
        write_rows(f"set/{name}", rows)
    for data in ("set", shutil.make_archive("set", "zip", ".", "set")):
        corpus = build_corpus(data)
        assert (len(corpus.train), len(corpus.val)) == (9, 3)
        assert "Not read: " in cli.capsys.readouterr().err
    corpus = build_corpus("set", split="all")
    assert len(corpus.train) + len(corpus.val) == 14
    cli(
        *TINY_TRAIN_ARGS,
        "--data",
        "set",
        "--max-steps",
        1,
        "--max-seq-len",
        64,
        "--tokenizer",
        "bpe",
    )
    assert cli.json("eval", "--data", "set")["data"] == "set (test)"


def test_source_tree_is_not_split(cli):
    for name in (
        "train.py",
        "test/a.py",
        "test/b.txt",
        "eval.py",
        "night_train.md",
        "a.md",
        "b.md",
    ):
        write_file(f"code/{name}", generate_prose(200))
    [source] = get_training_sources(TrainArgs(data=["code"])).train
    assert len(source.files) == 7
    assert "a.md has none" in cli.capsys.readouterr().err


@pytest.mark.parametrize(
    ("names", "expected_train", "expected_val"),
    [
        ("train.txt valid.txt notes.txt", "train.txt", "valid.txt"),
        ("x_train.txt x_dev.txt README.md load.py", "x_train.txt", "x_dev.txt"),
        ("a.txt b.txt valid.txt test.txt", "a.txt b.txt", "valid.txt"),
        ("a.md testing.md training.md", "a.md testing.md training.md", ""),
    ],
)
def test_files_without_split_name_are_read_or_reported(cli, names, expected_train, expected_val):
    for name in names.split():
        write_file(f"set/{name}", name)
    sources = get_training_sources(TrainArgs(data=["set"]))
    assert [file.name for file in sources.train[0].files] == expected_train.split()
    assert [file.name for source in sources.val for file in source.files] == expected_val.split()
    log = cli.capsys.readouterr().err
    assert all(name in log for name in {*names.split()} - {*expected_train.split(), expected_val})


@pytest.mark.parametrize("seed", range(10))
def test_concatenated_spans_slice_like_an_array(seed):
    rng, tokens = random.Random(seed), np.arange(99)
    spans = [tuple(sorted(rng.sample(range(99), 2))) for _ in range(rng.randint(1, 5))]
    joined, expected = ConcatenatedSpans(tokens, spans), [i for span in spans for i in range(*span)]
    for _ in range(50):
        start, stop = sorted(rng.choices(range(len(expected) + 5), k=2))
        assert joined[start:stop].tolist() == expected[start:stop]


def test_close_validation_losses_are_compared_on_more_data(monkeypatch):
    """Step 2 is best on the validation subset, but step 3 is best on the full set."""
    model = GPT(create_small_config(max_steps=4, eval_every=1, train_seq_len=8, batch_size=1))
    model.register_buffer("step", torch.zeros(()))
    subset_losses, full_losses = [5.0, 3.0, 3.2, 3.1], [5.0, 3.3, 3.15, 3.25]
    monkeypatch.setattr(
        Validator,
        "compute_loss",
        lambda _, __, limit: (
            {"val_loss": (subset_losses if limit == 1024 else full_losses)[int(model.step) - 1]},
            1,
        ),
    )
    data = TextDataset(np.arange(99_999) % 67, 8)
    result = train(model, data, data, on_step=lambda step, _: model.step.fill_(step))
    assert (result["best_step"], result["val_loss"], model.step) == (3, 3.15, 3)


def test_last_logged_val_loss_matches_summary(cli, book):
    result = cli.json(
        *TINY_TRAIN_ARGS,
        "--data",
        book,
        "--val-data",
        write_file("b.txt", generate_prose(15_000, 1)),
        "--max-steps",
        20,
    )
    rows = [row for row in read_metrics(Path("metrics.jsonl")) if "val_loss" in row]
    assert [row["val_loss_is_partial"] for row in rows] == [True, False]
    assert rows[-1]["val_loss"] == result["val_loss"]


def test_escaped_newline_separator_splits_documents_and_example_prompts(cli):
    names = [
        first + last for first in ("bal", "tor", "wen", "mik") * 9 for last in ("an", "ith", "osk")
    ]
    names = [f"{name}{'xyz'[i % 3]}{i}" for i, name in enumerate(names)]
    argv = [*TINY_TRAIN_ARGS, "--data", write_file("names.txt", "\n".join(names)), "--max-steps", 1]
    samples = cli.json(*argv, "--separator", r"\n")["samples"]
    assert all(any(name.startswith(sample["prompt"]) for name in names) for sample in samples)
    assert "\n" not in load_model(".")[1].state["characters"]
    assert "does not contain '==='" in cli.error(*argv, "--separator", "===")


def test_user_files_in_run_directory_names_are_read_and_archive_is_listed_once(cli, monkeypatch):
    names = ["checkpoints/a.txt", "earlier_runs/b.txt", "metrics.jsonl", "tensorboard/c.txt"]
    for name in names:
        write_file(f"notes/{name}", '{"text": "mine"}')
    monkeypatch.setattr(zipfile.Path, "iterdir", None)  # each call reads all the archive's names
    for data in ("notes", shutil.make_archive("notes", "zip", "notes")):
        assert [file.name for file in Source(data).files] == [Path(name).name for name in names]
