"""Running modules through code that was compiled from their `forward`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from experts import MixtureOfExperts
from gpt import GPT
from langur_gpt.errors import summarize_error
from langur_gpt.logging_utils import log_info

CompiledCalls = Mapping[nn.Module, Callable[..., Any]]


def is_compiler_available(device: torch.device) -> bool:
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
    except Exception as error:  # no C++ compiler, no Triton, an unsupported GPU
        log_info(f"Running uncompiled, because torch.compile failed: {summarize_error(error)}")
        return False
    return True


def compile_blocks(model: GPT) -> CompiledCalls:
    """`Module.compile` for each block. They share their code, so it is compiled only once."""
    modules: list[nn.Module] = []
    for block in model.blocks:
        # A mixture's shapes depend on the data, so only the layers around it are compiled.
        dense_layers = [m for m in block.children() if not isinstance(m, MixtureOfExperts)]
        modules += dense_layers if model.config.num_experts else [block]
    return {module: torch.compile(module._call_impl) for module in modules}


@contextmanager
def use_compiled(calls: CompiledCalls) -> Iterator[None]:
    """Set what `Module.compile` sets, and undo it on exit, for which PyTorch has no method."""
    previous = {module: module._compiled_call_impl for module in calls}
    try:
        for module, call in calls.items():
            vars(module)["_compiled_call_impl"] = call
        yield
    finally:
        for module, previous_call in previous.items():
            vars(module)["_compiled_call_impl"] = previous_call
