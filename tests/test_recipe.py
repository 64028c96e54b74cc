"""Multi-epoch regularization, PMI initialization, sparse updates and `--preset auto`."""

import random
import re
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from support import (
    TINY_TRAIN_ARGS,
    assert_close,
    create_small_config,
    generate_edge_case_text,
    generate_prose,
    get_small_bpe,
    load_run_weights,
)
from test_resume import run_until_interrupted

from gpt import GPT
from gptconfig import GPTConfig
from langur_gpt.checkpoint.serialization import load_checkpoint
from langur_gpt.data.learned_bpe import TiktokenBPE, is_plain_learned_bpe
from langur_gpt.data.vocabulary import subsample_texts
from langur_gpt.nn.pmi_init import compute_pmi_vectors, init_embedding_from_pmi
from langur_gpt.optim import muon
from langur_gpt.optim.rowwise_rmsprop import update_rows
from langur_gpt.planning import auto_preset
from langur_gpt.planning.hyperparameters import derive_regularization
from langur_gpt.runtime.memory import count_sampled_flops
from langur_gpt.runtime.metrics import read_metrics
from tokenizer import BPETokenizer
from training import TextDataset, add_token_noise, create_optimizer, train

AUTO_PRESET_FLAGS = shlex.split("--preset auto --device cpu --precision fp32 --tokenizer bpe")


def load_run_config(run_directory):
    return load_checkpoint(Path(run_directory) / "checkpoints" / "model.pt")["config"]


def test_regularization_increases_with_epoch_count():
    config = GPTConfig.from_preset("tiny")
    by_epochs = {epochs: derive_regularization(config, 4000, epochs) for epochs in (1, 4, 16)}
    assert by_epochs[1]["dropout"] == by_epochs[1]["token_noise"] == by_epochs[1]["average"] == 0
    for field in ("dropout", "token_noise", "weight_decay", "min_lr_ratio"):
        assert by_epochs[1][field] < by_epochs[4][field] < by_epochs[16][field]
    assert derive_regularization(config, 20, 16)["dropout"] < 0.01
    assert derive_regularization(replace(config, recipe="plain"), 4000, 16) == {"dropout": 0.2}


def test_token_noise_replaces_requested_fraction_with_tokens_from_batch():
    ids = torch.arange(20_000).view(10, -1)
    noisy_ids = add_token_noise(ids, 0.2)
    assert 0.19 < (noisy_ids != ids).float().mean() < 0.21
    assert torch.isin(noisy_ids, ids).all()


def test_final_weights_equal_moving_average():
    model = GPT(create_small_config(max_steps=12, average=0.5))
    dataset = TextDataset(torch.randint(67, (900,)), 16)
    weight_history = []

    def record_weight(step, loss):
        weight_history.append(model.final_norm.weight.detach().clone())

    train(model, dataset, on_step=record_weight)
    expected = weight_history[0]
    for step, weight in enumerate(weight_history, 1):
        expected = expected + (weight - expected) / max(1, step / 2)
    assert_close(model.final_norm.weight.detach(), expected)
    assert not torch.allclose(expected, weight_history[-1], atol=1e-3)


def test_run_with_all_recipe_options_resumes_exactly(cli, book):
    args = [
        *TINY_TRAIN_ARGS,
        "--data",
        book,
        "--tokenizer",
        "bpe",
        "--vocab-size",
        300,
        "--max-steps",
        12,
    ]
    args += shlex.split("--average 0.5 --token-noise 0.1 --sampled-tokens 40 --exact-end 0.25")
    args += shlex.split("--counted-start --weight-decay 0.5 --eval-every 3")
    cli(*args, "--out", "uninterrupted")
    run_until_interrupted(cli, args, 7)
    cli(*args)
    assert "Resuming from step 7" in cli.err
    assert_close(load_run_weights("."), load_run_weights("uninterrupted"), 0)
    is_estimate = [row["train_loss_is_estimate"] for row in read_metrics(Path("metrics.jsonl"))]
    assert is_estimate == [True] * 9 + [False] * 3


def test_weight_averaging_can_be_enabled_and_disabled_on_resume(cli, book):
    cli(*TINY_TRAIN_ARGS, "--data", book, "--max-steps", 2)
    for max_steps, average_fraction in ((4, 0.5), (6, 0)):
        result = cli.json("--resume", "--max-steps", max_steps, "--average", average_fraction)
        assert result["best_step"] == max_steps


def test_sparse_embedding_update_matches_dense_update(monkeypatch):
    is_sparse_by_step = []

    def spy_on_update_rows(embedding, *args):
        is_sparse_by_step.append(embedding.grad.is_sparse)
        update_rows(embedding, *args)

    monkeypatch.setattr(muon, "update_rows", spy_on_update_rows)
    config = create_small_config(vocab_size=500, max_seq_len=8, batch_size=2, grad_accum_steps=1)
    config = replace(config, sampled_tokens=50, max_steps=20, weight_decay=0.5, grad_clip=0.3)
    dataset = TextDataset(torch.randint(500, (900,)), 8)
    state_dicts = []
    for force_dense in (False, True):
        torch.manual_seed(0)
        model = GPT(config)
        optimizer = create_optimizer(model, config)
        if force_dense:
            optimizer.accepts_sparse_gradient = lambda _: False
        train(model, dataset, optimizer=optimizer)
        state_dicts.append(model.state_dict())
    assert is_sparse_by_step == [True] * 20 + [False] * 20
    assert_close(state_dicts[0], state_dicts[1], 1e-3)


