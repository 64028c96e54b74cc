"""Properties of a model that cached, batched decoding depends on: see nn/properties.py."""

from typing import Any

import torch
from torch import Tensor, nn

import sampling
from gpt import GPT, accepts_cache, create_generators
from gptconfig import GPTConfig
from kv_cache import KVCache
from langur_gpt.nn.properties import (
    FP32_TOLERANCE,
    REDUCED_VOCAB_SIZE,
    are_close,
    get_probe_ids,
    model_property,
)


def is_cache_exact(model: GPT, tolerance: float = FP32_TOLERANCE) -> bool:
    """False if tokens interact anywhere but in the keys and values, as in a convolution."""
    if not accepts_cache(model):
        return False
    ids = get_probe_ids(model)
    length = ids.shape[1]
    cache = KVCache(len(model.blocks), 1, length)
    chunks = ids.tensor_split(sorted([1, length // 2, length - 1]), dim=1)
    logits = [model(chunk, cache=cache)[0] for chunk in chunks if chunk.numel()]
    return are_close(torch.cat(logits, dim=1), model(ids)[0], tolerance)


supports_kv_cache = model_property(is_cache_exact)


@model_property
def supports_batching(model: GPT) -> bool:
    """False if the code takes a position from a tensor's shape, which fits only the longest row."""
    if not accepts_cache(model):
        return False
    ids = get_probe_ids(model, rows=2)
    lengths = [ids.shape[1] - 1, ids.shape[1] // 2]
    cache = KVCache(len(model.blocks), 2, ids.shape[1])
    expected = torch.stack([model(ids[row : row + 1])[0][0, n] for row, n in enumerate(lengths)])
    model(ids[:, :-1], cache=cache)
    cache.seek(lengths)
    return are_close(model(ids[[0, 1], lengths][:, None], cache=cache)[0][:, 0], expected)


def is_cache_lossless() -> bool:
    """A modified cache, such as a quantized one, is meant to change the logits."""
    k, v = torch.randn(2, 1, 2, 1024, 8)
    cache = KVCache(1, 1, 1024)
    cache.advance(1024, k.device)
    cached_k, cached_v = cache.layers[0].extend(k, v)
    return cached_k.equal(k) and cached_v.equal(v) and cache.layers[0].kv_tensors[0].equal(k)


class RepeatingModel(nn.Module):
    """A stub whose likeliest next token is the current one, so greedy decoding repeats each prompt."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config, self.blocks = config, nn.ModuleList()
        self.bigram_logits = torch.rand(REDUCED_VOCAB_SIZE, REDUCED_VOCAB_SIZE).fill_diagonal_(1.01)

    def forward(self, ids: Tensor) -> tuple[Tensor, None]:
        return self.bigram_logits[ids[:, -1:]], None


@model_property
def has_default_generate(model: GPT) -> bool:
    """Whether `model.generate` only samples, with no banned token or repetition rule of its own."""
    if getattr(model.generate, "__func__", None) is not GPT.generate:  # overridden
        return False
    stub: Any = RepeatingModel(model.config)
    for temperature, row_count in ((0, REDUCED_VOCAB_SIZE), (1, 2)):
        prompts, params = torch.arange(row_count)[:, None], sampling.Sampling(temperature)
        expected = prompts.tolist()
        for tokens, rng in zip(expected, create_generators(0, row_count), strict=True):
            for _ in range(6):
                logits = stub.bigram_logits[tokens[-1]].numpy()
                tokens.append(sampling.sample_token(logits, tokens, params, rng))
        if GPT.generate(stub, prompts, 6, temperature, seed=0).tolist() != expected:
            return False
    return is_cache_lossless()
