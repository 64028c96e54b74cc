"""The transformer block, the unit that a GPT repeats.

    x = x + attention(norm(x))        tokens exchange information
    x = x + feed_forward(norm(x))     each token is transformed independently

A block only adds to x, which is called the residual stream. Gradients flow back through those
additions unchanged, which is why a deep stack can be trained. For the same reason the norm is
applied to the input of each branch (pre-norm), and not to the stream itself.

>>> block = TransformerBlock(GPTConfig(d_model=16, num_heads=2))
>>> block(torch.randn(1, 5, 16)).shape
torch.Size([1, 5, 16])
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attention import CausalSelfAttention
from experts import MixtureOfExperts
from gptconfig import GPTConfig
from initialization import init_linear
from kv_cache import LayerCache
from norm import RMSNorm
from rope import Rotation


class SwiGLU(nn.Module):
    """down(silu(gate(x)) * up(x)): a feed-forward layer in which one projection gates another."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        # Gate and up are two halves of one matrix: one large multiplication is faster than two.
        self.gate_up = nn.Linear(config.d_model, 2 * config.ffn_hidden, config.bias)
        self.down = nn.Linear(config.ffn_hidden, config.d_model, config.bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init_linear(self.gate_up, self.config)
        init_linear(self.down, self.config, adds_to_stream=True)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up(x).chunk(2, dim=-1)  # each (B, T, ffn_hidden)
        return self.down(F.silu(gate) * up)  # silu(g) = g * sigmoid(g), a smooth max(0, g)


def gelu(x: Tensor) -> Tensor:
    """A smooth max(0, x), in the form that GPT-2 was trained with."""
    if x.dtype != torch.float32:  # the same formula in one kernel, which rounds only once
        return F.gelu(x, approximate="tanh")
    # The explicit formula rounds like other GPT-2 implementations; 12 layers amplify any difference.
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


class GeluFeedForward(nn.Module):
    """down(gelu(up(x))): GPT-2's feed-forward layer, which has no gate."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        self.up = nn.Linear(config.d_model, config.ffn_hidden, config.bias)
        self.down = nn.Linear(config.ffn_hidden, config.d_model, config.bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init_linear(self.up, self.config)
        init_linear(self.down, self.config, adds_to_stream=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(gelu(self.up(x)))


def create_norm(config: GPTConfig) -> RMSNorm | nn.LayerNorm:
    norm_class = RMSNorm if config.norm == "rms" else nn.LayerNorm
    return norm_class(config.d_model, config.norm_eps)


class TransformerBlock(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.attention_norm = create_norm(config)
        self.attention = CausalSelfAttention(config)
        self.ffn_norm = create_norm(config)
        ffn_class = SwiGLU if config.ffn == "swiglu" else GeluFeedForward
        # A mixture of experts has several feed-forward layers, and routes each token to a few.
        self.ffn = MixtureOfExperts(config, ffn_class) if config.num_experts else ffn_class(config)
        # Dropout zeroes random channels in training, which reduces overfitting on a small corpus.
        self.dropout = nn.Dropout(config.dropout)

    def forward(
        self,
        x: Tensor,
        rotation: Rotation | None = None,
        mask: Tensor | None = None,
        cache: LayerCache | None = None,
    ) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x), rotation, mask, cache))
        return x + self.dropout(self.ffn(self.ffn_norm(x)))
