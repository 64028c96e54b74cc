"""`--preset auto`: choose the tokenizer, model shape and batch size for the data and time limit."""

import io
import math
import statistics
import time
from contextlib import redirect_stderr, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch

from gpt import GPT
from gptconfig import GPTConfig
from langur_gpt.data.sft_dataset import contains_conversations
from langur_gpt.data.sources import Source
from langur_gpt.data.vocabulary import get_tokenizer, iterate_texts, subsample_texts
from langur_gpt.errors import UserError
from langur_gpt.hub import HubUnreachable
from langur_gpt.planning.device_defaults import get_device_defaults
from langur_gpt.runtime import memory
from langur_gpt.runtime.distributed import broadcast_object, get_world_size
from langur_gpt.runtime.engine import Engine
from tokenizer import Tokenizer
from training import TextDataset, train

# (d_model, num_layers). Each has about 1.6 times the parameters of the previous one.
SHAPES = [(64, 2), (128, 2), (128, 3), (128, 4), (192, 4), (192, 6), (256, 6), (320, 6), (384, 8)]
SHAPES += [(512, 8), (512, 12), (768, 10), (768, 16), (1024, 16), (1024, 24), (1280, 24)]
MAX_EPOCHS = 30  # more epochs do not lower the validation loss, so the run ends early
MAX_PARAMETERS_PER_TOKEN = 20  # of the corpus; a larger model would only overfit sooner
TIMED_STEPS = 6


def round_to_power_of_two(value: float, low: int, high: int) -> int:
    return min(max(2 ** round(math.log2(max(value, 1))), low), high)


def get_minimal_shape(overrides: dict[str, Any]) -> dict[str, Any]:
    """Return a minimal shape consistent with `overrides`, to validate them before reading data."""
    num_heads = overrides.get("num_heads", overrides.get("num_kv_heads", 1))
    shape = {"num_heads": num_heads, "d_model": 64 * num_heads, "num_layers": 2}
    return shape | {"max_seq_len": overrides.get("train_seq_len", 128)} | overrides


@dataclass(frozen=True)
class CorpusSample:
    """A sample of the corpus, and its size."""

    sample: list[str]
    character_count: int
    has_conversations: bool

    @classmethod
    def from_sources(cls, sources: list[Source]) -> "CorpusSample":
        texts = chain.from_iterable(iterate_texts(source, True) for source in sources)
        sample, character_count = subsample_texts(texts, 2**17)
        if not character_count:
            raise UserError(f"{sources[0].name} is empty. Add text, or try --data sample.")
        return cls(sample, character_count, any(map(contains_conversations, sources)))

    def estimate_bytes(self) -> float:
        text = "".join(self.sample)
        return self.character_count * len(text.encode()) / len(text)

    def estimate_tokens(self, tokenizer: Tokenizer) -> float:
        sample_tokens = sum(map(len, tokenizer.encode_many(self.sample)))
        return self.character_count * sample_tokens / sum(map(len, self.sample))


def choose_tokenizer(
    text: CorpusSample, sources: list[Source], flags: dict[str, Any]
) -> dict[str, Any]:
    """Choose a BPE whose rarest tokens still recur in the corpus, or GPT-2's if it is shorter."""
    if flags.get("tokenizer", "bpe") != "bpe":
        return {}
    byte_count = text.estimate_bytes()
    min_vocab_size = round_to_power_of_two(byte_count / 40, 512, 4096)
    vocab_size = round_to_power_of_two(byte_count / 500, min_vocab_size, 32768)
    bpe_flags = {"tokenizer": "bpe", "vocab_size": vocab_size}
    if flags.keys() & bpe_flags.keys():
        return bpe_flags
    bpe_tokens = text.estimate_tokens(get_tokenizer("bpe", sources, vocab_size))
    with suppress(HubUnreachable):
        if text.estimate_tokens(get_tokenizer("gpt2", [])) < 0.95 * bpe_tokens:
            return {"tokenizer": "gpt2"}
    return bpe_flags


