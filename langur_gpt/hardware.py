"""The capabilities and limits of a device. Training defaults are in planning/device_defaults.py."""

import os
import platform
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

# Dense 16-bit TFLOP/s, from NVIDIA's data sheets. More specific names come first.
GPU_PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H100": 989,
    "H200 NVL": 835,
    "H200": 989,
    "A100": 312,
}
FBGEMM_OPS = ("linear_prepack_fp16", "linear_dynamic_fp16", "embedding_bag_byte_rowwise_offsets")


@dataclass(frozen=True)
class Hardware:
    kind: str  # cpu, cuda or mps
    name: str = ""
    capability: tuple[int, int] = (0, 0)  # CUDA compute capability
    memory: int | None = None  # bytes available to this process; None if unknown
    native_bf16: bool = False  # emulated bf16 is about ten times slower than fp32
    has_fbgemm: bool = False  # requires x86 and the deprecated `torch.ops.quantized`
    system: str = platform.system()

    @property
    def is_cpu(self) -> bool:
        """Other devices execute asynchronously, so reading a result forces a synchronization."""
        return self.kind == "cpu"

    @property
    def is_cuda(self) -> bool:
        return self.kind == "cuda"

    @property
    def precision(self) -> str:
        has_tensor_cores = self.capability >= (7, 0) and "GTX 16" not in self.name
        return "bf16" if self.native_bf16 else "fp16" if has_tensor_cores else "fp32"

    @property
    def memory_fraction(self) -> float:
        """The usable fraction of `memory`. On Windows, the desktop's usage fluctuates."""
        return 0.75 if self.pages_to_system_memory else 0.85

    @property
    def pages_to_system_memory(self) -> bool:
        """The Windows driver silently pages excess allocations to system memory, which is slow."""
        return self.is_cuda and self.system == "Windows"

    @property
    def can_compile(self) -> bool:
        """Whether `--compile auto` may compile. Triton needs Volta or newer, and not Windows."""
        return self.is_cpu or (self.capability >= (7, 0) and self.system != "Windows")

    @property
    def compile_thresholds(self) -> tuple[float, float]:
        """The training FLOPs, and the minutes, that amortize about a minute of compilation."""
        return (5e14, 30) if self.is_cpu else (2e16, 5)

    @property
    def max_micro_batch_tokens(self) -> int | None:
        """None if only memory limits it. A CPU is underused with fewer; more exceed its cache."""
        return 1024 if self.is_cpu else None

    @property
    def max_logits(self) -> int:
        """The number of logits in one chunk of the loss."""
        return 2**26 if self.is_cpu else 2**28 if (self.memory or 0) > 20e9 else 2**26

    @property
    def overlaps_gradient_sync(self) -> bool:
        """Whether to overlap gradient all-reduce with backward. On a CPU they compete for cores."""
        return not self.is_cpu

    @property
    def supports_fused_optimizer(self) -> bool:
        return self.kind != "mps"

    @property
    def peak_flops(self) -> float | None:
        """None for an unlisted device, because an estimated peak would give a wrong MFU."""
        for model, tflops in GPU_PEAK_TFLOPS.items():
            if re.search(rf"\b{model}\b", self.name):
                return tflops * 1e12
        return None


HARDWARE_CACHE: dict[str, Hardware] = {}  # by device type: a process uses one device per type


def get_hardware(device: torch.device) -> Hardware:
    if device.type not in HARDWARE_CACHE:
        HARDWARE_CACHE[device.type] = detect_hardware(device)
    return HARDWARE_CACHE[device.type]


def detect_hardware(device: torch.device) -> Hardware:
    if device.type == "cuda":
        capability = torch.cuda.get_device_capability(device)
        free, _ = torch.cuda.mem_get_info(device)
        memory = free + torch.cuda.memory_reserved(device)  # excludes other processes' memory
        native_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return Hardware("cuda", torch.cuda.get_device_name(device), capability, memory, native_bf16)
    if device.type == "mps":
        return Hardware("mps", "Apple GPU", memory=torch.mps.recommended_max_memory())
    has_fbgemm = False
    with suppress(AttributeError):
        has_fbgemm = "fbgemm" in torch.backends.quantized.supported_engines
        has_fbgemm = has_fbgemm and all(hasattr(torch.ops.quantized, name) for name in FBGEMM_OPS)
    native_bf16 = torch.cpu._is_avx512_bf16_supported()
    return Hardware(
        "cpu",
        memory=get_system_memory(),
        native_bf16=native_bf16,
        has_fbgemm=has_fbgemm,
    )


def get_system_memory() -> int | None:
    if not hasattr(os, "sysconf"):
        return None
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):  # a container's cgroup limit may be lower
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return memory // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
