"""`counted_start`: initialize the embedding from the SVD of the token co-occurrence PMI matrix.

Pointwise mutual information (PMI) is the logarithm of how much more often two tokens co-occur
than by chance. Computing it takes a second, and saves a fifth of a short run's steps.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gpt import GPT, seeded_rng
from langur_gpt.logging_utils import log_info
from langur_gpt.nn.shards import get_local_shard, shard_like, unshard

CONTEXT_VOCAB_SIZE = 1024  # the most frequent tokens; all others share one column
OFFSET_GROUPS = [(1,), (-1,), (2, -2, 3, -3)]  # the next token, the previous one, and nearby ones
SMOOTHING = 0.3  # added to an expected count, so that a single co-occurrence has little weight
ROW_NORM = 2.0
RANDOM_ROW_NORM = 0.1  # from `init_embedding`


def build_pmi_matrix(tokens: np.ndarray, vocab_size: int) -> Tensor:
    """Sparse, with a unit row for each token and a column for each context token and offset group."""
    counts = np.bincount(tokens, minlength=vocab_size)
    ranks = np.argsort(-counts, kind="stable").argsort()
    contexts = np.minimum(ranks, CONTEXT_VOCAB_SIZE).astype(np.uint32)[tokens]
    column_count, context_frequencies = CONTEXT_VOCAB_SIZE + 1, np.bincount(contexts) / len(tokens)
    row_starts = tokens.astype(np.uint32) * column_count
    group_indices, group_values = [], []
    for group, offsets in enumerate(OFFSET_GROUPS):
        pairs = np.concatenate([row_starts + np.roll(contexts, -offset) for offset in offsets])
        pairs, observed = np.unique(pairs, return_counts=True)
        row, column = np.divmod(pairs.astype(np.int64), column_count)
        expected = len(offsets) * counts[row] * context_frequencies[column]
        group_indices.append(np.stack([row, group * column_count + column]))
        group_values.append(np.log1p(observed / (expected + SMOOTHING)))
    indices, values = np.concatenate(group_indices, axis=1), np.concatenate(group_values)
    values /= np.sqrt(np.bincount(indices[0], values**2))[indices[0]]
    shape = vocab_size, len(OFFSET_GROUPS) * column_count
    entries = torch.from_numpy(indices), torch.from_numpy(values).float()
    with torch.sparse.check_sparse_tensor_invariants(enable=False):  # or torch 2.11 warns
        return torch.sparse_coo_tensor(*entries, shape)


def compute_pmi_vectors(tokens: np.ndarray, vocab_size: int, d_model: int) -> Tensor:
    """A unit row for each token, (V, d_model); zeros for a token that never occurs."""
    pmi = build_pmi_matrix(tokens, vocab_size)
    occurs = torch.from_numpy(np.bincount(tokens, minlength=vocab_size) > 0)
    left, singular_values, _ = torch.svd_lowrank(pmi, q=min(d_model + 1, *pmi.shape), niter=1)
    vectors = (left * singular_values.sqrt())[:, 1:]  # the first is common to all tokens
    rotation = torch.linalg.qr(torch.randn(d_model, d_model))[0]  # mixes all channels
    return F.normalize(vectors @ rotation[: vectors.shape[1]]) * occurs[:, None]


@torch.no_grad()
def init_embedding_from_pmi(model: GPT, tokens: np.ndarray) -> None:
    """Add the PMI vectors to the random ones. Trained or custom initial values are kept."""
    embedding, gain = model.embedding.weight, model.final_norm.weight
    row_norm = unshard(embedding).norm(dim=1).mean().item()
    if abs(row_norm / RANDOM_ROW_NORM - 1) > 0.1 or (unshard(gain).abs() != 2).any():
        log_info("Skipping counted_start: the embedding or final_norm has non-default values.")
        return
    with seeded_rng(model.config.seed):
        vectors = compute_pmi_vectors(tokens, *embedding.shape) * ROW_NORM
    get_local_shard(embedding).add_(shard_like(vectors, embedding).to(embedding.device))
    if model.config.tie_embeddings:  # keep the scale of the initial logits
        get_local_shard(gain).mul_(RANDOM_ROW_NORM / ROW_NORM)
