"""The training engine: a model's device, precision and distribution over the ranks."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from gpt import GPT, evaluation_mode, seeded_rng
from gptconfig import GPTConfig
from langur_gpt.errors import UserError
from langur_gpt.hardware import get_hardware
from langur_gpt.nn.compilation import is_compiler_available
from langur_gpt.nn.empty_init import SkipRandomInit, Weights, load_weights
from langur_gpt.nn.fused_attention import check_attention_formula, fused_attention
from langur_gpt.nn.heads import install_autocast_head
from langur_gpt.nn.lora import add_adapters, is_adapter
from langur_gpt.nn.shards import unshard
from langur_gpt.optim.muon import MuonAdamW
from langur_gpt.runtime.device import DTYPES, choose_precision, get_model_device
from langur_gpt.runtime.distributed import all_reduce_max, get_world_size, uses_fsdp
from langur_gpt.runtime.memory import count_parameters, count_training_flops, estimate_state_bytes
from transformer import TransformerBlock


class FunctionCaller(nn.Module):
    """Runs `function(model)` as a `forward`, which is where DDP and FSDP have their hooks."""

    def __init__(self, model: GPT) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(self.model, *args)


class Engine:
    def __init__(
        self,
        model: GPT,
        device: torch.device | str | None = None,
        precision: str = "auto",
        weights: Weights | None = None,
    ) -> None:
        """Add any adapters to `model`, shard it, move it, and load any `weights`."""
        check_attention_formula()
        self.model, self.config = model, model.config
        self.device = torch.device(device or get_model_device(model))
        self.hardware = get_hardware(self.device)
        self.precision = choose_precision(self.device, precision)
        self.dtype, self.mixed_precision = DTYPES[self.precision], self.precision != "fp32"
        native_bf16 = self.precision == "bf16" and self.hardware.native_bf16
        self.fast_dtype = torch.bfloat16 if native_bf16 else torch.float32  # frozen weights, Muon
        self.caller: Any = FunctionCaller(model)  # FSDP adds methods to it

        is_sharded, is_meta = uses_fsdp(self.config), get_model_device(model).type == "meta"
        if is_meta:
            model.to_empty(device="cpu")
        if self.config.lora_rank and not any(is_adapter(n) for n, _ in model.named_parameters()):
            add_adapters(model, self.config, torch.float32 if is_sharded else self.fast_dtype)
        if is_sharded:
            blocks = list(model.blocks) if should_shard_blocks(self.config, self.device) else []
            for module in (*blocks, self.caller):
                shard_module(module, self.device)
        model.to(self.device)
        if is_meta or weights:
            load_weights(model, weights or ())
        if self.mixed_precision:
            install_autocast_head(model, self.device)
        self.ddp = None
        if get_world_size() > 1 and not is_sharded:
            self.ddp = nn.parallel.DistributedDataParallel(
                self.caller,
                gradient_as_bucket_view=True,
                bucket_cap_mb=None if self.hardware.overlaps_gradient_sync else 2**12,
            )
            if native_bf16 and self.hardware.is_cuda:  # the gradients were computed in bf16
                from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

                self.ddp.register_comm_hook(None, default_hooks.bf16_compress_hook)
        self.gathers_once = is_sharded and fits_unsharded(self.config, self.device)
        if self.gathers_once:
            self.caller.set_reshard_after_forward(False)  # type: ignore[operator]

    def call(self, loss_function: Callable[..., Tensor], *args: Any) -> Tensor:
        """`loss_function(model, *args)`, through DDP or FSDP if there are several ranks."""
        if self.ddp is None:
            return self.caller(loss_function, *args)
        trained = [p for p in self.model.parameters() if p.requires_grad]
        return MarkParametersUsed.apply(self.ddp(loss_function, *args), *trained)

    def sync_gradients(self, enabled: bool) -> AbstractContextManager[Any]:
        """Around a micro-batch: whether its backward pass averages gradients over the ranks."""
        if self.gathers_once:
            self.caller.set_requires_gradient_sync(enabled)
            self.caller.set_reshard_after_backward(enabled)
        return self.ddp.no_sync() if self.ddp and not enabled else nullcontext()

    @contextmanager
    def inference_context(self) -> Iterator[None]:
        model = self.model
        autocast = torch.autocast(self.device.type, self.dtype, enabled=self.mixed_precision)
        try:
            with torch.no_grad(), evaluation_mode(model), fused_attention(model), autocast:
                yield
        finally:  # without a backward pass, FSDP leaves the weights gathered
            for module in self.caller.modules():
                getattr(module, "reshard", lambda: None)()

    def should_compile(self, config: GPTConfig) -> bool:
        if config.compile != "auto":
            return config.compile == "on" and is_compiler_available(self.device)
        min_flops, min_minutes = self.hardware.compile_thresholds
        flops = count_training_flops(config) * config.tokens_per_step * config.max_steps
        is_long = flops / get_world_size() > min_flops and not 0 < config.max_minutes < min_minutes
        return is_long and self.hardware.can_compile and is_compiler_available(self.device)

    @contextmanager
    def configure_optimizer(self, optimizer: torch.optim.Optimizer) -> Iterator[None]:
        if isinstance(optimizer, torch.optim.LBFGS | torch.optim.SparseAdam):
            raise UserError(
                f"train() computes one dense gradient per step, which {type(optimizer).__name__} "
                "cannot use. Choose another optimizer, or write a loop around model.loss."
            )
        trained = {p for p in self.model.parameters() if p.requires_grad}
        if not any(p in trained for group in optimizer.param_groups for p in group["params"]):
            raise UserError(
                "The optimizer has none of the model's trainable parameters. Create it after "
                "Engine(model), which adds adapters and shards."
            )
        if isinstance(optimizer, MuonAdamW):
            optimizer.compute_dtype, optimizer.world_size = self.fast_dtype, get_world_size()
        try:
            yield
        finally:
            vars(optimizer).pop("found_inf", None)

    def should_step(self, optimizer: torch.optim.Optimizer, grad_norm: Tensor) -> bool:
        """False if a gradient is not finite. On a GPU, fused Adam skips that step by itself."""
        is_finite = unshard(grad_norm).isfinite()
        is_adam = isinstance(optimizer, torch.optim.Adam)
        if is_adam and self.hardware.is_cuda and all(g["fused"] for g in optimizer.param_groups):
            vars(optimizer)["found_inf"] = (~is_finite).float()
            return True  # without synchronizing with the GPU
        return bool(is_finite)


class MarkParametersUsed(torch.autograd.Function):
    """DDP waits for every parameter's gradient. `find_unused_parameters` costs an all-reduce."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, *parameters: Tensor) -> Tensor:
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        return grad_outputs[0], *[None] * (len(ctx.needs_input_grad) - 1)


