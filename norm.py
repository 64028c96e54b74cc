"""RMSNorm: rescale x to a root mean square (RMS) of 1, so each layer gets inputs of a fixed scale.

    y = x / sqrt(mean(x^2)) * gain

The gain is a learned scale for each channel. LayerNorm, which GPT-2 uses, also subtracts the mean
and adds a bias. Models train equally well without those two steps.

>>> RMSNorm(4)(torch.tensor([2.0, -2.0, 2.0, -2.0])).round().tolist()
[1.0, -1.0, 1.0, -1.0]
"""

import torch
from torch import Tensor, nn


class RMSNorm(nn.Module):
    def __init__(self, dim: int, eps: float = 1e-6) -> None:
        super().__init__()
        self.eps = eps  # prevents division by zero
        self.weight = nn.Parameter(torch.ones(dim))  # the gain

    def forward(self, x: Tensor) -> Tensor:
        x_fp32 = x.float()  # in 16 bits, squares overflow or lose precision
        normalized = x_fp32 * torch.rsqrt(x_fp32.square().mean(dim=-1, keepdim=True) + self.eps)
        return (normalized * self.weight).type_as(x)
