"""Subclasses, hooks and patches take effect in training, evaluation, generation and export."""

import copy
import importlib
import math
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import (
    SimulatedCrashError,
    assert_close,
    compute_gradients,
    compute_step_gradients,
    create_crash_callback,
    create_random_config,
    create_small_config,
    generate_prose,
    get_small_bpe,
    load_run_weights,
    randomize_weights,
)
from torch import nn

import attention
import gpt
import sampling
from gpt import GPT
from langur_gpt.data.collator import get_step_indices
from langur_gpt.data.sft_dataset import ConversationDataset, Example
from langur_gpt.data.sources import Source
from langur_gpt.data.store import load_tokens
from langur_gpt.errors import UserError
from langur_gpt.formats import export_model, load_model, save_model
from langur_gpt.hardware import Hardware
from langur_gpt.inference.chat import Chat
from langur_gpt.inference.model_runner import ModelRunner
from langur_gpt.inference.perplexity import evaluate
from langur_gpt.inference.text import generate, stream
from langur_gpt.inspection import trace
from langur_gpt.nn.fused_attention import fused_attention
from langur_gpt.nn.modifications import is_unmodified
from langur_gpt.runtime.engine import Engine
from langur_gpt.runtime.folder import RunFolder
from langur_gpt.runtime.run import Run
from tokenizer import BPETokenizer
from training import TextDataset, train
from transformer import SwiGLU


class SoftCapped(GPT):
    def logits(self, features):
        return 2 * torch.tanh(super().logits(features) / 2)


class CustomForward(GPT):
    def forward(self, ids, targets=None):  # has no `cache` parameter
        logits = super().forward(ids)[0] + 3 * F.one_hot(ids[:, :1], self.config.vocab_size)
        return logits, None if targets is None else gpt.cross_entropy(logits, targets)


class SquaredRelu(SwiGLU):
    def forward(self, x):
        gate, up = F.linear(x, self.gate_up.weight).chunk(2, dim=-1)
        return self.down(gate.relu().square() * up)


class Gated(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.gate = inner, nn.Parameter(torch.tensor(0.7))
        self.channel_scale = nn.Parameter(torch.ones(1, 1, 32))
        self.register_buffer("call_count", torch.zeros(()))

    def forward(self, x):
        self.call_count += self.training
        return self.inner(x) * self.gate * self.channel_scale


class TokenShift(Gated):
    def forward(self, x):  # mixes positions outside attention, so a KV cache is inexact
        return super().forward(x + F.pad(x, (0, 0, 1, -1)))


class Alibi(attention.CausalSelfAttention):
    def forward(self, x, rotation=None, mask=None, cache=None):
        q, k, v = self.project(x, None)
        k, v = cache.extend(k, v) if cache else (k, v)
        positions = torch.arange(k.shape[2])
        distance = positions[-q.shape[2] :, None] - positions
        bias = (-0.5 * distance).masked_fill(distance < 0, -math.inf)
        return self.out(F.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2).flatten(2))


def create_layer_replacing_builder(attribute, create_layer):
    def build(config):
        model = GPT(config)
        for block in model.blocks:
            setattr(block, attribute, create_layer(getattr(block, attribute), config))
        return model

    return build


def create_hook_adding_builder(module_name, hook):
    def build(config):
        model = GPT(config)
        model.get_submodule(module_name).register_forward_hook(hook)
        return model

    return build


MODEL_BUILDERS = {
    "soft-cap": SoftCapped,
    "forward": CustomForward,
    "activation": create_layer_replacing_builder("ffn", lambda _, config: SquaredRelu(config)),
    "gate and buffer": create_layer_replacing_builder("ffn", lambda ffn, _: Gated(ffn)),
    "token shift": create_layer_replacing_builder("ffn", lambda ffn, _: TokenShift(ffn)),
    "alibi": create_layer_replacing_builder("attention", lambda _, config: Alibi(config)),
    "no norm": create_layer_replacing_builder("ffn_norm", lambda *_: nn.Identity()),
    "hook on attention": create_hook_adding_builder("blocks.0.attention", lambda _, __, y: 0 * y),
    "hook on a projection": create_hook_adding_builder("blocks.1.ffn.down", lambda _, __, y: -y),
    "hook that mixes tokens": create_hook_adding_builder(
        "blocks.0", lambda _, __, y: y + F.pad(y, (0, 0, 1, -1))
    ),
    "hook on the model": create_hook_adding_builder(
        "", lambda _, __, y: (-y[0], None if y[1] is None else 2 * y[1])
    ),
}
GAIN = 2.0
TOKENS = get_small_bpe().encode(generate_prose(1500))
DATA = TextDataset(TOKENS, 24)


