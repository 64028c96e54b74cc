"""Building a model for weights that will be loaded, without random initialization."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gpt import GPT, seeded_rng
from gptconfig import GPTConfig
from langur_gpt.nn.lora import is_adapter
from langur_gpt.nn.shards import get_local_shard, shard_like

Weights = Iterable[tuple[str, Tensor]]
Builder = Callable[[GPTConfig], GPT]


class SkipRandomInit(TorchFunctionMode):
    """The rest of each `__init__` runs, so buffers are real. Unwritten pages use no memory."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (nn.init.normal_, nn.init.kaiming_uniform_):
            tensor = args[0] if args else kwargs["tensor"]
            if isinstance(tensor, nn.Parameter):
                return tensor
        return func(*args, **kwargs)


def build_empty_model(config: GPTConfig, build: Builder = GPT) -> GPT:
    with SkipRandomInit(), torch.random.fork_rng(devices=[]):
        return build(config)


def get_initial_state(model: GPT, build: Builder | None = None) -> dict[str, Tensor]:
    """The parameters and buffers that a new model of the same class has."""
    with torch.device("cpu"), seeded_rng(model.config.seed):
        new_model = (build or type(model))(model.config)
    return dict(new_model.named_buffers()) | new_model.state_dict()


@torch.no_grad()
def load_weights(model: GPT, weights: Weights) -> None:
    """Fill an empty model one tensor at a time, so that only one is ever unsharded."""
    unset = dict(model.named_buffers()) | model.state_dict(keep_vars=True)
    for name, value in weights:
        tensor = unset.pop(name)
        get_local_shard(tensor).copy_(shard_like(value, tensor))
    missing = {name: tensor for name, tensor in unset.items() if not is_adapter(name)}
    initial = get_initial_state(model) if missing else {}
    for name, tensor in missing.items():
        get_local_shard(tensor).copy_(shard_like(initial[name], tensor))
        if name in dict(model.named_parameters()) and model.config.lora_rank:
            tensor.requires_grad_()  # not in the base model, so it is trained with the adapters
