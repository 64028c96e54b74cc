"""Sampling: choosing the next token from the model's logits.

    p = softmax(logits / temperature),  with its low-probability tail removed

Greedy decoding always takes the most probable token, and soon repeats itself. Sampling from the
full distribution eventually draws an incoherent token from its long tail. These settings lie in
between: a temperature below 1 sharpens the distribution, and top-k, top-p and min-p truncate it.

This file uses NumPy, which sorts a vocabulary twenty times as fast as PyTorch does on a CPU.

>>> probs = np.array([0.5, 0.3, 0.15, 0.05])
>>> top_k(probs, 3).tolist(), top_p(probs, 0.7).tolist(), min_p(probs, 0.7).tolist()
([0.5, 0.3, 0.15, 0.0], [0.5, 0.3, 0.0, 0.0], [0.5, 0.0, 0.0, 0.0])
>>> sample_token(np.log(probs), [], Sampling(top_k=2), np.random.default_rng(0))
1
"""

__lazy_modules__ = ["numpy"]  # imported on first use: --help needs only the `Sampling` fields

from dataclasses import dataclass

import numpy as np

from options import Options, option


@dataclass
class Sampling(Options):
    temperature: float = option(1.0, "below 1 is less random, above 1 more; 0 is greedy decoding")
    top_k: int | None = option(None, "keep only the k most probable tokens; 0 keeps all")
    top_p: float | None = option(None, "keep the top tokens with this cumulative probability", 0, 1)
    min_p: float = option(0.0, "drop tokens below this fraction of the max probability", 0, 1)
    repetition_penalty: float = option(1.0, "above 1 penalizes tokens already seen", above=0)
    seed: int | None = option(None, "random seed; the same seed gives the same output")


def top_k(probs: np.ndarray, k: int) -> np.ndarray:
    """Keep the k most probable tokens, however peaked or flat the distribution is."""
    k = min(k, len(probs))
    return probs * (probs >= np.partition(probs, -k)[-k])


def top_p(probs: np.ndarray, p: float) -> np.ndarray:
    """Nucleus sampling: keep the smallest set of tokens whose probabilities sum to at least p."""
    descending = np.sort(probs)[::-1]
    cumulative = descending.cumsum()
    return probs * (probs >= descending[cumulative.searchsorted(p * cumulative[-1])])


def min_p(probs: np.ndarray, fraction: float) -> np.ndarray:
    """Keep the tokens whose probability is at least `fraction` of the maximum."""
    return probs * (probs >= fraction * probs.max())


def apply_repetition_penalty(logits: np.ndarray, ids: list[int], penalty: float) -> np.ndarray:
    """Lower the logits of the tokens in `ids`: divide positive ones, and multiply negative ones."""
    logits, seen_logits = logits.copy(), logits[ids]
    logits[ids] = np.where(seen_logits > 0, seen_logits / penalty, seen_logits * penalty)
    return logits


def sample_token(
    logits: np.ndarray, ids: list[int], sampling: Sampling, rng: np.random.Generator
) -> int:
    """Return the token that follows the sequence `ids`, given its logits, (V,)."""
    if sampling.repetition_penalty != 1:
        logits = apply_repetition_penalty(logits, ids, sampling.repetition_penalty)
    if sampling.temperature < 1e-30:  # greedy decoding
        return int(logits.argmax())
    # An unnormalized softmax: truncation and the draw need only ratios of probabilities.
    probs = np.exp((logits - logits.max()) / sampling.temperature)
    if sampling.top_k:
        probs = top_k(probs, sampling.top_k)
    if sampling.top_p is not None and sampling.top_p < 1:
        probs = top_p(probs, sampling.top_p)
    if sampling.min_p:
        probs = min_p(probs, sampling.min_p)
    # Inverse transform sampling: the cumulative sum gives each candidate an interval as long as
    # its probability. Draw a uniform random number, and take the interval that contains it.
    candidates = np.flatnonzero(probs > 0)
    cumulative = probs[candidates].cumsum(dtype=np.float64)
    return int(candidates[cumulative.searchsorted(rng.random() * cumulative[-1])])
