"""On a GPU, one token's kernels take less time to run than to launch. A graph launches them as one."""

from collections import Counter
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from gpt import GPT
from kv_cache import KVCache, Slots
from langur_gpt.errors import summarize_error
from langur_gpt.logging_utils import log_info

STEPS_BEFORE_CAPTURE = 8  # capturing costs a few steps, which a rare shape never amortizes
MIN_GRAPH_LENGTH = 256


def capture_graph(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Run `step` as a graph. It must read and write the same memory every time."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # libraries initialize on a first run, outside the graph
        step()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = step()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay


class FixedCache(KVCache):
    """A graph's shapes are fixed, so it attends over a rounded-up length, with a mask."""

    def __init__(self, cache: KVCache, length: int, positions: Tensor) -> None:
        self.layers, self.active_rows = cache.layers, cache.active_rows
        self.length, self.positions, self.is_ragged = length, positions, True

    def advance(self, count: int, device: torch.device) -> Tensor:
        rows = torch.arange(self.active_rows.stop, device=device).unsqueeze(1)
        for layer in self.layers:
            layer.slots = Slots(self.active_rows, rows, self.positions, self.length)
        return self.positions


class GraphedSteps:
    def __init__(self, model: GPT) -> None:
        self.model, self.has_failed = model, False
        self.step_counts: Counter[tuple[int, int]] = Counter()
        self.graphs: dict[tuple[int, int], tuple[Tensor, Tensor, Callable[[], Tensor]]] = {}
        self.rope_tables: list[Tensor | None] = []

    def compute_features(self, ids: Tensor, cache: KVCache) -> Tensor:
        """`model.features` for one token per row."""
        rounded_length = max(MIN_GRAPH_LENGTH, 1 << cache.length.bit_length())
        length = min(rounded_length, cache.layers[0].capacity)
        shape = (len(ids), length)
        self.step_counts[shape] += 1
        if self.has_failed or self.step_counts[shape] <= STEPS_BEFORE_CAPTURE:
            return self.model.features(ids, cache=cache)
        positions = ids.new_tensor(cache.lengths).unsqueeze(1)
        if shape not in self.graphs:
            fixed_ids, fixed_cache = ids.clone(), FixedCache(cache, length, positions)
            step = partial(self.model.features, fixed_ids, cache=fixed_cache)
            try:
                self.graphs[shape] = fixed_ids, positions, capture_graph(step)
            except RuntimeError as error:  # modified code may synchronize with the host
                log_info(f"Decoding without CUDA graphs: {summarize_error(error)}")
                self.has_failed = True
                return self.model.features(ids, cache=cache)
            # The graph reads RoPE's table, which must stay in memory when a longer one replaces it.
            self.rope_tables.append(self.model.rope.table if self.model.rope else None)
        graph_ids, graph_positions, replay = self.graphs[shape]
        graph_ids.copy_(ids)
        graph_positions.copy_(positions)
        return replay()
