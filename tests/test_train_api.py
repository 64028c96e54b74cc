"""`train()` with a custom optimizer, Dataset, loss and callback, and the library API around it."""

import copy
import math
from dataclasses import dataclass, replace

import pytest
import torch
from support import (
    SimulatedCrashError,
    assert_close,
    compute_step_gradients,
    create_crash_callback,
    create_small_config,
    get_small_bpe,
)
from test_training import DATASET, create_training_config, inject_nan

from attention import CausalSelfAttention
from gpt import GPT
from gptconfig import GPTConfig
from langur_gpt.errors import UserError
from langur_gpt.formats import export_model, load_model, save_model
from langur_gpt.inference.text import generate
from langur_gpt.runtime.engine import Engine
from langur_gpt.runtime.folder import RunFolder
from langur_gpt.runtime.run import Run
from tokenizer import BPETokenizer, CharTokenizer, GPT2Tokenizer
from training import TextDataset, train

UNSUPPORTED_OPTIMIZERS = ["LBFGS", "SparseAdam"]  # they need a closure, or sparse gradients
SUPPORTED_OPTIMIZERS = [
    name
    for name in sorted(torch.optim.__all__)
    if name[0].isupper() and name not in ("Optimizer", *UNSUPPORTED_OPTIMIZERS)
]


def create_torch_optimizer(name, model):
    parameters = [p for p in model.parameters() if p.ndim == 2 or name != "Muon"]
    kwargs = {"momentum": 0.9} if name == "SGD" else {}
    return getattr(torch.optim, name)(parameters, lr=0.01, **kwargs)


@pytest.mark.parametrize("optimizer_name", SUPPORTED_OPTIMIZERS)
def test_custom_optimizer_resumes_exactly_and_skips_nan_steps(optimizer_name, tmp_path, capsys):
    def run_training(run_name, crash_step=None):
        torch.manual_seed(0)
        model = GPT(create_training_config(checkpoint_every=3))
        train(
            model,
            DATASET,
            run=Run(RunFolder(tmp_path / run_name)),
            optimizer=create_torch_optimizer(optimizer_name, model),
            on_step=create_crash_callback(crash_step),
        )
        return model.state_dict()

    with pytest.raises(SimulatedCrashError):
        run_training("interrupted", crash_step=5)
    assert_close(run_training("interrupted"), run_training("uninterrupted"), 0)
    assert "Resuming from step 3" in capsys.readouterr().err

    model = GPT(create_training_config(max_steps=1))
    initial_weights = copy.deepcopy(model.state_dict())
    inject_nan(model, {1})
    train(model, DATASET, optimizer=create_torch_optimizer(optimizer_name, model))
    assert_close(model.state_dict(), initial_weights, 0)


@pytest.mark.parametrize("optimizer_name", UNSUPPORTED_OPTIMIZERS)
def test_unsupported_optimizer_is_rejected(optimizer_name):
    model = GPT(create_training_config())
    with pytest.raises(UserError, match=optimizer_name):
        train(model, DATASET, optimizer=create_torch_optimizer(optimizer_name, model))


@pytest.mark.parametrize(
    ("overrides", "expected_cause"),
    [
        ({"dataset": TextDataset([1, 2] * 99, 12)}, "data"),
        ({"learning_rate": 0.5}, "optimizer"),
        ({"loss": lambda model, ids, targets: 2 * model.loss(ids, targets)}, "code"),
    ],
)
def test_changed_data_optimizer_or_loss_prevents_resume(
    tmp_path, capsys, overrides, expected_cause
):
    def run_training(dataset=DATASET, learning_rate=0.1, loss=None, crash_step=None):
        model = GPT(create_training_config(checkpoint_every=2))
        train(
            model,
            dataset,
            run=Run(RunFolder(tmp_path)),
            optimizer=torch.optim.SGD(model.parameters(), learning_rate),
            loss=loss,
            on_step=create_crash_callback(crash_step),
        )

    with pytest.raises(SimulatedCrashError):
        run_training(crash_step=3)
    run_training(**overrides)
    assert f"not resuming the unfinished run here: the {expected_cause}" in capsys.readouterr().err


def test_train_accepts_map_style_dataset_with_variable_length_examples():
    examples = [([1, 2, 3], [2, 3, 4]), (torch.tensor([5]), torch.tensor([6])), ([7, 8], [-100, 9])]
    config = create_training_config(
        batch_size=3, micro_batch=2, max_steps=80, learning_rate=0.01, sampled_tokens=0
    )
    model = GPT(config)
    losses = [
        model.loss(torch.as_tensor(ids)[None], torch.as_tensor(targets)[None])
        for ids, targets in examples
    ]
    expected_loss = (3 * losses[0] + losses[1] + losses[2]).detach() / 5  # the mean over targets
    assert_close(compute_step_gradients(model, examples)[0], expected_loss)
    assert train(model, examples, examples)["val_loss"] < 0.05
    with pytest.raises(UserError, match="by index"):
        train(model, iter(examples))


def test_training_and_validation_use_overridden_getitem():
    class PreviousTokenDataset(TextDataset):
        def __getitem__(self, index):
            return super().__getitem__(index)[::-1]

    model = GPT(create_training_config(max_steps=60, learning_rate=0.01))
    dataset = PreviousTokenDataset(list(range(8)) * 50, 12)
    assert train(model, dataset, dataset)["val_loss"] < 0.05
    assert model.generate(torch.tensor([[5]]), 3, temperature=0).tolist() == [[5, 4, 3, 2]]