def create_config(**overrides):
    defaults = dict(
        max_steps=6, batch_size=3, grad_accum_steps=1, train_seq_len=24, sampled_tokens=0
    )
    return create_small_config(
        vocab_size=get_small_bpe().vocab_size, max_seq_len=80, **defaults | overrides
    )


@torch.no_grad()
def decode_greedily(model, prompt, max_new_tokens=12):
    token_ids = list(prompt)
    for _ in range(max_new_tokens):
        token_ids.append(model(torch.tensor([token_ids]))[0][0, -1].argmax().item())
    new_ids = [*token_ids[len(prompt) :], get_small_bpe().eot_id]
    return new_ids[: new_ids.index(get_small_bpe().eot_id)]


@torch.no_grad()
def compute_mean_loss(model, ids, seq_len):
    windows = [torch.tensor([ids[i : i + seq_len + 1]]) for i in range(0, len(ids) - 1, seq_len)]
    window_losses = (
        F.cross_entropy(model(w[:, :-1])[0][0], w[0, 1:], reduction="sum") for w in windows
    )
    return sum(window_losses).item() / (len(ids) - 1)


@pytest.mark.parametrize("name", MODEL_BUILDERS)
def test_training_uses_modified_model(name):
    model = randomize_weights(MODEL_BUILDERS[name](create_config())).train()
    pairs = [DATA[index] for _, index in get_step_indices(0, 3, len(DATA), 0)]
    expected = compute_gradients(model, model.loss(*map(torch.stack, zip(*pairs, strict=True))))
    assert_close(compute_step_gradients(model, DATA)[1], expected, 1e-4)
    initial_parameters = copy.deepcopy(dict(model.named_parameters()))
    result = train(model, DATA, DATA, Engine(model, precision="fp32"))
    assert not any(
        p.equal(initial_parameters[name])
        for name, p in model.named_parameters()
        if expected[name].any()
    )
    assert result["val_loss"] == pytest.approx(
        compute_mean_loss(model.eval(), TOKENS, 24), abs=1e-4
    )


@pytest.mark.parametrize("name", MODEL_BUILDERS)
def test_batched_examples_are_independent_in_modified_model(name):
    model = randomize_weights(MODEL_BUILDERS[name](create_config())).train()
    examples = [
        Example(np.array(TOKENS[i : 2 * i]), np.array(TOKENS[i + 1 : 2 * i + 1])) for i in (5, 8, 9)
    ]
    pairs = [[torch.tensor(part)[None] for part in example] for example in examples]
    expected = sum(model.loss(*pair) * pair[0].numel() / 22 for pair in pairs)
    assert_close(
        compute_step_gradients(model, ConversationDataset(examples, 24))[0], expected.detach(), 1e-4
    )


@pytest.mark.parametrize("name", MODEL_BUILDERS)
def test_modified_model_resumes_exactly(name, tmp_path, capsys):
    def run_training(directory_name, failing_step=None):
        torch.manual_seed(0)
        model = MODEL_BUILDERS[name](create_config(checkpoint_every=2, dropout=0.1))
        train(
            model,
            DATA,
            run=Run(RunFolder(tmp_path / directory_name), get_small_bpe()),
            on_step=create_crash_callback(failing_step),
        )
        return model.state_dict()

    with pytest.raises(SimulatedCrashError):
        run_training("interrupted", failing_step=5)
    assert_close(run_training("interrupted"), run_training("uninterrupted"), 0)
    assert "Resuming from step 4" in capsys.readouterr().err


