"""Distillation: learn a better model's next-token distribution, not only the text's next token.

    loss = sum over the vocabulary of: p_teacher * (ln p_teacher - ln p_student)

That is the Kullback-Leibler divergence. A text names one next token, and calls all others wrong.
A teacher gives each a probability, so one position teaches what many sentences would, and there is
little to memorize. The gradient at the logits is p_student - p_teacher, where the usual loss has
p_student - onehot(target).

Failure modes: the student inherits the teacher's mistakes, and its ignorance of your text.
The teacher's forward pass also makes a step several times as expensive, so distillation helps when
data is scarcer than compute.

>>> teacher = torch.tensor([[0.5, 0.25, 0.25]]).log()
>>> kl_divergence(teacher + 3, teacher).abs().round(decimals=4)  # softmax ignores a shift
tensor([0.])
>>> kl_divergence(torch.zeros(1, 3), teacher)
tensor([0.0589])
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gpt import GPT
from langur_gpt.nn.rowwise import map_chunks, map_rows
from langur_gpt.nn.shared_prefix import get_features_and_head
from langur_gpt.runtime.objective import Objective


def kl_divergence(student_logits: Tensor, teacher_logits: Tensor) -> Tensor:
    """(N, V), (N, V) -> (N,)."""
    student = student_logits.log_softmax(dim=-1, dtype=torch.float32)
    teacher = teacher_logits.log_softmax(dim=-1, dtype=torch.float32)
    return (teacher.exp() * (teacher - student)).sum(dim=-1)


@dataclass
class DistillationLoss(Objective):
    model: GPT  # the teacher
    vocab_size: int  # the tokenizer's: either model may have padding rows beyond it

    def __call__(self, student: GPT, ids: Tensor, targets: Tensor, extra: Any = None) -> Tensor:
        """The targets only select the positions: in a conversation, the completions."""
        no_autocast = torch.autocast(ids.device.type, enabled=False)  # the teacher keeps its dtype
        with torch.no_grad(), no_autocast:
            teacher_features, teacher_head = get_features_and_head(self.model, ids, targets)
        student_features, student_head = get_features_and_head(student, ids, targets)

        def compute_chunk(student_chunk: Tensor, teacher_chunk: Tensor) -> Tensor:
            with torch.no_grad(), no_autocast:
                teacher_logits = teacher_head(teacher_chunk)[:, : self.vocab_size]
            student_logits = student_head(student_chunk)[:, : self.vocab_size]
            return map_rows(kl_divergence, student_logits, teacher_logits)

        # A token's logits are 100 times as large as its features, so they are computed in chunks.
        return map_chunks(compute_chunk, self.vocab_size, student_features, teacher_features).mean()
