"""Rotary position embedding (RoPE): how attention gets the positions of tokens.

Attention (attention.py) scores two tokens by the dot product of one's query and the other's key.
Split such a vector into pairs of channels, and treat each pair (a, b) as a point in a plane.
At position p, rotate pair i by the angle t = p * frequency, where frequency = theta^(-2i / head_dim):

    a' = a cos t - b sin t
    b' = b cos t + a sin t

The dot product of two rotated vectors depends only on the difference of their angles, so attention
scores depend on relative position (the distance between tokens), not on absolute position.
High-frequency pairs distinguish adjacent tokens; low-frequency pairs match content at long range.

>>> rope = RotaryEmbedding(GPTConfig(d_model=16, num_heads=2))
>>> q, k = torch.randn(2, 1, 1, 1, 8)
>>> def rotate_to(x, position):
...     return rotate(x, rope(torch.tensor([[position]]), length=64))
>>> score = (rotate_to(q, 5) * rotate_to(k, 2)).sum()
>>> torch.allclose(score, (rotate_to(q, 43) * rotate_to(k, 40)).sum(), atol=1e-4)  # both 3 apart
True
"""

import math

import torch
from torch import Tensor, nn

from gptconfig import GPTConfig

Rotation = tuple[Tensor, Tensor]  # cos and sin, each (B, 1, T, head_dim): the same for all heads


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """Rotate x, (B, H, T, head_dim). Channel i is paired with channel i + head_dim / 2."""
    cos, sin = rotation
    swapped = x.roll(x.shape[-1] // 2, dims=-1)  # [a, b] -> [b, a]
    return torch.addcmul(x * cos, swapped, sin).type_as(x)  # x * cos + swapped * sin


class RotaryEmbedding(nn.Module):
    """A lookup table of cos and sin for every position, computed once and shared by all layers."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        # Models often run in bf16, a 16-bit float with under 3 significant digits, in which 256 and
        # 257 are equal. The table is not a buffer, so casting the model leaves it in 32 bits (fp32).
        self.table: Tensor | None = None

    def forward(self, positions: Tensor, length: int) -> Rotation:
        """Look up `positions`, (B, T), all of which are less than `length`."""
        table = self.table
        if table is None or table.shape[1] < length or table.device != positions.device:
            # The table grows by doubling, so a context of 131,072 costs nothing until it is used.
            with torch.inference_mode(False):  # training may reuse a table built during generation
                table = self.table = self.build_table(2 * length).to(positions.device)
        cos, sin = table[:, positions.unsqueeze(1)]  # (2, B, 1, T, head_dim)
        return cos, sin

    def build_table(self, length: int) -> Tensor:
        """Return cos and sin for the first `length` positions, (2, length, head_dim)."""
        angles = torch.outer(torch.arange(length).float(), compute_frequencies(self.config))
        cos, sin = angles.cos(), angles.sin()  # (length, head_dim / 2)
        # The minus sign in the formula for a' is applied here once, instead of in every layer.
        return torch.stack([torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)])


def compute_frequencies(config: GPTConfig) -> Tensor:
    """Return each pair's frequency in radians per position, (head_dim / 2,)."""
    exponents = torch.arange(0, config.head_dim, 2) / config.head_dim
    frequencies = 1.0 / config.rope_theta**exponents
    # RoPE scaling: Llama 3 extends its context by dividing the low frequencies by rope_stretch (1 by
    # default). High frequencies must still distinguish adjacent tokens, so they are unchanged.
    low, high = 2 * math.pi / config.rope_stretch_above, 2 * math.pi / config.rope_keep_below
    unscaled_weight = ((frequencies - low) / (high - low)).clamp(0, 1)  # interpolates in between
    return torch.lerp(frequencies / config.rope_stretch, frequencies, unscaled_weight)
