"""Conversion between `GPT` parameters and a Hugging Face state dict."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain

import torch
from torch import Tensor

from gptconfig import GPTConfig
from langur_gpt.errors import UserError
from langur_gpt.formats.stored import StoredModel, get_parameter_shapes
from langur_gpt.nn.lora import get_projection_sizes

# GPT module -> Hugging Face modules. Several modules are fused by concatenating their rows.
LLAMA_LAYERS = {
    "embedding": ["model.embed_tokens"],
    "final_norm": ["model.norm"],
    "head": ["lm_head"],
    "attention_norm": ["input_layernorm"],
    "ffn_norm": ["post_attention_layernorm"],
    "attention.qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attention.out": ["self_attn.o_proj"],
    "attention.q_norm": ["self_attn.q_norm"],
    "attention.k_norm": ["self_attn.k_norm"],
    "ffn.gate_up": ["mlp.gate_proj", "mlp.up_proj"],
    "ffn.down": ["mlp.down_proj"],
    "ffn.router": ["mlp.gate"],
    "ffn.experts.{}.gate_up": ["mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj"],
    "ffn.experts.{}.down": ["mlp.experts.{}.down_proj"],
}
MIXTRAL_LAYERS = LLAMA_LAYERS | {
    "ffn.router": ["block_sparse_moe.gate"],
    "ffn.experts.{}.gate_up": ["block_sparse_moe.experts.{}.w1", "block_sparse_moe.experts.{}.w3"],
    "ffn.experts.{}.down": ["block_sparse_moe.experts.{}.w2"],
}
GPT2_LAYERS = {
    "embedding": ["transformer.wte"],
    "position_embedding": ["transformer.wpe"],
    "final_norm": ["transformer.ln_f"],
    "head": ["lm_head"],
    "attention_norm": ["ln_1"],
    "ffn_norm": ["ln_2"],
    "attention.qkv": ["attn.c_attn"],
    "attention.out": ["attn.c_proj"],
    "ffn.up": ["mlp.c_fc"],
    "ffn.down": ["mlp.c_proj"],
}
# Buffers that older versions of transformers saved with the weights.
LEGACY_BUFFERS = re.compile(r"rotary_emb\.inv_freq$|\.attn\.(masked_)?bias$")
VOCABULARY_WEIGHTS = ("embedding.weight", "head.weight")  # one row per token


def get_hf_names(name: str, family: str) -> list[str]:
    """Return the Hugging Face names of parameter `name`, or [] for a user-added parameter."""
    layer, _, suffix = name.rpartition(".")
    prefix, expert = "", re.search(r"experts\.(\d+)", layer)
    if layer.startswith("blocks."):
        index, _, layer = layer.removeprefix("blocks.").partition(".")
        prefix = f"transformer.h.{index}." if family == "gpt2" else f"model.layers.{index}."
    mapping = {"gpt2": GPT2_LAYERS, "mixtral": MIXTRAL_LAYERS}.get(family, LLAMA_LAYERS)
    hf_layers = mapping.get(re.sub(r"\d+", "{}", layer), []) if suffix in ("weight", "bias") else []
    return [f"{prefix}{hf_layer.format(expert and expert[1])}.{suffix}" for hf_layer in hf_layers]


def is_transposed(name: str, tensor: Tensor, family: str) -> bool:
    """GPT-2 stores the matrices in its blocks as (in_features, out_features)."""
    return family == "gpt2" and name.startswith("blocks") and tensor.ndim == 2


def split_fused_weight(
    name: str, tensor: Tensor, config: GPTConfig, family: str
) -> Iterator[tuple[str, Tensor]]:
    """Split parameter `name` into its Hugging Face tensors, without transposing them."""
    hf_names, sizes = get_hf_names(name, family), [len(tensor)]
    if len(hf_names) > 1:
        sizes = get_projection_sizes(name.rpartition(".")[0], len(tensor), config)
    return zip(hf_names, tensor.split(sizes), strict=True)


def convert_weights_from_hf(
    config: GPTConfig, family: str, stored_names: set[str], read_tensor: Callable[[str], Tensor]
) -> Iterator[tuple[str, Tensor]]:
    shapes = get_parameter_shapes(config)
    expected_names = {hf_name for name in shapes for hf_name in get_hf_names(name, family)}
    for hf_name in sorted(stored_names - expected_names - {"lm_head.weight"}):
        if not LEGACY_BUFFERS.search(hf_name):
            raise UserError(f"The weights contain {hf_name}, which config.json does not describe.")
    for name, shape in shapes.items():
        if not (hf_names := get_hf_names(name, family)):
            continue
        if name == "embedding.weight" and config.tie_embeddings and hf_names[0] not in stored_names:
            hf_names = ["lm_head.weight"]
        is_optional = name.endswith("bias") and family not in ("gpt2", "qwen2")
        if is_optional and stored_names.isdisjoint(hf_names):
            yield name, torch.zeros(shape)
            continue
        if missing := [hf_name for hf_name in hf_names if hf_name not in stored_names]:
            raise UserError(f"The weights are missing {missing[0]}. Download or copy them again.")
        parts = [read_tensor(hf_name) for hf_name in hf_names]
        if not parts[0].is_floating_point() or parts[0].element_size() < 2:
            raise UserError(f"{hf_names[0]} is quantized ({parts[0].dtype}). Use 16-bit weights.")
        tensor = torch.cat(parts) if len(parts) > 1 else parts[0]
        if is_transposed(name, tensor, family):
            tensor = tensor.T.contiguous()
        if name in VOCABULARY_WEIGHTS:
            tensor = tensor[: config.vocab_size]  # drop padding rows
        if tensor.shape != shape:
            raise UserError(f"{hf_names[0]}: shape {tuple(tensor.shape)} contradicts config.json.")
        yield name, tensor


def convert_weights_to_hf(model: StoredModel, family: str) -> Iterator[tuple[str, Tensor]]:
    config = model.config
    scale = math.sqrt(config.d_model) if config.scale_embeddings else 1.0
    # Biases that the family requires and the model lacks are exported as zeros.
    bias = family == "gpt2" or config.bias
    shapes = get_parameter_shapes(replace(config, bias=bias, qkv_bias=bias or config.qkv_bias))
    if family.startswith("qwen3") and config.qkv_bias:
        for index in range(config.num_layers):
            shapes[f"blocks.{index}.attention.out.bias"] = torch.Size([config.d_model])
    missing_names = sorted(shapes.keys() - get_parameter_shapes(config))
    zero_biases = [(name, torch.zeros(shapes[name])) for name in missing_names]
    for name, tensor in chain(model.weights(), zero_biases):
        # These families do not scale embeddings, so fold the scale into the embedding matrix.
        # That also scales a tied head, which the final norm then compensates.
        if scale != 1 and name.endswith("embedding.weight"):
            tensor = tensor.float() * scale
        elif scale != 1 and name.startswith("final_norm") and config.tie_embeddings:
            tensor = tensor.float() / scale
        for hf_name, part in split_fused_weight(name, tensor, config, family):
            yield hf_name, (part.T if is_transposed(name, part, family) else part).contiguous()
