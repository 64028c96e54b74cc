"""Decoding, the KV cache, sampling, reduced precision and the `generate` command."""

import io
import math
import random
import subprocess
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import (
    MAIN_COMMAND,
    assert_close,
    create_random_config,
    create_random_model,
    generate_edge_case_text,
    get_small_bpe,
    save_random_model,
)

from kv_cache import get_context_start
from langur_gpt.formats import load_model, model_builder
from langur_gpt.hardware import HARDWARE_CACHE, get_hardware
from langur_gpt.inference import cuda_graph
from langur_gpt.inference.engine import decode
from langur_gpt.inference.model_runner import ModelRunner
from langur_gpt.inference.sampling_params import SamplingParams
from langur_gpt.inference.text import Detokenizer, generate, stream
from langur_gpt.logging_utils import escape_control_characters
from langur_gpt.nn.compilation import is_compiler_available
from langur_gpt.nn.prepacked_linear import Int8Linear
from sampling import Sampling, sample_token
from tokenizer import CharTokenizer


def generate_completions(model, prompts, draft=None, stop_ids=(), **sampling_kwargs):
    """Return the token ids that `decode` generates after each prompt."""
    sequences = decode(model, prompts, SamplingParams(**sampling_kwargs), stop_ids, draft)
    tokens_by_index = {sequence.index: sequence.tokens for sequence in sequences}
    return [tokens_by_index[index][len(prompt) :] for index, prompt in enumerate(prompts)]


def generate_greedy_reference(model, prompt, max_new_tokens, stop_ids):
    tokens = list(prompt)
    for _ in range(max_new_tokens):
        window = tokens[get_context_start(len(tokens), model.config.max_seq_len) :]
        tokens.append(model(torch.tensor([window]))[0][0, -1].argmax().item())
        if tokens[-1] in stop_ids:
            break
    return tokens[len(prompt) :]


def assert_runner_matches_forward(runner, model, sequences, logit_counts):
    """Compare each sequence's last logits from `runner` with an uncached forward pass."""
    sequence_logits = runner.compute_logits(sequences, logit_counts)
    for tokens, logits, logit_count in zip(sequences, sequence_logits, logit_counts, strict=True):
        expected = model(torch.tensor([tokens]))[0][0, -logit_count:]
        assert_close(torch.from_numpy(logits), expected, 1e-4)


@pytest.mark.parametrize("seed", range(12))
def test_greedy_output_is_independent_of_caching_batching_and_speculation(seed):
    model, rng = create_random_model(create_random_config(seed)), random.Random(seed)
    prompts = [rng.choices(range(67), k=length) for length in (1, 9, 50, 4)]
    prompts.insert(3, prompts[2])
    stop_ids = {generate_greedy_reference(model, prompts[1], 5, set())[-1]}
    expected = [generate_greedy_reference(model, prompt, 45, stop_ids) for prompt in prompts]
    for decode_kwargs in (
        {"use_cache": False},
        {"speculate": 0},
        {"batch_size": 1},
        {"batch_size": 3},
        {"draft": create_random_model(create_random_config(seed + 99))},
        {"draft": model, "batch_size": 2},
    ):
        actual = generate_completions(
            model, prompts, stop_ids=stop_ids, max_new_tokens=45, temperature=0, **decode_kwargs
        )
        assert actual == expected, decode_kwargs


@pytest.mark.parametrize("seed", range(6))
def test_model_generate_matches_batched_decoding(seed):
    model = create_random_model(create_random_config(seed))
    prompt_length = 1 + 9 * seed
    ids = torch.randint(67, (3, prompt_length))
    sampling_kwargs = dict(
        max_new_tokens=50, temperature=0.7, top_p=0.9, repetition_penalty=1.2, seed=seed
    )
    completions = generate_completions(model, ids.tolist(), stop_ids=[3], **sampling_kwargs)
    max_length = max(map(len, completions))
    expected = [tokens + [3] * (max_length - len(tokens)) for tokens in completions]
    for use_cache in (True, False):
        output_ids = model.generate(ids, eot_id=3, use_cache=use_cache, **sampling_kwargs)
        assert output_ids[:, prompt_length:].tolist() == expected


