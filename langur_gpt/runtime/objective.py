"""The interface between the trainer and a loss."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from gpt import GPT
from langur_gpt.data.collator import Batch, collate_micro_batches
from langur_gpt.runtime.distributed import get_world_size
from langur_gpt.runtime.engine import Engine


class Objective(ABC):
    """What a step minimizes. Only `__call__` is required."""

    figures: Mapping[str, Any] = {}  # metrics of the latest step, which are logged
    uses_token_pairs = True  # whether the dataset's items are (ids, targets)
    has_validation = False  # whether `validate` replaces the cross-entropy
    stores_all_logits = False  # for choosing the micro-batch size

    @abstractmethod
    def __call__(self, model: GPT, ids: Tensor, targets: Tensor, extra: Any = None, /) -> Tensor:
        """The mean loss of a micro-batch. `extra` is `Batch.extra`."""

    def set_step(self, step: int, max_steps: int) -> None:  # noqa: B027
        """Called before each step."""

    def micro_batches(self, engine: Engine, items: list[Any], size: int) -> list[Batch]:
        """Collate a step's items, for all ranks, into batches of at most `size` sequences."""
        return collate_micro_batches(items, size, get_world_size())

    def validate(self, engine: Engine, items: list[Any]) -> dict[str, float]:
        """Metrics that include `val_loss` or `val_reward`."""
        raise NotImplementedError

    def compute_probe(self, model: GPT) -> float | None:
        """A number that changes with the loss's code, so that another loss starts a new run."""
        return None
