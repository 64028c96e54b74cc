"""DPO, GRPO and distillation: against reference implementations, against trl, and end to end."""

import json
import random
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from chat_support import (
    CPU_FP32_FLAGS,
    create_chat_tokenizer,
    create_exchange,
    create_sft_rows,
    write_rows,
)
from processes import run_two_ranks
from support import (
    MAIN_COMMAND,
    TINY_TRAIN_ARGS,
    assert_close,
    compute_gradients,
    create_random_config,
    create_random_model,
    create_small_config,
    generate_prose,
    get_small_bpe,
    load_run_weights,
    save_random_model,
)
from test_resume import run_until_interrupted

from gpt import GPT
from langur_gpt.data.chat_formats import create_message
from langur_gpt.data.chat_template import ChatTemplate
from langur_gpt.data.sft_dataset import load_examples
from langur_gpt.data.sources import Source
from langur_gpt.formats import load_model, save_model
from langur_gpt.hardware import Hardware
from langur_gpt.nn import rowwise, shared_prefix
from langur_gpt.objectives.distillation import kl_divergence
from langur_gpt.objectives.grpo import GRPOLoss, get_group_rewards
from langur_gpt.objectives.rollouts import Rollout
from langur_gpt.runtime.metrics import read_metrics
from tokenizer import CharTokenizer

REWARD_SOURCE = (
    "def count_letter_t(prompt, completion, answer):\n    return completion.count('t')\n"
)
USER_MESSAGE = create_message("user", "the cat")
CHOSEN_MESSAGE = create_message("assistant", "runs")
REJECTED_MESSAGE = create_message("assistant", "sees")


@pytest.fixture
def base(cli):
    """Arguments that fine-tune an untrained base model, whose predictions are nearly uniform."""
    model = GPT(create_small_config(vocab_size=get_small_bpe().vocab_size, max_seq_len=64))
    save_model(model, get_small_bpe(), "base.pt")
    return ["--init", "base.pt", *CPU_FP32_FLAGS]


def create_preference_rows(row_count=60):
    phrases = random.Random(0).choices(["the cat", "a dog", "river", "old home"], k=row_count)
    return [
        {"prompt": f"{index} {phrase}", "chosen": f"{phrase} runs", "rejected": f"{phrase} sees"}
        for index, phrase in enumerate(phrases)
    ]


@pytest.fixture
def args_by_objective(base, book):
    """The training arguments for each objective."""
    Path("reward.py").write_text(REWARD_SOURCE)
    save_random_model(Path("teacher.pt"), max_seq_len=64)
    tasks = write_rows("tasks.jsonl", [{"prompt": f"the cat {i}"} for i in range(40)])
    return {
        "preferences": [*base, "--data", write_rows("pairs.jsonl", create_preference_rows())],
        "rewards": [
            *base,
            "--data",
            tasks,
            "--reward",
            "reward.py:count_letter_t",
            "--max-new-tokens",
            6,
        ],
        "teacher": [*base, "--data", book, "--teacher", "teacher.pt", "--batch-size", 4],
    }


@pytest.mark.parametrize("seed", range(8))
def test_shared_prefix_logprobs_and_gradients_match_independent_sequences(seed, monkeypatch):
    monkeypatch.setattr(shared_prefix, "MAX_TRIE_NODES", 25 if seed % 2 else 2048)
    model = create_random_model(create_random_config(seed))
    ids = torch.randint(67, (3, 2, 12))
    ids[:, :, :2] = 5  # all sequences share 2 tokens
    ids[:, 1, :6] = ids[:, 0, :6]  # the sequences of a pair share 6
    targets = torch.randint(67, ids.shape).masked_fill(torch.rand(ids.shape) < 0.5, -100)
    loss_weights = torch.randn(ids.shape)
    logits = model(ids.flatten(0, 1))[0]
    expected = -F.cross_entropy(logits.mT, targets.flatten(0, 1), reduction="none").view_as(ids)
    actual = shared_prefix.compute_token_logprobs(model, ids, targets)
    assert_close(actual, expected, 1e-4)
    expected_gradients = compute_gradients(model, (expected * loss_weights).sum())
    assert_close(compute_gradients(model, (actual * loss_weights).sum()), expected_gradients, 1e-3)


