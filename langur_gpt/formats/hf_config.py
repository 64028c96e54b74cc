"""Conversion between `GPTConfig` and a Hugging Face `config.json`."""

from typing import Any

from gptconfig import GPTConfig
from langur_gpt.errors import UserError

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "gpt2": "GPT2LMHeadModel",
}
# GPTConfig field -> config.json key
LLAMA_KEYS = {
    "vocab_size": "vocab_size",
    "d_model": "hidden_size",
    "num_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "num_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "ffn_hidden": "intermediate_size",
    "max_seq_len": "max_position_embeddings",
    "norm_eps": "rms_norm_eps",
    "tie_embeddings": "tie_word_embeddings",
}
GPT2_KEYS = {
    "vocab_size": "vocab_size",
    "d_model": "n_embd",
    "num_layers": "n_layer",
    "num_heads": "n_head",
    "ffn_hidden": "n_inner",
    "max_seq_len": "n_positions",
    "norm_eps": "layer_norm_epsilon",
    "tie_embeddings": "tie_word_embeddings",
}
# The defaults that transformers applies to missing keys.
COMMON_DEFAULTS: dict[str, Any] = {
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "rope_theta": 1e4,
    "head_dim": None,
}
QWEN_DEFAULTS = {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
FAMILY_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"num_key_value_heads": None, "max_position_embeddings": 2048},
    "mistral": {"num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": QWEN_DEFAULTS,
    "qwen3": QWEN_DEFAULTS | {"head_dim": 128},
    "mixtral": {
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_experts_per_tok": 2,
    },
    "qwen3_moe": {"num_key_value_heads": 4, "sliding_window": 4096, "num_experts_per_tok": 8},
    "gpt2": {"n_inner": None, "layer_norm_epsilon": 1e-5, "tie_word_embeddings": True},
}
# Keys that affect the logits, and the values that are implemented.
SUPPORTED_VALUES: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
    "quantization_config": (None,),
    "partial_rotary_factor": (1, None),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
    "decoder_sparse_step": (1,),
    "mlp_only_layers": ([], None),
}


def create_unsupported_error(key: str, value: Any) -> UserError:
    return UserError(f"{key}={str(value)[:80]} is not supported. See docs/formats.md.")


def convert_config_from_hf(config_json: dict[str, Any]) -> GPTConfig:
    family = config_json.get("model_type")
    if family not in ARCHITECTURES:
        supported = ", ".join(ARCHITECTURES)
        raise UserError(f"model_type={family!r} is not supported. Supported types: {supported}.")
    if ARCHITECTURES[family] not in (config_json.get("architectures") or [ARCHITECTURES[family]]):
        raise create_unsupported_error("architectures", config_json["architectures"])
    if any(name.startswith("AutoModel") for name in config_json.get("auto_map") or ()):
        raise create_unsupported_error("auto_map (custom code)", config_json["auto_map"])
    hf = COMMON_DEFAULTS | FAMILY_DEFAULTS[family] | config_json
    rope = hf.get("rope_scaling") or hf.get("rope_parameters") or {}
    for key, value in (hf | rope).items():
        if key in SUPPORTED_VALUES and value not in SUPPORTED_VALUES[key]:
            raise create_unsupported_error(key, value)
    try:
        if family == "gpt2":
            fields = {field: hf[key] for field, key in GPT2_KEYS.items()}
            fields |= {"norm": "layer", "ffn": "gelu", "positions": "learned", "bias": True}
        else:
            fields = {field: hf[key] for field, key in LLAMA_KEYS.items()}
            fields |= get_rope_fields(rope, hf) | get_family_fields(family, hf)
    except KeyError as error:
        raise UserError(f"The model's config.json is missing the key {error}. Add it.") from error
    return GPTConfig(**fields, qk_norm=family.startswith("qwen3"), scale_embeddings=False)


def get_rope_fields(rope: dict[str, Any], hf: dict[str, Any]) -> dict[str, Any]:
    fields = {"rope_theta": rope.get("rope_theta", hf["rope_theta"])}
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    if rope_type == "llama3":
        original_length = rope["original_max_position_embeddings"]
        fields["rope_stretch"] = rope["factor"]
        fields["rope_keep_below"] = original_length / rope["high_freq_factor"]
        fields["rope_stretch_above"] = original_length / rope["low_freq_factor"]
    elif rope_type != "default":
        raise create_unsupported_error("rope_type", rope_type)
    return fields


