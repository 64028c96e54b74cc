"""Which of SDPA's fused attention kernels may run.

From Hopper on, SDPA prefers cuDNN, which builds a new plan for each shape, and has given wrong
results with masks and in decoding (pytorch/pytorch 196678, 193893).
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

import attention
from langur_gpt.errors import UserError

# The setting is process-wide, and contexts in generators or threads can exit in any order. This
# has one entry for each open context: the setting from before the first one.
OPEN_CONTEXTS: list[bool] = []
LOCK = threading.Lock()


@contextmanager
def fused_attention(model: nn.Module) -> Iterator[None]:
    """Exclude cuDNN's kernel while `model` runs on inputs with masks or varying shapes."""
    with LOCK:
        was_enabled = OPEN_CONTEXTS[0] if OPEN_CONTEXTS else torch.backends.cuda.cudnn_sdp_enabled()
        OPEN_CONTEXTS.append(was_enabled)
        torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        with LOCK:
            OPEN_CONTEXTS.pop()
            torch.backends.cuda.enable_cudnn_sdp(was_enabled and not OPEN_CONTEXTS)


@torch.no_grad()
def check_attention_formula() -> None:
    """Raise if `attention_weights` was edited while `USE_SDPA` bypasses it."""
    if not attention.USE_SDPA:
        return
    q, k, v = 2 * torch.randn(3, 1, 2, 300, 8, generator=torch.Generator().manual_seed(0))
    sdpa = torch.ops.aten.scaled_dot_product_attention(q, k, v, is_causal=True)
    try:
        formula = attention.attention_weights(q, k, None) @ v
        # Both implementations may have been given the same edit.
        is_consistent = formula.allclose(sdpa, atol=1e-3) or formula.allclose(
            attention.attend(q, k, v), atol=1e-3
        )
    except Exception:  # the edit assumes the model's shapes
        is_consistent = False
    if not is_consistent:
        raise UserError(
            "attention_weights has been modified, but does not run while USE_SDPA is True. "
            "Set USE_SDPA = False in attention.py."
        )
