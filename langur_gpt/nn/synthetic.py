"""Running a model's code on fixed pseudo-random weights, in fp32 on the CPU.

The result depends on the code and the config alone: not on the device, the precision, sharding
or training progress. Real weights would hide a new branch behind its zero-initialized gate.
"""

import math
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gpt import GPT, evaluation_mode, seeded_rng
from langur_gpt.nn.hooks import is_fsdp_hook, suspend_hooks
from langur_gpt.nn.lora import is_adapter

# Checkpoints store results that depend on these constants and on the functions below.
PERIOD = 131_071  # a prime, so that a matrix's rows all differ
VOCABULARY_PARAMETERS = {"embedding.weight", "head.weight", "head.bias"}
MEAN_GAIN = 1.5  # large enough for soft caps on the logits or the attention scores to take effect


@cache
def get_noise() -> np.ndarray:
    # Unlike Generator, RandomState guarantees the same stream in every NumPy version.
    return np.random.RandomState(0).standard_normal(PERIOD).astype(np.float32)


def create_probe_ids(vocab_size: int, rows: int, length: int) -> Tensor:
    """Fixed token ids on the CPU. A shorter probe is a prefix of a longer one."""
    ids = np.random.RandomState(0).randint(2**31 - 1, size=(length, rows)) % vocab_size
    return torch.from_numpy(ids.T.astype(np.int64, order="C"))


def count_probe_tokens(flops: float, d_model: int, num_layers: int, vocab_size: int) -> int:
    """The approximate number of tokens in a forward pass that costs `flops`."""
    return int(flops / (2 * d_model * (12 * d_model * num_layers + vocab_size)))


def is_constant(model: GPT, name: str) -> bool:
    """Whether `name` is a buffer that checkpoints omit. `state_dict` would reshard FSDP's weights."""
    module_name, _, attribute = name.rpartition(".")
    return attribute in model.get_submodule(module_name)._non_persistent_buffers_set


def create_synthetic_weights(model: GPT, vocab_size: int | None = None) -> dict[str, Tensor]:
    """A value for each parameter and buffer. All matrices are views of one array.

    With `vocab_size`, the embedding and the head have only that many rows.
    """
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    for name in VOCABULARY_PARAMETERS & shapes.keys():
        shapes[name] = torch.Size([vocab_size or shapes[name][0], *shapes[name][1:]])
    size = PERIOD + max(shape.numel() for shape in shapes.values())
    pool = torch.from_numpy(np.resize(get_noise() / math.sqrt(model.config.d_model), size))
    weights = {}
    for name, tensor in tensors.items():
        if is_constant(model, name) or not tensor.is_floating_point():
            weights[name] = tensor.to("cpu", copy=True)
            continue
        offset = zlib.crc32(name.encode()) % PERIOD
        values = pool[offset : offset + shapes[name].numel()].view(shapes[name])
        if is_adapter(name):  # so that a model gives the same result before and after merging
            values = torch.zeros_like(values)
        elif tensor.ndim < 2 and not name.endswith("bias"):
            values = MEAN_GAIN + values * math.sqrt(model.config.d_model) / 4
        weights[name] = values if isinstance(tensor, nn.Parameter) else values.clone()
    return weights


@contextmanager
def use_exact_fp32() -> Iterator[None]:
    """oneDNN would use bf16 after `torch.set_float32_matmul_precision("medium")`."""
    was_enabled = torch.backends.mkldnn.enabled
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            yield
    finally:
        torch.backends.mkldnn.enabled = was_enabled


@contextmanager
def use_weights(model: GPT, weights: dict[str, Tensor]) -> Iterator[None]:
    """`torch.func.functional_call` fails to restore a module that the model contains twice."""
    names = {tensor: name for name, tensor in [*model.named_parameters(), *model.named_buffers()]}
    registries: list[Any] = [r for m in model.modules() for r in (m._parameters, m._buffers)]
    originals = [(r, key, t) for r in registries for key, t in r.items() if t is not None]
    try:
        for registry, key, tensor in originals:
            registry[key] = weights[names[tensor]]
        yield
    finally:
        for registry, key, tensor in originals:
            registry[key] = tensor


def run_on_synthetic_weights[T](
    model: GPT, function: Callable[[GPT], T], vocab_size: int | None = None
) -> T:
    """Return `function(model)`, in evaluation mode. The model's tensors are not modified."""
    weights = create_synthetic_weights(model, vocab_size)
    with (
        use_exact_fp32(),
        evaluation_mode(model),
        seeded_rng(0),
        suspend_hooks(model, is_fsdp_hook),
        use_weights(model, weights),
    ):
        return function(model)
