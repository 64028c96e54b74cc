"""Properties of a model that fast paths depend on, each tested once on a small input."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import gpt
from gpt import GPT, LossOptions, seeded_rng
from langur_gpt.nn.empty_init import SkipRandomInit
from langur_gpt.nn.hooks import get_hook_ids, suspend_hooks
from langur_gpt.nn.prepacked_linear import PrepackedLinear
from langur_gpt.nn.synthetic import count_probe_tokens, create_probe_ids, run_on_synthetic_weights

FP32_TOLERANCE = 1e-4  # relative error of a token's vector
PROBE_FLOPS = 2e9  # of one forward pass: small models get a long probe, large ones a short one
MIN_PROBE_LENGTH, MAX_PROBE_LENGTH = 16, 1024
REDUCED_DEPTH, REDUCED_VOCAB_SIZE = 4, 512
OVERRIDABLE_METHODS = ("forward", "features", "logits", "loss", "generate", "project")
PropertyTest = Callable[[GPT], bool]


def get_structure(model: nn.Module) -> tuple[int, ...]:
    """A value that changes when a layer, one of its methods or a function in its file is replaced."""
    modules = [m for m in model.modules() if type(m) is not nn.Linear]
    classes = {cls: None for m in modules for cls in type(m).__mro__}
    owners = [*modules, *classes]
    methods = [vars(owner).get(name) for owner in owners for name in OVERRIDABLE_METHODS]
    files = {cls.__module__: None for cls in classes if not cls.__module__.startswith("torch.")}
    variables = [item for name in files for item in vars(sys.modules.get(name, sys)).items()]
    functions = [v for name, v in variables if inspect.isfunction(v) and not name.startswith("__")]
    return tuple(map(id, modules + methods + functions))


def cache_by_structure[T](
    function: Callable[[GPT], T], key: Callable[[GPT], Any] = lambda _: None
) -> Callable[[GPT], T]:
    """Call `function` once for each structure and `key` of a model."""
    results: WeakKeyDictionary[GPT, dict[Any, T]] = WeakKeyDictionary()

    def get_result(model: GPT) -> T:
        cached, version = results.setdefault(model, {}), (get_structure(model), repr(key(model)))
        if version not in cached:
            cached[version] = function(model)
        return cached[version]

    return get_result


@contextmanager
def use_probe_layers(model: GPT, is_reduced: bool) -> Iterator[None]:
    """Give the model plain linear layers, and if `is_reduced`, only its first and distinct blocks."""
    originals: dict[str, nn.Module] = {}
    try:
        if is_reduced:
            originals["blocks"] = blocks = model.blocks
            layouts = [[type(m) for m in block.modules()] for block in blocks]
            kept = [i for i, x in enumerate(layouts) if i < REDUCED_DEPTH or layouts.index(x) == i]
            model.blocks = nn.ModuleList(blocks[i] for i in kept)
        for name, layer in list(model.named_modules()):
            if isinstance(layer, PrepackedLinear) and not name.startswith("head."):
                originals[name], shape = layer, (layer.in_features, layer.out_features)
                with SkipRandomInit(), seeded_rng(0):  # the meta device takes seconds to import
                    model.set_submodule(name, nn.Linear(*shape, layer.bias is not None).eval())
        yield
    finally:
        for name, module in reversed(originals.items()):
            model.set_submodule(name, module)


def model_property(test: PropertyTest) -> PropertyTest:
    """Decorator: run `test` once for each model, on synthetic weights and without its hooks."""

    def run_test(model: GPT, is_reduced: bool) -> bool:
        vocab_size = min(REDUCED_VOCAB_SIZE, model.config.vocab_size) if is_reduced else None
        try:
            with suspend_hooks(model), use_probe_layers(model, is_reduced):
                return run_on_synthetic_weights(model, test, vocab_size)
        except Exception:  # the caller's fallback path raises any real error again
            return False

    # The reduced model is cheap at any size, but modified code may need the real one.
    return cache_by_structure(lambda model: run_test(model, True) or run_test(model, False))


def get_probe_ids(model: GPT, rows: int = 1, max_length: int = MAX_PROBE_LENGTH) -> Tensor:
    vocab_size, d_model = model.embedding.weight.shape
    token_count = count_probe_tokens(PROBE_FLOPS, d_model, len(model.blocks), vocab_size)
    length = max(MIN_PROBE_LENGTH, token_count // rows)
    ids = create_probe_ids(vocab_size, rows, min(length, max_length, model.config.max_seq_len))
    return ids.to(model.embedding.weight.device)


def are_close(actual: Tensor, expected: Tensor, tolerance: float = FP32_TOLERANCE) -> bool:
    """Whether every vector along the last dimension is within the relative `tolerance`."""
    if actual.shape != expected.shape:
        return False
    error = (actual.float() - expected.float()).norm(dim=-1)
    return bool((error <= tolerance * expected.float().norm(dim=-1)).all())


@model_property
def is_forward_separable(model: GPT) -> bool:
    ids = get_probe_ids(model, max_length=4)
    expected, features = model(ids)[0], model.features(ids)
    by_token = [model.logits(token) for token in features.split(1, dim=1)]
    return are_close(torch.cat(by_token, dim=1), expected)


def has_separable_head(model: GPT) -> bool:
    """Whether the logits may be computed as `logits(features(ids))`, for any subset of tokens."""
    hooked_modules = [model, model.head] if model.head else [model]
    return not get_hook_ids(hooked_modules) and is_forward_separable(model)


@model_property
def is_head_linear(model: GPT) -> bool:
    """Whether `logits` adds nothing to the head's matmul, so that the head may be swapped."""
    weight = model.embedding.weight
    features = 100 * torch.arange(weight.shape[1]).sin()[None, None].to(weight)  # saturates a cap
    expected = model.head(features) if model.head else F.linear(features, weight)
    return are_close(model.logits(features), expected)


