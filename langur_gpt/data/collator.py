"""Collating items into batches, and the order in which they are read."""

import hashlib
import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from itertools import accumulate, batched
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils._pytree import tree_map_only

from gpt import IGNORE_INDEX, seeded_rng
from langur_gpt.errors import UserError
from langur_gpt.file_utils import compute_digest
from langur_gpt.hardware import get_hardware

MAX_PACKED_TOKENS = 512  # per sequence of a micro-batch; attention is quadratic in row length
BLOCK_TOKENS = 2**15  # the unit in which `sample_tokens` reads
Dataset = Any  # a torch Dataset, or any sequence of (ids, targets) items
Item = Sequence[Any]


class ConcatenatedSpans:
    """A view of spans of a memory-mapped array, which can be sliced as one array."""

    def __init__(self, tokens: np.ndarray, spans: list[tuple[int, int]]) -> None:
        self.tokens, self.spans = tokens, spans
        self.offsets = [0, *accumulate(end - start for start, end in spans)]

    def __len__(self) -> int:
        return self.offsets[-1]

    def __getitem__(self, index: slice) -> np.ndarray:
        start, stop, _ = index.indices(len(self))
        parts = [self.tokens[:0]]
        for i in range(bisect_right(self.offsets, start) - 1, bisect_left(self.offsets, stop)):
            span, offset = self.tokens[slice(*self.spans[i])], self.offsets[i]
            parts.append(span[max(0, start - offset) : stop - offset])
        return np.concatenate(parts)


TokenArray = np.ndarray | ConcatenatedSpans


class Batch(NamedTuple):
    ids: Tensor  # (B, T)
    targets: Tensor  # (B, T); IGNORE_INDEX at masked positions
    positions: Tensor | None = None  # only for packed rows
    extra: Any = None  # a fourth argument for the loss
    weight: int | None = None  # the denominator of its mean loss, if not the target count

    @property
    def target_count(self) -> int:
        return int((self.targets != IGNORE_INDEX).sum()) if self.weight is None else self.weight

    def to(self, device: torch.device) -> "Batch":
        return tree_map_only(Tensor, partial(copy_to_device, device=device), self)


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    if not get_hardware(device).is_cuda:
        return tensor.to(device)
    # A copy from pinned memory is asynchronous, so the CPU can prepare the next step.
    return tensor.contiguous().pin_memory().to(device, non_blocking=True)


def check_dataset(data: Dataset, expect_pairs: bool = True) -> None:
    if isinstance(data, torch.utils.data.IterableDataset) or not hasattr(data, "__getitem__"):
        raise UserError(
            f"train() reads items by index, which {type(data).__name__} does not support. Pass a "
            "Dataset with __len__ and __getitem__, or a list."
        )
    item = data[0] if len(data) else None
    if not isinstance(item, tuple | list) or (expect_pairs and len(item) != 2):
        raise UserError(
            "The Dataset must have at least one item, and each must be a pair (ids, targets)."
        )


def fetch_items(data: Dataset, indices: Sequence[tuple[int, int]]) -> list[Item]:
    """Return the items at the (epoch, index) pairs. A dataset with `set_epoch` may vary by epoch."""
    set_epoch, items = getattr(data, "set_epoch", lambda _: None), []
    for epoch, index in indices:
        set_epoch(epoch)
        items.append(data[index])
    set_epoch(0)
    return items


def collate_micro_batches(
    items: Sequence[Item], batch_size: int, world_size: int, packed_seq_len: int = 0
) -> list[Batch]:
    """Pad or pack `items` into batches of at most `batch_size` sequences, for all ranks."""
    items = sorted(items, key=lambda item: -len(item[0]))
    if not packed_seq_len:
        batch_count = world_size * math.ceil(len(items) / (world_size * batch_size))
        groups = np.array_split(range(len(items)), batch_count)
        return [pad_items([items[i] for i in indices]) for indices in groups if len(indices)]
    tokens_per_rank = math.ceil(sum(len(item[0]) for item in items) / world_size)
    max_row_length = MAX_PACKED_TOKENS * min(batch_size, 4)
    capacity = min(max_row_length, packed_seq_len * batch_size, tokens_per_rank)
    rows: list[list[Item]] = []
    row_lengths: list[int] = []
    for item in items:  # first-fit decreasing
        length = len(item[0])
        index = next((i for i, n in enumerate(row_lengths) if n + length <= capacity), len(rows))
        if index == len(rows):
            rows.append([])
            row_lengths.append(0)
        rows[index].append(item)
        row_lengths[index] += length
    return [pack_items(row) for row in rows]


def create_completion_item(prompt: list[int], completion: list[int]) -> Item:
    """Return an item with the prompt masked from the loss."""
    return prompt + completion[:-1], [IGNORE_INDEX] * (len(prompt) - 1) + completion


