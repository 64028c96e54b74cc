"""Scoring the validation data during a run."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from gptconfig import GPTConfig
from langur_gpt.data.collator import (
    Dataset,
    check_dataset,
    collate_micro_batches,
    estimate_mean_length,
    get_spaced_indices,
)
from langur_gpt.data.mixture import ValidationSets
from langur_gpt.nn.properties import supports_packing
from langur_gpt.nn.shared_prefix import compute_token_logprobs
from langur_gpt.runtime.distributed import all_reduce_sum, get_rank_indices, get_world_size
from langur_gpt.runtime.micro_batching import MicroBatcher
from langur_gpt.runtime.signals import ValidationInterrupted

MIN_PERIODIC_TOKENS = 2**13


class ValidationResult(NamedTuple):
    score: float  # lower is better
    metrics: dict[str, Any]
    item_count: int


def include_tail(data: Dataset) -> Dataset:
    # Not if the method is inherited: a subclass may not expect a short item.
    return data.with_tail() if "with_tail" in vars(type(data)) else data


class Validator:
    def __init__(
        self, data: Dataset, batcher: MicroBatcher, should_stop: Callable[[], bool]
    ) -> None:
        self.batcher, self.engine, self.objective = batcher, batcher.engine, batcher.objective
        self.should_stop = should_stop
        sources = data if isinstance(data, ValidationSets) else ValidationSets({"": data})
        for dataset in sources.sets.values():
            check_dataset(dataset, self.objective.uses_token_pairs)
        self.datasets = {name: include_tail(dataset) for name, dataset in sources.sets.items()}
        self.weights = sources.weights
        largest = max(self.datasets.values(), key=len)
        self.item_count, self.mean_length = len(largest), estimate_mean_length(largest)

    def count_items(self, min_tokens: int, min_items: int) -> int:
        """A subset size. If the full set is not much larger, its size."""
        count = max(min_items, math.ceil(min_tokens / self.mean_length))
        return self.item_count if self.item_count <= 1.5 * count else count

    def count_periodic_items(self, config: GPTConfig) -> int:
        """A subset size that costs a few percent of a long run's time."""
        interval = min(config.eval_every, 50 if config.max_minutes else 1000)
        min_items = min(interval * config.sequences_per_step // 24, 512)
        return self.count_items(MIN_PERIODIC_TOKENS, min_items)

    def evaluate(self, item_count: int) -> ValidationResult:
        """Score up to `item_count` evenly spaced items of each dataset."""
        evaluate = self.run_objective if self.objective.has_validation else self.compute_loss
        results = [evaluate(data, item_count) for data in self.datasets.values()]
        all_metrics, sizes = zip(*results, strict=True)
        metrics: dict[str, Any] = {
            name: float(np.average([m[name] for m in all_metrics], weights=self.weights or sizes))
            for name in all_metrics[0]
        }
        is_reward = "val_reward" in metrics
        key = "val_reward" if is_reward else "val_loss"
        if len(self.datasets) > 1:
            by_source = {name: m[key] for name, m in zip(self.datasets, all_metrics, strict=True)}
            metrics["val_rewards" if is_reward else "val_losses"] = by_source
        return ValidationResult(-metrics[key] if is_reward else metrics[key], metrics, item_count)

    def run_objective(self, data: Dataset, item_count: int) -> tuple[dict[str, float], float]:
        if self.should_stop():
            raise ValidationInterrupted
        items = [data[i] for i in get_spaced_indices(len(data), item_count)]
        return self.objective.validate(self.engine, items), len(data)

    def compute_loss(self, data: Dataset, item_count: int) -> tuple[dict[str, float], float]:
        """The exact cross-entropy of the logits, and the estimated target count of all of `data`."""
        engine, size, world_size = self.engine, self.batcher.size, get_world_size()
        indices = get_spaced_indices(len(data), item_count)
        packed_seq_len = getattr(data, "packed_seq_len", 0)
        if packed_seq_len and not supports_packing(engine.model):
            packed_seq_len = 0
        group_size = size * world_size * (16 if packed_seq_len else 1)
        totals = torch.zeros(2, dtype=torch.float64)
        with engine.inference_context():
            for start in range(0, len(indices), group_size):
                if self.should_stop():
                    raise ValidationInterrupted
                items = [data[i] for i in indices[start : start + group_size]]
                batches = collate_micro_batches(items, size, world_size, packed_seq_len)
                for index, is_needed in get_rank_indices(len(batches)):
                    batch = batches[index].to(engine.device)
                    args = batch.ids, batch.targets, batch.positions
                    loss = -engine.caller(compute_token_logprobs, *args).sum().item()
                    if is_needed:
                        totals += totals.new_tensor([loss, batches[index].target_count])
        loss_sum, target_count = all_reduce_sum(totals)
        estimated_count = max(1, target_count.item() * len(data) / len(indices))
        return {"val_loss": (loss_sum / target_count).item()}, estimated_count