@pytest.mark.parametrize("name", MODEL_BUILDERS)
def test_inference_uses_modified_model_and_export_rejects_it(name, tmp_path):
    original, tokenizer = randomize_weights(MODEL_BUILDERS[name](create_config())), get_small_bpe()
    path = save_model(original, tokenizer, tmp_path / "m.pt")
    model, _ = load_model(path, build=MODEL_BUILDERS[name])
    assert_close(model.state_dict(), original.state_dict(), 0)

    (tmp_path / "t.txt").write_text(generate_prose(300), encoding="utf-8")
    ids = [tokenizer.eot_id, *tokenizer.encode(generate_prose(300)), tokenizer.eot_id]
    assert evaluate(model, tokenizer, tmp_path / "t.txt")["loss"] == pytest.approx(
        compute_mean_loss(model, ids, 80), abs=1e-4
    )

    prompts = [TOKENS[:3], TOKENS[5:19], TOKENS[:2] * 6]
    sampling_args = dict(max_new_tokens=12, temperature=0)
    assert [r.ids for r in generate(model, tokenizer, prompts, **sampling_args)] == [
        decode_greedily(model, p) for p in prompts
    ]
    chat = Chat(model, tokenizer, **sampling_args)
    expected = decode_greedily(model, chat.build_prompt({"role": "user", "content": "a cat"}))
    assert "".join(chat.reply("a cat")) == tokenizer.decode(expected)

    traced = trace(model, tokenizer, "The old cat sees")
    max_probability = model(torch.tensor([traced.ids]))[0][0, -1].softmax(0).max()
    assert traced.next_tokens[0][1] == pytest.approx(max_probability.item(), abs=1e-5)
    assert_close(traced.attention.sum(-1), torch.ones(2, 4, len(traced.ids)))

    for export_format in ("hf", "gguf"):
        with pytest.raises(UserError, match=r"Cannot export: \S+ was saved with modified code"):
            export_model(path, tmp_path / "out", export_format)
    with pytest.raises(UserError, match="`build`"):
        load_model(path)
    default_path = save_model(GPT(create_config()), tokenizer, tmp_path / "default.pt")
    with pytest.raises(UserError, match="allow_modified_code"):
        load_model(default_path, build=MODEL_BUILDERS[name])


def test_trace_reports_modified_attention_weights():
    model = randomize_weights(MODEL_BUILDERS["alibi"](create_config()))
    model.blocks[0].attention.qkv.weight.data.zero_()  # the scores are then the ALiBi bias
    weights = trace(model, get_small_bpe(), "The old cat sees").attention[0, 0, -1]
    assert_close(weights, (0.5 * torch.arange(len(weights))).softmax(0))


def test_sampled_softmax_falls_back_only_when_unsupported_and_logs_once(capsys):
    assert not train(SoftCapped(create_config(sampled_tokens=20)), DATA, DATA)[
        "train_loss_is_estimate"
    ]
    assert capsys.readouterr().err.count("Using the exact softmax") == 1

    class SubsetSoftCapped(GPT):
        def logits(self, features, token_ids=None):
            return super().logits(features, token_ids).tanh()

    for build in (GPT, SubsetSoftCapped, MODEL_BUILDERS["activation"]):
        assert train(build(create_config(sampled_tokens=20)), DATA, DATA)["train_loss_is_estimate"]
    assert "softmax" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "can_cache", "can_batch"),
    [
        ("soft-cap", True, True),
        ("activation", True, True),
        ("gate and buffer", True, True),
        ("alibi", True, False),
        ("token shift", False, False),
        ("forward", False, False),
    ],
)
def test_modified_model_keeps_kv_cache_and_batching_when_exact(name, can_cache, can_batch):
    forward = ModelRunner(MODEL_BUILDERS[name](create_config(num_layers=6)), 2, 40).forward
    assert (forward.can_cache, forward.can_batch) == (can_cache, can_batch)


