"""Adapting the `loss` argument of train() to the `Objective` interface."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from gpt import GPT
from langur_gpt.data.collator import Batch
from langur_gpt.nn.modifications import compute_loss_probe
from langur_gpt.runtime.engine import Engine
from langur_gpt.runtime.objective import Objective

Loss = Callable[..., Tensor]  # (model, ids, targets) -> the mean over the targets


@runtime_checkable
class SupportsMicroBatches(Protocol):
    def micro_batches(self, engine: Engine, items: list[Any], size: int) -> list[Batch]: ...


@runtime_checkable
class SupportsValidate(Protocol):
    def validate(self, engine: Engine, items: list[Any]) -> dict[str, float]: ...


@runtime_checkable
class SupportsFigures(Protocol):
    figures: Mapping[str, Any]


class CustomLoss(Objective):
    """A function, or an object with any of the three optional members above."""

    stores_all_logits = True

    def __init__(self, loss: Loss) -> None:
        self.loss = loss
        self.uses_token_pairs = not isinstance(loss, SupportsMicroBatches)
        self.has_validation = isinstance(loss, SupportsValidate)

    def __call__(self, model: GPT, ids: Tensor, targets: Tensor, extra: Any = None) -> Tensor:
        args = (ids, targets) if extra is None else (ids, targets, extra)
        return self.loss(model, *args)

    @property
    def figures(self) -> Mapping[str, Any]:  # type: ignore[override]
        return self.loss.figures if isinstance(self.loss, SupportsFigures) else {}

    def micro_batches(self, engine: Engine, items: list[Any], size: int) -> list[Batch]:
        if isinstance(self.loss, SupportsMicroBatches):
            return self.loss.micro_batches(engine, items, size)
        return super().micro_batches(engine, items, size)

    def validate(self, engine: Engine, items: list[Any]) -> dict[str, float]:
        assert isinstance(self.loss, SupportsValidate)
        return self.loss.validate(engine, items)

    def compute_probe(self, model: GPT) -> float | None:
        return compute_loss_probe(model, self.loss) if self.uses_token_pairs else None


def to_objective(loss: Loss) -> Objective:
    return loss if isinstance(loss, Objective) else CustomLoss(loss)
