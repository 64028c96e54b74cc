"""LoRA: fine-tune a frozen matrix W by learning a low-rank update to it.

    y = x W^T + (alpha / rank) * x A^T B^T        A is (rank, in), B is (out, rank)

B starts at zero, so a new adapter changes nothing. A fused projection (Q, K and V; gate and
up) gets one A and one B for each of its parts, which is what other tools expect to load.
"""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gpt import seeded_rng
from gptconfig import GPTConfig
from langur_gpt.errors import UserError


def get_projection_sizes(name: str, rows: int, config: GPTConfig) -> list[int]:
    """How the rows of the layer called `name` divide among the projections fused in it."""
    if name.endswith("qkv"):
        heads = config.num_heads, config.num_kv_heads, config.num_kv_heads
        return [count * config.head_dim for count in heads]
    return [rows // 2] * 2 if name.endswith("gate_up") else [rows]


class LoRALinear(nn.Linear):
    """An `nn.Linear` is converted in place, which preserves its hooks."""

    def init_adapter(self, sizes: list[int], config: GPTConfig) -> None:
        self.sizes, self.scale = sizes, config.lora_alpha / config.lora_rank
        rank, bound = config.lora_rank, 1 / math.sqrt(self.in_features)
        # The parts' A matrices are stacked, and so are their B matrices.
        a = torch.empty(len(sizes) * rank, self.in_features).uniform_(-bound, bound)
        self.lora_a = nn.Parameter(a)
        self.lora_b = nn.Parameter(torch.zeros(self.out_features, rank))

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        is_fused = len(self.sizes) > 1
        b = torch.block_diag(*self.lora_b.split(self.sizes)) if is_fused else self.lora_b
        low_rank = F.linear(rows, self.lora_a)
        weight = self.weight if torch.is_autocast_enabled(x.device.type) else self.weight.type_as(x)
        y = F.linear(rows, weight, self.bias)
        # Adding in place saves a pass over y; backward does not need y itself.
        return y.addmm_(low_rank, b.T.type_as(y), alpha=self.scale).view(*x.shape[:-1], y.shape[-1])


def is_adapter(name: str) -> bool:
    return name.endswith(("lora_a", "lora_b"))


def add_adapters(model: nn.Module, config: GPTConfig, dtype: torch.dtype = torch.float32) -> None:
    """Freeze the model, and adapt its attention and feed-forward projections, stored in `dtype`."""
    model.requires_grad_(False)
    with seeded_rng(config.seed):
        for name, layer in model.named_modules():
            if isinstance(layer, nn.Linear) and name.startswith("blocks") and "router" not in name:
                if type(layer) is not nn.Linear:
                    raise UserError(
                        f"LoRA needs an nn.Linear, but {name} is a {type(layer).__name__}. "
                        "Remove --lora-rank."
                    )
                layer.__class__ = LoRALinear
                sizes = get_projection_sizes(name, layer.out_features, config)
                LoRALinear.init_adapter(layer, sizes, config)  # type: ignore[arg-type]
                layer.weight.data = layer.weight.data.to(dtype)


def split_adapter(
    layer: str, adapters: dict[str, Tensor], config: GPTConfig
) -> Iterator[tuple[Tensor, Tensor]]:
    """The (A, B) of each projection in `layer`."""
    a, b = adapters[f"{layer}.lora_a"], adapters[f"{layer}.lora_b"]
    sizes = get_projection_sizes(layer, len(b), config)
    return zip(a.split(config.lora_rank), b.split(sizes), strict=True)


def merge_adapter(
    name: str, weight: Tensor, adapters: dict[str, Tensor], config: GPTConfig
) -> Tensor:
    """`weight` with its adapter merged in, which removes the adapter's inference cost."""
    layer = name.removesuffix(".weight")
    if layer == name or f"{layer}.lora_a" not in adapters:
        return weight
    delta = torch.cat([b @ a for a, b in split_adapter(layer, adapters, config)])
    return weight.float() + delta * (config.lora_alpha / config.lora_rank)