@pytest.mark.parametrize("max_logits", [2**26, 4 * 67 * 5])  # the second recomputes in backward
@pytest.mark.parametrize("has_parameter", [False, True])
def test_chunked_loss_and_gradients_match_autograd(max_logits, has_parameter, monkeypatch):
    monkeypatch.setattr(rowwise, "get_block_size", lambda _: 2)
    monkeypatch.setattr(Hardware, "max_logits", max_logits)
    hidden_states = torch.randn(33, 8, requires_grad=True)
    head_weight = torch.randn(72, 8, requires_grad=True)
    teacher_logits = torch.randn(33, 67)
    loss_weights = torch.randn(33)
    temperature = torch.tensor(1.5, requires_grad=has_parameter)
    leaves = [leaf for leaf in (hidden_states, head_weight, temperature) if leaf.requires_grad]
    chunk_sizes = []

    def compute_scaled_kl(student_logits, teacher_logits):
        return kl_divergence(student_logits / temperature, teacher_logits)

    def compute_chunk_losses(hidden_chunk, teacher_chunk):
        chunk_sizes.append(len(hidden_chunk))
        student_logits = (hidden_chunk @ head_weight.T)[:, :67]
        return rowwise.map_rows(compute_scaled_kl, student_logits, teacher_chunk)

    expected = compute_scaled_kl(hidden_states @ head_weight[:67].T, teacher_logits)
    actual = rowwise.map_chunks(compute_chunk_losses, 67, hidden_states, teacher_logits)
    assert_close(actual, expected, 1e-5)
    expected_gradients = torch.autograd.grad(expected @ loss_weights, leaves)
    assert_close(torch.autograd.grad(actual @ loss_weights, leaves), expected_gradients, 1e-4)
    assert sum(chunk_sizes) == (33 if max_logits == 2**26 else 66)


def test_trie_stores_shared_prefix_once():
    [(tokens, paths)] = shared_prefix.build_tries([[1, 2, 3, 4], [1, 2, 3, 5], [1, 6]])
    assert tokens == [1, 2, 3, 4, 5, 6]
    assert paths == [[0, 1, 2, 3], [0, 1, 2, 4], [0, 5]]


def test_forward_hook_applies_to_token_logprobs():
    model, ids = create_random_model(), torch.randint(67, (2, 9))
    model.register_forward_hook(lambda module, inputs, output: (0 * output[0], None))
    uniform_logprobs = torch.full((2, 9), 1 / 67).log()
    assert_close(shared_prefix.compute_token_logprobs(model, ids, ids), uniform_logprobs)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "the cat", "chosen": "runs", "rejected": "sees"},
        {"prompt": [USER_MESSAGE], "chosen": [CHOSEN_MESSAGE], "rejected": [REJECTED_MESSAGE]},
        {"chosen": [USER_MESSAGE, CHOSEN_MESSAGE], "rejected": [USER_MESSAGE, REJECTED_MESSAGE]},
        {
            "prompt": "the cat",
            "chosen": [USER_MESSAGE, CHOSEN_MESSAGE],
            "rejected": [USER_MESSAGE, REJECTED_MESSAGE],
            "messages": [USER_MESSAGE, CHOSEN_MESSAGE],
        },
        {
            "instruction": "the cat",
            "input": "",
            "output": "old",
            "chosen": "runs",
            "rejected": "sees",
        },
        {"question": "the cat", "system": "", "Chosen": "runs", "Rejected": "sees"},
        {
            "conversations": [{"from": "human", "value": "the cat"}],
            "chosen": {"from": "gpt", "value": "runs"},
            "rejected": {"from": "gpt", "value": "sees"},
        },
    ],
)
def test_each_preference_format_tokenizes_as_two_conversations(cli, row):
    template = ChatTemplate(create_chat_tokenizer())

    def tokenize_rows(file_name, rows):
        examples = load_examples(Source(write_rows(file_name, rows)), template, 99)[0]
        return [[array.tolist() for array in example] for example in examples]

    sft_rows = [{"messages": create_exchange("the cat", text)} for text in ("runs", "sees")]
    assert tokenize_rows("pairs.jsonl", [row]) == tokenize_rows("sft.jsonl", sft_rows)


