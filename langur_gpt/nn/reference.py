"""The architectures that Hugging Face and GGUF files describe, independent of the root files.

This is the specification that a model is compared with before it is exported. It never trains
or generates.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from gptconfig import GPTConfig


def compute_reference_logits(config: GPTConfig, weights: dict[str, Tensor], ids: Tensor) -> Tensor:
    def linear(x: Tensor, name: str, has_bias: bool = config.bias) -> Tensor:
        return F.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"] if has_bias else None)

    def normalize(x: Tensor, name: str, norm_type: str = config.norm) -> Tensor:
        gain = weights[f"{name}.weight"]
        if norm_type == "rms":
            return F.rms_norm(x, gain.shape, gain, config.norm_eps)
        return F.layer_norm(x, gain.shape, gain, weights[f"{name}.bias"], config.norm_eps)

    def feed_forward(x: Tensor, name: str) -> Tensor:
        if config.ffn == "gelu":
            return linear(F.gelu(linear(x, f"{name}.up"), approximate="tanh"), f"{name}.down")
        gate, up = linear(x, f"{name}.gate_up").split(config.ffn_hidden, dim=-1)
        return linear(F.silu(gate) * up, f"{name}.down")

    def mix_experts(x: Tensor, name: str) -> Tensor:
        top = linear(x, f"{name}.router", False).softmax(-1).topk(config.experts_per_token)
        gates = F.normalize(top.values, p=1, dim=-1) if config.renormalize_experts else top.values
        output = torch.zeros_like(x)
        for expert in top.indices.unique().tolist():
            row, column, rank = (top.indices == expert).nonzero(as_tuple=True)
            expert_output = feed_forward(x[row, column], f"{name}.experts.{expert}")
            output[row, column] += gates[row, column, rank, None] * expert_output
        return output

    positions = torch.arange(ids.shape[1])
    distance = positions[:, None] - positions
    mask = (distance >= 0) & (distance < (config.sliding_window or len(positions)))
    head_counts = [config.num_heads, config.num_kv_heads, config.num_kv_heads]
    x = weights["embedding.weight"][ids]
    if config.positions == "learned":
        x = x + weights["position_embedding.weight"][positions]
    if config.scale_embeddings:
        x = x * math.sqrt(config.d_model)
    for block in (f"blocks.{index}" for index in range(config.num_layers)):
        normalized = normalize(x, f"{block}.attention_norm")
        qkv = linear(normalized, f"{block}.attention.qkv", config.qkv_bias)
        q, k, v = qkv.unflatten(2, (-1, config.head_dim)).transpose(1, 2).split(head_counts, dim=1)
        if config.qk_norm:
            q = normalize(q, f"{block}.attention.q_norm", "rms")
            k = normalize(k, f"{block}.attention.k_norm", "rms")
        if config.positions == "rope":
            q, k = apply_rope(q, config), apply_rope(k, config)
        heads = torch.ops.aten.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
        x = x + linear(heads.transpose(1, 2).flatten(2), f"{block}.attention.out")
        ffn = mix_experts if config.num_experts else feed_forward
        x = x + ffn(normalize(x, f"{block}.ffn_norm"), f"{block}.ffn")
    head = "embedding" if config.tie_embeddings else "head"
    return linear(normalize(x, "final_norm"), head, False)


def apply_rope(x: Tensor, config: GPTConfig) -> Tensor:
    """As a multiplication of complex numbers, with Llama 3's frequency scaling."""
    exponents = torch.arange(0, config.head_dim, 2) / config.head_dim
    frequencies = 1.0 / config.rope_theta**exponents
    low, high = 1 / config.rope_stretch_above, 1 / config.rope_keep_below
    unscaled_fraction = ((frequencies / math.tau - low) / (high - low)).clamp(0, 1)
    frequencies = torch.lerp(frequencies / config.rope_stretch, frequencies, unscaled_fraction)
    angles = torch.arange(x.shape[2])[:, None] * frequencies
    rotated = torch.complex(*x.chunk(2, dim=-1)) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([rotated.real, rotated.imag], dim=-1)