def test_cache_probe_detects_token_mixing_behind_zero_initialized_gate():
    model = MODEL_BUILDERS["token shift"](create_config())
    for block in model.blocks:
        block.ffn.gate.data.zero_()
    assert not ModelRunner(model, 1, 40).forward.can_cache


def test_modified_model_computes_logits_in_bounded_chunks(monkeypatch):
    row_counts = []

    class RowCounting(SoftCapped):
        def logits(self, features):
            row_counts.append(features[..., 0].numel())
            return super().logits(features)

    monkeypatch.setattr(Hardware, "max_logits", 12 * get_small_bpe().vocab_size)
    train(RowCounting(create_config()), DATA, DATA)
    assert max(row_counts) == 12 and sum(row_counts) > 6 * 72 + len(TOKENS)


def test_subclass_is_used_regardless_of_module_name(tmp_path, monkeypatch):
    (tmp_path / "abc_model.py").write_text(
        "from gpt import GPT\n"
        "class Uniform(GPT):\n"
        "    def logits(self, features):\n"
        "        return 0 * super().logits(features)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    model = importlib.import_module("abc_model").Uniform(create_config(max_steps=20))
    summary = train(model, DATA, DATA, run=Run(RunFolder(tmp_path), get_small_bpe()))
    assert summary["val_loss"] == pytest.approx(math.log(model.config.vocab_size), abs=1e-4)
    with pytest.raises(UserError, match="modified code"):
        export_model(tmp_path, tmp_path / "hf")


def test_overlapping_fused_attention_contexts_restore_global_state():
    attend, model = attention.attend, GPT(create_config())
    first, second = fused_attention(model), fused_attention(model)
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert attention.attend is attend and not torch.backends.cuda.cudnn_sdp_enabled()
    second.__exit__(None, None, None)
    assert attention.attend is attend and torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("seed", range(16))
def test_is_unmodified_accepts_default_code_and_detects_small_change(seed):
    model = GPT(
        create_random_config(seed, rope_stretch=4, rope_keep_below=8, rope_stretch_above=99)
    )
    assert is_unmodified(model)
    model.blocks[-1].ffn.register_forward_hook(lambda _, __, y: 1.01 * y)
    assert not is_unmodified(model)


def test_probe_is_independent_of_precision_and_read_only_hooks(tmp_path):
    model = GPT(create_config()).bfloat16()
    model.blocks[0].register_forward_hook(lambda *_: None)
    path = save_model(model, get_small_bpe(), tmp_path / "m.pt")
    load_model(path, precision="int8")
    assert export_model(path, tmp_path / "hf").exists()


def test_export_detects_modification_that_affects_only_distant_tokens(tmp_path):
    def build(config):
        model = GPT(config)
        mask = torch.ones(600, 600, dtype=torch.bool).tril().triu(-500)
        model.blocks[0].register_forward_pre_hook(
            lambda _, args: (*args[:2], mask[: args[0].shape[1], : args[0].shape[1]], args[3])
        )
        return model

    model = build(create_small_config(vocab_size=get_small_bpe().vocab_size, max_seq_len=600))
    with pytest.raises(UserError, match="modified code"):
        export_model(save_model(model, get_small_bpe(), tmp_path / "m.pt"), tmp_path / "hf")


def test_modified_tokenizer_is_rejected_on_load_and_export(tmp_path, monkeypatch):
    encode, tokenizer = BPETokenizer.encode_many, get_small_bpe()
    with monkeypatch.context() as patch:
        patch.setattr(
            BPETokenizer,
            "encode_many",
            lambda self, texts: encode(self, [t.lower() for t in texts]),
        )
        path = save_model(GPT(create_config()), tokenizer, tmp_path / "m.pt")
        load_model(path)
        with pytest.raises(UserError, match="code is modified"):
            export_model(path, tmp_path / "hf")
    with pytest.raises(UserError, match="tokenizer code"):
        load_model(path)
    with pytest.raises(UserError, match="saved with modified code"):
        export_model(path, tmp_path / "hf")


def test_allow_modified_code_reports_skipped_tensors(tmp_path, capsys):
    path = save_model(
        MODEL_BUILDERS["gate and buffer"](create_config()), get_small_bpe(), tmp_path / "m.pt"
    )
    model, tokenizer = load_model(path, allow_modified_code=True)
    assert "has no blocks.0.ffn.gate," in capsys.readouterr().err
    assert export_model(save_model(model, tokenizer, path), tmp_path / "hf").exists()


def test_hook_added_after_compilation_runs_and_instance_forward_is_restored(monkeypatch):
    # Only tracing can miss a hook, so skip kernel generation, which takes a minute.
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    model, calls = GPT(create_config(compile="on", num_layers=1, activation_checkpointing=True)), []
    instance_forward = model.blocks[0].forward = model.blocks[0].forward

    def add_hook(step, _):
        if step == 4:
            model.blocks[0].ffn.register_forward_hook(lambda *_: calls.append(1))

    train(model, DATA, on_step=add_hook)
    assert len(calls) >= 2 and vars(model.blocks[0])["forward"] is instance_forward


def test_hooks_are_preserved_when_lora_adapters_are_added():
    model, calls = GPT(create_config(lora_rank=2)), []
    model.blocks[0].ffn.down.register_forward_hook(lambda *_: calls.append(1))
    train(model, DATA)
    assert len(calls) == 6 and model.blocks[0].ffn.down.lora_b.any()


def test_generation_uses_overridden_generate_and_patched_sampler(monkeypatch):
    class TokenRepeating(GPT):
        def generate(self, ids, *args, **kwargs):
            return super().generate(ids, *args, **kwargs).repeat_interleave(2, dim=1)[:, 1:]

    [result] = generate(
        TokenRepeating(create_config()),
        get_small_bpe(),
        [[5]],
        max_new_tokens=3,
        seed=0,
        logprobs=True,
    )
    assert len(result.ids) == len(result.logprobs) == 6 and result.ids[::2] == result.ids[1::2]
    monkeypatch.setattr(sampling, "top_k", lambda probs, k: np.arange(len(probs)) == 7)
    model = GPT(create_config())
    assert generate(model, get_small_bpe(), "a", max_new_tokens=3, top_k=5)[0].ids == [7, 7, 7]
    assert model.generate(torch.tensor([[1]]), 2, top_k=5).tolist() == [[1, 7, 7]]


def test_modified_attention_formula_is_rejected_unless_sdpa_is_disabled(monkeypatch):
    model, formula = randomize_weights(GPT(create_config())), attention.attention_weights
    default_ids = decode_greedily(model, TOKENS[:9])
    monkeypatch.setattr(attention, "attention_weights", lambda q, k, mask: formula(9 * q, k, mask))
    with pytest.raises(UserError, match="Set USE_SDPA = False"):
        train(model, DATA)
    monkeypatch.setattr(attention, "USE_SDPA", False)
    [result] = generate(model, get_small_bpe(), [TOKENS[:9]], max_new_tokens=12, temperature=0)
    assert result.ids == decode_greedily(model, TOKENS[:9]) != default_ids


@pytest.mark.parametrize("precision", ["auto", "int8"])
def test_prepacking_falls_back_on_direct_weight_access_and_supports_hooks(
    tmp_path, capsys, precision
):
    original = randomize_weights(MODEL_BUILDERS["activation"](create_config()))
    path, ids = save_model(original, get_small_bpe(), tmp_path / "a.pt"), torch.tensor([TOKENS[:9]])
    assert_close(
        load_model(path, precision=precision, build=MODEL_BUILDERS["activation"])[0](ids)[0],
        original(ids)[0],
    )
    assert "Loading in fp32" in capsys.readouterr().err

    model, tokenizer = load_model(
        save_model(GPT(create_config()), get_small_bpe(), path), precision=precision
    )
    chunks = stream(model, tokenizer, "a", max_new_tokens=4, speculate=0, temperature=0)
    next(chunks)
    model.register_forward_hook(lambda _, __, y: (y[0].index_fill(-1, torch.tensor(7), 99), None))
    assert [chunk.id for chunk in chunks] == [7, 7, 7]


def test_lora_adapters_on_shared_block_are_saved(tmp_path):
    def build_with_shared_block(config):
        model = GPT(config)
        model.blocks[1] = model.blocks[0]
        return model

    model = build_with_shared_block(create_config(lora_rank=2))
    train(model, DATA, run=Run(RunFolder(tmp_path), get_small_bpe()))
    assert all("lora" in name for name in load_run_weights(tmp_path))


def test_modified_tokenizer_invalidates_token_cache(book, monkeypatch):
    unmodified, encode = load_tokens(Source(str(book)), get_small_bpe()), BPETokenizer.encode_many
    monkeypatch.setattr(
        BPETokenizer, "encode_many", lambda self, texts: encode(self, [t.lower() for t in texts])
    )
    assert load_tokens(Source(str(book)), get_small_bpe()).digest != unmodified.digest


def test_export_rejects_rebound_layer_class(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "attention.RMSNorm", lambda d_model, eps: nn.LayerNorm(d_model, eps, bias=False)
    )
    with pytest.raises(UserError, match="code is modified"):
        export_model(
            save_model(GPT(create_config()), get_small_bpe(), tmp_path / "m.pt"), tmp_path / "hf"
        )


def test_changed_global_constant_prevents_resume(tmp_path, monkeypatch, capsys):
    class Scaled(GPT):
        def logits(self, features):
            return GAIN * super().logits(features)

    with pytest.raises(SimulatedCrashError):
        train(
            Scaled(create_config(checkpoint_every=1)),
            DATA,
            run=Run(RunFolder(tmp_path)),
            on_step=create_crash_callback(3),
        )
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    train(Scaled(create_config()), DATA, run=Run(RunFolder(tmp_path)))
    assert "the code has changed what the model computes" in capsys.readouterr().err


def test_pytorch_lr_scheduler_can_replace_default_scheduler(monkeypatch):
    def create_halving_scheduler(optimizer, *_):
        return torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

    monkeypatch.setattr("training.CosineWarmupScheduler", create_halving_scheduler)
    history = train(GPT(create_config(learning_rate=0.01)), DATA)["history"]
    assert [row["learning_rate"] for row in history] == [0.01 / 2**i for i in range(6)]


@pytest.mark.parametrize(
    ("kwargs", "is_sampled"),
    [({}, True), ({"label_smoothing": 0.1}, False), ({"ignore_index": 0}, False)],
)
def test_a_loss_that_needs_the_full_vocabulary_gets_the_exact_softmax(
    monkeypatch, kwargs, is_sampled
):
    monkeypatch.setattr(gpt, "cross_entropy", lambda x, y: F.cross_entropy(x.mT, y, **kwargs))
    summary = train(
        GPT(create_small_config(max_steps=2, sampled_tokens=10)), TextDataset([1, 2] * 99, 8)
    )
    assert summary["train_loss_is_estimate"] == is_sampled and math.isfinite(summary["train_loss"])


def test_saving_again_records_a_function_that_was_replaced_meanwhile(tmp_path, monkeypatch):
    model, attend = (
        GPT(create_small_config(vocab_size=get_small_bpe().vocab_size)),
        attention.attend,
    )
    save_model(model, get_small_bpe(), tmp_path / "m.pt")
    with monkeypatch.context() as patch:
        patch.setattr(attention, "attend", lambda *args: 2 * attend(*args))
        path = save_model(model, get_small_bpe(), tmp_path / "m.pt")
    with pytest.raises(UserError, match="computes other logits"):
        load_model(path)


def test_a_head_with_a_bias_keeps_it_in_int8(tmp_path):
    def build(config):
        model = GPT(config)
        model.head = nn.Linear(config.d_model, config.vocab_size)
        return model

    model = randomize_weights(build(create_small_config(vocab_size=get_small_bpe().vocab_size)))
    path, ids = save_model(model, get_small_bpe(), tmp_path / "m.pt"), torch.tensor([[1, 2, 3]])
    actual, expected = load_model(path, precision="int8", build=build)[0](ids)[0], model(ids)[0]
    assert (actual - expected).norm() < 0.05 * expected.norm()