@pytest.mark.parametrize(
    ("precision", "batch_size", "architecture"),
    [
        ("fp16", 1, {"num_kv_heads": 2}),
        ("int8", 1, {"bias": True, "positions": "learned", "norm": "layer"}),
        ("auto", 11, {"num_kv_heads": 2}),
    ],
)
def test_compiled_blocks_match_eager_logits_and_are_disabled_by_modifications(
    tmp_path, precision, batch_size, architecture
):
    save_random_model(tmp_path / "model.pt", **architecture)
    model = load_model(tmp_path / "model.pt", precision=precision)[0]
    if not (
        is_compiler_available(torch.device("cpu"))
        and get_hardware(torch.device("cpu")).has_fbgemm
        and model.blocks[0].ffn.down.get_compilable_kernel(batch_size)
    ):
        pytest.skip(f"needs a C++ compiler and a compilable kernel for {precision=}, {batch_size=}")

    def run_decode_steps(compile_mode):
        """Return the logits of 20 steps, and whether a compiled block ran."""
        runner = ModelRunner(model, batch_size + 1, 48)
        runner.forward.compile = compile_mode
        sequences = [[1] * (1 + index % 3) for index in range(batch_size)]
        logits = []
        for step in range(20):
            sequences = [[*tokens, step] for tokens in sequences]
            logits += runner.compute_logits(sequences, [1] * batch_size)
        return torch.from_numpy(np.concatenate(logits)), any(runner.forward.compiled_calls.values())

    compiled_logits, is_compiled = run_decode_steps("on")
    eager_logits, _ = run_decode_steps("off")
    tolerance = 0.02 if batch_size > 1 else 1e-5
    assert is_compiled
    assert (compiled_logits - eager_logits).norm() < tolerance * eager_logits.norm()
    with model.blocks[0].ffn.register_forward_hook(lambda *_: None):
        assert not run_decode_steps("on")[1]
    model.blocks[1].ffn_norm.eps = 1.0
    assert not run_decode_steps("on")[1]