def count_block_parameters(config: GPTConfig) -> int:
    """Count the non-embedding parameters."""
    return memory.count_parameters(replace(config, vocab_size=1))


def estimate_break_even_tokens(config: GPTConfig) -> float:
    """Return the token count above which this model beats a smaller one in equal time.

    That is 4 tokens per parameter for small models, rising towards Chinchilla's 20.
    """
    parameter_count = count_block_parameters(config)
    if parameter_count < 5e5:  # call overhead dominates, so a smaller model is hardly faster
        return parameter_count
    return 4 * parameter_count * (parameter_count / 4e5) ** 0.2


def measure_throughput(config: GPTConfig, device: torch.device, precision: str) -> float:
    """Measure the throughput of a few training steps on random tokens."""
    config = replace(config, max_steps=TIMED_STEPS, max_minutes=0, compile="off", parallel="ddp")
    tokens = np.random.default_rng(0).zipf(1.2, 64 * config.train_seq_len) % config.vocab_size
    model, times = GPT(replace(config, counted_start=False)), list[float]()
    with redirect_stderr(io.StringIO()):
        data, engine = TextDataset(tokens, config.train_seq_len), Engine(model, device, precision)
        train(model, data, None, engine, on_step=lambda *_: times.append(time.perf_counter()))
    step_seconds = statistics.median(end - start for start, end in pairwise(times))
    return broadcast_object(config.tokens_per_step / step_seconds)


