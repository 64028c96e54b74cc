"""Next-token logits for a batch of sequences, computing only what the KV cache lacks.

The runner records which tokens each cache row holds, and reuses the matching prefix. That one
rule covers a new token, a rejected draft token, a moved context window and the next chat turn.
"""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gpt import GPT
from kv_cache import KVCache, get_context_start
from langur_gpt.data.loss_mask import get_common_prefix_length
from langur_gpt.inference.model_forward import ModelForward

INITIAL_CAPACITY = 128  # tokens per cache row; it doubles on demand
MAX_FORWARD_TOKENS = 2048  # bounds the activation memory


def can_batch_rows(uncached_counts: list[int], max_padding_ratio: float) -> bool:
    """Whether rows with these uncached token counts should be padded into one forward pass."""
    limit = MAX_FORWARD_TOKENS // (1 if len(uncached_counts) == 1 else 4)
    padded_count = max(uncached_counts) * len(uncached_counts)
    return padded_count <= min(limit, max_padding_ratio * sum(uncached_counts))


def group_adjacent_rows(prefill_counts: list[int]) -> Iterator[tuple[int, int]]:
    """The start and end of each run of adjacent rows with similar uncached token counts."""
    start = 0
    for end in range(1, len(prefill_counts) + 1):
        group = prefill_counts[start : end + 1]
        can_extend = all(group) and can_batch_rows(group, max_padding_ratio=1.3)
        if end == len(prefill_counts) or not can_extend:
            if end - start > 1:
                yield start, end
            start = end