def test_identical_pairs_are_skipped_and_common_prefix_becomes_prompt(cli, base):
    rows = [{"chosen": f"{i} the cat runs", "rejected": f"{i} the cat sees"} for i in range(9)]
    rows.append({"chosen": "same", "rejected": "same"})
    cli(*base, "--data", write_rows("a.jsonl", rows), "--max-steps", 1)
    assert "1 skipped: chosen and rejected are identical (first at a.jsonl, line 10)" in cli.err
    assert "0 the cat[[ runs" in cli.err or "1 the cat[[ runs" in cli.err


@pytest.mark.parametrize("lora_flags", [[], ["--lora-rank", 4]])
def test_dpo_learns_preferences(cli, args_by_objective, lora_flags):
    val_path = write_rows("val.jsonl", create_preference_rows(80)[60:])
    args = [
        *args_by_objective["preferences"],
        *lora_flags,
        "--val-data",
        val_path,
        "--learning-rate",
        0.01,
    ]
    result = cli.json(*args, "--max-steps", 20)
    assert result["val_loss_before"] == pytest.approx(0.6931, abs=1e-4)
    assert read_metrics(Path("metrics.jsonl"))[0]["train_loss"] == pytest.approx(0.6931, abs=1e-4)
    assert result["preference_accuracy"] == 1
    assert result["margin"] > 0.05
    eval_result = cli.json("eval", "--data", val_path, *CPU_FP32_FLAGS)
    assert eval_result["preference_accuracy"] == 1
    assert eval_result["reference"] != "none"
    assert eval_result["chosen_logprob"] == pytest.approx(result["chosen_logprob"], abs=1e-2)


def test_grpo_increases_reward_and_saves_best_weights(cli, args_by_objective):
    result = cli.json(*args_by_objective["rewards"], "--learning-rate", 0.01, "--max-steps", 30)
    metrics = read_metrics(Path("metrics.jsonl"))
    assert metrics[-1]["reward"] > metrics[0]["reward"] + 2
    assert metrics[-1]["length"] <= 6
    assert result["val_reward"] == max(row.get("val_reward", 0) for row in metrics)
    assert result["val_reward"] > result["val_reward_before"] + 2
    assert "-> " in cli.err
    assert Path("loss_curve.png").exists()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_grpo_skips_backward_pass_when_rewards_are_equal(
    cli, args_by_objective, monkeypatch, precision
):
    Path("reward.py").write_text("def count_letter_t(*_): return 0.1")
    if precision == "fp32":
        monkeypatch.setattr(GRPOLoss, "__call__", None)
    cli(*args_by_objective["rewards"], "--max-steps", 3, "--precision", precision)
    assert_close(load_run_weights("."), load_model("base.pt")[0].state_dict(), 0)


def test_truncated_rollout_reward_is_capped_at_min_finished_reward():
    group = [
        Rollout(None, [1], "", is_finished, reward)
        for is_finished, reward in [(False, 5), (True, 1), (True, 2)]
    ]
    assert get_group_rewards(group).tolist() == [1, 1, 2]


