"""A fake GPU: it computes on the CPU, rejects mixed devices and records host-device synchronizations.

Registering the backend is irreversible, so `test_hardware.py` runs its tests in a subprocess.
"""

from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from langur_gpt.hardware import HARDWARE_CACHE, Hardware
from langur_gpt.inference import cuda_graph

BACKEND_NAME, aten = "fakegpu", torch.ops.aten
SYNCHRONIZATIONS = []  # the operations that would block the host on a real GPU
HOST_READ_OPS = {aten._local_scalar_dense, aten.nonzero, aten.bincount, aten.equal, aten.is_nonzero}
CROSS_DEVICE_OPS = {aten.copy_, aten._to_copy, aten.index, aten.index_put_}
AUTOCAST_16_BIT_OPS = ["linear", "matmul", "mm", "bmm", "scaled_dot_product_attention"]
AUTOCAST_FP32_OPS = ["layer_norm"]


class FakeGPUTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, cpu_tensor):
        layout = dict(
            strides=cpu_tensor.stride(),
            storage_offset=cpu_tensor.storage_offset(),
            dtype=cpu_tensor.dtype,
        )
        # A view of a normal tensor must not become an inference tensor, even in inference mode.
        with torch.inference_mode(False):
            wrapper = torch.Tensor._make_wrapper_subclass(
                cls, cpu_tensor.shape, device=f"{BACKEND_NAME}:0", **layout
            )
        wrapper.cpu_tensor = cpu_tensor
        return wrapper

    def __repr__(self):
        return f"FakeGPUTensor({self.cpu_tensor})"

    def __reduce_ex__(self, protocol):  # serialize the values, as for a CUDA tensor
        return self.cpu().__reduce_ex__(protocol)

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return dispatch_operation(operation, args, kwargs or {})


def dispatch_operation(operation, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    device_tensors = [tensor for tensor in tensors if isinstance(tensor, FakeGPUTensor)]
    requested_device = kwargs.get("device")
    is_result_on_device = (
        torch.device(requested_device).type == BACKEND_NAME
        if requested_device
        else bool(device_tensors)
    )
    if not (device_tensors or is_result_on_device):
        return operation(*args, **kwargs)
    packet = operation.overloadpacket
    host_tensors = [t for t in tensors if t.ndim and not isinstance(t, FakeGPUTensor)]
    if device_tensors and host_tensors and packet not in CROSS_DEVICE_OPS:
        raise RuntimeError(f"Expected all tensors to be on the same device, in {operation}")
    is_blocking_copy = (
        host_tensors and packet in CROSS_DEVICE_OPS and not kwargs.get("non_blocking")
    )
    is_boolean_indexing = packet is aten.index and any(t.dtype == torch.bool for t in tensors[1:])
    if (
        packet in HOST_READ_OPS
        or is_blocking_copy
        or is_boolean_indexing
        or not is_result_on_device
    ):
        SYNCHRONIZATIONS.append(operation)

    wrappers = {id(tensor.cpu_tensor): tensor for tensor in device_tensors}
    args, kwargs = tree_map_only(FakeGPUTensor, lambda tensor: tensor.cpu_tensor, (args, kwargs))
    if operation is aten.mm.dtype:  # this overload has no CPU kernel
        result = args[0].to(args[2]) @ args[1].to(args[2])
    else:
        with torch.inference_mode(False), torch.no_grad():
            result = operation(*args, **kwargs | ({"device": "cpu"} if requested_device else {}))
    if not is_result_on_device or (packet is aten.copy_ and id(result) not in wrappers):
        return result
    mutated_wrappers = wrappers if operation._schema.is_mutable else {}
    return tree_map_only(
        torch.Tensor,
        lambda t: mutated_wrappers[id(t)] if id(t) in mutated_wrappers else FakeGPUTensor(t),
        result,
    )


class FakeGPUMode(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return dispatch_operation(operation, args, kwargs or {})


def create_autocast_kernel(name, dtype):
    def kernel(*args, **kwargs):
        target_dtype = dtype or torch.get_autocast_dtype(BACKEND_NAME)
        args = tree_map_only(
            torch.Tensor, lambda t: t.to(target_dtype) if t.is_floating_point() else t, args
        )
        with torch.autocast(BACKEND_NAME, enabled=False):
            return getattr(aten, name).default(*args, **kwargs)

    return kernel


def capture_fake_graph(step):
    """Like CUDA, refuse to capture a `step` that synchronizes. A replay calls `step` again."""
    step()  # as in `capture_graph`, a warm-up call runs outside the graph
    sync_count = len(SYNCHRONIZATIONS)
    step()
    if len(SYNCHRONIZATIONS) > sync_count:
        raise RuntimeError(
            f"{SYNCHRONIZATIONS[sync_count]} synchronizes with the host during graph capture"
        )
    return step


@contextmanager
def register_fake_gpu():
    """Register the backend and yield its device, which `get_hardware` reports as an H100."""
    no_op = lambda *_: None  # noqa: E731
    backend = SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        current_device=lambda: 0,
        device_count=lambda: 1,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        manual_seed=torch.default_generator.manual_seed,
        manual_seed_all=no_op,
    )
    _setup_privateuseone_for_python_backend(BACKEND_NAME, backend)
    HARDWARE_CACHE[BACKEND_NAME] = Hardware("cuda", "Fake GPU", (9, 0), 8 * 10**9, native_bf16=True)
    kernels, fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in AUTOCAST_16_BIT_OPS + AUTOCAST_FP32_OPS:
        kernels.impl(
            name,
            create_autocast_kernel(name, torch.float32 if name in AUTOCAST_FP32_OPS else None),
            "AutocastPrivateUse1",
        )
    # torch.tensor(..., device=...) bypasses the dispatch mode.
    kernels.impl(
        "empty_strided",
        lambda size, stride, dtype=None, **_: FakeGPUTensor(
            torch.empty_strided(size, stride, dtype=dtype)
        ),
        "PrivateUse1",
    )
    kernels.impl(
        "_copy_from",
        lambda source, target, _=False: dispatch_operation(
            aten.copy_.default, (target, source), {}
        ),
        "PrivateUse1",
    )
    cuda_graph.capture_graph = capture_fake_graph
    torch.Tensor.pin_memory = lambda tensor: tensor
    with FakeGPUMode(), torch.autograd.set_multithreading_enabled(False):
        yield torch.device(BACKEND_NAME, 0)
