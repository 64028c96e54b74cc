"""Mixture of experts (MoE): many feed-forward layers, the experts, of which each token uses k.

    output = sum over the top-k experts e of  softmax(router(x))[e] * expert_e(x)

The router is a linear layer that scores each expert for each token. More experts add parameters
but no computation per token. Experts have no capacity limit, so no token is dropped.

>>> config = GPTConfig(d_model=16, num_heads=2, num_experts=4)
>>> mixture = MixtureOfExperts(config, lambda config: nn.Linear(16, 16))
>>> mixture(torch.randn(1, 50, 16)).shape, mixture.load.sum().round().item()
(torch.Size([1, 50, 16]), 1.0)
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from gptconfig import GPTConfig
from initialization import init_linear


class MixtureOfExperts(nn.Module):
    def __init__(self, config: GPTConfig, create_expert: Callable[[GPTConfig], nn.Module]) -> None:
        super().__init__()
        self.config = config
        self.top_k, self.renormalize = config.experts_per_token, config.renormalize_experts
        self.router = nn.Linear(config.d_model, config.num_experts, bias=False)
        self.experts = nn.ModuleList(create_expert(config) for _ in range(config.num_experts))
        # Both are set by each forward pass in training mode.
        self.load: Tensor | None = None  # the fraction of assignments that went to each expert
        self.balance_loss: Tensor | None = None  # how uneven that load is
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init_linear(self.router, self.config)

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, -2)  # (N, D), where N = B * T
        probs = self.router(tokens).softmax(dim=-1, dtype=torch.float32)  # (N, num_experts)
        weights, expert_indices = probs.topk(self.top_k, dim=-1)  # each (N, k)
        if self.renormalize:
            weights = weights / weights.sum(dim=-1, keepdim=True)

        # Dispatch: sorting the assignments by expert gives each expert one contiguous batch.
        assignments = expert_indices.flatten()  # (N * k,)
        tokens_per_expert = assignments.bincount(minlength=len(self.experts))
        order = assignments.argsort(stable=True)
        token_indices = order // self.top_k  # assignment i belongs to token i // k
        batches = tokens.index_select(0, token_indices).split(tokens_per_expert.tolist())
        # In training, an expert with no tokens still runs, so that it has a (zero) gradient.
        # Otherwise the other processes of a distributed run would block waiting for that gradient.
        expert_outputs = [
            expert(pad_rows(batch))[: len(batch)]
            for expert, batch in zip(self.experts, batches, strict=True)
            if len(batch) or self.training
        ]

        # Combine: argsort of a permutation is its inverse, which restores the token order.
        outputs = torch.cat(expert_outputs).index_select(0, order.argsort())  # (N * k, D)
        outputs = outputs.view(len(tokens), self.top_k, -1)  # (N, k, D)
        combined = (outputs * weights.type_as(outputs).unsqueeze(-1)).sum(dim=1)  # (N, D)

        if self.training:
            # The router tends to favor the best-trained experts, so the rest never learn. The
            # load-balancing loss penalizes that: it is 1 for a uniform load, and grows with skew.
            self.load = tokens_per_expert / assignments.numel()
            self.balance_loss = len(self.experts) * (self.load * probs.mean(dim=0)).sum()
        return combined.view_as(x).type_as(x)  # (B, T, D)


def pad_rows(batch: Tensor) -> Tensor:
    """A CPU builds a bf16 kernel for each matmul shape. This leaves 16 row counts in each doubling."""
    multiple = max(16, 2 ** (len(batch).bit_length() - 5))
    needs_padding = batch.is_cpu and torch.is_autocast_enabled("cpu") and len(batch) > multiple
    return nn.functional.pad(batch, (0, 0, 0, -len(batch) % multiple)) if needs_padding else batch


def compute_balance_loss(model: nn.Module) -> Tensor | float:
    """Return the mean `balance_loss` of the model's MoE layers, or 0 if it has none."""
    mixtures = [module for module in model.modules() if isinstance(module, MixtureOfExperts)]
    losses = [mixture.balance_loss for mixture in mixtures if mixture.balance_loss is not None]
    return torch.stack(losses).mean() if losses else 0.0
