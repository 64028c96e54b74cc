"""Prompt traces, the logit lens and plots."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import (
    TINY_TRAIN_ARGS,
    assert_close,
    create_random_model,
    create_small_config,
    get_small_bpe,
    randomize_weights,
    save_random_model,
)
from test_formats import save_random_hf_model

from gpt import GPT
from langur_gpt.formats import load_model
from langur_gpt.inspection import draw_trace, trace


@pytest.mark.parametrize(
    ("family", "overrides"), [("mistral", {"sliding_window": 3}), ("qwen3", {}), ("gpt2", {})]
)
def test_trace_matches_transformers(tmp_path, family, overrides):
    hf_model = save_random_hf_model(tmp_path, family, **overrides)
    hf_model.set_attn_implementation("eager")
    traced = trace(*load_model(tmp_path), "The old cat sees a river")
    ids = torch.tensor([traced.ids])
    output = hf_model(ids, labels=ids, output_attentions=True)
    assert_close(traced.attention, torch.cat(output.attentions))
    assert sum(traced.surprise[1:]) / (len(traced.ids) - 1) == pytest.approx(
        output.loss.item(), abs=1e-4
    )
    assert traced.by_layer[-1][-1] == traced.next_tokens[0]
    assert traced.next_tokens[0][1] == pytest.approx(
        output.logits[0, -1].softmax(0).max().item(), abs=1e-5
    )


def attend_with_sdpa(q, k, v, mask=None):
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)


def attend_with_formula(q, k, v, mask=None):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = q @ k.mT / q.shape[-1] ** 0.5
    return (scores + torch.full_like(scores, -torch.inf).triu(1)).softmax(-1) @ v


def attend_with_folded_sdpa(q, k, v, mask=None):
    return F.scaled_dot_product_attention(q.reshape(*k.shape[:2], -1, q.shape[-1]), k, v).view_as(q)


def attend_with_folded_formula(q, k, v, mask=None):
    scores = q.reshape(*k.shape[:2], -1, q.shape[-1]) @ k.mT / q.shape[-1] ** 0.5
    return (scores.softmax(-1) @ v).view_as(q)


@pytest.mark.parametrize(
    ("attend", "prompt"),
    [
        (attend_with_sdpa, "The old cat sees"),
        (attend_with_formula, "The old cat sees"),
        (attend_with_sdpa, "a"),
        (attend_with_formula, "a"),
        (attend_with_folded_sdpa, "a"),
        (attend_with_folded_formula, "a"),
    ],
)
def test_trace_records_grouped_query_attention(tmp_path, monkeypatch, attend, prompt):
    hf_model = save_random_hf_model(tmp_path, "llama")
    hf_model.set_attn_implementation("eager")
    monkeypatch.setattr("attention.attend", attend)
    traced = trace(*load_model(tmp_path), prompt)
    assert (len(traced.ids) == 1) == (prompt == "a")
    output = hf_model(torch.tensor([traced.ids]), output_attentions=True)
    assert_close(traced.attention, torch.cat(output.attentions))


def test_draw_trace_accepts_a_single_token_prompt(tmp_path):
    model = create_random_model(vocab_size=get_small_bpe().vocab_size)
    traced = trace(model, get_small_bpe(), "a")
    assert traced.surprise == [None]
    assert [path.is_file() for path in draw_trace(traced, tmp_path)] == [True] * 5


class SoftCappedGPT(GPT):
    def logits(self, features):
        return 2 * torch.tanh(super().logits(features) / 2)


class NegatedFeaturesGPT(GPT):
    def features(self, *args, **kwargs):
        return -super().features(*args, **kwargs)


def build_model_with_output_hook(config):
    model = GPT(config)
    model.register_forward_hook(lambda _, __, output: (-output[0], None))
    return model


def build_model_with_shared_block(config):
    model = GPT(config)
    model.blocks[2] = model.blocks[0]
    return model


@pytest.mark.parametrize(
    ("build", "expected_forward_count"),
    [
        (GPT, 1),
        (SoftCappedGPT, 1),
        (build_model_with_shared_block, 1),
        (NegatedFeaturesGPT, 3),
        (build_model_with_output_hook, 3),
    ],
)
def test_logit_lens_matches_the_truncated_model(build, expected_forward_count):
    tokenizer, calls = get_small_bpe(), []
    config = create_small_config(vocab_size=tokenizer.vocab_size, num_layers=3)
    model = randomize_weights(build(config))
    with model.embedding.register_forward_hook(lambda *_: calls.append(1)):
        traced = trace(model, tokenizer, "The old cat sees")
    assert len(calls) == expected_forward_count and len(traced.by_layer) == 3
    for predictions in reversed(traced.by_layer):
        probs, ids = model(torch.tensor([traced.ids]))[0][0].softmax(-1).max(-1)
        assert [token for token, _ in predictions] == [tokenizer.decode([i]) for i in ids.tolist()]
        assert [p for _, p in predictions] == pytest.approx(probs.tolist(), abs=1e-5)
        del model.blocks[-1]


@pytest.mark.filterwarnings("error:Glyph")
def test_inspect_plots_arbitrary_text_and_rejects_a_long_prompt(cli, tmp_path):
    model = save_random_model(tmp_path / "m.pt")
    result = cli.json("inspect", "m.pt", "--prompt", "$\\frac{$ 狂人\n🙂\x1b")
    assert result["parameters"] == sum(p.numel() for p in model.parameters())
    assert [Path(p).read_bytes()[:4] for p in result["pictures"]] == [b"\x89PNG"] * 5
    assert "Shorten" in cli.error("inspect", "m.pt", "--prompt", "a " * 99)


def test_plot_accepts_run_directories_and_metrics_files(cli, book):
    for name in ("a$_{$", "b"):
        cli(*TINY_TRAIN_ARGS, "--data", book, "--max-steps", 2, "--out", name)
    cli("plot", "a$_{$", "b/metrics.jsonl", "--out", "both.svg")
    assert "a$_{$" in Path("both.svg").read_text(encoding="utf-8")
    assert "no metrics" in cli.error("plot", "c")