def pad_items(items: list[Item]) -> Batch:
    """Pad on the right, where the causal mask hides the padding."""
    ids, targets = (list(map(torch.as_tensor, column)) for column in zip(*items, strict=True))
    padded_ids = pad_sequence(ids, batch_first=True).long()
    if targets[0].is_floating_point() or not targets[0].ndim:  # for a custom loss
        return Batch(padded_ids, torch.stack(targets))
    return Batch(padded_ids, pad_sequence([t.long() for t in targets], True, IGNORE_INDEX))


def pack_items(items: list[Item]) -> Batch:
    """Concatenate into one row. Positions restart at each item, which masks attention between them."""
    triples = [(ids, targets, np.arange(len(ids))) for ids, targets in items]
    columns = (np.concatenate(column) for column in zip(*triples, strict=True))
    ids, targets, positions = (torch.from_numpy(column).long() for column in columns)
    return Batch(ids[None], targets[None], positions[None])


def get_permutation(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


get_cached_permutation = lru_cache(maxsize=2)(get_permutation)


def get_step_indices(
    step: int, items_per_step: int, item_count: int, seed: int | None
) -> list[tuple[int, int]]:
    """Return the (epoch, index) pairs of `step`. With a `seed`, each epoch is shuffled.

    The function is pure, so the step number alone determines the data position on resume.
    """
    start = step * items_per_step
    indices = [divmod(n, item_count) for n in range(start, start + items_per_step)]
    if seed is None:
        return indices
    return [(e, int(get_cached_permutation(item_count, seed, e)[i])) for e, i in indices]


def get_spaced_indices(count: int, limit: int | None) -> range | list[int]:
    if limit is None or limit >= count:
        return range(count)
    return [i * count // limit for i in range(limit)]


def iterate_scoring_windows(
    tokens: TokenArray, context: int, stride: int, batch_size: int
) -> Iterator[Batch]:
    """Yield windows `stride` apart, with the targets that overlap the previous window masked."""
    window_count = 1 + max(0, math.ceil((len(tokens) - 1 - context) / stride))
    for indices in batched(range(window_count), batch_size):
        windows = [tokens[i * stride : i * stride + context + 1] for i in indices]
        ids = torch.zeros(len(windows), len(windows[0]) - 1, dtype=torch.long)
        targets = torch.full_like(ids, IGNORE_INDEX)  # the last window may be short
        for row, window in enumerate(windows):
            window_ids = torch.from_numpy(window.astype(np.int64))
            overlap = context - stride if indices[row] else 0
            ids[row, : len(window) - 1] = window_ids[:-1]
            targets[row, overlap : len(window) - 1] = window_ids[overlap + 1 :]
        yield Batch(ids, targets)


def estimate_mean_length(data: Dataset) -> float:
    return float(np.mean([len(item[0]) for item in sample_items(data, 64)]))


def sample_items(data: Dataset, count: int) -> list[Item]:
    with seeded_rng(0):  # makes randomized items reproducible
        return [data[i] for i in get_spaced_indices(len(data), count)]


def get_tokens(data: Dataset) -> TokenArray:
    """Return all tokens if the dataset stores them in one array, and otherwise a sample."""
    if isinstance(getattr(data, "tokens", None), TokenArray):
        return data.tokens
    return np.concatenate([np.ravel(item[0]) for item in sample_items(data, 1024)]).astype(int)


def compute_items_digest(data: Dataset) -> str:
    """Return a digest that changes if the same tokens are split into different items."""
    items = sample_items(data, 16)
    return compute_digest([[np.ravel(part).tolist() for part in item[:2]] for item in items])


def compute_dataset_digest(data: Dataset) -> str:
    tokens, digest = get_tokens(data), hashlib.sha256(str(len(data)).encode())
    for start in range(0, len(tokens), 2**22):
        digest.update(tokens[start : start + 2**22].tobytes())
    return digest.hexdigest()


def sample_tokens(data: Dataset, max_tokens: int) -> np.ndarray:
    """Return about `max_tokens` tokens, in evenly spaced blocks."""
    if hasattr(data, "is_shuffled"):  # a mixture
        budgets = [max_tokens * count // len(data) for count in data.counts]
        return np.concatenate(list(map(sample_tokens, data.parts, budgets)))
    tokens, max_blocks = get_tokens(data), max(1, max_tokens // BLOCK_TOKENS)
    indices = get_spaced_indices(math.ceil(len(tokens) / BLOCK_TOKENS), max_blocks)
    return np.concatenate([tokens[i * BLOCK_TOKENS : (i + 1) * BLOCK_TOKENS] for i in indices])


def count_tokens(data: Dataset, vocab_size: int) -> np.ndarray:
    return np.bincount(sample_tokens(data, 2**23), minlength=vocab_size)
