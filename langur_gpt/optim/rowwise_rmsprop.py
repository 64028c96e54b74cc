"""RMSprop with one scale per row, for an embedding of which each step uses few rows.

    mean_square = the moving average of a row's squared gradient
    row        -= learning rate * gradient / sqrt(mean_square)

There is no momentum, so a row without a gradient is unchanged, and is skipped.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from langur_gpt.nn.shards import all_gather_shards, get_local_shard, is_sharded, shard_like

# This fraction of the mean over all rows is added to each row's scale. Without it, a token seen
# once would be memorized.
SMOOTHING = 0.3
# Weight decay touches every row, so it is deferred until its cumulative factor falls below this.
DEFERRED_DECAY_THRESHOLD = 0.99


def update_rows(
    embedding: Tensor, state: dict[str, Any], group: dict[str, Any], found_inf: Tensor | None
) -> None:
    """`found_inf` is 1 if the gradient is not finite. The keys of `state` are in checkpoints."""
    grad, weights = get_local_shard(embedding.grad), get_local_shard(embedding)
    embedding.grad = None
    if not state:  # AdamW moves `step` to the device, so `count` is a copy for the host
        state.update(step=torch.zeros(()), count=0, size=weights.new_zeros(len(embedding)))
    state["count"] += 1
    mean_square, beta, lr = state["size"], group["betas"][1], group["lr"]
    rows = None
    if grad.is_sparse:
        rows, grad = grad.coalesce().indices()[0], grad.coalesce().values()
    if found_inf is not None:
        grad = torch.where(found_inf > 0, 0, grad)
    squares = torch.linalg.vector_norm(grad, dim=1).square_().mul_((1 - beta) / grad.shape[1])

    state["shrink"] = state.get("shrink", 1.0) * (1 - lr * group["weight_decay"])
    if state["shrink"] < DEFERRED_DECAY_THRESHOLD:
        weights.mul_(state.pop("shrink"))
    mean_square.mul_(beta)
    if rows is None:
        scale = shard_like(mean_square.add_(gather_rows(squares, embedding)), embedding)
    else:
        scale = mean_square.index_add_(0, rows, squares)[rows]
    scale = (scale + SMOOTHING * mean_square.mean()) / (1 - beta ** state["count"])
    denominator = scale.sqrt_().add_(group["eps"]).unsqueeze(1)
    if rows is None:
        weights.addcdiv_(grad, denominator, value=-lr)
    else:
        weights.index_add_(0, rows, grad.div_(denominator), alpha=-lr)


def gather_rows(values: Tensor, embedding: Tensor) -> Tensor:
    return all_gather_shards(values, 0, len(embedding)) if is_sharded(embedding) else values


def get_clippable_parameters(parameters: Iterable[Tensor]) -> list[Tensor]:
    """`clip_grad_norm_` rejects sparse gradients, so it is given a view of their nonzero rows."""
    clippable = []
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.coalesce()
            rows = parameter.grad.values()
            parameter = rows.detach()
            parameter.grad = rows
        clippable.append(parameter)
    return clippable
