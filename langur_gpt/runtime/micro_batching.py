"""Splitting a step into micro-batches. However it is split, its gradient is that of one batch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from torch import Tensor

from experts import MixtureOfExperts
from langur_gpt.data.collator import (
    Batch,
    Dataset,
    check_dataset,
    fetch_items,
    get_step_indices,
    sample_items,
)
from langur_gpt.errors import UserError
from langur_gpt.logging_utils import log_info
from langur_gpt.nn.compilation import compile_blocks, use_compiled
from langur_gpt.nn.fused_attention import fused_attention
from langur_gpt.nn.hooks import get_hook_ids
from langur_gpt.nn.shards import is_sharded
from langur_gpt.optim.muon import MuonAdamW
from langur_gpt.runtime.device import is_out_of_memory
from langur_gpt.runtime.distributed import all_reduce_max, get_rank, get_world_size
from langur_gpt.runtime.engine import Engine
from langur_gpt.runtime.memory import choose_micro_batch
from langur_gpt.runtime.objective import Objective


class MicroBatcher:
    def __init__(
        self,
        engine: Engine,
        data: Dataset,
        objective: Objective,
        optimizer: torch.optim.Optimizer,
        compile: bool,
    ) -> None:
        check_dataset(data, objective.uses_token_pairs)
        self.engine, self.data, self.objective = engine, data, objective
        model, config = engine.model, engine.config
        size = choose_micro_batch(
            config, engine.device, engine.precision, objective.stores_all_logits
        )
        self.size = -int(all_reduce_max(-size)[0])  # the minimum: all ranks must use the same size
        self.compiled_calls = compile_blocks(model) if compile else {}
        self.mixtures = [m for m in model.modules() if isinstance(m, MixtureOfExperts)]
        self.accepts_sparse_gradient = False
        if isinstance(optimizer, MuonAdamW):
            self.accepts_sparse_gradient = optimizer.accepts_sparse_gradient(model.embedding.weight)
        lengths = {len(item[0]) for item in sample_items(data, 64)}
        needs_mask = getattr(data, "packed_seq_len", 0) or config.sliding_window
        self.allows_cudnn = len(lengths) == 1 and objective.uses_token_pairs and not needs_mask
        self.token_count = 0  # of the latest step, as is `expert_load`
        self.expert_load: Tensor | None = None

    def load_batches(self, step: int) -> list[Batch]:
        """The micro-batches of all ranks. All randomness in a step follows from the seed."""
        engine, config, objective = self.engine, self.engine.config, self.objective
        rng = np.random.default_rng([config.seed, step, 2])
        data_seed, *rank_seeds = rng.integers(2**63, size=1 + get_world_size()).tolist()
        torch.default_generator.manual_seed(data_seed)
        shuffle_seed = None if getattr(self.data, "is_shuffled", False) else config.seed
        indices = get_step_indices(step, config.sequences_per_step, len(self.data), shuffle_seed)
        items = fetch_items(self.data, indices)
        torch.default_generator.manual_seed(rank_seeds[get_rank()])
        if not engine.hardware.is_cpu:
            torch.get_device_module(engine.device).manual_seed(rank_seeds[get_rank()])
        batches = objective.micro_batches(engine, items, self.size)
        # A step without targets runs no forward pass, unless fp16's scaler needs a gradient.
        fallback = batches[:1] if engine.precision == "fp16" else []
        return [batch for batch in batches if batch.target_count] or fallback

    def iterate_batches(self, step: int) -> Iterator[tuple[Batch, float]]:
        """Yield this rank's micro-batches, each with the weight of its loss."""
        engine, world_size, batches = self.engine, get_world_size(), self.load_batches(step)
        self.token_count, self.expert_load = sum(batch.ids.numel() for batch in batches), None
        # DDP and FSDP average over the ranks, so the weights are scaled up to cancel that.
        targets_per_rank = max(1, sum(batch.target_count for batch in batches)) / world_size
        weighted = [(batch, batch.target_count / targets_per_rank) for batch in batches]
        # A rank with no batch left must still join the collectives.
        weighted += [(batches[-1], 0.0) for _ in range(-len(batches) % world_size)]
        weighted = weighted[get_rank() :: world_size]

        engine.model.train().zero_grad()  # including parameters that the optimizer lacks
        # Compiled code misses a hook that is added later, so a hooked block runs uncompiled.
        calls = {
            m: call for m, call in self.compiled_calls.items() if not get_hook_ids(m.modules())
        }
        attention_kernels = nullcontext() if self.allows_cudnn else fused_attention(engine.model)
        with use_compiled(calls), attention_kernels, self.use_sparse_embedding():
            for index, (batch, weight) in enumerate(weighted):
                with engine.sync_gradients(enabled=index == len(weighted) - 1):
                    yield batch.to(engine.device), weight
                if loads := [m.load for m in self.mixtures if m.load is not None]:
                    previous = 0 if self.expert_load is None else self.expert_load
                    self.expert_load = torch.stack(loads) * weight + previous

    @contextmanager
    def use_sparse_embedding(self) -> Iterator[None]:
        """On a CPU, a dense gradient for each lookup costs several passes over the matrix."""
        embedding, weight = self.engine.model.embedding, self.engine.model.embedding.weight
        is_plain = weight.requires_grad and weight.is_leaf and not weight._backward_hooks
        was_sparse = embedding.sparse
        embedding.sparse = self.engine.hardware.is_cpu and is_plain and not is_sharded(weight)
        if embedding.sparse and get_world_size() > 1:  # DDP exchanges dense gradients
            weight.grad = torch.zeros_like(weight)
        try:
            yield
        finally:
            embedding.sparse = was_sparse
        if is_plain and weight.grad is not None and not self.accepts_sparse_gradient:
            weight.grad = weight.grad.to_dense() if weight.grad.is_sparse else weight.grad

    def run_with_oom_retry(self, function: Callable[[], Tensor]) -> Tensor:
        """Call `function`, and again with half the micro-batch size if memory runs out."""
        while True:
            try:
                return function()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if self.size == 1 or get_world_size() > 1:  # the other ranks cannot retry
                    raise UserError(
                        f"Out of memory with --micro-batch {self.size}. Lower that or "
                        "--max-seq-len, or add --activation-checkpointing."
                    ) from error
            self.size = (self.size + 1) // 2
            log_info(f"Out of memory: continuing with --micro-batch {self.size}.")
