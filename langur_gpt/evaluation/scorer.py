"""Scoring batches with a model that is being trained, divided among the ranks."""

from collections.abc import Callable, Sequence

from torch import Tensor

from langur_gpt.data.collator import Batch
from langur_gpt.runtime.distributed import all_gather_object, get_rank_indices
from langur_gpt.runtime.engine import Engine


def score_batches(
    engine: Engine, function: Callable[..., Tensor], batches: Sequence[Batch]
) -> list[Tensor]:
    """`function(model, ids, targets)` of each batch, on the CPU of every rank."""
    local_results = []
    with engine.inference_context():
        for index, _ in get_rank_indices(len(batches)):
            batch = batches[index].to(engine.device)
            local_results.append(engine.caller(function, batch.ids, batch.targets).cpu())
    rounds = zip(*all_gather_object(local_results), strict=True)
    return [result for results in rounds for result in results][: len(batches)]
