"""Export to GGUF, the format of llama.cpp, Ollama and LM Studio."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gptconfig import GPTConfig
from langur_gpt.errors import UserError
from langur_gpt.formats.gguf_vocabulary import add_vocabulary
from langur_gpt.formats.hf_config import get_model_family
from langur_gpt.formats.hf_io import build_tokenizer_json
from langur_gpt.formats.hf_state_dict import convert_weights_to_hf
from langur_gpt.formats.stored import StoredModel
from rope import compute_frequencies

ARCHITECTURES = {"mistral": "llama", "mixtral": "llama", "qwen3_moe": "qwen3moe"}
EXPERT_PATTERN = re.compile(r"\.experts\.(\d+)\.")


def check_supported_features(config: GPTConfig, family: str) -> None:
    has_custom_head_dim = config.num_heads * config.head_dim != config.d_model
    unsupported = {
        "--sliding-window": 0 < config.sliding_window < config.max_seq_len,
        "--no-renormalize-experts": config.num_experts and not config.renormalize_experts,
        "RoPE scaling": config.rope_stretch != 1 and family.startswith("qwen"),
        "--qkv-bias": config.qkv_bias and family.startswith("qwen3"),
        f"--head-dim {config.head_dim}": has_custom_head_dim and family == "qwen2",
    }
    for feature, is_used in unsupported.items():
        if is_used:
            raise UserError(f"llama.cpp does not support {feature} for {family}. Use --format hf.")


def add_hyperparameters(writer: Any, config: GPTConfig, family: str) -> None:
    writer.add_context_length(config.max_seq_len)
    writer.add_embedding_length(config.d_model)
    writer.add_block_count(config.num_layers)
    writer.add_feed_forward_length(config.ffn_hidden)
    writer.add_head_count(config.num_heads)
    if family == "gpt2":
        writer.add_layer_norm_eps(config.norm_eps)
        return
    writer.add_head_count_kv(config.num_kv_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_theta)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    if config.num_experts:
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.experts_per_token)
        writer.add_expert_feed_forward_length(config.ffn_hidden)


def convert_weights_to_gguf(model: StoredModel, family: str) -> Iterator[tuple[str, Tensor]]:
    import gguf

    config, architecture = model.config, ARCHITECTURES.get(family, family)
    architecture_ids = {name: key for key, name in gguf.MODEL_ARCH_NAMES.items()}
    name_map = gguf.get_tensor_name_map(architecture_ids[architecture], config.num_layers)
    experts: dict[str, dict[int, Tensor]] = defaultdict(dict)
    for name, tensor in convert_weights_to_hf(model, family):
        if family == "gpt2" and ".h." in name and tensor.ndim == 2:
            tensor = tensor.T
        if architecture == "llama" and re.search(r"[qk]_proj", name):
            # This architecture's RoPE pairs adjacent channels, not i with i + head_dim / 2.
            halves = tensor.view(-1, 2, config.head_dim // 2, *tensor.shape[1:])
            tensor = halves.transpose(1, 2).flatten(0, 2)
        if match := EXPERT_PATTERN.search(name):  # GGUF stacks a layer's experts in one tensor
            name = EXPERT_PATTERN.sub(".experts.", name)
            if family == "mixtral":
                name = name.removeprefix("model.").replace("block_sparse_moe", "feed_forward")
            experts[name][int(match[1])] = tensor
            if len(experts[name]) < config.num_experts:
                continue
            tensor = torch.stack([weight for _, weight in sorted(experts.pop(name).items())])
        yield str(name_map.get_name(name, try_suffixes=(".weight", ".bias"))), tensor
    if config.rope_stretch != 1:
        unscaled = compute_frequencies(replace(config, rope_stretch=1.0))
        yield "rope_freqs.weight", unscaled / compute_frequencies(config)


def write_gguf(model: StoredModel, path: Path, precision: str) -> None:
    import gguf

    family = get_model_family(model.config)
    check_supported_features(model.config, family)
    writer = gguf.GGUFWriter(path, ARCHITECTURES.get(family, family))
    writer.add_name(path.stem)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{precision.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    add_hyperparameters(writer, model.config, family)
    add_vocabulary(writer, model.tokenizer, json.loads(build_tokenizer_json(model.tokenizer)))
    for name, tensor in convert_weights_to_gguf(model, family):
        dtype = gguf.GGMLQuantizationType[precision.upper()]
        if tensor.ndim == 1 or "ffn_gate_inp" in name or "position_embd" in name:
            dtype = gguf.GGMLQuantizationType.F32  # as in llama.cpp's converter
        elif tensor.shape[-1] % 32:  # the block size of q8_0
            dtype = gguf.GGMLQuantizationType.F16
        data = gguf.quantize(tensor.float().contiguous().numpy(), dtype)
        writer.add_tensor(name, data, raw_dtype=dtype)
    with closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
