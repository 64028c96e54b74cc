"""Find validation text in the training text, so that it can be removed."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tokenizer import Tokenizer

Span = tuple[int, int]
BLOCK_TOKENS = 64  # a passage is at least two blocks: shorter phrases recur in any text
MAX_DUPLICATES = 10  # a passage with more occurrences is boilerplate
CHUNK_TOKENS = 2**22  # processed at a time, to bound memory
HASH_COEFFICIENTS = np.random.default_rng(0).integers(2**62, size=BLOCK_TOKENS)


def iterate_document_spans(tokens: np.ndarray, eot_id: int) -> Iterator[np.ndarray]:
    """Yield arrays of (start, end) rows, one row per document, excluding its end-of-text token."""
    start = 0
    for offset in range(0, len(tokens), CHUNK_TOKENS):
        ends = offset + np.flatnonzero(tokens[offset : offset + CHUNK_TOKENS] == eot_id)
        if len(ends):
            spans = np.stack([np.append(start, ends[:-1] + 1), ends], axis=1)
            start = int(ends[-1]) + 1
            yield spans[spans[:, 0] < spans[:, 1]]


def find_duplicate_documents(
    tokens: np.ndarray, held_out: np.ndarray, tokenizer: Tokenizer
) -> Iterator[Span]:
    """Yield the spans of documents that are also in `held_out`, ignoring trailing whitespace."""

    def compute_keys(ids: np.ndarray, spans: np.ndarray) -> np.ndarray:
        """Combine the first token and the length, to rule out most documents without decoding."""
        return ids[spans[:, 0]].astype(np.int64) * 2**40 + spans[:, 1] - spans[:, 0]

    def hash_text(ids: np.ndarray) -> int:
        return hash(tokenizer.decode(ids).rstrip())

    eot_id = tokenizer.eot_id
    val_spans = np.concatenate([np.empty((0, 2), int), *iterate_document_spans(held_out, eot_id)])
    val_keys = compute_keys(held_out, val_spans)[:, None] + np.arange(-2, 3)
    val_hashes = {hash_text(held_out[start:end]) for start, end in val_spans}
    for spans in iterate_document_spans(tokens, eot_id):
        for start, end in spans[np.isin(compute_keys(tokens, spans), val_keys)].tolist():
            if hash_text(tokens[start:end]) in val_hashes:
                yield start, end + 1


def hash_blocks(blocks: np.ndarray) -> np.ndarray:
    block_count, block_size = blocks.shape
    step, coefficients = CHUNK_TOKENS // block_size, HASH_COEFFICIENTS[:block_size]
    hashes = [blocks[i : i + step] @ coefficients for i in range(0, block_count, step)]
    return np.concatenate(hashes)


def find_duplicate_passages(tokens: np.ndarray, held_out: np.ndarray) -> tuple[list[Span], float]:
    """Return the spans that repeat passages of `held_out`, and the fraction of matching blocks.

    Boilerplate, such as a license or a prompt that starts every document, is not returned: it
    recurs within `held_out` or very often in `tokens`, so unseen text would contain it too.
    """
    size = min(BLOCK_TOKENS, len(held_out) // 3)
    if size < BLOCK_TOKENS // 4 or len(tokens) < size:
        return [], 0.0
    # Look up each aligned block of `tokens` among the windows at every offset of `held_out`.
    train_hashes = hash_blocks(tokens[: len(tokens) // size * size].reshape(-1, size))
    val_hashes, val_offsets, val_counts = np.unique(
        hash_blocks(sliding_window_view(held_out, size)), return_index=True, return_counts=True
    )
    indices = val_hashes.searchsorted(train_hashes).clip(max=len(val_hashes) - 1)
    is_match = val_hashes[indices] == train_hashes
    is_unique_match = is_match & (val_counts[indices] == 1)
    edges = np.flatnonzero(np.diff(is_unique_match, prepend=False, append=False))
    spans_by_origin = defaultdict(list)
    for start_block, end_block in edges.reshape(-1, 2).tolist():
        start, end = start_block * size, end_block * size
        val_start = val_offsets[indices[start_block]]
        val_end = val_offsets[indices[end_block - 1]] + size
        # Extend the match token by token, in both directions.
        extension = count_common_prefix(
            tokens[max(0, start - size) : start][::-1],
            held_out[max(0, val_start - size) : val_start][::-1],
        )
        end += count_common_prefix(tokens[end : end + size], held_out[val_end : val_end + size])
        if end - start + extension >= 2 * size:
            spans_by_origin[(val_start - extension) // size].append((start - extension, end))
    groups = [spans for spans in spans_by_origin.values() if len(spans) <= MAX_DUPLICATES]
    return [span for spans in groups for span in spans], float(is_match.mean())


def count_common_prefix(left: np.ndarray, right: np.ndarray) -> int:
    return int(np.cumprod(left[: len(right)] == right[: len(left)]).sum())


def subtract_spans(spans: list[Span], removed_spans: list[Span]) -> list[Span]:
    remaining = []
    for start, end in spans:
        for removed_start, removed_end in sorted(removed_spans):
            if removed_start < end and removed_end > start:
                remaining.append((start, removed_start))
                start = removed_end
        remaining.append((start, end))
    return [(start, end) for start, end in remaining if start < end]