def test_decoding_falls_back_to_eager_mode_without_compiler(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    save_random_model(tmp_path / "model.pt", d_model=16)
    model = load_model(tmp_path / "model.pt", precision="int8")[0]
    actual = generate_completions(model, [[1]], temperature=0, compile="on")
    assert actual == generate_completions(model, [[1]], temperature=0, compile="off")
    assert capsys.readouterr().err.count("uncompiled") == 1


def test_speculative_decoding_reduces_forward_passes_and_preserves_samples():
    model, prompts = create_random_model(max_seq_len=200), [[1, 2, 3]]
    forward_calls = []
    model.final_norm.register_forward_hook(lambda *_: forward_calls.append(1))
    sampling_kwargs = dict(max_new_tokens=120, temperature=0.4, top_k=2, seed=3)
    expected = generate_completions(model, prompts, speculate=0, **sampling_kwargs)
    assert len(forward_calls) == 120
    assert generate_completions(model, prompts, **sampling_kwargs) == expected
    assert len(forward_calls) < 230
    assert (
        generate_completions(model, prompts, draft=create_random_model(), **sampling_kwargs)
        == expected
    )


def test_cost_per_token_is_bounded_beyond_max_seq_len():
    model = create_random_model(max_seq_len=16)
    token_counts = []
    model.embedding.register_forward_hook(
        lambda module, inputs, output: token_counts.append(inputs[0].numel())
    )
    assert model.generate(torch.tensor([[1]]), 300).shape == (1, 301)
    assert sum(token_counts) < 2.1 * 300
    assert len(generate_completions(model, [[1]], max_new_tokens=300, speculate=0)[0]) == 300
    assert sum(token_counts) < 2.1 * 600


@pytest.mark.parametrize("seed", range(4))
def test_prefill_batches_prompts_of_similar_length(seed):
    model = create_random_model(create_random_config(seed, max_seq_len=48))
    prompts = [torch.randint(67, (length,)).tolist() for length in (9, 10, 11, 1, 40, 2, 7, 8, 8)]
    prompts[-1] = prompts[-2]
    runner = ModelRunner(model, len(prompts), 48)
    original_run_forward = runner.run_forward
    batches = []  # (first row, row count)

    def spy_on_run_forward(first_row, sequences, *args):
        batches.append((first_row, len(sequences)))
        return original_run_forward(first_row, sequences, *args)

    runner.run_forward = spy_on_run_forward
    assert_runner_matches_forward(runner, model, prompts, [1, 2, 1, 1, 1, 1, 3, 1, 1])
    assert batches == [(0, 3), (6, 2), (4, 1), (0, 9)]


@pytest.mark.parametrize("seed", range(4))
def test_kv_cache_grows_and_preserves_entries(seed, monkeypatch):
    monkeypatch.setattr("langur_gpt.inference.model_runner.INITIAL_CAPACITY", 4)
    model = create_random_model(create_random_config(seed, max_seq_len=48))
    runner = ModelRunner(model, 2, 48)
    sequences, capacities = [[1, 2], [4]], set()
    for step in range(45):
        sequences = [[*tokens, step] for tokens in sequences]
        assert_runner_matches_forward(runner, model, sequences, [1, 1])
        capacities.add(runner.cache.layers[0].kv_tensors[0].shape[2])
    assert capacities == {4, 8, 16, 32, 48}


@pytest.mark.parametrize("seed", range(4))
def test_static_shape_cuda_graph_step_matches_uncached_forward(seed, monkeypatch):
    monkeypatch.setattr(cuda_graph, "capture_graph", lambda step: step)
    monkeypatch.setattr(cuda_graph, "MIN_GRAPH_LENGTH", 4)
    model = create_random_model(create_random_config(seed, max_seq_len=64))
    runner = ModelRunner(model, 2, 64)
    runner.forward.graphs = cuda_graph.GraphedSteps(model)
    sequences = [[1, 2, 3], [4]]
    for step in range(40):
        sequences = [[*tokens, step] for tokens in sequences]
        assert_runner_matches_forward(runner, model, sequences, [1, 1])
    assert len(runner.forward.graphs.graphs) == 2


@pytest.mark.parametrize(
    "sampling_kwargs",
    [
        {},
        {"temperature": 0.6, "top_k": 7},
        {"top_p": 0.7},
        {"min_p": 0.1, "repetition_penalty": 1.7},
        {"temperature": 1.5, "top_k": 30, "top_p": 0.8, "min_p": 0.05},
    ],
)
def test_sampled_frequencies_match_transformers_distribution(sampling_kwargs):
    import transformers

    vocab_size, sample_count = 1500, 8000
    logits = 3 * torch.randn(1, vocab_size)
    context_ids = logits.topk(3).indices[:, 1:]
    sampling = Sampling(**sampling_kwargs)
    processors = [
        transformers.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty),
        transformers.TemperatureLogitsWarper(sampling.temperature),
        transformers.TopKLogitsWarper(sampling.top_k or vocab_size),
        transformers.TopPLogitsWarper(sampling.top_p or 1.0),
        transformers.MinPLogitsWarper(sampling.min_p),
    ]
    processed_logits = transformers.LogitsProcessorList(processors)(context_ids, logits.clone())
    expected_counts = processed_logits.softmax(-1)[0].double().numpy() * sample_count
    rng = np.random.default_rng(0)
    token_counts = Counter(
        sample_token(logits[0].numpy(), context_ids[0].tolist(), sampling, rng)
        for _ in range(sample_count)
    )
    observed_counts = np.array([token_counts[token_id] for token_id in range(vocab_size)])
    assert not observed_counts[expected_counts == 0].any()
    # Chi-square test, with all tokens whose expected count is below 5 pooled into one bin.
    is_frequent = expected_counts >= 5
    observed_bins, expected_bins = (
        [*counts[is_frequent], counts[~is_frequent].sum()]
        for counts in (observed_counts, expected_counts)
    )
    chi_square = sum(
        (observed - expected) ** 2 / expected
        for observed, expected in zip(observed_bins, expected_bins, strict=True)
        if expected
    )
    degrees_of_freedom = is_frequent.sum()
    assert chi_square < degrees_of_freedom + 4 * math.sqrt(2 * degrees_of_freedom)


