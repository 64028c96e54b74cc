"""The training step, the learning rate schedule and the `train` command."""

import copy
import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from support import (
    TINY_TRAIN_ARGS,
    assert_close,
    compute_gradients,
    compute_step_gradients,
    compute_unigram_loss,
    create_random_config,
    create_small_config,
    generate_de_bruijn_tokens,
    generate_prose,
)

from gpt import GPT
from gptconfig import GPTConfig
from langur_gpt.data.collator import get_step_indices
from langur_gpt.errors import UserError
from langur_gpt.nn.compilation import is_compiler_available
from langur_gpt.runtime.engine import Engine
from langur_gpt.runtime.metrics import read_metrics
from training import CosineWarmupScheduler, TextDataset, create_optimizer, train

DATASET = TextDataset(np.random.default_rng(0).integers(0, 8, 300).repeat(6), 12)


def create_training_config(**overrides):
    defaults = dict(max_seq_len=12, batch_size=7, grad_accum_steps=1, max_steps=6)
    return create_small_config(**defaults | overrides)


def compute_gradients_with_overrides(model, **overrides):
    """Return the first step's loss and gradients for a copy of `model` with these config fields."""
    model = copy.deepcopy(model)
    vars(model.config).update(overrides)
    return compute_step_gradients(model, DATASET)


def train_in_fp32(model):
    """Return the training loss of each step."""
    history = train(model, DATASET, engine=Engine(model, precision="fp32"))["history"]
    return [row["train_loss"] for row in history]


def test_plain_recipe_matches_reference_adamw_loop():
    config = create_training_config(
        recipe="plain", warmup_steps=2, micro_batch=3, learning_rate=0.003
    )
    model = GPT(config)
    reference_model = copy.deepcopy(model)
    parameter_groups = [
        {"params": [p for p in reference_model.parameters() if p.ndim == 1], "weight_decay": 0.0},
        {"params": [p for p in reference_model.parameters() if p.ndim == 2], "weight_decay": 0.1},
    ]
    optimizer = torch.optim.AdamW(parameter_groups, betas=(0.9, config.beta2))
    lr_factors = [0.5, 1, *(0.1 + 0.9 * math.cos(math.pi * i / 8) ** 2 for i in range(4))]
    expected_losses = []
    for step, lr_factor in enumerate(lr_factors):
        examples = [DATASET[index] for _, index in get_step_indices(step, 7, len(DATASET), 0)]
        ids, targets = map(torch.stack, zip(*examples, strict=True))
        loss = reference_model(ids, targets)[1]
        compute_gradients(reference_model, loss)
        torch.nn.utils.clip_grad_norm_(reference_model.parameters(), 1.0)
        for group in optimizer.param_groups:
            group["lr"] = 0.003 * lr_factor
        optimizer.step()
        expected_losses.append(loss.item())
    assert train_in_fp32(model) == pytest.approx(expected_losses, abs=1e-5)
    assert_close(model.state_dict(), reference_model.state_dict(), 1e-4)


@pytest.mark.parametrize("sampled_tokens", [0, 10])
@pytest.mark.parametrize("overrides", [{"micro_batch": 3}, {"activation_checkpointing": True}])
def test_micro_batching_and_activation_checkpointing_preserve_gradients(overrides, sampled_tokens):
    model = GPT(create_training_config(sampled_tokens=sampled_tokens))
    actual = compute_gradients_with_overrides(model, **overrides)
    assert_close(actual, compute_gradients_with_overrides(model))


def test_compiled_gradients_match_eager_gradients():
    if not is_compiler_available(torch.device("cpu")):
        pytest.skip("needs a C++ compiler")
    model = GPT(create_training_config(num_layers=1))
    actual = compute_gradients_with_overrides(model, compile="on")
    assert_close(actual, compute_gradients_with_overrides(model), 1e-4)


def test_training_falls_back_to_eager_mode_when_compilation_fails(monkeypatch, capsys):
    def raise_compiler_error(*args, **kwargs):
        raise RuntimeError("no C++ compiler found")

    monkeypatch.setattr(torch, "compile", raise_compiler_error)
    assert train(GPT(create_training_config(compile="on")), DATASET)["steps"] == 6
    assert capsys.readouterr().err.count("uncompiled") == 1