def test_custom_loss_parameter_resumes_exactly_and_callback_receives_loss(tmp_path):
    def run_training(run_name, crash_step=None):
        torch.manual_seed(0)
        model = GPT(create_training_config(checkpoint_every=2))
        offset = torch.zeros((), requires_grad=True)
        callback_losses = []

        def on_step(step, loss):
            callback_losses.append(loss)
            if step == crash_step:
                raise SimulatedCrashError

        result = train(
            model,
            DATASET,
            DATASET,
            run=Run(RunFolder(tmp_path / run_name)),
            optimizer=torch.optim.Adam([*model.parameters(), offset], 0.01),
            loss=lambda model, ids, targets: model.loss(ids, targets) + (offset - 10) ** 2,
            on_step=on_step,
        )
        logged_losses = [row["train_loss"] for row in result["history"]]
        assert callback_losses == logged_losses[-len(callback_losses) :]
        assert callback_losses[-1] > 99
        assert result["val_loss"] < math.log(
            67
        )  # val_loss is the cross-entropy, without the offset
        return offset.item()

    with pytest.raises(SimulatedCrashError):
        run_training("interrupted", crash_step=4)
    assert run_training("interrupted") == run_training("uninterrupted") > 0


def test_train_preserves_global_rng_state():
    model = GPT(create_training_config(dropout=0.1))
    rng_state = torch.get_rng_state()
    train(model, DATASET, DATASET)
    assert rng_state.equal(torch.get_rng_state())


def test_engine_initializes_meta_device_model_from_config_seed():
    with torch.device("meta"):
        model = GPT(create_training_config(seed=3))
    Engine(model, "cpu")
    assert_close(model.state_dict(), GPT(create_training_config(seed=3)).state_dict(), 0)


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_saved_model_can_be_loaded_and_exported(tmp_path, lora_rank):
    padded_vocab_size = get_small_bpe().vocab_size + 9
    model = GPT(create_training_config(vocab_size=padded_vocab_size, lora_rank=lora_rank))
    ids = torch.randint(67, (2, 9))
    train(model, DATASET, engine=Engine(model, precision="fp32"))
    path = save_model(torch.compile(model), get_small_bpe(), tmp_path / "new" / "model.pt")
    loaded_model, tokenizer = load_model(path)
    assert_close(loaded_model(ids)[0], model(ids)[0], 1e-4)
    results = generate(loaded_model, tokenizer, "a", samples=50, temperature=9, max_new_tokens=9)
    assert max(token_id for result in results for token_id in result.ids) < tokenizer.vocab_size
    assert (export_model(path, tmp_path / "hf") / "config.json").exists()


def test_replace_recomputes_derived_fields_and_keeps_explicit_fields():
    original = GPTConfig(d_model=64, num_heads=4, beta1=0.5)
    expected = GPTConfig(d_model=256, num_heads=4, beta1=0.5, max_steps=50)
    assert replace(original, d_model=256, max_steps=50) == expected
    expected = GPTConfig(d_model=64, num_heads=8, beta1=0.5, recipe="plain")
    assert replace(replace(original, recipe="plain"), num_heads=8) == expected
    # num_kv_heads=4 and qk_norm=True equal the derived values of `original`, but are now explicit.
    explicit = replace(original, num_heads=8, num_kv_heads=4, recipe="plain", qk_norm=True)
    assert (explicit.num_kv_heads, explicit.qk_norm) == (4, True)
    assert replace(explicit, seed=1).num_kv_heads == 4
    original.learning_rate = 0.5
    assert replace(copy.deepcopy(original), d_model=128).learning_rate == 0.5


def test_config_subclass_fields_are_validated_by_type_annotation():
    @dataclass
    class CustomConfig(GPTConfig):
        gain: float = -1.0
        cap: float | None = 30.0
        name: str = "any"

    assert CustomConfig(gain=-2, cap=None, name="other").gain == -2
    with pytest.raises(UserError, match="--gain"):
        CustomConfig(gain="2")


def test_standalone_attention_layer_applies_qk_norm():
    layer = CausalSelfAttention(create_small_config(qk_norm=True))
    queries = layer.project(9 * torch.randn(1, 5, 32), None)[0]
    assert_close(queries.square().mean(-1), torch.ones(1, 4, 5), 1e-3)


def test_tokenizers_are_constructed_in_one_call_and_decode_tensors(gpt2_tokenizer):
    assert GPT2Tokenizer().state == gpt2_tokenizer.state
    bpe_tokenizer = BPETokenizer.train("a cat " * 9, 300)
    for tokenizer in (gpt2_tokenizer, CharTokenizer.train("a cat"), bpe_tokenizer):
        ids = torch.tensor(tokenizer.encode("a cat"))
        assert tokenizer.decode(ids) == tokenizer.decode(ids[None]) == "a cat"
        assert len(ids) < 6
        with pytest.raises(UserError, match="one at a time"):
            tokenizer.decode(ids.expand(2, -1))
    assert len(bpe_tokenizer.encode("a cat")) == 2
