"""Choosing a working device, and diagnosing why a GPU is not available."""

import ctypes
import os
import platform
import shutil
import subprocess
from pathlib import Path

import torch

from langur_gpt.errors import UserError, summarize_error
from langur_gpt.hardware import HARDWARE_CACHE, get_hardware
from langur_gpt.logging_utils import log_info

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
REINSTALL = "uv pip install --reinstall-package torch --torch-backend=auto torch"
USE_CUDA_12 = (
    "use torch 2.14, the last release for CUDA 12. In a checkout, on Python 3.14: "
    "uv pip install --no-config --torch-backend=cu126 -r pyproject.toml"
)


def choose_device(name: str = "auto") -> torch.device:
    is_distributed = int(os.environ.get("WORLD_SIZE", "1")) > 1
    if name == "auto":
        has_mps = torch.backends.mps.is_available() and not is_distributed
        name = "cuda" if torch.cuda.is_available() else "mps" if has_mps else "cpu"
        if name == "cpu" and has_nvidia_gpu():
            log_info(f"Using the CPU and not the NVIDIA GPU: {diagnose_cuda()}")
    if name == "cuda" and is_distributed:
        name = f"cuda:{os.environ.get('LOCAL_RANK', '0')}"
    try:
        device = torch.device(name)
        if device.type not in ("cpu", "cuda", "mps", *HARDWARE_CACHE):
            raise RuntimeError("it is not cpu, cuda or mps")
        # A build without kernels for this GPU can still allocate on it.
        (torch.ones(8, 8, device=device) @ torch.ones(8, 8, device=device)).sum().item()
    except (RuntimeError, AssertionError) as error:
        remedy = "Try --device cpu; `python -m cudatest` lists the available devices."
        if "no kernel image" in str(error) or "ARCH_MISMATCH" in str(error):
            remedy = f"For a V100 or a GTX 10xx, {USE_CUDA_12}"
        message = f"Cannot use --device {name}: {summarize_error(error)}. {remedy}"
        raise UserError(message) from error
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
    hardware = get_hardware(device)
    if hardware.pages_to_system_memory and hardware.memory:  # raise OOM, so that the batch shrinks
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, hardware.memory / total), device.index)
    return device


def has_nvidia_gpu() -> bool:
    # PCI vendor ids are listed even without a driver.
    vendor_ids = (
        path.read_text().strip() for path in Path("/sys/bus/pci/devices").glob("*/vendor")
    )
    return bool(shutil.which("nvidia-smi")) or "0x10de" in vendor_ids


def diagnose_cuda() -> str:
    if not torch.backends.cuda.is_built():
        return f"this PyTorch is a CPU build. For an NVIDIA GPU: {REINSTALL}"
    if not shutil.which("nvidia-smi"):
        return "NVIDIA's driver is not installed. Install it; in a container, also pass --gpus all."
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False)
    if "GPU 0" not in listing.stdout:
        return "the driver finds no device. Check that a GPU is attached, with nvidia-smi."
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return "CUDA_VISIBLE_DEVICES may be hiding the GPU. Unset it."
    return f"CUDA {torch.version.cuda} may need a newer driver. Update it, or {USE_CUDA_12}"


def get_model_device(model: torch.nn.Module) -> torch.device:
    return next(model.parameters()).device


def choose_precision(device: torch.device, name: str = "auto") -> str:
    return get_hardware(device).precision if name == "auto" else name


def is_out_of_memory(error: BaseException) -> bool:
    phrases = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, MemoryError) or any(phrase in str(error) for phrase in phrases)


def tune_process() -> None:
    """Process-wide speed settings. The commands call this; importing a module never does."""
    torch.set_flush_denormal(True)  # vanishing probabilities would slow some CPUs a hundredfold
    # oneDNN and PyTorch's layer over it each keep kernels for 1,024 shapes. With rows of varying
    # length, those retain gigabytes of the heap.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "192")
    if platform.libc_ver()[0] == "glibc":
        # glibc returns large blocks to the kernel, and each step would fault them in again.
        trim_threshold, mmap_threshold, never = -1, -3, -1
        ctypes.CDLL(None).mallopt(trim_threshold, never)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**30)
