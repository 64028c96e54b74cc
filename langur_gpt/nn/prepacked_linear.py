"""Linear layers for decoding, which is bound by memory bandwidth.

They store fewer bytes per weight, in the layout that their kernels read.
"""

from functools import cache, cached_property, lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

GROUP_SIZE = 64  # weights that share a scale and an offset
MAX_MEMORY_BOUND_ROWS = 8  # above this, a matmul is compute-bound
MAX_INT8_KERNEL_ROWS = 32  # above this, dequantizing the weights first is faster


def run_bf16_linear(x: Tensor, packed_weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default.op(x, packed_weight, None, "none", [], "")


@cache
def register_bf16_linear() -> None:
    """Under oneDNN's operator name, the compiler accepts only constant weights."""
    torch.library.define("langur::bf16_linear", "(Tensor x, Tensor weight) -> Tensor")
    torch.library.impl("langur::bf16_linear", "default", run_bf16_linear)
    torch.library.register_fake("langur::bf16_linear", lambda x, weight: F.linear(x, weight))


class PrepackedLinear(nn.Module):
    in_features: int
    out_features: int
    packed_weight: Tensor
    bias: Tensor | None

    def get_packed_weight(self, kernel: str) -> Tensor:
        """The weights, in the layout of `TraceableLinear`."""
        return self.packed_weight

    def get_compilable_kernel(self, rows: int) -> str | None:
        """The `TraceableLinear` kernel that matches `forward` for this many rows."""
        return None


class HalfLinear(PrepackedLinear):
    """16-bit weights, laid out for one of two kernels, or for both.

    FBGEMM's computes in fp32, and reads the weights as fast as memory allows. oneDNN's needs a CPU
    with bf16 instructions, and is up to twice as fast for many rows.
    """

    def __init__(self, weight: Tensor, fbgemm: bool, onednn: bool) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.fp16: Any = None
        self.bf16: Any = None
        # An `.op` is the kernel itself, without its Python wrapper.
        if fbgemm:
            self.fp16 = torch.ops.quantized.linear_prepack_fp16(weight.float(), None)
            self.fp16_kernel = torch.ops.quantized.linear_dynamic_fp16.default.op
        if onednn:
            self.bf16 = torch.ops.mkldnn._reorder_linear_weight(weight.bfloat16().contiguous())
        self.bias = None

    @cached_property
    def packed_weight(self) -> Tensor:  # type: ignore[override]
        return torch.ops.quantized.linear_unpack_fp16(self.fp16)[0].half()

    def get_packed_weight(self, kernel: str) -> Any:
        return self.bf16 if kernel == "bf16" else self.packed_weight

    def get_compilable_kernel(self, rows: int) -> str | None:
        if self.fp16 is None:  # a large model, in which call overhead is negligible
            return None
        if self.bf16 is not None and rows > MAX_MEMORY_BOUND_ROWS:
            return "bf16"
        return "fp16" if rows == 1 else None

    def forward(self, x: Tensor) -> Tensor:
        is_compute_bound = x.numel() > MAX_MEMORY_BOUND_ROWS * self.in_features
        if self.fp16 is None or (self.bf16 is not None and is_compute_bound):
            y = run_bf16_linear(x.bfloat16(), self.bf16).type_as(x)
        else:
            y = self.fp16_kernel(x, self.fp16)
        return y if self.bias is None else y + self.bias


@lru_cache(maxsize=256)
def get_bag_indices(groups: int, in_features: int, rows: int) -> tuple[Tensor, Tensor]:
    """The embedding bag's indices and offsets: one bag for each (group, row) pair."""
    indices = torch.arange(groups * in_features, dtype=torch.int32).view(groups, 1, in_features)
    offsets = torch.arange(groups * rows, dtype=torch.int32) * in_features
    return indices.expand(-1, rows, -1).flatten(), offsets


class Int8Linear(PrepackedLinear):
    """Weights of one byte each. The activations are never rounded to 8 bits.

    x W^T is a sum of W's columns, weighted by x, and PyTorch has a fast kernel for weighted sums
    of 8-bit rows: the quantized embedding bag. So `packed_weight` holds W's columns, split into
    groups of GROUP_SIZE outputs, each followed by its own fp32 scale and offset.
    """

    def __init__(self, weight: Tensor, bf16: bool = False) -> None:
        """With `bf16`, many rows are multiplied in that type."""
        super().__init__()
        self.bf16 = bf16
        self.out_features, self.in_features = weight.shape
        self.groups = -(-self.out_features // GROUP_SIZE)
        padded = F.pad(weight.detach().cpu(), (0, 0, 0, -self.out_features % GROUP_SIZE))
        grouped = padded.view(self.groups, GROUP_SIZE, self.in_features).mT
        grouped = grouped.reshape(-1, GROUP_SIZE).float().contiguous()
        self.packed_weight = torch.ops.quantized.embedding_bag_byte_prepack(grouped)
        self.embedding_bag = torch.ops.quantized.embedding_bag_byte_rowwise_offsets.default.op
        self.bias = None

    def get_compilable_kernel(self, rows: int) -> str | None:
        return "int8" if rows == 1 else None

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        """W^T, (in_features, groups * GROUP_SIZE)."""
        grouped = torch.ops.quantized.embedding_bag_byte_unpack(self.packed_weight).to(dtype)
        return grouped.view(self.groups, self.in_features, GROUP_SIZE).transpose(0, 1).flatten(1)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.numel() // self.in_features
        if rows <= MAX_INT8_KERNEL_ROWS:
            # In NumPy, because its calls cost less and these arrays are small.
            copies = np.empty((self.groups, x.numel()), np.float32)
            copies[:] = x.numpy(force=True).ravel()
            weights = torch.from_numpy(copies.ravel())
            bags = get_bag_indices(self.groups, self.in_features, rows)
            sums = self.embedding_bag(self.packed_weight, *bags, False, 0, False, weights)
            array = sums.numpy().reshape(self.groups, rows, GROUP_SIZE).swapaxes(0, 1)
            y = torch.from_numpy(array.reshape(*x.shape[:-1], -1))
        else:
            dtype = torch.bfloat16 if self.bf16 else x.dtype
            y = (x.to(dtype) @ self.dequantize(dtype)).type_as(x)
        y = y[..., : self.out_features] if self.out_features % GROUP_SIZE else y
        return y if self.bias is None else y + self.bias


class PortableInt8Linear(PrepackedLinear):
    """int8 weights for ARM CPUs and for GPUs, with a scale for each input and each output."""

    def __init__(self, weight: Tensor, device: torch.device) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        weight = weight.detach().float()
        input_scales = weight.square().mean(dim=0).sqrt().clamp(min=1e-12)
        weight = weight / input_scales
        output_scales = weight.abs().amax(dim=1).div(127).clamp(min=1e-12).bfloat16()
        quantized = (weight / output_scales[:, None]).round().clamp(-127, 127).to(torch.int8)
        # The kernel reads complete SIMD vectors, even past a row's end.
        self.padding = 0, -self.in_features % 32
        self.packed_weight, self.bias = F.pad(quantized, self.padding).to(device), None
        self.input_scales, self.output_scales = input_scales.to(device), output_scales.to(device)

    def forward(self, x: Tensor) -> Tensor:
        scaled = F.pad(x.flatten(0, -2) * self.input_scales, self.padding)
        if x.is_cpu and len(scaled) <= MAX_INT8_KERNEL_ROWS:
            y = torch._weight_int8pack_mm(scaled.bfloat16(), self.packed_weight, self.output_scales)
        else:
            weight = self.packed_weight.type_as(x) * self.output_scales.type_as(x)[:, None]
            y = F.linear(scaled.type_as(x), weight)
        y = y.type_as(x).view(*x.shape[:-1], self.out_features)
        return y if self.bias is None else y + self.bias


class TraceableLinear(PrepackedLinear):
    """A prepacked layer in operations that the compiler can fuse or call."""

    def __init__(self, layer: nn.Linear, kernel: str) -> None:
        super().__init__()
        weight = layer.weight.detach().to(torch.bfloat16 if kernel == "bf16" else torch.float16)
        packed_weight = Int8Linear(weight).packed_weight if kernel == "int8" else weight
        self.register_buffer("packed_weight", packed_weight)
        self.out_features, self.bias = layer.out_features, layer.bias

    def forward(self, x: Tensor) -> Tensor:
        if self.packed_weight.dtype == torch.bfloat16:
            y = torch.ops.langur.bf16_linear(x.bfloat16(), self.packed_weight).float()
        elif self.packed_weight.dtype == torch.float16:
            y = (x.unsqueeze(-2) * self.packed_weight.float()).sum(dim=-1)
        else:
            groups = len(self.packed_weight) // x.numel()
            bag_args = *get_bag_indices.__wrapped__(groups, x.numel(), 1), False, 0, False
            weights = x.flatten().repeat(groups)
            sums = torch.ops.quantized.embedding_bag_byte_rowwise_offsets(
                self.packed_weight, *bag_args, weights
            )
            y = sums.view(1, 1, -1)[..., : self.out_features]
        return y if self.bias is None else y + self.bias


def make_traceable(block: nn.Module, kernel: str) -> None:
    register_bf16_linear()
    for name, layer in list(block.named_modules()):
        if isinstance(layer, nn.Linear):
            block.set_submodule(name, TraceableLinear(layer, kernel))
    torch.library.impl(  # PyTorch does not tell the compiler the shape of this kernel's result
        "quantized::embedding_bag_byte_rowwise_offsets",
        "meta",
        lambda packed_weight, _, offsets, *__: packed_weight.new_empty(
            len(offsets), GROUP_SIZE, dtype=torch.float32
        ),
    )
