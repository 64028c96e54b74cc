"""Weight initialization: random, so that channels learn different features, and small.

    weight ~ Normal(0, std^2),  where std = 0.6 / sqrt(d_model)

A linear layer sums d_model products, and the sum of n random terms grows like sqrt(n). A standard
deviation (std) near 1 / sqrt(d_model) therefore preserves the scale of a vector from layer to
layer. Each module calls these functions on its weights in `reset_parameters`.

>>> layer = nn.Linear(768, 768)
>>> init_linear(layer, GPTConfig())
>>> round(layer.weight.std().item(), 2), layer.bias.any().item()  # GPT-2's 0.02
(0.02, False)
"""

import math

from torch import Tensor, nn

from gptconfig import GPTConfig


def init_linear(layer: nn.Linear, config: GPTConfig, adds_to_stream: bool = False) -> None:
    std = 0.6 / math.sqrt(config.d_model)  # 0.6 gives about GPT-2's 0.02 at its d_model of 768
    # Two layers in each block add to the residual stream (see transformer.py). Dividing by
    # sqrt(2 * num_layers) would keep the scale of their sum constant. Dividing by 2 * num_layers
    # makes that sum smaller, so that the embedding dominates the stream at first.
    if adds_to_stream:
        std /= 2 * config.num_layers
    nn.init.normal_(layer.weight, std=std)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)


def init_embedding(weight: Tensor) -> None:
    """Give each row a norm of about 0.1.

    After the final norm's gain of 2 (gpt.py), logits are about 0.2: a nearly uniform prediction.
    """
    nn.init.normal_(weight, std=0.1 / math.sqrt(weight.shape[1]))
