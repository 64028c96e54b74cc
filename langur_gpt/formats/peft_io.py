"""Reading and writing LoRA adapters in the format of the `peft` library."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from langur_gpt.data.vocabulary import read_tokenizer
from langur_gpt.errors import UserError
from langur_gpt.file_utils import read_json, write_json
from langur_gpt.formats import hf_state_dict
from langur_gpt.formats.base_resolver import record_base_path
from langur_gpt.formats.hf_config import get_model_family
from langur_gpt.formats.hf_io import open_safetensors, write_tokenizer
from langur_gpt.formats.hf_state_dict import VOCABULARY_WEIGHTS, get_hf_names
from langur_gpt.formats.stored import StoredModel, get_parameter_shapes
from langur_gpt.logging_utils import log_info
from langur_gpt.nn.lora import split_adapter

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# Keys that affect the logits without being visible in the tensors, and the implemented values.
SUPPORTED_VALUES: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", None),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),  # others modify the base
}
UNSUPPORTED_KEYS = {"layer_replication", "alora_invocation_tokens", "use_qalora", "use_bdlora"}
UNSUPPORTED_KEYS |= {"arrow_config", "target_parameters", "ensure_weight_tying", "kasa_config"}
UNSUPPORTED_KEYS |= {"monteclora_config"}


def read_adapter_files(directory: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the config merged with the safetensors metadata, and the tensors by base name."""
    peft_config = read_json(directory / ADAPTER_CONFIG)
    for key, value in peft_config.items():
        if value not in SUPPORTED_VALUES.get(key, (value,)) or (value and key in UNSUPPORTED_KEYS):
            setting = f"{key}={str(value)[:80]}"
            raise UserError(f"{setting} is not supported. Merge the adapter with peft first.")
    tensors = {}
    with open_safetensors(directory / ADAPTER_WEIGHTS) as file:
        for key in file.keys():  # noqa: SIM118
            name = re.sub(r"^base_model\.model\.|\.base_layer", "", key)
            tensors[name] = file.get_tensor(key).float()
        return peft_config | (file.metadata() or {}), tensors


