"""Functions that accept both plain tensors and those that FSDP has sharded."""

from typing import Any

import torch
from torch import Tensor


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "device_mesh")  # importing DTensor itself would cost a second


def get_local_shard(tensor: Any) -> Tensor:
    """This rank's shard, as a view."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def unshard(tensor: Any) -> Tensor:
    """The full tensor. A collective: every rank must call it."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def shard_like(full: Tensor, like: Any) -> Tensor:
    """The slice of `full` that corresponds to this rank's shard of `like`."""
    if not is_sharded(like):
        return full
    mesh = like.device_mesh
    rows = -(-len(full) // mesh.size())  # FSDP splits along the rows, as torch.chunk does
    return full[mesh.get_local_rank() * rows :][:rows]


def all_gather_shards(shard: Tensor, dim: int, total: int) -> Tensor:
    """Concatenate all ranks' shards, which split `total` along `dim` as torch.chunk does."""
    world_size = torch.distributed.get_world_size()
    shape = [*shard.shape[:dim], -(-total // world_size), *shard.shape[dim + 1 :]]
    shards = [shard.new_empty(shape) for _ in range(world_size)]
    if shard.shape != shards[0].shape:  # pad a short shard
        shard = torch.cat([shard, shards[0]], dim).narrow(dim, 0, shape[dim])
    torch.distributed.all_gather(shards, shard.contiguous())
    return torch.cat(shards, dim).narrow(dim, 0, total)