@model_property
def is_loss_chunkable(model: GPT) -> bool:
    ids, losses = get_probe_ids(model, rows=2, max_length=4), []
    model.train()  # an edit may apply only in training
    for args in ([], [LossOptions(chunk_size=5)]):
        with seeded_rng(0):  # the same dropout masks
            losses.append(model.loss(ids, ids.flip(0), *args)[None])
    return are_close(losses[1], losses[0], 1e-5)


def supports_chunked_loss(model: GPT) -> bool:
    """Whether `model.loss` takes `LossOptions`, and returns the same loss with them."""
    # The chunks take their gradients separately, so a tensor hook would run more than once.
    has_tensor_hook = bool((model.head or model.embedding).weight._backward_hooks)
    return not has_tensor_hook and has_separable_head(model) and is_loss_chunkable(model)


@model_property
def supports_sampled_softmax(model: GPT) -> bool:
    """Whether `logits` can score a subset of the vocabulary, and `cross_entropy` needs no more."""
    features = model.features(ids := get_probe_ids(model, max_length=4))
    if not are_close(model.logits(features, ids[0]), model.logits(features)[..., ids[0]]):
        return False
    # Label smoothing reads every logit, and a per-token weight needs the real ids.
    vocab_size = model.config.vocab_size
    targets, subset_logits = torch.tensor([[vocab_size - 1, 1, 0]]), torch.randn(1, 3, 3)
    logits = torch.full((1, 3, vocab_size), -torch.inf).index_copy(2, targets[0], subset_logits)
    subset_loss = gpt.cross_entropy(subset_logits, torch.arange(3)[None])
    return are_close(gpt.cross_entropy(logits, targets)[None], subset_loss[None])


@model_property
def is_context_masked(model: GPT) -> bool:
    """Tokens must interact only through the mask, and take their positions only from `positions`."""
    ids = get_probe_ids(model)
    length, prefix = ids.shape[1], ids.shape[1] // 2
    positions = torch.arange(length)[None]
    expected = model.features(ids)
    # Three unrelated tokens are packed before the example, or inserted and masked inside it.
    packed_positions = torch.cat([positions[:, :3], positions], dim=1)
    packed = model.features(torch.cat([ids[:, -3:], ids], dim=1), packed_positions)[:, 3:]
    order = torch.tensor([*range(prefix), 0, 1, 2, *range(prefix, length)])
    is_real = torch.ones_like(order, dtype=torch.bool)
    is_real[prefix : prefix + 3] = False
    distance = order[:, None] - order
    mask = (distance >= 0) & (distance < (model.config.sliding_window or length)) & is_real
    masked = model.features(ids[:, order], order[None], mask=mask[None, None])[:, is_real]
    return are_close(packed, expected) and are_close(masked, expected)


def supports_packing(model: GPT) -> bool:
    """Whether several examples may share a row. A hook expects one example in each."""
    return (
        not get_hook_ids(model.modules()) and has_separable_head(model) and is_context_masked(model)
    )
