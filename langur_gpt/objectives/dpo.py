"""Direct preference optimization (DPO): learn from which of two completions people preferred.

    reward(completion) = beta * (ln p(completion) - ln p_reference(completion))
    loss               = -ln sigmoid(reward(chosen) - reward(rejected))

The reference is the model as it was at the start. The best policy for a reward, if it must stay
near a reference, is p_reference * exp(reward / beta). Solved for the reward, that is the first
line: the model is its own reward model. The second is the usual way to fit a reward to choices.
A pair that is already in the right order by a wide margin gives almost no gradient.

Failure mode: only the difference counts, so both completions may become less likely. The lost
probability goes to unrelated text, and outputs degrade. So a fraction of the cross-entropy
gradient on the chosen completions is added. Watch `chosen_logprob`.

>>> reference = torch.tensor([[-5.0, -7.0]])            # ln p of the chosen and the rejected one
>>> compute_dpo_loss(reference, reference, beta=0.1)     # no change yet: ln(2)
tensor([0.6931])
>>> compute_dpo_loss(torch.tensor([[-15.0, -47.0]]), reference, beta=0.1)  # both fell, yet it is low
tensor([0.0486])
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gpt import GPT, IGNORE_INDEX
from langur_gpt.data.collator import Batch
from langur_gpt.data.preference_dataset import PreferencePair, collate_pairs
from langur_gpt.evaluation.scorer import score_batches
from langur_gpt.nn.shared_prefix import compute_token_logprobs
from langur_gpt.runtime.engine import Engine
from langur_gpt.runtime.objective import Objective


def compute_margins(logprobs: Tensor, reference: Tensor, beta: float) -> Tensor:
    """The chosen completion's reward minus the rejected one's: (pairs, 2) -> (pairs,)."""
    rewards = beta * (logprobs - reference)
    return rewards[:, 0] - rewards[:, 1]


def compute_dpo_loss(logprobs: Tensor, reference: Tensor, beta: float) -> Tensor:
    return -F.logsigmoid(compute_margins(logprobs, reference, beta))


def compute_completion_logprobs(model: GPT, ids: Tensor, targets: Tensor) -> Tensor:
    """A completion's probability is the product of its tokens': (pairs, 2, T) -> (pairs, 2)."""
    return compute_token_logprobs(model, ids, targets).sum(dim=-1)


def score_pairs(engine: Engine, pairs: Sequence[PreferencePair]) -> Tensor:
    return torch.cat(score_batches(engine, compute_completion_logprobs, collate_pairs(pairs)))


@dataclass
class DPOLoss(Objective):
    """`reference` has each pair's initial log-probabilities, so no second model is needed."""

    uses_token_pairs, has_validation = False, True
    reference: dict[bytes, Tensor] = field(default_factory=dict)
    beta: float = 0.1
    chosen_weight: float = 0.2  # of the cross-entropy on the chosen completions

    def __call__(self, model: GPT, ids: Tensor, targets: Tensor, reference: Any = None) -> Tensor:
        logprobs = compute_completion_logprobs(model, ids, targets)
        chosen_nll = -logprobs[:, 0] / (targets[:, 0] != IGNORE_INDEX).sum(dim=-1)  # per token
        chosen_term = chosen_nll - chosen_nll.detach()  # 0, so only its gradient counts
        losses = compute_dpo_loss(logprobs, reference, self.beta)
        return (losses + self.chosen_weight * chosen_term).mean()

    def get_reference_logprobs(self, pairs: Sequence[PreferencePair]) -> Tensor:
        return torch.stack([self.reference[pair.key] for pair in pairs])

    def micro_batches(self, engine: Engine, pairs: list[PreferencePair], size: int) -> list[Batch]:
        batches = collate_pairs(pairs, size)
        references = self.get_reference_logprobs(pairs).split([len(batch.ids) for batch in batches])
        return [b._replace(extra=r) for b, r in zip(batches, references, strict=True)]

    def validate(self, engine: Engine, pairs: list[PreferencePair]) -> dict[str, float]:
        logprobs, reference = score_pairs(engine, pairs), self.get_reference_logprobs(pairs)
        margin = compute_margins(logprobs, reference, self.beta)
        return {
            "val_loss": compute_dpo_loss(logprobs, reference, self.beta).mean().item(),
            "preference_accuracy": compute_accuracy(margin),
            "margin": margin.mean().item(),
            "chosen_logprob": logprobs[:, 0].mean().item(),
        }


def compute_accuracy(margin: Tensor) -> float:
    """A tie counts as half."""
    return (margin.sign().mean().item() + 1) / 2
