"""Hugging Face model directories. Only JSON and safetensors are read; no code is executed."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from langur_gpt import hub
from langur_gpt.data.chat_template import (
    get_chat_template,
    get_completion_end_id,
    get_export_template,
    get_special_token_names,
)
from langur_gpt.data.vocabulary import read_tokenizer
from langur_gpt.errors import UserError, summarize_error
from langur_gpt.file_utils import read_json, write_json
from langur_gpt.formats.hf_config import (
    convert_config_from_hf,
    convert_config_to_hf,
    get_model_family,
)
from langur_gpt.formats.hf_state_dict import convert_weights_from_hf, convert_weights_to_hf
from langur_gpt.formats.stored import StoredModel
from tokenizer import END_OF_TEXT, CharTokenizer, GPT2Tokenizer, Tokenizer

WEIGHT_INDEX = "model.safetensors.index.json"
METADATA_FILES = [
    "*config.json",
    "tokenizer.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    WEIGHT_INDEX,
]
SHARD_BYTES = 2**31


def get_weight_files(directory: Path) -> list[Path]:
    if (directory / WEIGHT_INDEX).exists() and not (directory / "model.safetensors").exists():
        names = read_json(directory / WEIGHT_INDEX).get("weight_map", {}).values()
        return [directory / Path(name).name for name in sorted(set(names))]
    return [directory / "model.safetensors"]


def download_model(repo: str) -> Path:
    """Return the model's local directory. A complete cached copy needs no network request."""
    cached = hub.find_cached_model(repo, "config.json", "tokenizer.json", "tokenizer_config.json")
    if cached and all(path.exists() for path in get_weight_files(cached)):
        return cached
    directory = hub.download_model_files(repo, METADATA_FILES)
    if (directory / "adapter_config.json").exists() and not (directory / "config.json").exists():
        return hub.download_model_files(repo, ["adapter_model.safetensors"])
    convert_config_from_hf(read_json(directory / "config.json"))  # fail before the large download
    return hub.download_model_files(repo, [path.name for path in get_weight_files(directory)])


@contextmanager
def open_safetensors(path: Path) -> Iterator[Any]:
    from safetensors import SafetensorError, safe_open

    if not path.exists():
        raise UserError(f"{path} is missing. Convert weights in other formats to safetensors.")
    try:
        with safe_open(path, "pt") as file:
            yield file
    except SafetensorError as error:
        cause = summarize_error(error)
        raise UserError(f"{path} is corrupt ({cause}). Download or copy it again.") from error


def read_hf(directory: Path, source: str) -> StoredModel:
    config_json = read_json(directory / "config.json")
    config, family = convert_config_from_hf(config_json), config_json["model_type"]
    files = get_weight_files(directory)
    locations: dict[str, tuple[Path, str]] = {}
    for path in files:
        with open_safetensors(path) as file:
            for key in file.keys():  # noqa: SIM118
                needs_prefix = family == "gpt2" and not key.startswith(("transformer.", "lm_head."))
                locations[f"transformer.{key}" if needs_prefix else key] = path, key

    def read_tensor(name: str) -> Tensor:
        # Each tensor has its own memory map, so its pages are released with it.
        path, key = locations[name]
        with open_safetensors(path) as file:
            return file.get_tensor(key)

    tokenizer = read_tokenizer(directory)
    if tokenizer.vocab_size > config.vocab_size:
        raise UserError(
            f"The tokenizer in {source} has {tokenizer.vocab_size:,} tokens, but the model's "
            f"vocab_size is {config.vocab_size:,}. Use the tokenizer that it was trained with."
        )
    config = replace(config, vocab_size=tokenizer.vocab_size)
    embedding = "transformer.wte.weight" if family == "gpt2" else "model.embed_tokens.weight"
    if config.tie_embeddings and {embedding, "lm_head.weight"} <= locations.keys():
        # As in transformers, a stored head that differs from the embedding overrides the config.
        is_tied = torch.equal(read_tensor(embedding), read_tensor("lm_head.weight"))
        config = replace(config, tie_embeddings=is_tied)
    weights = partial(convert_weights_from_hf, config, family, set(locations), read_tensor)
    return StoredModel(source, config, tokenizer, weights, files)