def test_kv_cache_stays_consistent_after_exception_in_forward_pass():
    model, tokens = create_random_model(), list(range(40))
    runner = ModelRunner(model, 1, 48)
    hook_handle = model.blocks[1].register_forward_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        runner.compute_logits([tokens], [1])
    hook_handle.remove()
    assert_runner_matches_forward(runner, model, [tokens], [1])


def test_generate_handles_extreme_sampling_parameters():
    model, ids = create_random_model(), torch.tensor([[1, 2]])
    greedy_ids = model.generate(ids, 9, temperature=0)
    for sampling_kwargs in ({"top_p": 1e-9}, {"top_k": 1}, {"temperature": 1e-8}, {"min_p": 1.0}):
        assert model.generate(ids, 9, **sampling_kwargs).equal(greedy_ids)
    assert model.generate(ids, 9, top_k=10**6, seed=1).equal(model.generate(ids, 9, seed=1))
    assert model.generate(ids, 0).equal(ids)


def test_seeded_generate_is_reproducible_and_preserves_rng_state_and_training_mode():
    model, ids = create_random_model(dropout=0.5).train(), torch.tensor([[1], [1]])
    rng_state = torch.get_rng_state()
    output_ids = model.generate(ids, 20, seed=4)
    assert output_ids.equal(model.generate(ids, 20, seed=4))
    assert not output_ids[0].equal(output_ids[1])
    assert rng_state.equal(torch.get_rng_state())
    assert model.training


def test_logprobs_are_not_scaled_by_temperature():
    tokenizer = get_small_bpe()
    model = create_random_model(vocab_size=tokenizer.vocab_size)
    result = generate(
        model, tokenizer, "", max_new_tokens=9, temperature=0.5, logprobs=True, seed=0
    )[0]
    logprobs = model(torch.tensor([[tokenizer.eot_id, *result.ids]]))[0][0].log_softmax(-1)
    expected = [logprobs[position, token].item() for position, token in enumerate(result.ids)]
    assert result.logprobs == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("seed", range(20))
def test_incremental_detokenization_matches_text_before_stop_string(seed):
    tokenizer, rng = get_small_bpe(), random.Random(seed)
    text = generate_edge_case_text(rng, 30)
    if seed % 2:
        start = rng.randrange(len(text))
        stop_string = text[start : start + 5]
    else:
        stop_string = "it's not there"
    ids = tokenizer.encode(text)
    detokenizer = Detokenizer(tokenizer, tokenizer.encode("猫"), [stop_string])
    chunks = []
    for token_count, token in enumerate(ids, 1):
        if not detokenizer.stopped:
            chunks.append(detokenizer.add([token], last=token_count == len(ids)))
    assert "".join(chunks) == text.split(stop_string)[0]


def test_stop_string_ends_only_the_matching_sequence():
    tokenizer = CharTokenizer.train(["abcdefgh"])
    model = create_random_model(vocab_size=9)
    kwargs = dict(samples=6, max_new_tokens=30, seed=0, temperature=2.0)
    full_texts, truncated_texts = (
        [result.text for result in generate(model, tokenizer, "a", stop=stop, **kwargs)]
        for stop in ((), "c")
    )
    assert truncated_texts == [text.split("c")[0] for text in full_texts]
    assert truncated_texts != full_texts
    chunks = stream(model, tokenizer, "a", **kwargs)
    assert "".join(chunk.text for chunk in chunks if chunk.row == 2) == full_texts[2]


