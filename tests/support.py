"""Small models and synthetic text for the tests."""

import os
import random
import sys
from functools import cache
from pathlib import Path

import numpy as np
import torch

from gpt import GPT
from gptconfig import GPTConfig
from langur_gpt.checkpoint.serialization import load_checkpoint, save_checkpoint
from langur_gpt.runtime.engine import Engine
from langur_gpt.runtime.micro_batching import MicroBatcher
from tokenizer import BPETokenizer
from training import NextTokenLoss, accumulate_gradients

BOTTOM_LAYER = ["gpt", "transformer", "attention", "experts", "kv_cache", "rope", "embedding"]
BOTTOM_LAYER += ["norm", "initialization", "sampling", "tokenizer", "gptconfig", "options"]
USE_FAKE_GPU = bool(os.environ.get("FAKE_GPU"))
ROOT = Path(__file__).parent.parent
MAIN_COMMAND = [sys.executable, str(ROOT / "main.py")]
TINY_MODEL_FLAGS = "--d-model 32 --num-heads 2 --num-layers 2 --max-seq-len 16 --preset tiny"
TINY_TRAIN_ARGS = f"{TINY_MODEL_FLAGS} --tokenizer char --device cpu --precision fp32".split()
WORDS = ["the", "a", "cat", "dog", "sees", "likes", "runs", "home", "river", "quickly", "small"]
WORDS += ["old", "café", "12", "305", "it's", "猫", "🙂"]


def generate_prose(size, seed=0):
    rng, lines, length = random.Random(seed), [], 0
    while length < size:
        lines.append(" ".join(rng.choices(WORDS, k=rng.randint(3, 9))).capitalize() + ".\n")
        length += len(lines[-1])
    return "".join(lines)


def generate_edge_case_text(rng, size):
    parts = [*WORDS, " ", "  ", "\n", "\n\n", "\t", "'s", "'", ".", "，", "\xa0", "\u2028", "\x1c"]
    return "".join(rng.choices([*parts, "<|endoftext|>", "e\u0301", "_", "²"], k=size))


@cache
def get_small_bpe():
    return BPETokenizer.train([generate_prose(20_000)], 320)


def create_small_config(**overrides):
    defaults = dict(vocab_size=67, d_model=32, num_heads=4, num_layers=2, max_seq_len=48)
    return GPTConfig(**defaults | overrides)


def create_random_config(seed, **overrides):
    rng = random.Random(seed)
    num_heads = rng.choice([1, 2, 4, 6])
    options = dict(
        num_heads=num_heads,
        num_kv_heads=rng.choice([n for n in (1, 2, 3, 4) if num_heads % n == 0]),
        head_dim=rng.choice([4, 8]),
        d_model=rng.choice([12, 24]),
        num_layers=rng.randint(1, 3),
        max_seq_len=rng.randint(12, 40),
        norm=rng.choice(["rms", "layer"]),
        ffn=rng.choice(["swiglu", "gelu"]),
        positions=rng.choice(["rope", "learned"]),
        sliding_window=rng.choice([0, 0, 5]),
        num_experts=rng.choice([0, 0, 4]),
    )
    boolean_fields = ("bias", "qk_norm", "tie_embeddings", "scale_embeddings")
    return create_small_config(
        **options | {name: rng.random() < 0.5 for name in boolean_fields} | overrides
    )


@torch.no_grad()
def randomize_weights(model):
    """Randomize all parameters, including gains and biases, so that each affects the output."""
    for parameter in model.parameters():
        mean, std = (0, 0.2) if parameter.ndim > 1 else (0.6, 0.3)
        parameter.normal_(mean, std)
    return model.eval()


def create_random_model(config=None, **overrides):
    return randomize_weights(GPT(config or create_small_config(**overrides)))


def save_random_model(path, tokenizer=None, **overrides):
    tokenizer = tokenizer or get_small_bpe()
    model = create_random_model(**overrides | {"vocab_size": tokenizer.vocab_size})
    save_checkpoint(path, model.config, tokenizer, weights=model.state_dict(), info={})
    return model


def load_run_weights(run_directory):
    return load_checkpoint(Path(run_directory) / "checkpoints" / "model.pt")["weights"]


def compute_gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def compute_step_gradients(model, data):
    """Return the loss and the gradients of the trainer's first step, in fp32."""
    engine, optimizer = Engine(model, precision="fp32"), torch.optim.SGD(model.parameters())
    objective = NextTokenLoss(engine, data)
    objective.set_step(0, model.config.max_steps)
    batcher = MicroBatcher(engine, data, objective, optimizer, engine.should_compile(model.config))
    loss = accumulate_gradients(batcher, optimizer, torch.amp.GradScaler("cpu", enabled=False), 0)
    return loss, {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def generate_de_bruijn_tokens(seed, cycle_count=150):
    """Repeat a de Bruijn sequence over 4 tokens, in which two tokens determine the next.

    A unigram or bigram model has a loss of ln(4) = 1.39. With attention it can reach 0.
    """
    return np.roll([0, 0, 1, 0, 2, 0, 3, 1, 1, 2, 1, 3, 2, 2, 3, 3] * cycle_count, seed)


def compute_unigram_loss(text):
    """Return the cross-entropy of a character-level unigram model of `text`."""
    frequencies = np.unique(list(text), return_counts=True)[1] / len(text)
    return -(frequencies * np.log(frequencies)).sum()


def assert_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


class SimulatedCrashError(Exception):
    pass


def create_crash_callback(crash_step):
    """Return an `on_step` callback that raises `SimulatedCrashError` at `crash_step`."""

    def on_step(step, _):
        if step == crash_step:
            raise SimulatedCrashError

    return on_step
