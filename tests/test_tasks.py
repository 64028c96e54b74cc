"""`eval --metric`, `eval --task`, and batch generation."""

import json
from pathlib import Path

import pytest
import torch
from chat_support import CPU_FP32_FLAGS, write_rows
from support import get_small_bpe, save_random_model

from langur_gpt.cli import batch_generate
from langur_gpt.data.chat_formats import RecordReader
from langur_gpt.data.prompt_dataset import parse_task_record
from langur_gpt.data.readers import Columns
from langur_gpt.evaluation.metrics import load_metric, score_number_match

PROMPTS = [f"the cat {i}" for i in range(9)]
MODEL_ARGS = ["model.pt", *CPU_FP32_FLAGS, "--max-new-tokens", 5]


@pytest.fixture
def model(cli):
    return save_random_model(Path("model.pt"))


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text("utf-8").split("\n")[:-1]]


def generate_greedy(cli):
    argv = [arg for prompt in PROMPTS for arg in ("--prompt", prompt)]
    return [
        r["text"] for r in cli.json("generate", *MODEL_ARGS, "--temperature", 0, *argv)["results"]
    ]


@pytest.mark.parametrize(
    ("completion", "answer", "expected"),
    [
        ("12 + 30 = 42.", "42", True),
        ("42, or else 43", "42", False),
        ("$1,200.00", "so #### 1200", True),
        ("10-3", "3", True),
        ("it is -3", "3", False),
        ("about .5", "0.5", True),
        ("3/2", "1/2", False),
        ("0.5", "1/2", True),
        ("-$5", "5", False),
        ("none", "0", False),
        ("0.000015", "1.5E-05", True),
        ("12", "1E+12", False),
        ("2 eggs", "2", True),
    ],
)
def test_number_metric_compares_last_numbers(completion, answer, expected):
    assert score_number_match("", completion, answer) == expected


def test_metric_scores_same_completions_as_generate(cli, model):
    texts = generate_greedy(cli)
    rows = [
        {"prompt": p, "answer": t if i < 3 else "no"}
        for i, (p, t) in enumerate(zip(PROMPTS, texts, strict=True))
    ]
    command = ["eval", *MODEL_ARGS, "--data", write_rows("a.jsonl", rows), "--metric", "exact"]
    result = cli.json(*command, "--out", "answers.jsonl")
    assert (result["score"], result["examples"]) == (pytest.approx(1 / 3), 9)
    assert result["standard_error"] == pytest.approx(1 / 6)
    assert [row["completion"] for row in read_jsonl("answers.jsonl")] == texts
    assert "exists" in cli.error(*command, "--out", "answers.jsonl")
    Path("m.py").write_text("def get_length(prompt, completion, answer): return len(prompt)")
    assert cli.json(*command, "--metric", "m.py:get_length")["score"] == 9
    assert "no function" in cli.error(*command, "--metric", "m.py:other")


@pytest.mark.parametrize(
    "fields",
    [
        {"choices": ["cat", "dog"], "answer": 1},
        {"choices": '["cat", "dog"]', "answer": "B"},
        {"options": ["cat", "dog"], "label": 1},
        {"choices": {"text": ["cat", "dog"], "label": ["A", "B"]}, "answerkey": "B"},
        {"choices": ["cat", "dog"], "answer": "dog"},
        {"a": "cat", "b": "dog", "c": "", "answer": "B"},
    ],
)
def test_multiple_choice_formats_parse_to_same_task(fields):
    record = parse_task_record(RecordReader(Columns()), "line 1", {"question": "Who?"} | fields)
    assert (record.answer, record.choices) == ("dog", ["cat", "dog"])


def test_integer_answer_with_string_choices_is_index():
    row = {"question": "Which?", "choices": ["1", "2", "4"], "answer": 2}
    assert parse_task_record(RecordReader(Columns()), "line 1", row).answer == "4"


@pytest.mark.parametrize("answer", ["1,5", "1 200", "1\xa0200", "1.200,5", "1'200"])
def test_ambiguous_number_reference_is_rejected(cli, model, answer):
    data = write_rows("a.jsonl", [{"prompt": "a", "answer": answer}])
    assert "not one number" in cli.error("eval", *MODEL_ARGS, "--data", data, "--metric", "number")


def test_unnamed_columns_are_preserved_and_not_parsed_as_choices(cli, model):
    lines = [",prompt,answer,a,b,,", *(f"{i},{p},0,1,2,note," for i, p in enumerate(PROMPTS))]
    Path("a.csv").write_text("\n".join(lines))
    cli("eval", *MODEL_ARGS, "--data", "a.csv", "--metric", "exact", "--out", "b.jsonl")
    assert "Unused fields: a, b, column 1, column 6\n" in cli.err
    assert [row["completion"] for row in read_jsonl("b.jsonl")] == generate_greedy(cli)
    cli("generate", *MODEL_ARGS, "--data", "a.csv", "--out", "c.jsonl")
    assert [*read_jsonl("c.jsonl")[1].values()][:-2] == ["1", PROMPTS[1], "0", "1", "2", "note"]


