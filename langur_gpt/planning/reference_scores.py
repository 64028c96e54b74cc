"""Precomputing the reference model's log-probabilities for DPO."""

from typing import IO, Any

import numpy as np
import torch
from tqdm import tqdm

from langur_gpt.data.cache import get_or_create_cache_file
from langur_gpt.data.collator import Dataset, fetch_items, get_step_indices
from langur_gpt.data.corpus import Corpus
from langur_gpt.data.mixture import MixedCorpus
from langur_gpt.logging_utils import is_main_process, log_info
from langur_gpt.nn.modifications import QUICK_PROBE_FLOPS, compute_probe
from langur_gpt.objectives.dpo import score_pairs
from langur_gpt.runtime.distributed import get_world_size
from langur_gpt.runtime.engine import Engine

PAIRS_PER_BATCH = 16


def compute_reference_scores(
    engine: Engine, base_hash: str, corpus: Corpus | MixedCorpus, data: Dataset, val_data: Dataset
) -> dict[bytes, torch.Tensor]:
    """Score the pairs that the run will use. The scores are cached, so a resume is fast."""
    config, is_mixture = engine.config, isinstance(corpus, MixedCorpus)
    max_pairs = 2 * corpus.items_per_epoch if is_mixture else corpus.items_per_epoch
    count = min(config.max_steps * config.sequences_per_step, max_pairs)
    indices = get_step_indices(0, count, len(data), None if is_mixture else config.seed)
    pairs: list[Any] = fetch_items(data, indices)
    batches = [pairs[start : start + PAIRS_PER_BATCH] for start in range(0, count, PAIRS_PER_BATCH)]
    # One batch per validation set, as in validation: 16-bit rounding depends on the batching.
    for dataset in val_data.sets.values() if is_mixture else [val_data]:
        batches.append([dataset[index] for index in range(len(dataset))])

    def score_batches() -> np.ndarray:
        log_info(f"Scoring {sum(map(len, batches)):,} pairs with the reference model.")
        progress = tqdm(batches, delay=2, leave=False, disable=None if is_main_process() else True)
        return torch.cat([score_pairs(engine, batch) for batch in progress]).numpy()

    def write_scores(stream: IO[bytes]) -> None:
        np.save(stream, score_batches())

    if get_world_size() > 1:  # scoring is collective, so waiting for the cache lock would deadlock
        scores = score_batches()
    else:
        probe = compute_probe(engine.model, QUICK_PROBE_FLOPS)
        model_key = [base_hash, probe, engine.precision, str(engine.device)]
        key, version = [model_key, corpus.digest], [count, config.seed, config.lora_rank]
        scores = np.load(get_or_create_cache_file("reference", key, version, write_scores)[0])
    pair_keys = (pair.key for batch in batches for pair in batch)
    return dict(zip(pair_keys, torch.from_numpy(scores), strict=True))
