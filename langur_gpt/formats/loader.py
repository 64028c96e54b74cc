"""Opening a `MODEL` argument: a checkpoint, a run or Hugging Face directory, or a hub id."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path

from torch import Tensor

from gpt import GPT
from gptconfig import GPTConfig
from langur_gpt import hub
from langur_gpt.checkpoint.serialization import (
    BaseReference,
    DamagedCheckpoint,
    load_checkpoint,
    read_run_metadata,
)
from langur_gpt.data.chat_template import add_turn_end_stop_ids
from langur_gpt.errors import UserError, summarize_error
from langur_gpt.formats.base_resolver import iterate_base_paths
from langur_gpt.formats.hf_io import download_model, read_hf
from langur_gpt.formats.model_builder import build_model
from langur_gpt.formats.peft_io import ADAPTER_CONFIG, read_adapter_files, read_peft
from langur_gpt.formats.stored import Adapter, StoredModel, hash_files
from langur_gpt.logging_utils import log_info
from langur_gpt.nn.empty_init import Builder
from langur_gpt.nn.lora import is_adapter, merge_adapter
from langur_gpt.runtime.device import choose_device
from langur_gpt.runtime.folder import RunFolder
from tokenizer import Tokenizer

DEFAULT_MODEL = "checkpoints/model.pt"


def find_checkpoint(source: str | Path) -> Path | None:
    """The file that `source` names, if it is a checkpoint or a run's directory."""
    path = Path(source).expanduser()
    has_hf_config = any((path / name).is_file() for name in ("config.json", ADAPTER_CONFIG))
    if has_hf_config and not (path / DEFAULT_MODEL).is_file():
        return None
    for candidate in (path, path / DEFAULT_MODEL, path / "model.pt"):
        if candidate.is_file():
            if candidate.suffix in (".gguf", ".safetensors"):
                raise UserError(
                    f"Cannot open a single {candidate.suffix} file. "
                    "Pass a checkpoint or a model directory."
                )
            return candidate.resolve()
    # A run without a model.pt yet: use its latest checkpoint.
    run = RunFolder(path.parents[1] if path.parts[-2:] == Path(DEFAULT_MODEL).parts else path)
    return next((run.get_step_path(step).resolve() for step in run.list_saved_steps()), None)


def open_model(source: str | Path, base: str | None = None) -> StoredModel:
    """`base` is the path of an adapter's base model, if it has moved."""
    model = read_model(source, base)
    return replace(model, tokenizer=add_turn_end_stop_ids(model.tokenizer))


def read_model(source: str | Path, base: str | None) -> StoredModel:
    if checkpoint := find_checkpoint(source):
        return read_checkpoint(checkpoint, base)
    path, name = Path(source).expanduser(), str(source)
    if not path.exists() and hub.looks_like_hub_id(name):
        path = download_model(name)
    elif path.exists():
        name = str(path.resolve())
    if (path / ADAPTER_CONFIG).is_file() and not (path / "model.safetensors").exists():
        return read_adapter_directory(path, source, base)
    if (path / "config.json").is_file():
        return read_hf(path, name)
    raise UserError(
        f"There is no model at {source}. Train one first, or name a checkpoint, a run's directory, a "
        "Hugging Face directory, or a hub id such as HuggingFaceTB/SmolLM2-135M."
    )


def read_adapter_directory(path: Path, source: str | Path, base: str | None) -> StoredModel:
    settings, tensors = read_adapter_files(path)
    base_name = settings.get("base_model_name_or_path") or ""
    if "base_hash" in settings and not base:
        reference = BaseReference(hash=settings["base_hash"], source=base_name)
        with suppress(UserError):
            base_model = find_base(reference, path.resolve() / ADAPTER_CONFIG)
            return read_peft(path, base_model, settings, tensors)
    candidates = (Path(base_name), path / base_name, path.parent / base_name) if base_name else ()
    base_path = base or next((p for p in candidates if (p / "config.json").is_file()), None)
    if not (base_path or hub.looks_like_hub_id(base_name)):
        raise UserError(
            f"{source} is an adapter for {base_name or 'a model'} that was not found. "
            "Pass its path as --base."
        )
    return read_peft(path, open_model(base_path or base_name), settings, tensors)