def test_records_labelled_false_are_skipped(cli, model):
    rows = [{"prompt": p, "answer": "a", "label": i < 4} for i, p in enumerate(PROMPTS)]
    command = ["eval", *MODEL_ARGS, "--metric", "exact", "--data"]
    assert cli.json(*command, write_rows("a.jsonl", rows))["examples"] == 4
    assert "5 skipped: label is false" in cli.err
    classes = [{"text": row["prompt"], "label": row["label"]} for row in rows]
    assert cli.json(*command, write_rows("b.jsonl", classes))["examples"] == 9


@pytest.mark.parametrize("flag", ["--stride", "--context", "--reference"])
def test_task_eval_rejects_inapplicable_flags(cli, flag):
    assert flag in cli.error("eval", "--data", "a.jsonl", "--metric", "exact", flag, 2)


def test_prompt_column_is_entire_prompt(cli, model):
    rows = [
        {"ticket": p, "system": "Linux", "history": "long", "answer": ["a", "b"]} for p in PROMPTS
    ]
    flags = ["--data", write_rows("a.jsonl", rows), "--prompt-column", "ticket", "--out", "b.jsonl"]
    cli("generate", *MODEL_ARGS, "--temperature", 0, *flags)
    assert [row["completion"] for row in read_jsonl("b.jsonl")] == generate_greedy(cli)


def test_choice_metric_selects_most_likely_class(cli, model):
    classes, encode = ["dog", "old", "the"], get_small_bpe().encode

    def compute_logprob(prompt, choice):
        ids, token_count = torch.tensor([encode(f"{prompt} {choice}")]), len(encode(f" {choice}"))
        logprobs = model(ids[:, :-1])[0][0].log_softmax(-1).gather(1, ids[0, 1:, None])
        return logprobs[-token_count:].sum()

    rows = [{"text": prompt, "label": classes[i % 3]} for i, prompt in enumerate(PROMPTS)]
    cli(
        "eval",
        *MODEL_ARGS,
        "--data",
        write_rows("a.jsonl", rows),
        "--metric",
        "choice",
        "--out",
        "b.jsonl",
    )
    expected = [
        max(classes, key=lambda choice: compute_logprob(prompt, choice)) for prompt in PROMPTS
    ]
    assert [row["completion"] for row in read_jsonl("b.jsonl")] == expected


def test_batch_generation_preserves_columns_and_existing_output(cli, model):
    lines = ["ID;Prompt;completion", *(f"00{i};{p};original" for i, p in enumerate(PROMPTS))]
    Path("a.csv").write_text("\r\n".join(lines), encoding="utf-8-sig", newline="")
    command = ["generate", *MODEL_ARGS, "--temperature", 0, "--data", "a.csv", "--out", "b.jsonl"]
    cli(*command)
    rows = read_jsonl("b.jsonl")
    assert [row["model_completion"] for row in rows] == generate_greedy(cli)
    assert [*rows[1].items()][:3] == [
        ("ID", "001"),
        ("Prompt", PROMPTS[1]),
        ("completion", "original"),
    ]
    assert "exists" in cli.error(*command) and read_jsonl("b.jsonl") == rows


def test_interrupted_batch_generation_resumes(cli, model, monkeypatch):
    monkeypatch.setattr(batch_generate, "ROWS_PER_CHUNK", 4)
    input_path = write_rows("a.jsonl", [{"prompt": prompt} for prompt in PROMPTS])
    command = [
        "generate",
        *MODEL_ARGS,
        "--data",
        input_path,
        "--seed",
        1,
        "--batch-size",
        1,
        "--samples",
        2,
    ]
    cli(*command, "--out", "expected.jsonl")
    add_columns, calls = batch_generate.add_columns, iter(range(99))

    def interrupt_twelfth_call(*row):
        if next(calls) == 11:
            raise KeyboardInterrupt
        return add_columns(*row)

    monkeypatch.setattr(batch_generate, "add_columns", interrupt_twelfth_call)
    with pytest.raises(SystemExit):
        cli(*command, "--out", "b.jsonl")
    with open("b.jsonl", "ab") as stream:
        stream.write(b'{"prompt": "cut')
    assert "exists" in cli.error(*command, "--out", "b.jsonl", "--top-k", 3)
    cli(*command, "--out", "b.jsonl")
    assert "after 11 completions" in cli.err and read_jsonl("b.jsonl") == read_jsonl(
        "expected.jsonl"
    )


def test_lm_eval_task_runs_from_yaml(cli, model):
    pytest.importorskip("lm_eval")
    rows = [
        {"q": prompt, "a": text} for prompt, text in zip(PROMPTS, generate_greedy(cli), strict=True)
    ]
    task = {"task": "custom", "dataset_path": "json", "test_split": "train"}
    task |= {"dataset_kwargs": {"data_files": write_rows("a.jsonl", rows), "cache_dir": "cache"}}
    task |= {"output_type": "generate_until", "doc_to_text": "q", "doc_to_target": "a"}
    task |= {"generation_kwargs": {"until": ["\0"], "max_gen_toks": 5}}
    task |= {"metric_list": [{"metric": "exact_match"}]}
    Path("custom.yaml").write_text(json.dumps(task))
    assert (
        cli.json("eval", "model.pt", *CPU_FP32_FLAGS, "--task", "custom.yaml")["custom/exact_match"]
        == 1
    )


def test_exact_metric_normalizes_unicode():
    assert load_metric("exact")("", "café", " cafe\u0301") == 1
    assert load_metric("exact")("", "café", "cafe") == 0
