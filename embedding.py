"""The embedding: from token ids to vectors.

    x = E[id] * sqrt(d_model)

The embedding matrix `E` has one learned row for each token, and a lookup selects that row. The same
matrix is the model's output head (see gpt.py), where small entries keep the initial predictions
close to uniform. The factor sqrt(d_model) scales those small rows up, so that they are not
negligible compared with what the blocks add to them.

Shapes, here and in the other files: B sequences, T tokens, D = d_model, H heads, V = vocab_size.

>>> embedding = TokenEmbedding(GPTConfig(vocab_size=100, d_model=16, num_heads=2))
>>> x = embedding(torch.tensor([[5, 7, 5]]))
>>> x.shape, torch.equal(x[0, 0], embedding.weight[5] * 4)
(torch.Size([1, 3, 16]), True)
"""

import math

import torch
from torch import Tensor, nn

from gptconfig import GPTConfig
from initialization import init_embedding


class TokenEmbedding(nn.Embedding):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__(config.vocab_size, config.d_model)
        self.scale = math.sqrt(config.d_model) if config.scale_embeddings else 1.0

    def reset_parameters(self) -> None:
        init_embedding(self.weight)

    def forward(self, ids: Tensor) -> Tensor:
        return super().forward(ids) * self.scale  # self.weight[ids]: (B, T) -> (B, T, D)


class PositionEmbedding(nn.Module):
    """GPT-2's position embedding: a learned vector for each position, added to the token's.

    The default is RoPE (rope.py), which has no parameters and no fixed maximum length.
    """

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(config.max_seq_len, config.d_model))
        self.scale = math.sqrt(config.d_model) if config.scale_embeddings else 1.0
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init_embedding(self.weight)

    def forward(self, positions: Tensor) -> Tensor:
        # Scaled like the token embedding, so that neither dominates their sum.
        return torch.embedding(self.weight, positions) * self.scale  # (B, T) -> (B, T, D)