@pytest.mark.parametrize("invalid_expression", ["1 / 0", "float('nan')", "None"])
def test_reward_function_failure_saves_checkpoint_and_reports_prompt(
    cli, args_by_objective, invalid_expression
):
    Path("reward.py").write_text(
        "calls = []\ndef count_letter_t(prompt, completion, answer):\n    calls.append(0)\n"
        f"    return {invalid_expression} if len(calls) > 4 + 2 * 32 else completion.count('t')\n"
    )
    message = cli.error(*args_by_objective["rewards"], "--max-steps", 4)
    assert "tasks.jsonl, line" in message
    assert "the cat" in message
    assert "Step 2 is saved" in message
    Path("reward.py").write_text(REWARD_SOURCE)
    cli(*args_by_objective["rewards"], "--max-steps", 4)
    assert "Resuming from step 2" in cli.err


def test_reward_file_is_executed_only_when_passed_on_command_line(cli, base, args_by_objective):
    cli(*args_by_objective["rewards"], "--max-steps", 1)
    Path("reward.py").write_text("open('executed', 'w').close()\n" + REWARD_SOURCE)
    Path("run.toml").write_text('reward = "reward.py:count_letter_t"')
    assert "--reward" in cli.error("--resume", "--max-steps", 2)
    assert "--reward" in cli.error(*base, "--data", "tasks.jsonl", "--config", "run.toml")
    assert not Path("executed").exists()
    assert (
        cli.json("--resume", "--max-steps", 2, "--reward", "reward.py:count_letter_t")["steps"] == 2
    )


def test_new_student_inherits_teacher_tokenizer_and_approaches_teacher_loss(cli, book):
    common_args = [*TINY_TRAIN_ARGS, "--max-steps", 60]
    teacher_result = cli.json(
        *common_args, "--data", book, "--tokenizer", "bpe", "--vocab-size", 300, "--out", "teacher"
    )
    # The words are shuffled, so the student can learn their order only from the teacher.
    shuffled_words = random.Random(0).sample(generate_prose(9000).split(" "), 1500)
    Path("shuffled.txt").write_text(" ".join(shuffled_words), encoding="utf-8")
    student_args = [arg for arg in common_args if arg not in ("--tokenizer", "char")]
    student_result = cli.json(
        *student_args, "--data", "shuffled.txt", "--val-data", book, "--teacher", "teacher"
    )
    assert load_model()[1].state == load_model("teacher")[1].state
    assert student_result["val_loss"] < teacher_result["val_loss"] + 0.3
    assert student_result["train_loss"] < 0.3


def test_distillation_loss_on_conversations_is_zero_when_teacher_equals_student(cli, base):
    args = [*base, "--data", write_rows("sft.jsonl", create_sft_rows(20)), "--teacher", "base.pt"]
    assert abs(cli.json(*args, "--max-steps", 1)["train_loss"]) < 1e-5


def test_teacher_in_output_directory_is_preserved_across_resumes(cli, book):
    args = [*TINY_TRAIN_ARGS, "--data", book, "--max-steps", 6]
    cli(*args)
    Path("copy.pt").write_bytes(Path("checkpoints/model.pt").read_bytes())
    cli(*args, "--teacher", "copy.pt", "--out", "uninterrupted")
    args += ["--teacher", "checkpoints/model.pt"]
    run_until_interrupted(cli, args, 2)
    run_until_interrupted(cli, args, 4)
    cli("--resume")
    assert_close(load_run_weights("."), load_run_weights("uninterrupted"), 0)
    assert "--teacher" in cli.error("--resume", "--max-steps", 9, "--teacher", "uninterrupted")


def test_unrecognized_prompt_column_requires_prompt_column_flag(cli, base):
    rows = [{"problem": f"the cat {i}", "chosen": "a dog", "rejected": "a cat"} for i in range(9)]
    assert "problem" in cli.error(*base, "--data", write_rows("pairs.jsonl", rows))
    cli(*base, "--data", "pairs.jsonl", "--prompt-column", "problem", "--max-steps", 1)
    assert "the cat" in cli.err