@dataclass(frozen=True)
class ShapeSearch:
    """The search over `SHAPES`. `token_count` is the number of tokens that a run trains on."""

    text: CorpusSample
    tokenizer: Tokenizer
    overrides: dict[str, Any]
    device: torch.device
    precision: str
    teacher: GPTConfig | None = None

    @cached_property
    def corpus_tokens(self) -> float:
        return self.text.estimate_tokens(self.tokenizer)

    @property
    def is_character_level(self) -> bool:
        return bool(self.tokenizer.state["kind"] == "char")

    def choose_heads(self, d_model: int) -> tuple[int, int]:
        """Return `d_model`, rounded up to suit any given head count, and `num_heads`."""
        given_heads = self.overrides.get("num_heads", self.overrides.get("num_kv_heads"))
        if given_heads:
            d_model = math.ceil(d_model / (8 * given_heads)) * 8 * given_heads
        d_model = self.overrides.get("d_model", d_model)
        max_head_dim = 32 if self.is_character_level and d_model <= 128 else 64
        head_dim = next((dim for dim in (max_head_dim, 32, 16, 8) if d_model % dim == 0), d_model)
        num_heads = d_model // head_dim
        return d_model, given_heads if given_heads and num_heads % given_heads else num_heads

    def choose_max_seq_len(self, token_count: float) -> int:
        if self.text.has_conversations:
            seq_len = 1024
        else:  # a model benefits from a long context only after it has learned from a short one
            min_seq_len = 256 if self.is_character_level else 64
            seq_len = round_to_power_of_two(token_count ** (1 / 3) * 1.6, min_seq_len, 1024)
            seq_len = min(seq_len, round_to_power_of_two(self.corpus_tokens / 100, 8, 1024))
        if self.teacher:
            seq_len = min(seq_len, self.teacher.max_seq_len)
        seq_len = max(seq_len, self.overrides.get("train_seq_len", 0))
        return self.overrides.get("max_seq_len", seq_len)

    def get_settings(self, shape: tuple[int, int], token_count: float) -> dict[str, Any]:
        d_model, num_heads = self.choose_heads(shape[0])
        max_seq_len = self.choose_max_seq_len(token_count)
        # A long run gains little from more steps, and larger batches use the device better.
        min_tokens = get_device_defaults(self.device).min_tokens_per_step * get_world_size()
        target_tokens = (2048 if self.is_character_level else 1024) * (token_count / 4e6) ** 0.4
        step_tokens = round_to_power_of_two(target_tokens, min_tokens, 2**19)
        step_tokens = min(step_tokens, round_to_power_of_two(self.corpus_tokens / 16, 256, 2**19))
        sequence_count = step_tokens // self.overrides.get("train_seq_len", max_seq_len)
        min_sequence_count = 8 if self.text.has_conversations else 1
        sequence_count = max(sequence_count, min_sequence_count, get_world_size())
        settings = {
            "d_model": d_model,
            "num_layers": shape[1],
            "num_heads": num_heads,
            "max_seq_len": max_seq_len,
            "grad_accum_steps": 1,
            "batch_size": max(1, sequence_count // self.overrides.get("grad_accum_steps", 1)),
        }
        if self.overrides.get("recipe") != "plain" and d_model <= 512 and not self.teacher:
            # The output head should cost less than the blocks. Many epochs need a larger sample.
            factor = 24 if token_count > 3 * self.corpus_tokens else 12
            settings["sampled_tokens"] = max(factor * d_model, step_tokens // 2)
        return settings

    def create_config(self, shape: tuple[int, int], token_count: float) -> GPTConfig:
        settings = self.get_settings(shape, token_count) | self.overrides
        settings.pop("max_passes", None)  # it would shorten the timed run
        settings["vocab_size"] = self.tokenizer.vocab_size
        return GPTConfig(**settings)

    def is_feasible(self, config: GPTConfig) -> bool:
        with suppress(UserError):  # raised if the model does not fit in memory
            memory.choose_micro_batch(config, self.device, self.precision)
            return count_block_parameters(config) <= MAX_PARAMETERS_PER_TOKEN * self.corpus_tokens
        return False

    def choose_settings(self, seconds: float) -> tuple[dict[str, Any], float]:
        """Return the settings of the largest shape that `seconds` justify, and its throughput."""
        # The timed steps exclude the teacher.
        teacher_flops = memory.count_forward_flops(self.teacher, 256) if self.teacher else 0
        max_tokens = self.overrides.get("max_passes", math.inf) * self.corpus_tokens
        shape, token_count, timed_shapes = SHAPES[1], 3e6, set()
        # Time one shape, extrapolate to the others, and repeat with the best until it is stable.
        while shape not in timed_shapes:
            timed_config = self.create_config(shape, token_count)
            memory.choose_micro_batch(timed_config, self.device, self.precision)
            timed_throughput = measure_throughput(timed_config, self.device, self.precision)
            timed_flops = memory.count_sampled_flops(timed_config)
            timed_shapes.add(shape)
            candidates: list[tuple[tuple[int, int], float, float]] = []
            for candidate in SHAPES:
                config = self.create_config(candidate, token_count)
                flops = memory.count_sampled_flops(config) + teacher_flops
                throughput = timed_throughput * (timed_flops / flops) ** 0.85
                budget = min(seconds * throughput, max_tokens)
                if "max_steps" in self.overrides:
                    budget = min(budget, config.max_steps * config.tokens_per_step)
                is_justified = budget >= estimate_break_even_tokens(config)
                if not candidates or (is_justified and self.is_feasible(config)):
                    candidates.append((candidate, budget, throughput))
            shape, token_count, throughput = broadcast_object(candidates[-1])
            token_count = min(token_count, MAX_EPOCHS * self.corpus_tokens)
        settings = self.get_settings(shape, token_count)
        ends_early = throughput * seconds > 0.8 * MAX_EPOCHS * self.corpus_tokens
        if ends_early and not self.overrides.keys() & {"max_steps", "max_passes"}:
            settings["max_passes"] = MAX_EPOCHS
        # Validate only four times, because validation counts towards the time limit.
        steps = token_count / self.create_config(shape, token_count).tokens_per_step
        return settings | {"eval_every": max(10, round(steps * 0.27))}, throughput
