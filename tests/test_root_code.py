"""The root files' functions are what runs, and every config field takes effect."""

import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from support import ROOT, assert_close, create_small_config, get_small_bpe

from gpt import GPT
from langur_gpt.inference.perplexity import evaluate
from langur_gpt.inference.text import generate
from langur_gpt.runtime.engine import Engine
from training import TextDataset, train

DATA = TextDataset(np.random.default_rng(0).zipf(1.3, 961) % 67, 12)  # 80 windows
FORWARD_PASS = {
    *("GPT.features", "TokenEmbedding.forward", "RotaryEmbedding.forward", "rotate"),
    *("TransformerBlock.forward", "RMSNorm.forward", "SwiGLU.forward", "GPT.logits"),
    *("CausalSelfAttention.forward", "CausalSelfAttention.project", "attend"),
}
TRAINING_STEP = FORWARD_PASS | {
    *("accumulate_gradients", "TextDataset.__getitem__", "CosineWarmupScheduler.step"),
    *("GPT.loss", "GPT.forward", "GPT.compute_head_loss", "cross_entropy"),
}


@contextmanager
def record_root_calls():
    """Yield the set of root functions that are called, by qualified name, without patching any."""
    names = set()

    def record_call(frame, event, _):
        if event == "call" and Path(frame.f_code.co_filename).parent == ROOT:
            names.add(frame.f_code.co_qualname)

    sys.setprofile(record_call)
    try:
        yield names
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize(
    ("changes", "precision"),
    [({}, "fp32"), ({"recipe": "plain"}, "bf16"), ({"activation_checkpointing": True}, "fp32")],
)
def test_every_training_step_calls_the_root_functions(changes, precision):
    model = GPT(create_small_config(vocab_size=8000, max_steps=3, batch_size=1, **changes))
    calls_by_step = []
    with record_root_calls() as names:

        def on_step(*_):
            calls_by_step.append(set(names))
            names.clear()

        summary = train(model, DATA, engine=Engine(model, precision=precision), on_step=on_step)
    assert summary["train_loss_is_estimate"] == (model.config.recipe == "fast")
    # The calls before the first step include the property tests.
    assert [TRAINING_STEP - calls for calls in calls_by_step[1:]] == [set(), set()]


def test_scoring_and_generation_call_the_root_functions(book):
    tokenizer = get_small_bpe()
    model = GPT(create_small_config(vocab_size=tokenizer.vocab_size))
    args_by_objective = [
        (lambda: evaluate(model, tokenizer, book), FORWARD_PASS),
        (
            lambda: generate(model, tokenizer, "a cat", max_new_tokens=3, top_k=5),
            FORWARD_PASS | {"LayerCache.extend", "sample_token", "top_k"},
        ),
    ]
    for run_job, expected in args_by_objective:
        run_job()  # runs the property tests
        with record_root_calls() as names:
            run_job()
        assert not expected - names


def test_the_config_seed_determines_the_weights_and_spares_the_global_generator():
    first, state = GPT(create_small_config(seed=1)), torch.get_rng_state()
    other = GPT(create_small_config(seed=2))
    assert state.equal(torch.get_rng_state())
    torch.manual_seed(99)
    assert_close(GPT(create_small_config(seed=1)).state_dict(), first.state_dict(), 0)
    assert not other.embedding.weight.equal(first.embedding.weight)


@pytest.mark.parametrize(("max_steps", "expected"), [(50_000, 15), (4, 4)])
def test_train_stops_at_max_passes_and_fits_the_schedule_to_it(max_steps, expected):
    config = create_small_config(max_steps=max_steps, max_passes=1.5, batch_size=1)
    rates = [row["learning_rate"] for row in train(GPT(config), DATA)["history"]]
    assert len(rates) == expected and rates[-1] < 0.3 * config.learning_rate


def test_train_applies_counted_start():
    def train_embedding(counted_start):
        model = GPT(create_small_config(max_steps=1, counted_start=counted_start))
        train(model, DATA)
        return model.embedding.weight.norm(dim=1).median()

    assert train_embedding(False) < 0.5 < 1.5 < train_embedding(True)