def build_character_model(symbols: list[str]) -> Any:
    """Return a Unigram model without an unknown token, so an unknown character raises an error.

    A BPE would drop it silently, and tokenizers 1.0 rejects a BPE whose unk_token has no id.
    """
    from tokenizers.models import Unigram

    return Unigram([(symbol, 0.0) for symbol in symbols if symbol != END_OF_TEXT])


def build_tokenizer_json(tokenizer: Tokenizer) -> str:
    """Serialize `tokenizer` in the tokenizer.json format of the `tokenizers` library."""
    from tokenizers import Tokenizer as Backend
    from tokenizers import decoders, models, pre_tokenizers

    if isinstance(tokenizer, GPT2Tokenizer):
        vocab = {symbol: i for i, symbol in enumerate([*tokenizer.symbols, END_OF_TEXT])}
        merges = [tuple(line.split(" ")) for line in tokenizer.state["merges"].split("\n")]
        backend = Backend(models.BPE(vocab, merges))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
    elif isinstance(tokenizer, CharTokenizer):
        backend = Backend(build_character_model(tokenizer.symbols))
        backend.decoder = decoders.Fuse()
    else:
        model = json.loads(tokenizer.state["json"])["model"]
        is_character_bpe = model.get("merges") == [] and model.get("unk_token") == "<unk>"
        if not is_character_bpe or "<unk>" in model["vocab"]:
            return str(tokenizer.state["json"])
        # Earlier releases exported character tokenizers as this BPE, and fine-tunes inherit it.
        backend = Backend.from_str(tokenizer.state["json"])
        backend.model = build_character_model(sorted(model["vocab"], key=model["vocab"].get))
    backend.add_special_tokens([END_OF_TEXT])
    return str(backend.to_str())


def write_tokenizer(model: StoredModel, directory: Path) -> None:
    tokenizer = model.tokenizer
    (directory / "tokenizer.json").write_text(build_tokenizer_json(tokenizer), encoding="utf-8")
    special_tokens = get_special_token_names(tokenizer)
    # Overriding eos_token would change the output of a chat template that references it.
    if "eos_token" not in get_chat_template(tokenizer):
        special_tokens["eos_token"] = tokenizer.decode([get_completion_end_id(tokenizer)])
    tokenizer_config: dict[str, Any] = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # loads tokenizer.json unmodified
        "model_max_length": model.config.max_seq_len,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        "pad_token": special_tokens["eos_token"],
        "chat_template": get_export_template(tokenizer),
    }
    write_json(directory / "tokenizer_config.json", special_tokens | tokenizer_config)
    token_ids = {"bos_token_id": tokenizer.start_id, "pad_token_id": tokenizer.eot_id}
    generation_config = token_ids | {"eos_token_id": sorted(tokenizer.stop_ids)}
    write_json(directory / "generation_config.json", generation_config)


def iterate_shards(weights: Iterator[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    byte_count = 0
    for name, tensor in weights:
        if byte_count > SHARD_BYTES:
            yield shard
            shard, byte_count = {}, 0
        shard[name] = tensor.to(torch.float32, copy=True)
        byte_count += shard[name].nbytes
    yield shard


def write_hf(model: StoredModel, directory: Path) -> None:
    from safetensors.torch import save_file

    family, tokenizer = get_model_family(model.config), model.tokenizer
    if family == "qwen2" and not json.loads(build_tokenizer_json(tokenizer))["normalizer"]:
        raise UserError(
            "Cannot export --qkv-bias without QK-norm: that architecture is Qwen2, for which "
            "transformers overrides the pre-tokenizer. Train with --bias or --qk-norm."
        )
    directory.mkdir()
    weight_map: dict[str, str] = {}
    total_size = 0
    for number, shard in enumerate(iterate_shards(convert_weights_to_hf(model, family)), 1):
        file_name = f"model-{number:05}.safetensors"
        save_file(shard, directory / file_name, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(shard, file_name)
        total_size += sum(tensor.nbytes for tensor in shard.values())
    if number == 1:
        (directory / file_name).rename(directory / "model.safetensors")
    else:
        index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
        write_json(directory / WEIGHT_INDEX, index)
    config_json = convert_config_to_hf(model.config, family)
    config_json["bos_token_id"] = tokenizer.start_id
    config_json["eos_token_id"] = get_completion_end_id(tokenizer)
    write_json(directory / "config.json", config_json | {"pad_token_id": None})
    write_tokenizer(model, directory)
