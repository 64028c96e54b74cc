"""Refusing to load or export a checkpoint under code that computes something else."""

from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

from gpt import GPT
from langur_gpt.checkpoint.serialization import DamagedCheckpoint
from langur_gpt.data.tokenizer_probe import compute_tokenizer_probe, get_probe_text
from langur_gpt.errors import UserError
from langur_gpt.formats.hf_io import build_tokenizer_json
from langur_gpt.formats.stored import StoredModel
from langur_gpt.logging_utils import log_info
from langur_gpt.nn.empty_init import Builder, get_initial_state
from langur_gpt.nn.lora import is_adapter
from langur_gpt.nn.modifications import (
    FULL_PROBE_FLOPS,
    UNVERIFIED_TOKENIZER,
    Probe,
    is_compatible,
    is_unmodified,
    matches_probe,
)
from langur_gpt.nn.synthetic import is_constant
from langur_gpt.runtime.memory import count_parameters
from tokenizer import Tokenizer

RESTORE_CODE = "Restore that code (for a subclass, pass it to load_model as `build`)"
LOAD_ANYWAY = "or load it anyway with --allow-modified-code (allow_modified_code=True)"


def is_tokenizer_unmodified(tokenizer: Tokenizer) -> bool:
    """Whether it encodes as its exported `tokenizer.json` does."""
    import tokenizers

    text = get_probe_text(tokenizer)
    exported = tokenizers.Tokenizer.from_str(build_tokenizer_json(tokenizer))
    exported.encode_special_tokens = True
    exported.no_truncation()
    exported.no_padding()
    return tokenizer.encode(text) == exported.encode(text, add_special_tokens=False).ids


def describe_mismatch(stored: StoredModel, model: GPT) -> str | None:
    """None if the code is what `stored` was saved with. Imported models record no code."""
    if (probe := stored.info.get("probe")) is None:
        return None
    if not is_compatible(model, probe):
        if "unverified" in probe:
            return f"modified model code ({probe['unverified']})"
        return "model code that computes other logits than the current code"
    digest, tokenizer = probe.get("tokenizer"), stored.tokenizer
    if digest == UNVERIFIED_TOKENIZER:
        is_same_tokenizer = not is_tokenizer_unmodified(tokenizer)
    else:
        is_same_tokenizer = digest in (None, compute_tokenizer_probe(tokenizer))
    if not is_same_tokenizer:
        return "tokenizer code that gives other ids than the current code"
    return None


def iterate_checked_weights(
    stored: StoredModel,
    model: GPT,
    allow_modified_code: bool = False,
    build: Builder | None = None,
    fine_tune: bool = False,
) -> Iterator[tuple[str, Tensor]]:
    """`stored.weights()`, if they match the empty `model`. A fine-tune may modify an unmodified base."""
    if constants := [name for name, _ in model.named_buffers() if is_constant(model, name)]:
        initial_state = get_initial_state(model, build)  # an empty model's random values differ
        for name in constants:
            model.get_buffer(name).data = initial_state[name]
    probe = stored.info.get("probe", Probe())
    if mismatch := describe_mismatch(stored, model):
        message = f"{stored.source} was saved with {mismatch}"
        was_modified = probe.get("is_modified") or "unverified" in probe
        if not (allow_modified_code or (fine_tune and not was_modified)):
            raise UserError(f"{message}. {RESTORE_CODE}, {LOAD_ANYWAY}.")
        log_info(f"Note: {message}.")
    return iterate_matching_weights(stored, model, bool(mismatch) or allow_modified_code)


def iterate_matching_weights(
    stored: StoredModel, model: GPT, is_modified: bool
) -> Iterator[tuple[str, Tensor]]:
    shapes = {name: t.shape for name, t in model.state_dict().items() if not is_adapter(name)}
    is_default = not is_modified and has_default_parameters(model)
    for name, tensor in stored.weights():
        shape = shapes.pop(name, None)
        if shape == tensor.shape:
            yield name, tensor
        elif shape is None and is_modified:
            log_info(f"The model has no {name}, so that tensor of {stored.source} is not loaded.")
        elif shape is not None and is_default:
            raise DamagedCheckpoint(Path(stored.source), f"its {name} does not match its config")
        else:
            remedy = RESTORE_CODE if shape is not None else f"{RESTORE_CODE}, {LOAD_ANYWAY}"
            raise UserError(
                f"{stored.source} was saved with model code that has a {name} of shape "
                f"{tuple(tensor.shape)}. {remedy}."
            )
    if shapes and is_default:
        raise DamagedCheckpoint(Path(stored.source), f"it lacks {min(shapes)}")
    if shapes:
        log_info(f"{stored.source} has no {min(shapes)}, which keeps its initial value.")


def has_default_parameters(model: GPT) -> bool:
    tensors = [tensor for name, tensor in model.state_dict().items() if not is_adapter(name)]
    return sum(tensor.numel() for tensor in tensors) == count_parameters(model.config)


def check_exportable(stored: StoredModel, model: GPT) -> None:
    """Other programs run the unmodified architecture, so the saving and the current code must too."""
    probe = stored.info.get("probe", Probe())
    is_default_model = has_default_parameters(model) and is_unmodified(model, FULL_PROBE_FLOPS)
    if not (is_default_model and is_tokenizer_unmodified(stored.tokenizer)):
        raise UserError(
            "Cannot export: the model or tokenizer code is modified, and other programs would "
            "compute the unmodified model. Export from an unmodified copy of the code."
        )
    has_same_tokenizer = probe.get("tokenizer") in (None, compute_tokenizer_probe(stored.tokenizer))
    was_modified = "hook" in probe or "unverified" in probe or not has_same_tokenizer
    # A probe without logits stands for the reference, which `model` has just matched.
    if was_modified or ("logits" in probe and not matches_probe(model, probe, FULL_PROBE_FLOPS)):
        raise UserError(
            f"Cannot export: {stored.source} was saved with modified code, and other programs would "
            "compute the unmodified model. To export its weights anyway, pass them through "
            "load_model(allow_modified_code=True) and save_model."
        )
