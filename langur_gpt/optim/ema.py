"""An exponential moving average (EMA) of the weights, which is validated and saved."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from gpt import GPT
from langur_gpt.nn.shards import get_local_shard

UPDATES_PER_HORIZON = 20  # weights a few steps apart are nearly equal, so most steps are skipped


class WeightEMA:
    """Its horizon is the fraction `config.average` of the steps so far. With 0, it does nothing.

    Unlike `swa_utils.AveragedModel`, it needs no second model, which FSDP and hooks would miss.
    """

    def __init__(self, model: GPT) -> None:
        self.fraction = model.config.average
        parameters = model.named_parameters() if self.fraction else ()
        self.parameters = {f"average/{name}": p for name, p in parameters if p.requires_grad}
        self.tensors = {name: p.detach().clone() for name, p in self.parameters.items()}

    def iterate_pairs(self) -> Iterator[tuple[Tensor, Tensor]]:
        for name, parameter in self.parameters.items():
            yield get_local_shard(self.tensors[name]), get_local_shard(parameter.detach())

    def update(self, step: int) -> None:
        horizon = max(1.0, self.fraction * step)
        interval = max(1, int(horizon / UPDATES_PER_HORIZON))
        if step % interval == 0:
            for average, weights in self.iterate_pairs():
                average.lerp_(weights, interval / horizon)

    def swap_weights(self) -> None:
        for average, weights in self.iterate_pairs():
            original = weights.clone()
            weights.copy_(average)
            average.copy_(original)

    @contextmanager
    def use_averaged_weights(self) -> Iterator[None]:
        self.swap_weights()
        try:
            yield
        finally:
            self.swap_weights()