def get_family_fields(family: str, hf: dict[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {"qkv_bias": family == "qwen2"}
    if family == "llama" or family.startswith("qwen3"):
        attention_bias = bool(hf.get("attention_bias"))
        mlp_bias = family == "llama" and bool(hf.get("mlp_bias"))
        # If only some projections have a bias, the others are loaded with a zero bias.
        fields = {"bias": attention_bias or mlp_bias, "qkv_bias": attention_bias}
    is_sliding_qwen = family.startswith("qwen") and hf.get("use_sliding_window")
    if is_sliding_qwen or family in ("mistral", "mixtral"):
        fields["sliding_window"] = hf.get("sliding_window") or 0
    if fields.get("sliding_window") and family in ("qwen2", "qwen3", "mistral"):
        is_sliding = [i >= hf.get("max_window_layers", 0) for i in range(hf["num_hidden_layers"])]
        if layer_types := hf.get("layer_types"):
            is_sliding = [layer_type == "sliding_attention" for layer_type in layer_types]
        if not any(is_sliding):
            fields["sliding_window"] = 0
        elif not all(is_sliding):
            raise create_unsupported_error("layer_types", "mixed sliding and full attention")
    if family in ("mixtral", "qwen3_moe"):
        fields["num_experts"] = hf.get("num_experts") or hf["num_local_experts"]
        fields["experts_per_token"] = hf["num_experts_per_tok"]
        fields["renormalize_experts"] = family == "mixtral" or bool(hf.get("norm_topk_prob"))
    if family == "qwen3_moe":
        fields["ffn_hidden"] = hf["moe_intermediate_size"]
    return fields


def get_model_family(config: GPTConfig) -> str:
    """Return the Hugging Face `model_type` that computes the same function as `config`."""
    layer_types = (config.norm, config.ffn, config.positions)
    if layer_types == ("layer", "gelu", "learned"):
        family = "gpt2"  # missing biases are exported as zeros
        unsupported = {
            "QK-norm": config.qk_norm,
            "grouped queries": config.num_kv_heads != config.num_heads,
            "experts": config.num_experts,
            "--sliding-window": config.sliding_window,
            f"--head-dim {config.head_dim}": config.num_heads * config.head_dim != config.d_model,
        }
    elif layer_types != ("rms", "swiglu", "rope"):
        raise UserError(
            "Cannot export --norm {} with --ffn {} and --positions {}. The supported combinations "
            "are (rms, swiglu, rope) and (layer, gelu, learned).".format(*layer_types)
        )
    elif config.qk_norm:
        family = "qwen3_moe" if config.num_experts else "qwen3"
        unsupported = {"biases": config.bias}
    elif config.num_experts:
        family, unsupported = "mixtral", {"biases": config.bias or config.qkv_bias}
        unsupported["--no-renormalize-experts"] = not config.renormalize_experts
    elif config.qkv_bias and not config.bias:
        family, unsupported = "qwen2", {}
    elif config.sliding_window:
        family, unsupported = "mistral", {"biases": config.bias}
    else:
        family = "llama"
        unsupported = {"a d_model not divisible by num_heads": config.d_model % config.num_heads}
    for feature, is_used in unsupported.items():
        if is_used:
            raise UserError(f"Cannot export: the {family} architecture does not support {feature}.")
    return family


def convert_config_to_hf(config: GPTConfig, family: str) -> dict[str, Any]:
    """Return config.json with every key set, because the defaults differ between families."""
    keys = GPT2_KEYS if family == "gpt2" else LLAMA_KEYS
    hf: dict[str, Any] = {"model_type": family, "architectures": [ARCHITECTURES[family]]}
    hf["dtype"] = "float32"
    hf |= {key: getattr(config, field) for field, key in keys.items()}
    if family == "gpt2":
        dropouts = {"attn_pdrop": 0.0, "embd_pdrop": config.dropout, "resid_pdrop": config.dropout}
        return hf | dropouts | {"activation_function": "gelu_new"}
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": float(config.rope_theta)}
    if config.rope_stretch != 1:
        original_length = min(round(config.rope_stretch_above), config.max_seq_len - 1)
        rope |= {
            "rope_type": "llama3",
            "factor": float(config.rope_stretch),
            "original_max_position_embeddings": original_length,
            "low_freq_factor": original_length / config.rope_stretch_above,
            "high_freq_factor": original_length / config.rope_keep_below,
        }
        hf["rope_scaling"] = rope  # transformers 4 reads `rope_scaling` and `rope_theta`
    hf |= {"rope_parameters": rope, "rope_theta": rope["rope_theta"], "hidden_act": "silu"}
    if family == "llama":
        return hf | {"attention_bias": config.bias, "mlp_bias": config.bias}
    hf["sliding_window"] = config.sliding_window or None
    if family.startswith("qwen"):
        hf |= {"use_sliding_window": bool(config.sliding_window), "max_window_layers": 0}
    if family.startswith("qwen3"):
        hf["attention_bias"] = config.qkv_bias
    if config.num_experts:
        hf["num_local_experts" if family == "mixtral" else "num_experts"] = config.num_experts
        hf["num_experts_per_tok"] = config.experts_per_token
        hf["router_aux_loss_coef"] = config.balance_weight
    if family == "qwen3_moe":
        hf["moe_intermediate_size"] = config.ffn_hidden
        hf["norm_topk_prob"] = config.renormalize_experts
        hf |= {"decoder_sparse_step": 1, "mlp_only_layers": []}
    return hf
