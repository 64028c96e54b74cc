"""Muon: momentum, then an update that moves equally far in every direction.

A matrix's gradient is dominated by a few directions. Muon keeps the directions and equalizes
their magnitudes: it replaces U S V^T, the singular value decomposition, with nearly U V^T. That suits
matrices that map vectors to vectors. Other parameters use AdamW or rowwise_rmsprop.py.
"""

from collections.abc import Sequence
from itertools import batched
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from langur_gpt.nn.shards import all_gather_shards, get_local_shard, is_sharded, shard_like
from langur_gpt.optim.rowwise_rmsprop import update_rows

# Each iteration maps every singular value s to a s + b s^3 + c s^5. The first ones raise small
# values as fast as possible; the last one converges to about 1.
COEFFICIENTS = [(4.1, -6.9, 3.1), (3.7, -5.6, 2.4), (2.9, -3.3, 1.3)]
# A narrow matrix has fewer singular values, which start out larger. Two iterations suffice.
MAX_NARROW_SIZE = 256
NARROW_COEFFICIENTS = [(4.1, -6.9, 3.1), (3.44, -4.78, 2.03)]
MOMENTUM = 0.93
UPDATE_RMS = 0.075  # root mean square of an update, in units of the learning rate
MAX_STACK_NUMEL = 2**26  # elements orthogonalized at once


def orthogonalize(matrices: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Newton-Schulz iteration on a stack of matrices. The results have a root mean square of 1."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    # Normalizing the rows first lets every output channel learn equally fast, and speeds convergence.
    x = F.normalize(matrices, dim=2, eps=1e-20).to(dtype)
    gram = x.mT @ x if is_tall else x @ x.mT  # on the shorter side
    # Dividing by this brings every singular value of X below 1.
    gram /= gram.norm(dim=(1, 2), keepdim=True).clamp(min=1e-20) * 1.02
    # An iteration multiplies X by a polynomial in its Gram matrix. That matrix is the smaller of
    # the two, so the iterations use it alone, and X is multiplied once, by their product.
    coefficients = NARROW_COEFFICIENTS if gram.shape[1] <= MAX_NARROW_SIZE else COEFFICIENTS
    product = None
    for iteration, (a, b, c) in enumerate(coefficients, 1):
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        product = factor if product is None else factor @ product
        if iteration < len(coefficients):
            gram = factor @ gram @ factor
    assert product is not None
    return normalize_rms((x @ product.mT if is_tall else product @ x).float())


def normalize_rms(matrices: Tensor) -> Tensor:
    norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    return matrices * (matrices[0].numel() ** 0.5 / norms.clamp(min=1e-20))


class MuonAdamW(torch.optim.AdamW):
    """AdamW, except on the groups marked `muon` or `by_rows`. All share a schedule and a state."""

    compute_dtype = torch.float32  # of the iteration; bf16 is enough, where it is faster
    world_size = 1  # ranks that hold the same gradients, and can divide the work

    def accepts_sparse_gradient(self, embedding: Tensor) -> bool:
        return any(g.get("by_rows") and embedding in set(g["params"]) for g in self.param_groups)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        found_inf = getattr(self, "found_inf", None)
        for group in self.param_groups:
            parameters = [p for p in group["params"] if p.grad is not None]
            if group.get("by_rows"):
                for embedding in parameters:
                    update_rows(embedding, self.state[embedding], group, found_inf)
            elif group.get("muon"):
                for shape in dict.fromkeys(p.shape for p in parameters):
                    stack_size = max(self.world_size, MAX_STACK_NUMEL // shape.numel())
                    for stack in batched((p for p in parameters if p.shape == shape), stack_size):
                        self.update_matrices(stack, group, found_inf)
        return super().step(closure)  # skips the parameters whose gradient was cleared above

    def update_matrices(
        self, parameters: Sequence[Tensor], group: dict[str, Any], found_inf: Tensor | None
    ) -> None:
        """Batched over same-shaped matrices: on a GPU, launches cost more than the FLOPs."""
        for parameter in parameters:
            if not (state := self.state[parameter]):
                state.update(step=torch.zeros(()), exp_avg=torch.zeros_like(parameter))
        momenta = [get_local_shard(self.state[parameter]["exp_avg"]) for parameter in parameters]
        directions = torch.stack([get_local_shard(parameter.grad) for parameter in parameters])
        lr = group["lr"]
        for parameter in parameters:
            parameter.grad = None
        # Fused AdamW skips its step when `found_inf` is 1, without synchronizing with the host.
        if found_inf is not None:
            directions = torch.where(found_inf > 0, torch.stack(momenta), directions)
            lr = lr * (1 - found_inf)
        torch._foreach_lerp_(momenta, directions.unbind(), 1 - MOMENTUM)
        torch._foreach_lerp_(directions.unbind(), momenta, MOMENTUM)  # Nesterov momentum
        if is_sharded(parameters[0]):
            shards = directions.to(self.compute_dtype)
            directions = all_gather_shards(shards, 1, len(parameters[0])).float()
        updates = self.orthogonalize_across_ranks(directions)
        weights = [get_local_shard(parameter) for parameter in parameters]
        torch._foreach_mul_(weights, 1 - lr * group["weight_decay"])
        updates.mul_(UPDATE_RMS * lr)
        torch._foreach_sub_(weights, list(map(shard_like, updates.unbind(), parameters)))

    def orthogonalize_across_ranks(self, directions: Tensor) -> Tensor:
        """Each rank orthogonalizes its slice of the stack, and gathers the rest."""
        if self.world_size == 1:
            return orthogonalize(directions, self.compute_dtype)
        slice_size = -(-len(directions) // self.world_size)
        local = directions[torch.distributed.get_rank() * slice_size :][:slice_size]
        local = orthogonalize(local, self.compute_dtype) if len(local) else local
        return all_gather_shards(local.to(self.compute_dtype), 0, len(directions)).float()
