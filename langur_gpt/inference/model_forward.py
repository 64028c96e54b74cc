"""A forward pass for decoding, with each fast path that the model's results allow."""

import time
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from gpt import GPT, evaluation_mode
from kv_cache import KVCache
from langur_gpt.hardware import get_hardware
from langur_gpt.inference.aot_compile import CompiledBlocks, can_compile_blocks
from langur_gpt.inference.cuda_graph import GraphedSteps
from langur_gpt.inference.decoding_properties import (
    has_default_generate,
    is_cache_exact,
    supports_batching,
    supports_kv_cache,
)
from langur_gpt.logging_utils import log_info
from langur_gpt.nn.compilation import CompiledCalls, use_compiled
from langur_gpt.nn.fused_attention import fused_attention
from langur_gpt.nn.hooks import get_hook_ids, get_hook_registries, suspend_hooks
from langur_gpt.nn.prepacked_linear import PrepackedLinear
from langur_gpt.nn.properties import FP32_TOLERANCE, are_close, get_structure, has_separable_head
from langur_gpt.runtime.device import get_model_device

REDUCED_PRECISION_TOLERANCE = 5e-2
COMPILED_BLOCKS: WeakKeyDictionary[GPT, dict[str, CompiledBlocks]] = WeakKeyDictionary()


class ModelForward:
    """`run_head(run_body(ids))` is the model's logits."""

    def __init__(self, model: GPT) -> None:
        self.model, self.device = model, get_model_device(model)
        self.hook_registries = get_hook_registries(model.modules())
        self.hook_count = sum(map(len, self.hook_registries))
        hook_ids = get_hook_ids(model.modules())
        self.version = [*get_structure(model), *hook_ids]  # changes when the model does
        self.is_separable = has_separable_head(model)
        self.uses_model_generate = not has_default_generate(model)
        self.can_cache, self.has_unchecked_hooks = supports_kv_cache(model), bool(hook_ids)
        if not self.can_cache and not self.uses_model_generate:
            log_info("Decoding without the KV cache, with which this model gives other logits.")
        # A mixture of experts has data-dependent shapes, and compiled code would skip hooks.
        is_static = self.is_separable and not (model.config.num_experts or hook_ids)
        use_graphs = is_static and get_hardware(self.device).is_cuda and self.can_batch
        self.graphs = GraphedSteps(model) if use_graphs else None
        self.prepacked = next((m for m in model.modules() if isinstance(m, PrepackedLinear)), None)
        self.can_compile = is_static and self.device.type == "cpu" and can_compile_blocks(model)
        self.compile, self.remaining_steps = "off", 0  # `decode` sets these after the first token
        self.compiled_calls: dict[str, CompiledCalls] = {}  # by kernel

    @property
    def can_batch(self) -> bool:
        return not self.uses_model_generate and supports_batching(self.model)

    def is_outdated(self) -> bool:
        """Cheap enough to call for each token, so that a new hook takes effect immediately."""
        return sum(map(len, self.hook_registries)) != self.hook_count

    def check_hooks(self, tokens: list[int], logits: Tensor) -> None:
        """Test the cache only if the hooks changed the `logits` after `tokens`.

        A hook that only records activations therefore never sees a probe input.
        """
        model, self.has_unchecked_hooks = self.model, False
        is_fp32 = not (self.prepacked or torch.is_autocast_enabled(self.device.type))
        is_fp32 = is_fp32 and model.embedding.weight.dtype == torch.float32
        tolerance = FP32_TOLERANCE if is_fp32 else REDUCED_PRECISION_TOLERANCE
        with evaluation_mode(model):
            with suspend_hooks(model):
                unhooked = self.run_head(self.run_body([tokens], None)[0, -1:])[0]
            if self.can_cache and not are_close(logits, unhooked, tolerance):
                self.can_cache = is_cache_exact(model, tolerance)
                if not self.can_cache:
                    log_info("Decoding without the KV cache, with which a hook gives other logits.")

    def get_compiled_blocks(self, cache: KVCache) -> CompiledBlocks | None:
        """For a step of one token in each row."""
        model, rows = self.model, len(cache.lengths)
        kernel = self.prepacked.get_compilable_kernel(rows) if self.prepacked else None
        needs_mask = rows == 1 and 0 < model.config.sliding_window <= cache.length
        is_enabled = self.can_compile and self.compile != "off"
        if not (kernel and is_enabled) or needs_mask or torch.is_autocast_enabled("cpu"):
            return None
        by_kernel = COMPILED_BLOCKS.setdefault(model, {})
        if kernel not in by_kernel:
            by_kernel[kernel] = CompiledBlocks(model.config, kernel)
        by_kernel[kernel].poll(self.compile == "on", self.remaining_steps)
        return by_kernel[kernel]

    def run_body(self, sequences: list[list[int]], cache: KVCache | None) -> Tensor:
        model, ids = self.model, torch.tensor(sequences, device=self.device)
        with fused_attention(model):
            if not self.is_separable:
                return (model(ids, cache=cache) if cache else model(ids))[0]
            if not (cache and ids.shape[1] == 1 and cache.length and not cache.active_rows.start):
                return model.features(ids, cache=cache)
            if self.graphs:
                return self.graphs.compute_features(ids, cache)
            compiled = self.get_compiled_blocks(cache)
            if compiled and compiled.program:
                if compiled.kernel not in self.compiled_calls:
                    self.compiled_calls[compiled.kernel] = compiled.bind_blocks(model)
                with use_compiled(self.compiled_calls[compiled.kernel]):
                    return model.features(ids, cache=cache)
            start = time.perf_counter()
            features = model.features(ids, cache=cache)
        if compiled:
            compiled.record_eager_step(time.perf_counter() - start)
        return features

    def run_head(self, outputs: Tensor) -> Tensor:
        return self.model.logits(outputs[None])[0] if self.is_separable else outputs
