"""The model, its losses and Muon, compared with reference implementations."""

import math
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import (
    ROOT,
    assert_close,
    compute_gradients,
    create_random_config,
    create_random_model,
    create_small_config,
)

import attention
from experts import MixtureOfExperts
from gpt import GPT, ChunkedMean, LossOptions, cross_entropy
from gptconfig import PRESETS, GPTConfig
from langur_gpt.errors import UserError
from langur_gpt.inspection import describe_layers
from langur_gpt.nn.empty_init import build_empty_model
from langur_gpt.nn.sampled_softmax import CandidateSampler
from langur_gpt.optim.muon import orthogonalize
from langur_gpt.runtime.memory import count_forward_flops, count_parameters
from transformer import SwiGLU


@pytest.mark.parametrize("num_kv_heads", [4, 2, 1])
def test_logits_and_gradients_match_llama(num_kv_heads):
    from transformers import LlamaConfig, LlamaForCausalLM

    model = create_random_model(num_kv_heads=num_kv_heads, qk_norm=False)
    sizes = dict(hidden_size=32, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4)
    llama = LlamaForCausalLM(LlamaConfig(vocab_size=67, num_key_value_heads=num_kv_heads, **sizes))
    # Llama is called with this model's parameters, so its gradients accumulate in them.
    embedding_matrix = model.embedding.weight
    weights = {"model.embed_tokens": embedding_matrix * math.sqrt(32), "lm_head": embedding_matrix}
    weights["model.norm"] = model.final_norm.weight
    for i, block in enumerate(model.blocks):
        q, k, v = block.attention.qkv.weight.split([32, 8 * num_kv_heads, 8 * num_kv_heads])
        gate, up = block.ffn.gate_up.weight.chunk(2)
        layer = {
            "input_layernorm": block.attention_norm.weight,
            "post_attention_layernorm": block.ffn_norm.weight,
        }
        layer |= {
            f"self_attn.{n}_proj": w
            for n, w in zip("qkvo", (q, k, v, block.attention.out.weight), strict=True)
        }
        layer |= {"mlp.gate_proj": gate, "mlp.up_proj": up, "mlp.down_proj": block.ffn.down.weight}
        weights |= {f"model.layers.{i}.{name}": weight for name, weight in layer.items()}
    token_ids = torch.randint(67, (3, 41))
    state_dict = {f"{name}.weight": weight for name, weight in weights.items()}
    llama_output = torch.func.functional_call(
        llama, state_dict, token_ids, {"labels": token_ids}, strict=False
    )

    assert_close(model(token_ids)[0], llama_output.logits, 1e-4)
    assert_close(
        compute_gradients(model, model.loss(token_ids[:, :-1], token_ids[:, 1:])),
        compute_gradients(model, llama_output.loss),
    )


@pytest.mark.parametrize("seed", range(12))
def test_random_model_is_causal_and_matches_parameter_and_flop_counts(seed):
    model = create_random_model(create_random_config(seed))
    ids = torch.randint(66, (2, 12))
    perturbed_ids = ids.clone()
    perturbed_ids[:, 7] += 1
    logits, perturbed_logits = model(ids)[0], model(perturbed_ids)[0]
    assert_close(logits[:, :7], perturbed_logits[:, :7])
    assert (logits[:, 8] - perturbed_logits[:, 8]).abs().max() > 1e-5
    parameter_count, layers = (
        sum(p.numel() for p in model.parameters()),
        describe_layers(model.config, 12),
    )
    assert (
        count_parameters(model.config)
        == parameter_count
        == sum(layer.parameters for layer in layers)
    )
    assert count_forward_flops(model.config, 12) == sum(layer.flops for layer in layers)


def test_small_preset_has_documented_size():
    config = GPTConfig.from_preset("small")
    assert round(sum(p.numel() for p in build_empty_model(config).parameters()) / 1e6) == 124
    assert (config.ffn_hidden, config.tokens_per_step, config.sampled_tokens) == (
        2048,
        32768,
        16384,
    )


@pytest.mark.parametrize("vocab_size", [65, 8192])
@pytest.mark.parametrize("preset", PRESETS)
def test_initial_loss_matches_uniform_distribution(preset, vocab_size):
    model = GPT(GPTConfig.from_preset(preset, vocab_size=vocab_size, num_layers=1))
    token_ids = torch.randint(vocab_size, (2, 65))
    assert abs(model.loss(token_ids[:, :-1], token_ids[:, 1:]).item() - math.log(vocab_size)) < 0.15