class ModelRunner:
    def __init__(self, model: GPT, rows: int, capacity: int, use_cache: bool = True) -> None:
        self.model, self.context = model, min(capacity, model.config.max_seq_len)
        self.forward = ModelForward(model)
        # Most sequences end long before their limit, but a CUDA graph needs fixed addresses.
        can_grow = not (self.forward.graphs or self.forward.uses_model_generate)
        self.capacity = min(INITIAL_CAPACITY, self.context) if can_grow else self.context
        self.cache = KVCache(len(model.blocks), rows, self.capacity) if use_cache else None
        self.cached_tokens: list[list[int]] = [[] for _ in range(rows)]

    def refresh(self) -> None:
        """Invalidate the cache if the model has changed since the last call."""
        previous, self.forward = self.forward, ModelForward(self.model)
        if self.forward.version != previous.version:
            self.cached_tokens = [[] for _ in self.cached_tokens]

    def truncate_to_context(self, tokens: list[int]) -> list[int]:
        return tokens[get_context_start(len(tokens), self.context) :]

    def count_free_slots(self, tokens: list[int]) -> int:
        """How many tokens may follow `tokens` before the context window moves."""
        return get_context_start(len(tokens), self.context) + self.context - len(tokens)

    @torch.inference_mode()
    def copy_row(self, source: int, target: int) -> None:
        if self.cache and source != target:
            length = len(self.cached_tokens[source])
            for kv in (tensor for layer in self.cache.layers for tensor in layer.kv_tensors):
                kv[target, :, :length] = kv[source, :, :length]
            self.cached_tokens[target] = self.cached_tokens[source]

    @torch.inference_mode()
    def swap_rows(self, a: int, b: int) -> None:
        if self.cache and a != b:
            tokens = self.cached_tokens
            length = max(len(tokens[a]), len(tokens[b]))
            for kv in (tensor for layer in self.cache.layers for tensor in layer.kv_tensors):
                row_a = kv[a, :, :length].clone()
                kv[a, :, :length], kv[b, :, :length] = kv[b, :, :length], row_a
            tokens[a], tokens[b] = tokens[b], tokens[a]

    @torch.inference_mode()
    def compute_logits(
        self, sequences: list[list[int]], logit_counts: list[int]
    ) -> list[np.ndarray]:
        """For row i, the logits after each of the last `logit_counts[i]` tokens of `sequences[i]`."""
        sequences = [self.truncate_to_context(tokens) for tokens in sequences]
        if self.forward.is_outdated():
            self.refresh()
        if self.cache is None or not self.forward.can_cache:
            rows = [self.forward.run_body([tokens], None)[0] for tokens in sequences]
            outputs = torch.cat([row[-n:] for row, n in zip(rows, logit_counts, strict=True)])
        else:
            query_length = self.prefill(sequences, logit_counts)
            outputs = self.run_forward(0, sequences, query_length)
            if len(outputs) > sum(logit_counts):  # the head is the largest matrix, so skip the rest
                indices: list[int] = []
                for row, (tokens, count) in enumerate(zip(sequences, logit_counts, strict=True)):
                    end = row * query_length + min(query_length, len(tokens))
                    indices += range(end - count, end)
                outputs = outputs[indices]
        outputs = self.forward.run_head(outputs)
        if self.cache and self.forward.has_unchecked_hooks:
            self.forward.check_hooks(sequences[-1], outputs[-1])
            if not self.forward.can_cache:
                return self.compute_logits(sequences, logit_counts)
        logits = outputs.float().cpu().numpy()
        return [logits] if len(sequences) == 1 else np.split(logits, np.cumsum(logit_counts[:-1]))

    def prefill(self, sequences: list[list[int]], logit_counts: list[int]) -> int:
        """Prefill the rows with many uncached tokens. Return the final pass's query length."""
        uncached_counts = [
            max(
                logit_counts[row], len(ids) - get_common_prefix_length(self.cached_tokens[row], ids)
            )
            for row, ids in enumerate(sequences)
        ]
        if can_batch_rows(uncached_counts, max_padding_ratio=2):
            return max(uncached_counts)
        # Another sample of the same prompt is copied, not recomputed.
        is_copy = [row > 0 and tokens == sequences[row - 1] for row, tokens in enumerate(sequences)]
        prefill_counts = [
            0 if is_copy[row] else uncached_counts[row] - logit_counts[row]
            for row in range(len(sequences))
        ]
        for start, end in group_adjacent_rows(prefill_counts):
            prefixes = [sequences[row][: -logit_counts[row]] for row in range(start, end)]
            self.run_forward(start, prefixes, max(prefill_counts[start:end]))
        for row, (tokens, count) in enumerate(zip(sequences, logit_counts, strict=True)):
            if uncached_counts[row] > max(logit_counts) and is_copy[row]:
                self.copy_row(row - 1, row)
            cached_count = get_common_prefix_length(self.cached_tokens[row], tokens)
            while cached_count < len(tokens) - max(logit_counts):
                end = min(cached_count + MAX_FORWARD_TOKENS, len(tokens) - count)
                self.run_forward(row, [tokens[:end]], end - cached_count)
                cached_count = end
        return max(logit_counts)

    def reserve_capacity(self, length: int) -> None:
        if self.cache and length > self.capacity:
            capacity = min(self.context, 1 << (length - 1).bit_length())
            for layer in self.cache.layers:
                layer.kv_tensors = [
                    F.pad(x, (0, 0, 0, capacity - x.shape[2])) for x in layer.kv_tensors
                ]
                layer.capacity = capacity
            self.capacity = capacity

    def run_forward(self, first_row: int, sequences: list[list[int]], query_length: int) -> Tensor:
        """One forward pass over each sequence's last `query_length` tokens, with an output for each."""
        assert self.cache
        # Padding comes after a short sequence, where none of its tokens attend to it.
        ids = [tokens[-query_length:] + [0] * (query_length - len(tokens)) for tokens in sequences]
        starts = [max(0, len(tokens) - query_length) for tokens in sequences]
        self.reserve_capacity(max(starts) + query_length)
        self.cache.seek(starts, first_row)
        # If the pass is interrupted, what it was writing must not count as cached.
        self.cached_tokens[self.cache.active_rows] = [
            tokens[:n] for tokens, n in zip(sequences, starts, strict=True)
        ]
        outputs = self.forward.run_body(ids, self.cache)
        self.cached_tokens[self.cache.active_rows] = sequences
        return outputs.flatten(0, 1)
