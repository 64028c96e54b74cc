"""Tests for an NVIDIA GPU. With FAKE_GPU=1 they run on the device in `fake_gpu.py`."""

import copy
import warnings
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from chat_support import create_sft_rows, write_rows
from support import (
    TINY_MODEL_FLAGS,
    USE_FAKE_GPU,
    assert_close,
    compute_gradients,
    create_random_config,
    create_random_model,
    create_small_config,
    generate_de_bruijn_tokens,
    load_run_weights,
    save_random_model,
)
from test_generation import generate_completions
from test_objectives import args_by_objective, base  # noqa: F401
from test_resume import run_until_interrupted

import training
from gpt import GPT, LossOptions
from kv_cache import get_context_start
from langur_gpt.formats import load_model
from langur_gpt.inference import cuda_graph
from langur_gpt.inference.engine import decode
from langur_gpt.inference.sampling_params import SamplingParams
from langur_gpt.nn.fused_attention import fused_attention
from langur_gpt.objectives import grpo
from langur_gpt.runtime.engine import Engine
from langur_gpt.runtime.trainer import Trainer
from training import TextDataset, train

pytestmark = pytest.mark.cuda
DATA = TextDataset(generate_de_bruijn_tokens(0, 100), 15)


@pytest.fixture(scope="module")
def device():
    if not USE_FAKE_GPU:
        yield torch.device("cuda")
        return
    from fake_gpu import register_fake_gpu

    with register_fake_gpu() as fake_device:
        yield fake_device


@contextmanager
def forbid_synchronization():
    """Raise an error if the body synchronizes the host with the device."""
    if USE_FAKE_GPU:
        from fake_gpu import SYNCHRONIZATIONS

        SYNCHRONIZATIONS.clear()
        yield
        assert not SYNCHRONIZATIONS
        return
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_device_rejects_mixed_devices_and_detects_synchronization(device):
    x = torch.ones(2, device=device)
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(2)
    with pytest.raises((AssertionError, RuntimeError)), forbid_synchronization():
        x.sum().item()


@pytest.mark.parametrize("seed", range(6))
def test_gradients_and_greedy_tokens_match_cpu(device, seed):
    model, ids = create_random_model(create_random_config(seed)), torch.randint(67, (2, 12))
    gpu_model = copy.deepcopy(model).to(device)
    with fused_attention(gpu_model):
        actual = compute_gradients(
            gpu_model, gpu_model.loss(ids.to(device), ids.to(device), LossOptions(chunk_size=7))
        )
    assert_close(
        {name: g.cpu() for name, g in actual.items()},
        compute_gradients(model, model.loss(ids, ids)),
        1e-3,
    )
    expected = model.generate(ids, 25, temperature=0)
    assert gpu_model.generate(ids.to(device), 3, temperature=0).cpu().equal(expected[:, :15])
    completions = generate_completions(
        gpu_model, ids.tolist(), max_new_tokens=25, temperature=0, speculate=0
    )
    assert completions == expected[:, 12:].tolist()


@torch.no_grad()
def compute_last_token_logprob(model, tokens):
    """The reference: one forward pass over the context window, without a KV cache."""
    context = tokens[get_context_start(len(tokens) - 1, model.config.max_seq_len) : -1]
    return model(torch.tensor([context]))[0][0, -1].log_softmax(0)[tokens[-1]].item()


@pytest.mark.parametrize("seed", range(6))
def test_cuda_graph_decoding_logprobs_match_cpu(device, seed, monkeypatch):
    # A mixture of experts has data-dependent shapes, so it never runs as a graph.
    model = create_random_model(create_random_config(seed, num_experts=0, max_seq_len=24))
    capture_graph, replays = cuda_graph.capture_graph, []

    def capture_counted_graph(step):
        replays.append(Mock(wraps=capture_graph(step)))
        return replays[-1]

    monkeypatch.setattr(cuda_graph, "capture_graph", capture_counted_graph)
    # A random model repeats one token under greedy decoding, so sample at a high temperature.
    # The CPU scores the GPU's tokens, so rounding cannot make the two sequences diverge.
    sampling = SamplingParams(max_new_tokens=25, temperature=5, seed=0, speculate=0, logprobs=True)
    prompts, tokens, actual, expected = [[1, 2, 3], [4, 5, 6, 7, 8]], [], [], []
    for sequence in decode(copy.deepcopy(model).to(device), prompts, sampling):
        tokens.append(sequence.tokens[-1])
        actual.append(sequence.logprob)
        expected.append(compute_last_token_logprob(model, sequence.tokens))
    assert len(tokens) == 50 and len(set(tokens)) > 20
    assert len(replays) == 1 and replays[0].call_count >= 10
    assert actual == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("precision", "overrides"),
    [
        ("bf16", {"compile": "off" if USE_FAKE_GPU else "on"}),
        ("fp16", {"num_kv_heads": 2}),
        ("bf16", {"num_experts": 4, "sampled_tokens": 10}),
    ],
)
def test_mixed_precision_training_converges(device, precision, overrides):
    model = GPT(
        create_small_config(
            max_steps=60,
            train_seq_len=15,
            grad_accum_steps=4,
            eval_every=60,
            learning_rate=0.01,
            **overrides,
        )
    )
    assert train(model, DATA, DATA, Engine(model, device, precision))["val_loss"] < 0.5


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize(
    "overrides",
    [
        {"sampled_tokens": 10, "dropout": 0.1},
        {"recipe": "plain"},
        {"lora_rank": 2},
        {"vocab_size": 4000, "token_noise": 0.1, "average": 0.5},
    ],
)
def test_dense_training_step_does_not_synchronize(device, precision, overrides, monkeypatch):
    model = GPT(create_small_config(max_steps=5, micro_batch=16, **overrides))
    iterate_steps = Trainer.iterate_steps

    def iterate_checked_steps(trainer):
        for step in iterate_steps(trainer):
            with forbid_synchronization() if 1 < step < 4 else nullcontext():
                yield step

    monkeypatch.setattr(Trainer, "iterate_steps", iterate_checked_steps)
    assert train(model, DATA, engine=Engine(model, device, precision))["steps"] == 5


