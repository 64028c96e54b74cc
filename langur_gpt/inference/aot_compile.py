"""A decoding step of one block, compiled ahead of time from `TransformerBlock.forward`, for a CPU.

Between two matmuls, a step is bound by call overhead, which AOTInductor removes. The weights are
inputs, so one file serves every block and every model of that shape. A subprocess compiles the
root files as they are on disk while decoding continues, and the result is cached.
"""

import inspect
import io
import json
import os
import sys
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from subprocess import DEVNULL, Popen
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor, nn

import attention
import kv_cache
import norm
import rope
import transformer
from gpt import GPT, seeded_rng
from gptconfig import GPTConfig, get_field_names
from kv_cache import LayerCache, Slots
from langur_gpt.file_utils import compute_digest, get_cache_directory
from langur_gpt.logging_utils import log_info
from langur_gpt.nn import prepacked_linear
from langur_gpt.nn.compilation import CompiledCalls
from langur_gpt.nn.empty_init import SkipRandomInit
from langur_gpt.nn.prepacked_linear import PrepackedLinear

MIN_EAGER_SECONDS = 2.0  # before compiling starts; a shorter job would not benefit
MIN_SECONDS_TO_WAIT = 90.0  # of remaining steps. Compiling takes about 20, and saves a quarter.
BLOCK_MODULES = (transformer, attention, rope, norm, kv_cache)


def get_block_tensors(block: nn.Module, kernel: str) -> dict[str, Tensor]:
    layers = [(n, m) for n, m in block.named_modules() if isinstance(m, PrepackedLinear)]
    packed = {f"{name}.packed_weight": layer.get_packed_weight(kernel) for name, layer in layers}
    return dict(sorted((block.state_dict() | packed).items()))


def get_layout(block: nn.Module) -> list[Any]:
    """Each layer's class and settings. Prepacked and plain linear layers count as equal."""
    return [
        (name, layer.in_features, layer.out_features, layer.bias is None)
        if isinstance(layer, PrepackedLinear) or type(layer) is nn.Linear
        else (name, type(layer), {k: v for k, v in vars(layer).items() if is_layer_setting(k, v)})
        for name, layer in block.named_modules()
    ]


def is_layer_setting(name: str, value: Any) -> bool:
    is_public = not name.startswith("_") and name != "training"
    return is_public and (callable(value) or isinstance(value, int | float | str | list))


def can_compile_blocks(model: GPT) -> bool:
    """Whether the blocks are what the subprocess would build, with no layer or function replaced."""
    if not any(isinstance(layer, PrepackedLinear) for layer in model.blocks.modules()):
        return False
    # torch.compile adds functions to these modules, under names that start with "__".
    values = [v for m in BLOCK_MODULES for name, v in vars(m).items() if not name.startswith("__")]
    classes = [v for v in values if inspect.isclass(v) and inspect.getmodule(v) in BLOCK_MODULES]
    values += [v for cls in classes if not issubclass(cls, tuple) for v in vars(cls).values()]
    functions = [v for v in values if inspect.isfunction(v) and v.__module__ != "typing"]
    directories = {Path(function.__code__.co_filename).parent for function in functions}
    with SkipRandomInit(), seeded_rng(0):
        expected = get_layout(transformer.TransformerBlock(model.config))
    return len(directories) == 1 and all(get_layout(block) == expected for block in model.blocks)