def test_incompatible_objective_options_are_rejected(cli, base, args_by_objective):
    save_random_model(Path("char_model.pt"), CharTokenizer.train(generate_prose(900)))
    assert "tokenizer" in cli.error(*args_by_objective["teacher"], "--teacher", "char_model.pt")
    assert "--init" in cli.error(*TINY_TRAIN_ARGS, "--data", "pairs.jsonl")
    assert "--teacher" in cli.error(*args_by_objective["preferences"], "--teacher", "teacher.pt")
    assert "--group-size" in cli.error(*args_by_objective["preferences"], "--group-size", 4)
    assert "line 1 has no answer" in cli.error(*base, "--data", "tasks.jsonl", "--reward", "exact")


@pytest.mark.parametrize("objective", ["preferences", "rewards", "teacher"])
def test_each_objective_resumes_exactly_and_exports(cli, args_by_objective, objective):
    args = [
        *args_by_objective[objective],
        "--max-steps",
        6,
        "--lora-rank",
        2,
        "--precision",
        "bf16",
    ]
    cli(*args, "--out", "uninterrupted")
    assert "without the KV cache" not in cli.err
    run_until_interrupted(cli, args, 3)
    cli(*args)
    assert "Resuming from step 3" in cli.err
    assert_close(load_run_weights("."), load_run_weights("uninterrupted"), 0)
    assert load_run_weights(".")["blocks.0.ffn.down.lora_b"].any()
    cli("export", "--format", "hf", "--out", "hf")


def test_objective_metrics_on_two_ranks_match_single_process(cli, args_by_objective):
    pretraining_args = [
        *TINY_TRAIN_ARGS,
        "--data",
        "book.txt",
        "--tokenizer",
        "bpe",
        "--vocab-size",
        300,
    ]
    pretraining_args += ["--counted-start", "--sampled-tokens", 50]
    args_by_run = {
        "dpo": args_by_objective["preferences"],
        "dpo_fsdp": [*args_by_objective["preferences"], "--parallel", "fsdp"],
        "distillation_fsdp": [
            *args_by_objective["teacher"],
            "--average",
            0.5,
            "--parallel",
            "fsdp",
        ],
        "grpo": args_by_objective["rewards"],
        "pretraining_fsdp": [*pretraining_args, "--parallel", "fsdp"],
    }
    commands = [
        [*map(str, args), "--max-steps", "3", "--out", run_name]
        for run_name, args in args_by_run.items()
    ]
    Path("run_all.py").write_text(
        f"import sys, contextlib; sys.path.insert(0, {str(Path(MAIN_COMMAND[1]).parent)!r})\n"
        "import main, torch\nfrom langur_gpt.runtime import distributed\n"
        "with distributed.process_group(torch.device('cpu')):\n"
        "    distributed.process_group = lambda _: contextlib.nullcontext()\n"
        f"    for argv in {json.dumps(commands)}:\n        main.main(argv)\n"
    )
    run_two_ranks("run_all.py")
    for run_name, argv in zip(args_by_run, commands, strict=True):
        if run_name == "grpo":  # each rank samples with a different seed
            continue
        cli(*argv, "--out", "single_process")
        single_process_metrics = read_metrics(Path("single_process/metrics.jsonl"))[-1]
        distributed_metrics = read_metrics(Path(run_name) / "metrics.jsonl")[-1]
        for key in ("train_loss", "grad_norm", "val_loss"):
            assert single_process_metrics[key] == pytest.approx(distributed_metrics[key], rel=1e-3)
    assert read_metrics(Path("grpo/metrics.jsonl"))[-1]["grad_norm"] > 0


def test_losses_and_gradients_match_trl(cli):
    pytest.importorskip("trl")
    from benchmarks.trl_parity import compare_objectives

    save_random_model(Path("model.pt"), qk_norm=False, scale_embeddings=False)
    cli("export", "model.pt", "--format", "hf", "--out", "hf")
    for loss, trl_loss, gradient_error in compare_objectives("hf").values():
        assert loss == pytest.approx(trl_loss, abs=1e-4)
        assert abs(loss) > 1e-3
        assert gradient_error < 1e-4