def fits_unsharded(config: GPTConfig, device: torch.device) -> bool:
    """Whether every rank can keep unsharded weights and gradients for an entire step."""
    required_bytes = 8 * count_parameters(config) + estimate_state_bytes(config, "fp32")
    return not all_reduce_max(required_bytes > 0.4 * (get_hardware(device).memory or 0))[0]


def should_shard_blocks(config: GPTConfig, device: torch.device) -> bool:
    """Otherwise the model is a single FSDP unit."""
    return get_hardware(device).overlaps_gradient_sync or not fits_unsharded(config, device)


@cache
def get_device_mesh(device_type: str) -> Any:
    return torch.distributed.init_device_mesh(device_type, (get_world_size(),))


def shard_module(module: nn.Module, device: torch.device) -> None:
    from torch.distributed.fsdp import FSDPModule, fully_shard

    if scalars := [name for name, p in module.named_parameters() if not p.ndim]:
        raise UserError(f"FSDP cannot shard the scalar {scalars[0]}. Give it the shape (1,).")
    if not isinstance(module, FSDPModule):
        fully_shard(module, mesh=get_device_mesh(device.type))


@contextmanager
def model_init_context(
    config: GPTConfig, device: torch.device, has_weights: bool
) -> Iterator[None]:
    """Around `GPT(config)`: skip initializing weights that will be loaded, or shard each block."""
    shard_blocks = uses_fsdp(config) and should_shard_blocks(config, device)

    def shard_on_registration(_parent: nn.Module, _name: str, module: nn.Module) -> None:
        if shard_blocks and isinstance(module, TransformerBlock):
            shard_module(module, device)

    register_hook = nn.modules.module.register_module_module_registration_hook
    with (
        seeded_rng(config.seed),
        SkipRandomInit() if has_weights else register_hook(shard_on_registration),
    ):
        yield