class CompiledBlocks:
    """`kernel` is fp16 or int8 for one sequence without a mask, and bf16 for a batch."""

    def __init__(self, config: GPTConfig, kernel: str) -> None:
        fields = {name: getattr(config, name) for name in get_field_names("model")}
        self.kernel, self.spec = kernel, [fields, kernel, torch.get_num_threads()]
        modules = (*BLOCK_MODULES, prepacked_linear, sys.modules[__name__])
        sources = [Path(str(module.__file__)).read_text("utf-8") for module in modules]
        machine = [torch.__version__, dict(torch.cpu.get_capabilities())]
        digest = compute_digest([self.spec, machine, sources])
        self.path = get_cache_directory() / f"block-{digest}.pt2"
        prepacked_linear.register_bf16_linear()
        self.process: Popen[bytes] | None = None
        self.program: Any = None
        self.has_failed, self.eager_steps, self.eager_seconds = False, 0, 0.0

    def record_eager_step(self, seconds: float) -> None:
        self.eager_steps += 1
        self.eager_seconds += seconds

    def poll(self, wait: bool, remaining_steps: int) -> None:
        """Before each step: start the compiler if the job is long enough, and load its result."""
        if self.program or self.has_failed:
            return
        should_start = self.eager_seconds > MIN_EAGER_SECONDS
        if (should_start or wait) and not (self.process or self.path.exists()):
            command = [sys.executable, "-m", __name__, json.dumps(self.spec), str(self.path)]
            env = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
            streams: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), DEVNULL)
            self.process = Popen(command, cwd=self.path.parent, env=env, **streams)
        if should_start:
            remaining_seconds = self.eager_seconds / self.eager_steps * remaining_steps
            wait = wait or remaining_seconds > MIN_SECONDS_TO_WAIT
        if self.process and self.process.poll() is None and wait:  # `poll` sets `returncode`
            log_info("Compiling the model's block, once for this machine.")
            self.process.wait()
        self.has_failed = bool(self.process and self.process.returncode)
        try:
            if self.path.exists():  # the public loader takes a second to import the compiler
                load = torch._C._aoti.AOTIModelPackageLoader
                self.program = load(str(self.path), "model", True, 1, -1)
        except (RuntimeError, AttributeError, TypeError):
            self.path.unlink(missing_ok=True)
            self.has_failed = True
        if self.has_failed:
            log_info("Decoding uncompiled: no C++ compiler, or the block has side effects.")

    def bind_blocks(self, model: GPT) -> CompiledCalls:
        weights = {b: [*get_block_tensors(b, self.kernel).values()] for b in model.blocks}
        return {block: partial(self.run_block, tensors) for block, tensors in weights.items()}

    def run_block(
        self,
        weights: list[Tensor],
        x: Tensor,
        rotation: Any,
        mask: Tensor | None,
        cache: LayerCache,
    ) -> Tensor:
        _, rows, positions, length = cache.slots
        if mask is None:  # it is not applied, but its shape passes the length
            mask = torch.ones(len(x), 1, 1, length, dtype=torch.bool)
        inputs = [x, rows, positions, mask, *cache.kv_tensors, *weights, *(rotation or (x, x))]
        return self.program.run(inputs)[0]


def compile_block(fields: dict[str, Any], kernel: str, threads: int, path: Path) -> None:
    torch.set_num_threads(threads)
    config, B = GPTConfig(**fields), 16 if kernel == "bf16" else 1
    block = transformer.TransformerBlock(config).eval()
    prepacked_linear.make_traceable(block, kernel)
    weights = get_block_tensors(block, kernel)

    class Step(nn.Module):
        def forward(self, *inputs: Tensor) -> Tensor:
            x, rows, positions, mask, keys, values, *tensors, cos, sin = inputs
            cache = LayerCache(0, 0)
            cache.kv_tensors = [keys, values]
            cache.slots = Slots(slice(x.shape[0]), rows, positions, mask.shape[3])
            rotation = (cos, sin) if config.positions == "rope" else None
            named_tensors = dict(zip(weights, tensors, strict=True))
            args = x, rotation, mask if B > 1 else None, cache
            return torch.func.functional_call(block, named_tensors, args)

    x, mask = torch.zeros(B, 1, config.d_model), torch.ones(B, 1, 1, 37, dtype=torch.bool)
    keys, values = (torch.zeros(19, config.num_kv_heads, 101, config.head_dim) for _ in range(2))
    rows, positions = (torch.zeros(B, 1, dtype=torch.long) for _ in range(2))
    cos, sin = (torch.zeros(B, 1, 1, config.head_dim) for _ in range(2))
    shapes: Any = torch.export.ShapesCollection()
    dynamic, batch = torch.export.Dim.DYNAMIC, torch.export.Dim.AUTO  # a batch of 1 stays 1
    for tensor in (x, rows, positions, cos, sin):
        shapes[tensor] = {0: batch}
    shapes[mask] = {0: batch, 3: dynamic}
    shapes[keys] = {0: dynamic, 2: dynamic}
    shapes[values] = {0: dynamic, 2: dynamic}
    inputs = (x, rows, positions, mask, keys, values, *weights.values(), cos, sin)
    output = io.StringIO()
    with torch.no_grad():
        with redirect_stdout(output), redirect_stderr(output):
            Step()(*inputs)
        if output.getvalue():
            raise RuntimeError("The block prints, and compiled code would not.")
        program = torch.export.export(Step(), inputs, dynamic_shapes=shapes)
    with tempfile.TemporaryDirectory(dir=path.parent) as temporary_directory:
        package_path = f"{temporary_directory}/block.pt2"
        torch._inductor.aoti_compile_and_package(program, package_path=package_path)
        os.replace(package_path, path)


if __name__ == "__main__":
    if hasattr(os, "sched_setscheduler"):  # use only idle cores
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    with FileLock(sys.argv[2] + ".lock"):
        if not os.path.exists(sys.argv[2]):
            compile_block(*json.loads(sys.argv[1]), path=Path(sys.argv[2]))  # type: ignore[misc]