def read_checkpoint(path: Path, base: str | None) -> StoredModel:
    contents = load_checkpoint(path)
    if "shards" in contents:
        raise UserError(
            f"{path} is sharded, and only resumes its run. Use {path.with_name('model.pt')}."
        )
    if contents["tokenizer"] is None:
        raise UserError(f"{path} was saved without a tokenizer. Pass one to `Run` when you train.")
    names = {field.name for field in fields(GPTConfig)}
    # A field that modified code had added matters only if the probe differs, which is refused later.
    if unknown := contents["config"].keys() - names:
        log_info(f"Note: {path} has a config field that GPTConfig lacks, {min(unknown)}.")
    try:
        config = GPTConfig(**{n: value for n, value in contents["config"].items() if n in names})
        tokenizer = Tokenizer.from_state(contents["tokenizer"])
    except (TypeError, KeyError) as error:
        raise DamagedCheckpoint(path, summarize_error(error)) from error
    vars(config).update({n: contents["config"][n] for n in unknown if not hasattr(config, n)})
    tensors, info = (
        contents["weights"],
        contents["info"] | read_run_metadata(path, contents["info"]),
    )
    info.setdefault("probe", {})
    stored = StoredModel(str(path), config, tokenizer, lambda: iter(tensors.items()), [path], info)
    if not config.lora_rank:
        return stored
    base_model = find_base(info["base"], path, base)

    def iterate_weights() -> Iterator[tuple[str, Tensor]]:
        trained = {name: tensor for name, tensor in tensors.items() if not is_adapter(name)}
        for name, weight in base_model.weights():
            if name in trained:
                yield name, trained.pop(name)
            else:
                yield name, merge_adapter(name, weight, tensors, config)
        yield from trained.items()

    return replace(
        stored,
        config=replace(config, lora_rank=0),
        weights=iterate_weights,
        adapter=Adapter(base_model, config, tensors),
        base_checkpoints=base_model.checkpoints,
    )


def find_base(
    reference: BaseReference, checkpoint: Path, explicit_path: str | None = None
) -> StoredModel:
    """The model that `checkpoint` was trained from: at its recorded path or its new one."""
    candidates = iterate_base_paths(reference["hash"], reference.get("source"), checkpoint)
    for candidate in [explicit_path] if explicit_path else dict.fromkeys(candidates):
        if checkpoint in (Path(candidate).resolve(), Path(candidate).resolve() / ADAPTER_CONFIG):
            continue
        # A checkpoint is hashed before it is opened: it could be an adapter that points back here.
        if Path(candidate).is_file() and hash_files([Path(candidate)]) != reference["hash"]:
            continue
        with suppress(UserError):
            if (model := open_model(candidate)).hash == reference["hash"]:
                return model
    raise UserError(
        f"{checkpoint} was trained from {reference.get('source', 'a model')} "
        f"(hash {reference['hash'][:12]}), and "
        f"{explicit_path or 'what could be found'} is not that base model. Restore the base, or pass its "
        "path: with --base to use the adapter, with --init to resume its run."
    )


def load_model(
    source: str | Path = DEFAULT_MODEL,
    device: str = "cpu",
    precision: str = "fp32",
    base: str | None = None,
    build: Builder | None = None,
    allow_modified_code: bool = False,
) -> tuple[GPT, Tokenizer]:
    """The model, in evaluation mode, and its tokenizer. An adapter is merged into its base.

    In fp32, the default, it is a plain `GPT`. `auto` is the fastest for generation on `device`;
    it, bf16, fp16 and int8 give a model for inference only. `build` creates the model from its
    config, instead of `GPT`: pass your subclass. A checkpoint is refused if the code computes
    other logits than when it was saved, unless `allow_modified_code` is set.
    """
    stored = open_model(source, base)
    # For a modification that has no probe, an explicit `build` is the only evidence.
    is_unverified = build is not None and "unverified" in stored.info.get("probe", {})
    allow = allow_modified_code or is_unverified
    model = build_model(stored, choose_device(device), precision, True, build, allow)
    return model, stored.tokenizer