@pytest.mark.parametrize("recipe", ["fast", "plain"])
def test_non_finite_step_leaves_weights_unchanged(device, recipe):
    model = GPT(create_small_config(recipe=recipe, max_steps=1))
    initial_weights = copy.deepcopy(model.state_dict())
    model.final_norm.register_forward_hook(lambda _, __, y: y * torch.nan)
    train(model, DATA, engine=Engine(model, device))
    assert_close(model.cpu().state_dict(), initial_weights, 0)


@pytest.mark.parametrize("precision", ["auto", "fp16", "int8"])
def test_reduced_precision_returns_fp32_logits_close_to_fp32_model(device, tmp_path, precision):
    fp32_model, ids = save_random_model(tmp_path / "m.pt"), torch.randint(256, (2, 30))
    logits = load_model(tmp_path / "m.pt", str(device), precision)[0](ids.to(device))[0].cpu()
    assert logits.dtype == torch.float32
    assert (logits - fp32_model(ids)[0]).norm() < 0.08 * fp32_model(ids)[0].norm()


@pytest.mark.parametrize(
    "extra_flags", ["--precision fp16", "--num-experts 3 --activation-checkpointing"]
)
def test_train_resume_eval_generate_and_inspect_commands_run_on_gpu(device, cli, book, extra_flags):
    train_args = [
        *TINY_MODEL_FLAGS.split(),
        "--tokenizer",
        "char",
        "--data",
        book,
        "--max-steps",
        6,
        *extra_flags.split(),
    ]
    device_args = ["--device", device]
    uninterrupted = cli.json(*train_args, *device_args, "--out", "uninterrupted")
    run_until_interrupted(cli, [*train_args, *device_args], 3)
    assert cli.json(*train_args, *device_args)["val_loss"] == pytest.approx(
        uninterrupted["val_loss"], abs=0.01
    )
    assert "Resuming from step 3" in cli.err
    assert not load_run_weights(".")["embedding.weight"].is_cuda
    Path("a.txt").write_text("The cat sees a dog.")
    losses = [
        cli.json("eval", "--data", "a.txt", "--device", eval_device)["loss"]
        for eval_device in (device, "cpu")
    ]
    assert losses[0] == pytest.approx(losses[1], abs=0.02)
    assert len(cli.json("generate", "--max-new-tokens", 12, *device_args)["results"]) == 3
    top_tokens = [
        cli.json("inspect", "--prompt", "a cat", "--device", eval_device)["next_tokens"][0]
        for eval_device in (device, "cpu")
    ]
    assert top_tokens[0][1] == pytest.approx(top_tokens[1][1], abs=1e-3)


def test_lora_finetuning_on_conversations_matches_cpu(device, cli):
    save_random_model(Path("m.pt"), num_kv_heads=2, max_seq_len=64)
    train_args = [
        "--init",
        "m.pt",
        "--data",
        write_rows("a.jsonl", create_sft_rows(30)),
        "--lora-rank",
        2,
        "--max-steps",
        8,
        "--learning-rate",
        0.02,
    ]
    actual = cli.json(*train_args, "--device", device)
    expected = cli.json(*train_args, "--device", "cpu", "--precision", "fp32")
    assert actual["val_loss"] == pytest.approx(expected["val_loss"], abs=0.1)
    assert actual["val_loss"] < actual["val_loss_before"] - 0.3


@pytest.mark.parametrize("method", ["preferences", "rewards", "teacher"])
def test_objective_gradients_match_cpu(device, cli, args_by_objective, method, monkeypatch):  # noqa: F811
    clip_grad_norm, generate_rollouts = training.clip_grad_norm_, grpo.generate_rollouts
    step_gradients, sampled_rollouts = [], []

    def record_gradients(parameters, max_norm):
        step_gradients.append(torch.cat([p.grad.cpu().flatten() for p in parameters]))
        return clip_grad_norm(parameters, max_norm)

    def reuse_cpu_rollouts(*args):
        """Rounding can change a sampled token, so both devices train on the CPU's rollouts."""
        rollouts, temperature = generate_rollouts(*args), args[-1]
        if temperature == 0:  # validation
            return rollouts
        sampled_rollouts.append(rollouts)
        return sampled_rollouts[(len(sampled_rollouts) - 1) % step_count]

    monkeypatch.setattr(training, "clip_grad_norm_", record_gradients)
    monkeypatch.setattr(grpo, "generate_rollouts", reuse_cpu_rollouts)
    step_count = 2
    train_args = [
        *args_by_objective[method],
        "--max-steps",
        step_count,
        "--lora-rank",
        2,
        "--batch-size",
        4,
    ]
    expected = cli.json(*train_args)
    actual = cli.json(*train_args, "--device", device, "--precision", "auto")

    # Only the first step has equal weights on both devices. The tolerance allows for bf16.
    cpu_gradient, gpu_gradient = step_gradients[::step_count]
    assert (gpu_gradient - cpu_gradient).norm() < 0.1 * cpu_gradient.norm()
    key = "val_length" if method == "rewards" else "val_loss"
    assert actual[key] == pytest.approx(expected[key], abs=0.05)


def test_auto_preset_trains_on_gpu(device, cli, book):
    flags = ["--preset", "auto", "--tokenizer", "bpe", "--max-steps", 3, "--counted-start"]
    assert cli.json(*flags, "--data", book, "--device", device)["steps"] == 3
