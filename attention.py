"""Causal self-attention: how a token gathers information from the tokens before it.

Each token makes a query (what am I looking for?), a key (what do I offer?) and a value (what
do I pass on?). Its output is an average of values, weighted by how well keys match its query:

    output = softmax(Q K^T / sqrt(head_dim), over earlier tokens only) V

Several heads do this in parallel, each with its own projections. With fewer key/value
heads than query heads (grouped queries), generation has less to store and to read.

`attend` has two implementations, and `USE_SDPA` selects one. The formula stores (T, T) weights
for each head. PyTorch's `scaled_dot_product_attention` (SDPA), the default, computes the same
result one tile at a time and never stores them: this is FlashAttention.

>>> q, k, v = torch.randn(3, 1, 2, 5, 8)
>>> torch.allclose(attend(q, k, v), attention_weights(q, k) @ v, atol=1e-5)
True
>>> CausalSelfAttention(GPTConfig(d_model=16, num_heads=2))(torch.randn(1, 5, 16)).shape
torch.Size([1, 5, 16])
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gptconfig import GPTConfig
from initialization import init_linear
from kv_cache import LayerCache
from norm import RMSNorm
from rope import Rotation, rotate

USE_SDPA = True  # set to False to run, step through or edit `attention_weights`


def attention_weights(q: Tensor, k: Tensor, mask: Tensor | None = None) -> Tensor:
    """How much each query attends to each key, (B, H, T, keys). Every row sums to 1."""
    # A dot product over n channels grows like sqrt(n). Unscaled, softmax would pick one token.
    scores = q @ repeat_kv(k, q).transpose(-2, -1) / math.sqrt(q.shape[-1])
    if mask is None:
        mask = build_causal_mask(q, k)
    return scores.masked_fill(~mask, -math.inf).softmax(dim=-1)


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    """Each query's weighted average of the values, (B, H, T, head_dim)."""
    if not USE_SDPA:
        return attention_weights(q, k, mask) @ repeat_kv(v, q)

    B, H, T, head_dim = q.shape
    if T == 1 and (mask is None or mask.shape[1:3] == (1, 1)):
        # Decoding one token: stack each group's heads, so that its keys are read only once.
        q = q.reshape(B, k.shape[1], -1, head_dim)  # (B, kv heads, group size, head_dim)
    elif mask is None and k.shape[2] > T:  # `is_causal` does not account for cached keys
        mask = build_causal_mask(q, k)
    is_causal = mask is None and T > 1
    y = F.scaled_dot_product_attention(
        q, repeat_kv(k, q), repeat_kv(v, q), mask, is_causal=is_causal
    )
    return y.reshape(B, H, T, -1)


def repeat_kv(x: Tensor, q: Tensor) -> Tensor:
    """Repeat each key or value head once for every query head in its group."""
    group_size = q.shape[1] // x.shape[1]
    return x if group_size == 1 else x.repeat_interleave(group_size, dim=1)


def build_causal_mask(q: Tensor, k: Tensor) -> Tensor:
    """True where a query may attend, (T, keys). One that saw the next token would just copy it."""
    queries, keys = q.shape[2], k.shape[2]  # with a cache, the queries are the last few tokens
    return torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril(keys - queries)


def build_window_mask(query_indices: Tensor, key_count: int, max_lookback: Tensor) -> Tensor:
    """Each query, (B, T), attends to itself and `max_lookback` earlier keys: (B, 1, T, keys)."""
    key_indices = torch.arange(key_count, device=query_indices.device)
    distance = query_indices.unsqueeze(-1) - key_indices  # (B, T, keys)
    return ((distance >= 0) & (distance <= max_lookback.unsqueeze(-1))).unsqueeze(1)


class CausalSelfAttention(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config, self.head_dim = config, config.head_dim
        self.head_counts = [config.num_heads, config.num_kv_heads, config.num_kv_heads]
        # One matrix computes Q, K and V: one large matmul is faster than three small ones.
        self.qkv = nn.Linear(config.d_model, sum(self.head_counts) * self.head_dim, config.qkv_bias)
        self.out = nn.Linear(config.num_heads * self.head_dim, config.d_model, config.bias)
        # QK-norm bounds the scores, which keeps training stable at high learning rates.
        self.q_norm = RMSNorm(self.head_dim, config.norm_eps) if config.qk_norm else None
        self.k_norm = RMSNorm(self.head_dim, config.norm_eps) if config.qk_norm else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init_linear(self.qkv, self.config)
        init_linear(self.out, self.config, adds_to_stream=True)

    def project(self, x: Tensor, rotation: Rotation | None) -> tuple[Tensor, Tensor, Tensor]:
        """From x, (B, T, D), to queries, keys and values, each (B, its heads, T, head_dim)."""
        B, T, _ = x.shape
        heads = self.qkv(x).view(B, T, -1, self.head_dim)  # (B, T, all heads, head_dim)
        q, k, v = (part.transpose(1, 2) for part in heads.split(self.head_counts, dim=2))
        if self.q_norm and self.k_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        if rotation:  # position affects only the scores, so the values are not rotated
            q, k = rotate(q, rotation), rotate(k, rotation)
        return q, k, v

    def forward(
        self,
        x: Tensor,
        rotation: Rotation | None = None,
        mask: Tensor | None = None,
        cache: LayerCache | None = None,
    ) -> Tensor:
        """`mask` is True where a token may attend. The default is the causal mask."""
        B, T, _ = x.shape
        q, k, v = self.project(x, rotation)
        if cache:  # earlier tokens' keys and values never change, so generation caches them
            k, v = cache.extend(k, v)
        y = attend(q, k, v, mask)  # (B, H, T, head_dim)
        y = y.transpose(1, 2).reshape(B, T, -1)  # concatenate the heads, (B, T, H * head_dim)
        return self.out(y)  # mix the heads' outputs, (B, T, D)