@pytest.mark.parametrize(
    "overrides",
    [
        {"d_model": 30},
        {"num_kv_heads": 3},
        {"head_dim": 5},
        {"dropout": 1.0},
        {"learning_rate": float("nan")},
        {"num_layers": 2.5},
        {"max_steps": True},
        {"norm": "batch"},
        {"num_experts": 1},
    ],
)
def test_invalid_config_raises_user_error(overrides):
    with pytest.raises(UserError):
        create_small_config(**overrides)


def test_rope_table_keeps_precision_in_bf16_and_grows_on_demand():
    model = create_random_model(max_seq_len=131072)
    positions = torch.tensor([[1000, 1001]])
    expected = model.rope(positions, 1002)
    model.bfloat16().rope.table = None
    assert_close(model.rope(positions, 1002), expected, 0)
    assert model.rope.table.shape[1] < 4096


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("query_count", "key_count"), [(1, 1), (1, 9), (4, 9), (9, 9), (150, 150), (150, 170)]
)
def test_sdpa_matches_attention_formula_for_each_mask_shape(
    query_count, key_count, dtype, monkeypatch
):
    q, (k, v) = torch.randn(2, 4, query_count, 8), torch.randn(2, 2, 2, key_count, 8)
    for shape in (
        None,
        (query_count, key_count),
        (2, 1, query_count, key_count),
        (1, 4, query_count, key_count),
    ):
        mask = shape and (torch.rand(shape) < 0.5).index_fill(-1, torch.tensor(0), True)
        fused = attention.attend(q.to(dtype), k.to(dtype), v.to(dtype), mask)
        with monkeypatch.context() as patch:
            patch.setattr(attention, "USE_SDPA", False)
            patch.setattr(F, "scaled_dot_product_attention", None)
            formula = attention.attend(q, k, v, mask)
        assert_close(fused.float(), formula, 1e-5 if dtype == torch.float32 else 0.04)


def test_bf16_gradients_match_fp32_on_long_sequence():
    model = GPT(create_small_config(max_seq_len=300, num_kv_heads=2))
    ids, targets = torch.randint(67, (2, 2, 300))
    expected = compute_gradients(model, model(ids, targets)[1])
    with torch.autocast("cpu", torch.bfloat16):
        loss = model.loss(ids, targets, LossOptions(chunk_size=250))
    for name, gradient in compute_gradients(model, loss).items():
        assert (gradient - expected[name]).norm() < 0.03 * expected[name].norm(), name


@pytest.mark.parametrize("seed", range(8))
def test_chunked_loss_and_gradients_match_unchunked(seed):
    model = create_random_model(create_random_config(seed))
    ids, targets = torch.randint(67, (2, 3, 12))
    targets[0, :9] = -100
    options = LossOptions(chunk_size=random.Random(seed).randint(1, 40))
    chunked, unchunked = model.loss(ids, targets, options), model.loss(ids, targets)
    assert_close(chunked, unchunked)
    assert_close(compute_gradients(model, chunked * 3), compute_gradients(model, unchunked * 3))


def test_chunk_of_ignored_targets_does_not_affect_loss_or_gradients():
    """On a GPU, ignored targets are not removed before chunking."""
    logits, targets = torch.randn(6, 5, requires_grad=True), torch.tensor([-100] * 3 + [1, -100, 4])
    actual, expected = (
        ChunkedMean.apply(cross_entropy, 3, targets[None], logits[None]),
        F.cross_entropy(logits, targets),
    )
    assert_close(*((loss, *torch.autograd.grad(loss, logits)) for loss in (actual, expected)))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 0.003), (torch.bfloat16, 0.02)])
def test_chunked_loss_preserves_rare_token_gradients_in_16_bit_precision(dtype, tolerance):
    model = GPT(GPTConfig(vocab_size=50_000, d_model=8, num_heads=1, num_layers=1))
    x, weight = torch.randn(256, 8, requires_grad=True), model.embedding.weight
    torch.nn.init.normal_(weight, std=0.1)
    targets = torch.randint(100, (256,))
    expected = torch.autograd.grad(F.cross_entropy(x @ weight.T, targets), (x, weight))
    with torch.autocast("cpu", dtype):
        loss = model.compute_chunked_loss(x[None], targets[None], LossOptions(chunk_size=256))
    actual = [g / 65536 for g in torch.autograd.grad(loss * 65536, (x, weight))]
    for gradient, expected_gradient in (
        (actual[0], expected[0]),
        (actual[1][100:], expected[1][100:]),
    ):
        assert (gradient - expected_gradient).norm() < tolerance * expected_gradient.norm()


