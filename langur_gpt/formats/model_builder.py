"""Building a runnable model from a stored one, in the requested precision, one tensor at a time."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor, nn

from gpt import GPT
from langur_gpt.errors import UserError
from langur_gpt.formats.compatibility import iterate_checked_weights
from langur_gpt.formats.stored import StoredModel
from langur_gpt.hardware import get_hardware
from langur_gpt.logging_utils import log_info
from langur_gpt.nn.empty_init import Builder, build_empty_model, get_initial_state
from langur_gpt.nn.fused_attention import check_attention_formula
from langur_gpt.nn.heads import CenteredHead, DecodingHead, Fp32OutputHead, center_rows
from langur_gpt.nn.hooks import get_hook_ids, suspend_hooks
from langur_gpt.nn.prepacked_linear import (
    HalfLinear,
    Int8Linear,
    PortableInt8Linear,
    PrepackedLinear,
)
from langur_gpt.nn.properties import is_head_linear
from langur_gpt.runtime.device import DTYPES, choose_precision, get_model_device
from langur_gpt.runtime.memory import count_parameters

MAX_PARAMETERS_FOR_TWO_LAYOUTS = 200e6


def is_replaceable(layer: nn.Module) -> bool:
    """A subclass or a hook may compute more than the matmul."""
    return type(layer) is nn.Linear and not get_hook_ids([layer])


def accesses_linear_weights(model: GPT) -> bool:
    """A prepacked layer has no `weight` attribute."""
    try:
        with torch.no_grad(), suspend_hooks(model):
            model(torch.zeros(1, 1, dtype=torch.long, device=get_model_device(model)))
    except AttributeError:
        return True
    return False


def build_model(
    stored: StoredModel,
    device: torch.device,
    precision: str,
    decoding: bool = True,
    build: Builder | None = None,
    allow_modified_code: bool = False,
) -> GPT:
    """Without `decoding`, the weights are laid out for scoring long sequences."""
    if precision not in ("auto", "int8", *DTYPES):
        raise UserError(f"The precision must be auto, fp32, bf16, fp16 or int8, not {precision!r}.")
    hardware, int8 = get_hardware(device), precision == "int8"
    if not decoding and not int8:
        precision = choose_precision(device, precision)
    bf16 = hardware.native_bf16 and precision in ("auto", "bf16")
    model = build_empty_model(stored.config, build or GPT).eval()
    prepack = int8 or (precision != "fp32" and hardware.has_fbgemm)
    check_attention_formula()
    weights = iterate_checked_weights(stored, model, allow_modified_code, build)
    # Only a small model can afford a copy for each kernel, and only there does call overhead matter.
    fbgemm = not bf16 or (
        decoding and count_parameters(stored.config) < MAX_PARAMETERS_FOR_TWO_LAYOUTS
    )
    dtype = DTYPES[choose_precision(device, precision.replace("int8", "auto"))]
    if prepack and hardware.is_cpu and (int8 or decoding or fbgemm):
        dtype = torch.float32  # of everything that is not prepacked

    def pack(weight: Tensor) -> PrepackedLinear:
        if int8 and hardware.has_fbgemm:
            return Int8Linear(weight, hardware.native_bf16)
        if int8:
            return PortableInt8Linear(weight, device)
        return HalfLinear(weight.bfloat16() if precision == "bf16" else weight, fbgemm, onednn=bf16)

    def pack_head(weight: Tensor) -> PrepackedLinear:
        """Prefer a kernel with fp32 output, unless many rows will be scored."""
        if hardware.has_fbgemm and (decoding or not hardware.native_bf16):
            head_class = DecodingHead if bf16 else HalfLinear
            return Int8Linear(weight) if int8 else head_class(weight, fbgemm=True, onednn=False)
        centered, mean = center_rows(weight)
        return CenteredHead(pack(centered), mean.to(device))

    if model.head is None:  # a head module would bypass an edit to the tied path of `GPT.logits`
        can_swap_head = precision != "fp32" and is_head_linear(model)
    else:  # the centered and fp32-output heads have no bias
        can_swap_head = is_replaceable(model.head) and model.head.bias is None
    head_name = "embedding" if model.head is None else "head"
    unset = dict(model.named_buffers()) | model.state_dict(keep_vars=True)
    layers: dict[str, Future[PrepackedLinear]] = {}
    threads = torch.get_num_threads()
    with ThreadPoolExecutor(threads) as pool:  # packing is slow, and uses one core
        queue: deque[Future[PrepackedLinear]] = deque()
        for name, tensor in weights:
            (module_name, _, attribute), target = name.rpartition("."), unset.pop(name)
            is_head = module_name == head_name
            is_linear = is_replaceable(model.get_submodule(module_name)) and "router" not in name
            if prepack and attribute == "weight" and (can_swap_head if is_head else is_linear):
                queue.append(pool.submit(pack_head if is_head else pack, tensor))
                layers["head" if is_head else module_name] = queue[-1]
                if len(queue) > 8 * threads:  # bounds the memory of the unpacked tensors
                    queue.popleft().result()
                if is_linear:
                    continue
            target.data = tensor.to(dtype if tensor.is_floating_point() else None)
    for name, value in (get_initial_state(model, build) if unset else {}).items():
        if name in unset:
            unset[name].data = value
    for name, future in layers.items():
        layer = future.result()
        layer.bias = None if name == "head" else model.get_submodule(name).bias  # type: ignore[assignment]
        parent, _, child = name.rpartition(".")
        setattr(model.get_submodule(parent), child, layer)
    model.to(device, dtype)
    if not prepack and dtype != torch.float32 and can_swap_head:
        model.head = Fp32OutputHead((model.head or model.embedding).weight)  # type: ignore[assignment, arg-type]
    if layers and accesses_linear_weights(model):
        log_info("Loading in fp32, because the model code reads a linear layer's weight directly.")
        return build_model(stored, device, "fp32", decoding, build, allow_modified_code=True)
    return model if precision == "fp32" else model.requires_grad_(False)
