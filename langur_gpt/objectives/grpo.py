"""Group relative policy optimization (GRPO): learn from a reward, with no text to imitate.

    advantage = (a completion's reward - its group's mean) / its group's standard deviation
    loss      = -mean over the completions' tokens of: advantage * p(token) / p_old(token)

The model samples a group of completions (rollouts) for each prompt. Those that beat their group
become more likely, and the others less. This is REINFORCE with the group's mean as the baseline,
so no value model is needed. Each rollout is used once, by the weights that sampled it, so the ratio
to the old probability is 1: its gradient is that of ln p, and there is nothing for PPO to clip.

Failure modes: a group whose rewards are all equal has no gradient and is skipped, so the model
must already succeed occasionally. And it learns what is rewarded, not what was intended: read its
completions, and watch their length.

>>> compute_advantages(torch.tensor([[1.0, 0.0, 0.0, 0.0], [1.0, 1.0, 1.0, 1.0]])).round(decimals=2)
tensor([[ 1.5000, -0.5000, -0.5000, -0.5000],
        [ 0.0000,  0.0000,  0.0000,  0.0000]])
"""

from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from gpt import GPT, IGNORE_INDEX
from langur_gpt.data.collator import Batch
from langur_gpt.data.prompt_dataset import Task
from langur_gpt.evaluation.metrics import Metric
from langur_gpt.nn.shared_prefix import compute_token_logprobs
from langur_gpt.objectives.rollouts import (
    Rollout,
    collate_rollouts,
    generate_rollouts,
    log_rollouts,
)
from langur_gpt.runtime.engine import Engine
from langur_gpt.runtime.objective import Objective
from tokenizer import Tokenizer


def compute_advantages(rewards: Tensor) -> Tensor:
    """(groups, rollouts) -> the same. The division makes the reward's scale irrelevant."""
    return (rewards - rewards.mean(-1, keepdim=True)) / (rewards.std(-1, keepdim=True) + 1e-4)


def get_group_rewards(group: list[Rollout]) -> Tensor:
    """A truncated rollout cannot beat a finished one, or the model would never stop."""
    cap = min((rollout.reward for rollout in group if rollout.is_finished), default=torch.inf)
    return torch.tensor([r.reward if r.is_finished else min(r.reward, cap) for r in group]).double()


@dataclass
class GRPOLoss(Objective):
    uses_token_pairs, has_validation = False, True
    tokenizer: Tokenizer
    reward: Metric
    group_size: int = 8
    max_new_tokens: int = 128
    figures: dict[str, float] = field(default_factory=dict)  # metrics of the latest step

    def __call__(self, model: GPT, ids: Tensor, targets: Tensor, advantage: Any = None) -> Tensor:
        logprobs = compute_token_logprobs(model, ids, targets)  # (rollouts, T)
        ratio = (logprobs - logprobs.detach()).exp()  # 1, with the gradient of ln p
        return -(ratio * advantage.unsqueeze(-1))[targets != IGNORE_INDEX].mean()

    def micro_batches(self, engine: Engine, tasks: list[Task], size: int) -> list[Batch]:
        repeated_tasks = [task for task in tasks for _ in range(self.group_size)]
        rollouts = generate_rollouts(
            engine, self.tokenizer, repeated_tasks, self.reward, self.max_new_tokens, 1.0
        )
        self.figures = {"reward": fmean(r.reward for r in rollouts)}
        self.figures["length"] = fmean(len(r.ids) for r in rollouts)
        weighted: list[tuple[Rollout, float]] = []
        for start in range(0, len(rollouts), self.group_size):
            group = rollouts[start : start + self.group_size]
            if (rewards := get_group_rewards(group)).min() < rewards.max():
                weighted += zip(group, compute_advantages(rewards).tolist(), strict=True)
        return collate_rollouts(weighted or [(rollouts[0], 0.0)], size)  # zero weight if all tied

    def validate(self, engine: Engine, tasks: list[Task]) -> dict[str, float]:
        """With greedy decoding, as in `eval --metric`."""
        rollouts = generate_rollouts(
            engine, self.tokenizer, tasks, self.reward, self.max_new_tokens, 0.0
        )
        log_rollouts(rollouts[:3])
        return {
            "val_reward": fmean(rollout.reward for rollout in rollouts),
            "val_length": fmean(len(rollout.ids) for rollout in rollouts),
        }