@pytest.mark.parametrize("seed", range(12))
def test_random_feature_combinations_converge(seed):
    config = create_random_config(
        seed,
        max_steps=250,
        batch_size=4,
        grad_accum_steps=2,
        train_seq_len=11,
        learning_rate=0.01,
        recipe="fast" if seed < 6 else "plain",
        dropout=0.1 if seed % 2 else 0.0,
        activation_checkpointing=seed % 4 == 0,
        sampled_tokens=10 if seed % 5 == 0 else 0,
    )
    model = GPT(config)
    engine = Engine(model, precision=["fp32", "bf16", "fp16"][seed % 3])
    # train_seq_len=11 is coprime to the cycle length, so a position does not predict its token.
    train_dataset = TextDataset(generate_de_bruijn_tokens(seed, 150), 11)
    val_dataset = TextDataset(generate_de_bruijn_tokens(seed, 10), 11)
    assert train(model, train_dataset, val_dataset, engine)["val_loss"] < 0.7
    assert model.training


@pytest.mark.parametrize(("warmup_steps", "max_steps"), [(0, 5), (9, 5), (0, 1), (1, 1)])
def test_learning_rate_is_positive_in_edge_case_schedules(warmup_steps, max_steps):
    model = GPT(create_training_config(warmup_steps=warmup_steps, max_steps=max_steps))
    history = train(model, DATASET, DATASET)["history"]
    assert len(history) == max_steps
    assert all(row["learning_rate"] > 0 for row in history)


def test_cosine_schedule_peaks_after_warmup_and_decays_to_min_lr():
    config = create_training_config()
    scheduler = CosineWarmupScheduler(create_optimizer(GPT(config), config), 10, 110, 0.1)
    lr_factors = [scheduler.factor(step) for step in (0, 9, 60, 110, 999)]
    assert lr_factors == pytest.approx([0.1, 1, 0.55, 0.1, 0.1])
    assert GPTConfig.from_preset("small", max_steps=100, recipe="plain").warmup_steps == 10


def inject_nan(model, call_numbers):
    """Make `final_norm` return NaN in these training forward passes, counted from 1."""
    call_counter = iter(range(1, 1000))

    def replace_output(module, inputs, output):
        if module.training and next(call_counter) in call_numbers:
            return output * math.nan
        return output

    model.final_norm.register_forward_hook(replace_output)


@pytest.mark.parametrize("recipe", ["fast", "plain"])
def test_non_finite_step_is_skipped(recipe):
    model = GPT(create_training_config(recipe=recipe, max_steps=1))
    initial_weights = copy.deepcopy(model.state_dict())
    inject_nan(model, {1, 3})
    train(model, DATASET)
    assert_close(model.state_dict(), initial_weights, 0)
    model.config.max_steps = 4
    history = train(model, DATASET)["history"]
    assert [row["train_loss"] is None for row in history] == [False, True, False, False]


def test_consecutive_non_finite_steps_abort_training():
    model = GPT(create_training_config(max_steps=100))
    inject_nan(model, range(3, 1000))
    with pytest.raises(UserError, match="not finite"):
        train(model, DATASET)
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_out_of_memory_reduces_micro_batch_and_preserves_losses():
    model = GPT(create_training_config())
    reference_model = copy.deepcopy(model)

    def simulate_out_of_memory(module, inputs):
        if len(inputs[0]) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory")

    model.blocks[1].register_forward_pre_hook(simulate_out_of_memory)
    assert train_in_fp32(model) == pytest.approx(train_in_fp32(reference_model), abs=1e-4)


def test_train_command_writes_model_checkpoints_metrics_and_samples(cli, book):
    result = cli.json(
        *TINY_TRAIN_ARGS,
        "--data",
        book,
        "--max-steps",
        40,
        "--checkpoint-every",
        10,
        "--tensorboard",
    )
    assert (result["steps"], result["tokens"], len(result["samples"])) == (40, 40 * 128, 3)
    assert result["val_loss"] < compute_unigram_loss(book.read_text(encoding="utf-8")) - 0.4
    assert Path("loss_curve.png").read_bytes().startswith(b"\x89PNG")
    file_names = {path.name for path in Path("checkpoints").glob("*.pt")}
    assert file_names == {"model.pt", "checkpoint_step_30.pt", "checkpoint_step_40.pt"}
    assert [row["step"] for row in read_metrics(Path("metrics.jsonl"))] == list(range(1, 41))
    assert torch.load(result["model"], weights_only=True)["version"] == 3
    assert list(Path("tensorboard").iterdir())
    book.unlink()
    assert cli("generate", "--seed", 1).count("\n---\n") == 2