def merge_lora_layer(
    layer: str, weight: Tensor, tensors: dict[str, Tensor], peft_config: dict[str, Any]
) -> Tensor:
    """Pop the adapter of `layer` from `tensors` and merge it into `weight`, of shape (out, in)."""
    is_embedding = f"{layer}.lora_embedding_A" in tensors
    if is_embedding:
        a, b = tensors.pop(f"{layer}.lora_embedding_A"), tensors.pop(f"{layer}.lora_embedding_B")
    elif f"{layer}.lora_A.weight" in tensors:
        a, b = tensors.pop(f"{layer}.lora_A.weight"), tensors.pop(f"{layer}.lora_B.weight")
    else:
        return weight
    alpha, rank = peft_config.get("lora_alpha", 8), len(a)
    for pattern, layer_alpha in (peft_config.get("alpha_pattern") or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", layer):
            alpha = layer_alpha
            break
    delta = b @ a * (alpha / (rank**0.5 if peft_config.get("use_rslora") else rank))
    delta = (delta.T if is_embedding else delta)[: len(weight)]  # drop padding rows
    if delta.shape != weight.shape:
        raise UserError(f"The adapter's {layer} does not match the base's shape. Check --base.")
    weight = weight.float() + delta
    # DoRA learns each row's magnitude separately from its direction.
    if not is_embedding and f"{layer}.lora_magnitude_vector" in tensors:
        magnitude = tensors.pop(f"{layer}.lora_magnitude_vector")[: len(weight)]
        weight = weight * (magnitude / weight.norm(dim=1))[:, None]
    return weight


def read_peft(
    directory: Path, base: StoredModel, peft_config: dict[str, Any], tensors: dict[str, Tensor]
) -> StoredModel:
    family, tokenizer = get_model_family(base.config), base.tokenizer
    if (directory / "tokenizer.json").exists():
        tokenizer = read_tokenizer(directory)
    prefixes = [get_hf_names(name, family)[0].removesuffix("weight") for name in VOCABULARY_WEIGHTS]
    adapts_embeddings = any(name.startswith(tuple(prefixes)) for name in tensors)
    if adapts_embeddings and base.config.scale_embeddings:
        raise UserError(
            "The adapter modifies the embedding. Export its base with --format hf and pass that as --base."
        )
    # peft adapts the embedding and the head independently, even if the base ties them.
    is_tied = base.config.tie_embeddings and not adapts_embeddings
    config = replace(base.config, vocab_size=tokenizer.vocab_size, tie_embeddings=is_tied)
    shapes = get_parameter_shapes(config)

    def iterate_base_weights() -> Iterator[tuple[str, Tensor]]:
        for name, weight in base.weights():
            yield name, weight
            if name == "embedding.weight" and base.config.tie_embeddings and not is_tied:
                yield "head.weight", weight

    def iterate_weights() -> Iterator[tuple[str, Tensor]]:
        unused = dict(tensors)
        for name, weight in iterate_base_weights():
            parts = []
            for hf_name, part in hf_state_dict.split_fused_weight(name, weight, config, family):
                if hf_name in unused:  # the adapter stores a full replacement
                    part = unused.pop(hf_name)
                    part = part.T if hf_state_dict.is_transposed(name, part, family) else part
                layer = hf_name.removesuffix(".weight")
                parts.append(merge_lora_layer(layer, part, unused, peft_config).float())
            merged = torch.cat(parts)
            if name in VOCABULARY_WEIGHTS:
                merged = merged[: config.vocab_size]
            if merged.shape != shapes[name]:
                raise UserError(
                    f"The adapter's tokenizer or {hf_name} does not match the base's shape. Check --base."
                )
            yield name, merged
        if unused:
            raise UserError(
                f"Unexpected adapter tensor {min(unused)}. Check --base, or merge the adapter with peft."
            )

    info: Any = {"conversations": peft_config.get("conversations") == "true"}
    source, files = str(directory.resolve()), [directory / ADAPTER_WEIGHTS, *base.files]
    return StoredModel(
        source, config, tokenizer, iterate_weights, files, info, base_checkpoints=base.checkpoints
    )


def write_peft(model: StoredModel, directory: Path) -> None:
    from safetensors.torch import save_file

    if (adapter := model.adapter) is None:
        raise UserError(
            f"{model.source} has no adapter. Use --format hf or train with --lora-rank."
        )
    config, family = adapter.config, get_model_family(model.config)
    if config.num_experts:
        raise UserError("peft does not support per-expert adapters. Use --format hf to merge them.")
    tensors, target_modules = {}, set()
    for layer in [name.removesuffix(".lora_a") for name in adapter.tensors if name.endswith("_a")]:
        parts = list(split_adapter(layer, adapter.tensors, config))
        names = [name.removesuffix(".weight") for name in get_hf_names(f"{layer}.weight", family)]
        if len(names) < len(parts):  # GPT-2 also fuses Q, K and V: one adapter of triple rank
            parts = [(torch.cat([a for a, _ in parts]), torch.block_diag(*(b for _, b in parts)))]
        for name, (a, b) in zip(names, parts, strict=True):
            target_modules.add(name.rsplit(".", 1)[1])
            tensors[f"base_model.model.{name}.lora_A.weight"] = a.clone()
            tensors[f"base_model.model.{name}.lora_B.weight"] = b.clone()
    base_path, is_gpt2 = Path(adapter.base.source), family == "gpt2"
    if base_path.is_file():
        log_info(f"peft also needs the base model: export {base_path} with --format hf.")
    metadata = {"format": "pt", "base_hash": model.info["base"]["hash"]}
    metadata["conversations"] = "true" if model.info.get("conversations") else "false"
    record_base_path(metadata["base_hash"], adapter.base.source)
    directory.mkdir()
    save_file(tensors, directory / ADAPTER_WEIGHTS, metadata=metadata)
    base_name = base_path.name if base_path.is_absolute() else adapter.base.source
    peft_config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_name,
        "r": config.lora_rank,
        "lora_alpha": config.lora_alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": sorted(target_modules),
        "fan_in_fan_out": is_gpt2,
        "rank_pattern": {"c_attn": 3 * config.lora_rank} if is_gpt2 else {},
        "alpha_pattern": {"c_attn": 3 * config.lora_alpha} if is_gpt2 else {},
    }
    write_json(directory / ADAPTER_CONFIG, peft_config)
    write_tokenizer(model, directory)