def test_pmi_vectors_are_similar_for_tokens_with_same_context():
    # The text cycles through 3 classes of 10 tokens. Token 30 never occurs.
    rng = np.random.default_rng(0)
    tokens = (np.arange(30_000) % 3 * 10 + rng.integers(10, size=30_000)).astype(np.uint16)
    vectors = compute_pmi_vectors(tokens, 31, 8)
    similarities = vectors[:30] @ vectors[:30].T
    token_classes = torch.arange(30) // 10
    is_same_class = token_classes == token_classes[:, None]
    assert similarities[is_same_class].min() > 0.5
    assert similarities[~is_same_class].max() < 0.1
    assert not vectors[30].any()


def test_pmi_init_predicts_uniformly_and_preserves_custom_weights(capsys):
    tokens = np.random.default_rng(0).zipf(1.3, 9000) % 67
    model = GPT(create_small_config())
    init_embedding_from_pmi(model, tokens)
    ids = torch.from_numpy(tokens[:41])[None]
    assert abs(model.loss(ids[:, :-1], ids[:, 1:]) - np.log(67)) < 0.15
    torch.nn.init.constant_(model.embedding.weight, 0.5)
    init_embedding_from_pmi(model, tokens)
    assert (model.embedding.weight == 0.5).all()
    assert "counted_start" in capsys.readouterr().err


@pytest.mark.parametrize("seed", range(3))
def test_tiktoken_encoding_matches_trained_bpe_tokenizer(seed):
    rng = random.Random(seed)
    tokenizer = BPETokenizer.train([generate_edge_case_text(rng, 3000), "aaaa abab aaa" * 9], 450)
    text = generate_edge_case_text(rng, 2000) + " aaaaaaa ababab ünseen"
    assert is_plain_learned_bpe(tokenizer)
    assert TiktokenBPE(tokenizer).encode(text) == tokenizer.encode(text)


def test_subsample_texts_covers_entire_corpus():
    texts, character_count = subsample_texts([letter * 100_000 for letter in "abcd"], 120_000)
    sample = "".join(texts)
    assert character_count == 400_000
    assert 110_000 < len(sample) <= 120_000
    assert set(sample) == set("abcd")


def plan_auto_preset(monkeypatch, character_count, flops_per_second, seconds, **overrides):
    """Return the config fields that `--preset auto` selects on a device of this speed."""

    def estimate_throughput(config, *args):
        return flops_per_second / count_sampled_flops(config)

    monkeypatch.setattr(auto_preset, "measure_throughput", estimate_throughput)
    corpus = auto_preset.CorpusSample([generate_prose(2000)], character_count, False)
    search = auto_preset.ShapeSearch(
        corpus, get_small_bpe(), overrides, torch.device("cpu"), "fp32"
    )
    return search.choose_settings(seconds)[0]


def test_auto_preset_scales_with_time_throughput_and_corpus_size(monkeypatch):
    def count_parameters(character_count, flops_per_second, seconds):
        fields = plan_auto_preset(monkeypatch, character_count, flops_per_second, seconds)
        return auto_preset.count_block_parameters(GPTConfig(**fields))

    assert count_parameters(10**9, 1e11, 60) < count_parameters(10**9, 1e11, 1200)
    assert count_parameters(10**9, 1e11, 1200) < count_parameters(10**9, 1e13, 1200)
    assert count_parameters(10**5, 1e13, 1200) < count_parameters(10**7, 1e13, 1200)
    assert plan_auto_preset(monkeypatch, 10**5, 1e13, 1200)["max_passes"] == auto_preset.MAX_EPOCHS


@pytest.mark.parametrize(
    "overrides",
    [
        {"d_model": 100},
        {"num_heads": 3},
        {"num_kv_heads": 4},
        {"train_seq_len": 2000},
        {"head_dim": 10},
    ],
)
def test_auto_preset_is_compatible_with_user_overrides(monkeypatch, overrides):
    GPTConfig(**auto_preset.get_minimal_shape(overrides))
    config = GPTConfig(**plan_auto_preset(monkeypatch, 10**7, 1e11, 300, **overrides) | overrides)
    assert config.tokens_per_step >= 1000


def test_auto_preset_respects_max_minutes_and_prints_reproducible_flags(cli, book):
    result = cli.json(*AUTO_PRESET_FLAGS, "--data", book, "--max-minutes", 0.03, "--num-layers", 1)
    printed_flags = shlex.split(re.search("Chosen:(.*)", cli.err)[1])
    original_config = load_run_config(".")
    assert result["seconds"] < 10
    assert original_config["num_layers"] == 1
    cli(*printed_flags, "--data", book, "--device", "cpu", "--out", "reproduced")
    reproduced_config = load_run_config("reproduced")
    assert reproduced_config == original_config | {"micro_batch": reproduced_config["micro_batch"]}


def test_auto_preset_resumes_without_measuring_throughput(cli, book, monkeypatch):
    args = [*AUTO_PRESET_FLAGS, "--data", book, "--max-minutes", 1, "--max-steps", 8]
    run_until_interrupted(cli, args, 7)  # after the steps of the throughput measurement
    original_config = load_run_config(".")
    monkeypatch.setattr(auto_preset, "measure_throughput", None)
    cli(*args)
    assert "Resuming from step 7" in cli.err
    assert load_run_config(".") == original_config
    assert cli.json("--resume", "--max-steps", 12)["steps"] == 12


def test_auto_preset_selects_bpe_and_is_recommended_for_chinese_text(cli, gpt2_tokenizer):
    words = [chr(0x4E00 + i) + chr(0x5E00 + i) + "，" for i in range(200)]
    Path("zh.txt").write_text("".join(random.Random(0).choices(words, k=9000)), encoding="utf-8")
    cli("--data", "zh.txt", "--preset", "auto", "--max-steps", 2)
    assert "--tokenizer bpe" in cli.err
    cli("--data", "zh.txt", "--d-model", 16, "--num-layers", 1, "--max-steps", 1)
    assert "--preset auto" in cli.err