def test_overfitted_run_saves_weights_with_lowest_val_loss(cli):
    Path("train.txt").write_text(generate_prose(300), encoding="utf-8")
    Path("val.txt").write_text(generate_prose(300, seed=1), encoding="utf-8")
    result = cli.json(
        *TINY_TRAIN_ARGS,
        "--data",
        "train.txt",
        "--val-data",
        "val.txt",
        "--max-steps",
        200,
        "--dropout",
        0,
    )
    metrics = read_metrics(Path("metrics.jsonl"))
    val_losses = [row["val_loss"] for row in metrics if "val_loss" in row]
    assert result["val_loss"] == min(val_losses) < val_losses[-1] - 0.05
    eval_result = cli.json("eval", "--data", "val.txt", "--precision", "fp32")
    assert eval_result["loss"] == pytest.approx(min(val_losses), abs=1e-5)


def test_corpus_size_limits_step_count_unless_max_minutes_is_set(cli):
    Path("train.txt").write_text(generate_prose(1500), encoding="utf-8")
    assert 50 < cli.json(*TINY_TRAIN_ARGS, "--data", "train.txt")["steps"] < 60
    result = cli.json(
        *TINY_TRAIN_ARGS, "--data", "train.txt", "--max-minutes", 0.03, "--min-lr-ratio", 0.1
    )
    learning_rates = [row["learning_rate"] for row in read_metrics(Path("metrics.jsonl"))]
    assert result["steps"] == len(learning_rates)
    assert learning_rates[-1] < 0.2 * max(learning_rates)


def test_classic_preset_trains_on_ten_kilobytes(cli):
    text = generate_prose(10_000)
    Path("train.txt").write_text(text, encoding="utf-8")
    result = cli.json(
        "--preset", "classic", "--data", "train.txt", "--max-steps", 40, "--batch-size", 8
    )
    assert result["val_loss"] < compute_unigram_loss(text) - 0.4


def test_flags_override_utf16_toml_config_and_invalid_config_is_rejected(cli, book):
    config_path = Path("config.toml")
    config_path.write_text(
        f"max-steps = 2\r\nseed = 5\r\ndata = {json.dumps(str(book))}\r\n", encoding="utf-16"
    )
    cli(*TINY_TRAIN_ARGS, "--config", config_path, "--seed", 7)
    saved_config = cli.json("inspect")["config"]
    assert (saved_config["max_steps"], saved_config["seed"]) == (2, 7)
    expected_errors = {"max_step = 2": "--max-steps", "seed = '2'": "an integer", "a b": "TOML"}
    for line, expected_error in expected_errors.items():
        config_path.write_text(line)
        assert expected_error in cli.error("--config", config_path)


@pytest.mark.parametrize(
    ("command_line", "expected_error"),
    [
        ("--max-step 3", "--max-steps"),
        ("genrate", "generate"),
        ("--max-steps 0", "1 or more"),
        ("--data nothing.txt", "No file"),
        ("--data sample --device tpu", "--device cpu"),
        ("--encoding klingon", "utf-8"),
        ("--data sample --tokenizer char --lora-rank 4", "--init"),
        ("--data sample --tokenizer char --d-model 16384 --num-heads 16 --num-layers 900", "GB"),
        ("--resume", "no checkpoint"),
        ("generate", "no model"),
        ("generate --top-p 2", "from 0 to 1"),
    ],
)
def test_invalid_command_line_reports_cause_or_remedy(cli, command_line, expected_error):
    assert expected_error in cli.error(*command_line.split())


def test_cudatest_and_polyopt_scripts_run(cli, capsys):
    import cudatest
    import polyopt

    cudatest.main()
    polyopt.main()
    output = capsys.readouterr().out
    assert "step works" in output
    assert "default run would take" in output
    assert "x^7" in output
    assert Path("polyopt.png").exists()


def test_max_minutes_rejects_scheduler_without_resize(monkeypatch):
    def create_scheduler(optimizer, *_):
        return torch.optim.lr_scheduler.StepLR(optimizer, 1)

    monkeypatch.setattr("training.CosineWarmupScheduler", create_scheduler)
    with pytest.raises(UserError, match="--max-steps"):
        train(GPT(create_small_config(max_minutes=1)), TextDataset([1, 2] * 50, 8))
