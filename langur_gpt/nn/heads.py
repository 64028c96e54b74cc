"""Output heads that keep their precision with 16-bit weights or matmuls.

GPT-2's logits lie near -90, where bf16 has steps of 0.5: its top two tokens would often tie.
Subtracting the mean row from the weights moves the logits near 0.
"""

from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gpt import GPT
from langur_gpt.hardware import get_hardware
from langur_gpt.nn.prepacked_linear import HalfLinear, PrepackedLinear
from langur_gpt.nn.properties import is_head_linear
from langur_gpt.nn.shards import unshard

ALIGNMENT = 64  # a GPU's matmul with 50,257 columns is a third slower than an aligned one, or worse
MAX_RELATIVE_MEAN = 0.3  # norm of the mean row over a typical row's, above which it is subtracted


def center_rows(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return `weight` minus its approximate mean row, and that row."""
    mean = weight.detach()[:: max(1, len(weight) // 1024)].float().mean(dim=0)
    return weight - mean, mean


def compute_centered_logits(x: Tensor, weight: Tensor) -> Tensor:
    """`F.linear(x, weight)`. Under autocast the matmul is centered and aligned."""
    if not torch.is_autocast_enabled(x.device.type):
        return F.linear(x, weight)
    centered, mean = center_rows(weight)
    logits = F.linear(x, F.pad(centered, (0, 0, 0, -len(weight) % ALIGNMENT)))
    return logits[..., : len(weight)] + (x.float() * mean).sum(dim=-1, keepdim=True)


class AutocastHead(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return compute_centered_logits(x, self.weight)


class TiedAutocastHead(nn.Module):
    def __init__(self, embedding: nn.Embedding) -> None:
        super().__init__()
        vars(self)["embedding"] = embedding  # not a submodule, which would add a state_dict key

    @property
    def weight(self) -> Tensor:
        return vars(self)["embedding"].weight

    def forward(self, x: Tensor) -> Tensor:
        return compute_centered_logits(x, self.weight)


def install_autocast_head(model: GPT, device: torch.device) -> None:
    """For mixed-precision training, if the head's rows are off-center or unaligned."""
    weight = unshard((model.head or model.embedding).weight.detach())
    is_unaligned = len(weight) % 8 != 0 and not get_hardware(device).is_cpu
    mean_norm = center_rows(weight[:: max(1, len(weight) // 256)])[1].norm()
    if not is_unaligned and mean_norm < MAX_RELATIVE_MEAN * weight.norm(dim=1).mean():
        return
    if model.head is None and is_head_linear(model):
        model.head = TiedAutocastHead(model.embedding)  # type: ignore[assignment]
    elif type(model.head) is nn.Linear and model.head.bias is None:
        model.head.__class__ = AutocastHead


class Fp32OutputHead(PrepackedLinear):
    """16-bit weights, and logits that never pass through 16 bits."""

    def __init__(self, weight: nn.Parameter) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.weight, self.bias = weight, None

    def forward(self, x: Tensor) -> Tensor:
        if not get_hardware(x.device).is_cuda:
            return F.linear(x.float(), self.weight.float())
        logits = torch.mm(x.flatten(0, -2), self.weight.T, out_dtype=torch.float32)
        return logits.view(*x.shape[:-1], -1)


class CenteredHead(PrepackedLinear):
    """For a kernel with 16-bit output: centered weights, with the mean added back in fp32."""

    def __init__(self, centered: PrepackedLinear, mean: Tensor) -> None:
        super().__init__()
        self.out_features, self.in_features = centered.out_features, centered.in_features
        self.centered, self.bias = centered, None
        self.mean = mean[None]  # not a buffer, so that it stays in fp32

    def forward(self, x: Tensor) -> Tensor:
        return self.centered(x).float().add_(F.linear(x.float(), self.mean))


class DecodingHead(HalfLinear):
    """On a CPU with bf16: fp32 logits for sampling, and a faster bf16 copy for scoring."""

    @cached_property
    def centered(self) -> HalfLinear:
        weight = torch.ops.quantized.linear_unpack_fp16(self.fp16)[0]
        return HalfLinear(center_rows(weight)[0], fbgemm=False, onednn=True)
