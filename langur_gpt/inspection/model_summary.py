"""A per-layer summary of shapes, parameter counts and FLOPs."""

import re
from dataclasses import dataclass

from torch import nn

from gptconfig import GPTConfig
from langur_gpt.nn.empty_init import build_empty_model


@dataclass
class Layer:
    name: str  # `blocks.*.ffn.down` aggregates that layer over all blocks
    shape: tuple[int, ...]
    copies: int = 0
    parameters: int = 0  # summed over all copies
    flops: int = 0  # matrix multiplication FLOPs per token


def describe_layers(config: GPTConfig, context_length: int | None = None) -> list[Layer]:
    """Return the layers in execution order. Attention FLOPs are averaged over `context_length`."""
    context_length = context_length or min(config.max_seq_len, 1024)
    layers: dict[str, Layer] = {}

    def add_layer(name: str, shape: tuple[int, ...], parameter_count: int, flops: int) -> None:
        name = re.sub(r"\.\d+", ".*", name)
        layer = layers.setdefault(name, Layer(name, shape))
        layer.copies += 1
        layer.parameters += parameter_count
        layer.flops += flops

    for name, module in build_empty_model(config).named_modules():
        if not (parameters := list(module.parameters(recurse=False))):
            continue
        if name.endswith("attention.out"):
            shape = (config.num_heads, context_length)
            flops = 2 * config.num_heads * config.head_dim * context_length
            add_layer(name.removesuffix(".out") + " (scores, mix)", shape, 0, flops)
        expert = re.search(r"experts\.(\d+)", name)
        is_active = not expert or int(expert[1]) < config.experts_per_token
        flops = 2 * parameters[0].numel() if is_active and isinstance(module, nn.Linear) else 0
        parameter_count = sum(parameter.numel() for parameter in parameters)
        add_layer(name or "(the model itself)", tuple(parameters[0].shape), parameter_count, flops)
    if config.tie_embeddings:
        shape = (config.vocab_size, config.d_model)
        add_layer("head (the embedding)", shape, 0, 2 * config.vocab_size * config.d_model)
    # QK-norm is registered after the output projection, but runs before the scores.
    ordered = list(layers.values())
    for norm in [layer for layer in ordered if layer.name.endswith(("q_norm", "k_norm"))]:
        ordered.remove(norm)
        scores_index = next((i for i, layer in enumerate(ordered) if "scores" in layer.name), 0)
        ordered.insert(scores_index, norm)
    return ordered
