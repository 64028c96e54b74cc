"""A function of each token's logits, such as its log-probability, in bounded memory.

The head runs on a chunk of tokens at a time. A CPU then processes the chunk in blocks that stay
in its cache, and takes each block's gradient immediately.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from langur_gpt.hardware import get_hardware

RowFunction = Callable[[Tensor, Tensor], Tensor]  # (N, ...), (N, ...) -> (N,)
CPU_BLOCK_LOGITS = 2**18


def get_block_size(vocab_size: int) -> int:
    return max(8 * torch.get_num_threads(), CPU_BLOCK_LOGITS // vocab_size)


def get_chunk_size(device: torch.device, vocab_size: int) -> int:
    return max(1, get_hardware(device).max_logits // 4 // vocab_size)


class BlockwiseFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, function: RowFunction) -> Tensor:
        gradient, results = torch.empty_like(logits), []
        blocks = (t.split(get_block_size(logits.shape[1])) for t in (logits, targets, gradient))
        for block, block_targets, block_gradient in zip(*blocks, strict=True):
            block = block.detach().requires_grad_()
            # Under `checkpoint`, each saved tensor would otherwise recompute the entire chunk.
            with torch.enable_grad(), saved_tensors_hooks(Tensor.detach, lambda saved: saved):
                result = function(block, block_targets)
                block_gradient.copy_(torch.autograd.grad(result.sum(), block)[0])
            results.append(result.detach())
        ctx.save_for_backward(gradient)
        return torch.cat(results)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,) = ctx.saved_tensors
        return gradient * grad_outputs[0].to(gradient.dtype).unsqueeze(1), None, None


def map_rows(function: RowFunction, logits: Tensor, targets: Tensor) -> Tensor:
    """`function(logits, targets)`, where each row's result depends on that row alone."""
    block_size = get_block_size(logits.shape[1])
    if not logits.is_cpu or len(logits) <= block_size:
        return function(logits, targets)
    if not logits.requires_grad:
        return torch.cat(list(map(function, logits.split(block_size), targets.split(block_size))))
    # fp16 needs the loss scale before any gradient is taken. And an edited function may have
    # parameters, which only autograd finds.
    if logits.dtype == torch.float16 or function(logits[:1].detach(), targets[:1]).requires_grad:
        return function(logits, targets)
    return BlockwiseFunction.apply(logits, targets, function)


def map_chunks(function: RowFunction, vocab_size: int, *columns: Tensor) -> Tensor:
    """Apply `function` to chunks of rows. If there are many, backward recomputes their logits."""
    chunk_size = get_chunk_size(columns[0].device, vocab_size)
    max_stored_chunks = 4 if columns[0].is_cpu else 2  # `BlockwiseFunction` stores less of each
    if len(columns[0]) > max_stored_chunks * chunk_size and torch.is_grad_enabled():
        function = partial(checkpoint, function, use_reentrant=False)
    return torch.cat(list(map(function, *(column.split(chunk_size) for column in columns))))