@pytest.mark.parametrize("row_count", [1, 3, 40])
def test_int8_linear_approximates_fp32_matmul(row_count):
    weight, inputs = torch.randn(150, 48), torch.randn(row_count, 48)
    expected = inputs @ weight.T
    assert (Int8Linear(weight)(inputs) - expected).norm() < 0.008 * expected.norm()


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("auto", 0.03), ("bf16", 0.03), ("fp16", 0.004), ("int8", 0.04)]
)
@pytest.mark.parametrize("platform", ["no bf16", "ARM", "bf16", "bf16, large model"])
@pytest.mark.parametrize(
    "architecture", [{"num_kv_heads": 2}, {"bias": True, "tie_embeddings": False, "norm": "layer"}]
)
def test_reduced_precision_logits_approximate_fp32(
    tmp_path, monkeypatch, precision, tolerance, platform, architecture
):
    hardware = get_hardware(torch.device("cpu"))
    if platform in ("no bf16", "ARM"):
        has_fbgemm = hardware.has_fbgemm and platform != "ARM"
        simulated_hardware = replace(hardware, native_bf16=False, has_fbgemm=has_fbgemm)
        monkeypatch.setitem(HARDWARE_CACHE, "cpu", simulated_hardware)
    elif not hardware.native_bf16:
        pytest.skip("needs a CPU with bf16 instructions")
    if "large" in platform:
        monkeypatch.setattr(model_builder, "MAX_PARAMETERS_FOR_TWO_LAYOUTS", 0)
    fp32_model = save_random_model(tmp_path / "model.pt", **architecture)
    runner = ModelRunner(load_model(tmp_path / "model.pt", precision=precision)[0], 1, 48)
    tokens = list(range(40))
    logits = [runner.compute_logits([tokens[:end]], [1])[0] for end in range(35, 41)]
    actual = torch.from_numpy(np.concatenate(logits))
    expected = fp32_model(torch.tensor([tokens]))[0][0, 34:]
    assert (actual - expected).norm() < tolerance * expected.norm()


def test_generate_command_reads_prompts_from_flags_file_and_stdin(cli, tmp_path, monkeypatch):
    save_random_model(tmp_path / "model.pt")
    args = ["generate", "model.pt", "--seed", 1, "--max-new-tokens", 8, "--samples", 2]
    args += ["--precision", "fp32"]  # in fp32, --draft does not change the rounding
    results = cli.json(*args, "--prompt", "a cat", "--prompt", "é")["results"]
    assert [result["prompt"] for result in results] == ["a cat", "a cat", "é", "é"]
    (tmp_path / "prompts.txt").write_text("a cat\r\n\r\né", encoding="utf-16")
    file_output = cli.json(*args, "--prompt-file", "prompts.txt", "--draft", "model.pt")
    assert file_output["results"] == results
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("a cat\né\n".encode())))
    expected = "\n---\n".join(result["prompt"] + result["text"] for result in results) + "\n"
    assert cli(*args, "--prompt-file", "-") == escape_control_characters(expected)


def test_generate_command_reports_unknown_character_and_escapes_control_characters(cli, tmp_path):
    save_random_model(tmp_path / "model.pt", CharTokenizer.train(["a\x1b\x07\x9b"]))
    assert "'é'" in cli.error("generate", "model.pt", "--prompt", "aé")
    output = cli(
        "generate", "model.pt", "--prompt", "a", "--seed", 0, "--samples", 9, "--temperature", 9
    )
    assert "\\x1b" in output
    assert not set(output) & set("\x1b\x07\x9b")


def test_generate_command_exits_silently_on_broken_pipe(tmp_path):
    save_random_model(tmp_path / "model.pt")
    command = [*MAIN_COMMAND, "generate", tmp_path / "model.pt", "--samples", "5000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.read(5)
        process.stdout.close()
        assert process.stderr.read() == b""
        assert process.wait() == 141  # 128 + SIGPIPE
