"""Drawing the candidates of the sampled softmax in `GPT.compute_head_loss`.

A step's targets are always included, and frequent tokens nearly always, because they make up
most of the softmax's denominator.
"""

import numpy as np
import torch
from torch import Tensor

from gpt import IGNORE_INDEX, Candidates

UNIGRAM_POWER = 0.75  # flattens the corpus distribution, so that rare tokens are drawn too
ALIGNMENT = 64  # matmuls are faster when the candidate count is a multiple of this


class CandidateSampler:
    def __init__(self, token_counts: np.ndarray, sample_size: int, seed: int) -> None:
        self.seed, self.sample_size = seed, sample_size
        weights = (token_counts + 1.0) ** UNIGRAM_POWER
        probabilities = weights * sample_size / weights.sum()
        for _ in range(20):  # clamping to 1 lowers the expected size, so rescale repeatedly
            probabilities = np.minimum(probabilities * sample_size / probabilities.sum(), 1.0)
        self.probabilities = probabilities

    def draw(self, step: int, targets: Tensor) -> Candidates:
        """`targets` are those of all micro-batches and ranks, which share the result."""
        probabilities = self.probabilities.copy()
        probabilities[targets[targets != IGNORE_INDEX].numpy()] = 1.0
        rng = np.random.default_rng([self.seed, step, 1])
        ids = np.flatnonzero(rng.random(len(probabilities)) < probabilities)
        # The padding repeats the last id with a weight of 0.
        padding = (0, -len(ids) % ALIGNMENT)
        log_weights = np.pad(-np.log(probabilities[ids]), padding, constant_values=-np.inf)
        padded_ids = np.pad(ids, padding, mode="edge")
        return Candidates(torch.from_numpy(padded_ids), torch.from_numpy(log_weights).float())
