"""The KV cache stores earlier tokens' keys and values, so generation processes each token once.

    K = concat(cached K, new K),  V = concat(cached V, new V)

Attention is causal: no token attends to a later one, so its key and value never change. Each row
of the cache holds one sequence, and a token is stored at the index of its position. Rows may
therefore differ in length, and a row's last tokens are discarded by overwriting them.

>>> cache = KVCache(num_layers=1, batch_size=1, capacity=8)
>>> for token_count in (3, 1):  # prefill (the whole prompt), then one decode step (one new token)
...     positions = cache.advance(token_count, torch.device("cpu"))
...     keys, values = cache.layers[0].extend(*torch.randn(2, 1, 2, token_count, 4))
>>> positions.tolist(), keys.shape
([[3]], torch.Size([1, 2, 4, 4]))
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Slots(NamedTuple):
    """The cache indices that one forward pass writes and reads."""

    active_rows: slice  # the rows in this batch
    rows: Tensor  # the row index of each sequence, (B, 1)
    positions: Tensor  # the position of each new token, (B, T)
    length: int  # the length of the longest sequence, including its new tokens


class LayerCache:
    slots: Slots  # set by `KVCache.advance` before each forward pass

    def __init__(self, batch_size: int, capacity: int) -> None:
        self.batch_size, self.capacity = batch_size, capacity
        self.kv_tensors: list[
            Tensor
        ] = []  # keys and values, each (batch_size, H, capacity, head_dim)

    def extend(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Store the new k and v, (B, H, T, head_dim). Return all, (B, H, length, head_dim)."""
        if not self.kv_tensors:  # allocated on first use, when the model's compute dtype is known
            self.kv_tensors = [
                x.new_zeros(self.batch_size, x.shape[1], self.capacity, x.shape[3]) for x in (k, v)
            ]
        keys, values = self.kv_tensors
        active_rows, rows, positions, length = self.slots
        keys[rows, :, positions] = k.transpose(1, 2)  # (B, T, H, head_dim)
        values[rows, :, positions] = v.transpose(1, 2)  # (B, T, H, head_dim)
        return keys[active_rows, :, :length], values[active_rows, :, :length]


class KVCache:
    def __init__(self, num_layers: int, batch_size: int, capacity: int) -> None:
        self.layers = [LayerCache(batch_size, capacity) for _ in range(num_layers)]
        self.seek([0] * batch_size)

    def seek(self, lengths: list[int], first_row: int = 0) -> None:
        """Select consecutive rows from `first_row`, and truncate them to `lengths` tokens."""
        self.active_rows = slice(first_row, first_row + len(lengths))
        self.lengths, self.length = lengths, max(lengths)
        self.is_ragged = min(lengths) < max(lengths)  # ragged: the rows differ in length

    def advance(self, token_count: int, device: torch.device) -> Tensor:
        """Reserve `token_count` slots in each selected row, and return their positions, (B, T)."""
        starts = torch.tensor(self.lengths).unsqueeze(1)  # (B, 1)
        positions = (starts + torch.arange(token_count)).to(device)
        self.seek([length + token_count for length in self.lengths], self.active_rows.start)
        rows = torch.arange(self.active_rows.start, self.active_rows.stop, device=device)
        slots = Slots(self.active_rows, rows.unsqueeze(1), positions, self.length)  # rows: (B, 1)
        for layer in self.layers:
            layer.slots = slots
        return positions


def get_context_start(length: int, context: int) -> int:
    """Return where the window of at most `context` tokens starts in a sequence of `length` tokens.

    Moving the start changes every position, which invalidates the cache. The start therefore moves
    by half the context at a time, which on average recomputes one token for each new token.
    """
    stride = max(1, context // 2)
    return max(0, math.ceil((length - context) / stride) * stride)