def test_sampled_softmax_over_full_vocabulary_is_exact():
    model, (ids, targets) = create_random_model(), torch.randint(67, (2, 3, 12))
    candidates = CandidateSampler(np.ones(67), 67, 0).draw(0, targets)
    assert len(candidates.ids) == 128  # padded
    sampled, exact = model.loss(ids, targets, LossOptions(10, candidates)), model.loss(ids, targets)
    assert_close(sampled, exact)
    assert_close(compute_gradients(model, sampled), compute_gradients(model, exact))


def test_sampled_softmax_partition_function_estimate_is_unbiased():
    counts = (1e5 / torch.arange(1, 2001)).numpy()
    sampler = CandidateSampler(counts, 200, 0)
    logits, targets = torch.randn(2000), torch.tensor([1999, 3])
    samples = [sampler.draw(step, targets) for step in range(500)]
    mean = sum((logits[c.ids] + c.log_weights).exp().sum() for c in samples) / len(samples)
    assert abs(mean / logits.exp().sum() - 1) < 0.03
    assert all(
        torch.isin(targets, c.ids).all() and c.log_weights.isfinite().sum() < 260 for c in samples
    )


@pytest.mark.parametrize("shape", [(32, 96), (96, 32), (300, 900)])
def test_muon_orthogonalization_approximates_polar_factor(shape):
    matrix = torch.randn(shape) * torch.logspace(0, -1, shape[1])
    u, _, vt = torch.linalg.svd(matrix, full_matrices=False)
    result = orthogonalize(torch.stack([matrix, matrix * 1e-9, matrix * 0]))
    assert F.cosine_similarity(result[0].flatten(), (u @ vt).flatten(), dim=0) > 0.96
    assert_close(result[1], result[0], 1e-3)
    assert not result[2].any()


@pytest.mark.parametrize("rank", [1, 8, 128])
def test_muon_orthogonalization_is_stable_in_bf16_at_low_rank(rank):
    matrix = (torch.randn(264, rank) * torch.logspace(0, -3, rank)) @ torch.randn(rank, 300)
    fp32_result, bf16_result = (
        orthogonalize(matrix[None], dtype) for dtype in (torch.float32, torch.bfloat16)
    )
    assert F.cosine_similarity(fp32_result.flatten(), bf16_result.flatten(), dim=0) > 0.97


def test_imbalanced_routing_increases_balance_loss_and_router_receives_gradient():
    mixture, x = MixtureOfExperts(create_small_config(num_experts=4), SwiGLU), torch.rand(1, 64, 32)
    torch.nn.init.normal_(mixture.router.weight, std=1e-3)
    mixture(x)
    assert mixture.balance_loss.item() == pytest.approx(1, abs=0.02)
    mixture.router.weight.data[:2] += 0.2
    output = mixture(x)
    assert mixture.balance_loss > 1.5 and mixture.load.tolist() == [0.5, 0.5, 0, 0]
    [gradient] = torch.autograd.grad(mixture.balance_loss, mixture.router.weight, retain_graph=True)
    assert gradient.any()
    output.sum().backward()
    assert all(p.grad is not None for p in mixture.parameters())  # otherwise DDP would hang


def test_import_has_no_side_effects_and_defers_optional_libraries():
    code = (
        "import sys, main; assert not {'torch', 'numpy'} & set(sys.modules)\n"
        "import torch; state = torch.get_rng_state(), torch.get_num_threads()\n"
        "import rope, embedding, attention, transformer, gpt, tokenizer, training, cudatest, polyopt\n"
        "import langur_gpt.planning.planner, langur_gpt.cli.train\n"
        "assert state[0].equal(torch.get_rng_state()) and state[1] == torch.get_num_threads()\n"
        "lazy_modules = {'datasets', 'matplotlib', 'tokenizers', 'safetensors', 'webencodings',\n"
        "                'transformers'}\n"
        "assert not lazy_modules & set(sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
