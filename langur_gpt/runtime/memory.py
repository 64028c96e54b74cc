"""A model's parameter count, FLOPs and memory, computed from its config."""

import math
import timeit
from dataclasses import replace

import torch

from gptconfig import GPTConfig
from langur_gpt.errors import UserError
from langur_gpt.hardware import get_hardware
from langur_gpt.runtime.distributed import get_world_size, uses_fsdp


def list_projections(config: GPTConfig, experts: int) -> list[tuple[int, int, bool, int]]:
    """One block's matrices, as (rows, columns, has a bias, count)."""
    d_model, hidden, head_dim = config.d_model, config.ffn_hidden, config.head_dim
    copies = experts if config.num_experts else 1
    return [
        (config.num_heads * head_dim, d_model, config.qkv_bias, 1),
        (config.num_kv_heads * head_dim, d_model, config.qkv_bias, 2),
        (d_model, config.num_heads * head_dim, config.bias, 1),
        (hidden, d_model, config.bias, copies * (2 if config.ffn == "swiglu" else 1)),
        (d_model, hidden, config.bias, copies),
    ]


def count_parameters(config: GPTConfig) -> int:
    """Without adapters."""
    norm = config.d_model * (2 if config.norm == "layer" else 1)
    projections = list_projections(config, config.num_experts)
    block = sum(count * rows * (columns + bias) for rows, columns, bias, count in projections)
    block += 2 * norm + 2 * config.head_dim * config.qk_norm + config.num_experts * config.d_model
    rows = config.vocab_size * (1 if config.tie_embeddings else 2)
    rows += config.max_seq_len * (config.positions == "learned")
    return config.num_layers * block + rows * config.d_model + norm


def count_trainable_parameters(config: GPTConfig) -> int:
    if not config.lora_rank:
        return count_parameters(config)
    projections = list_projections(config, config.num_experts)
    rank_1_size = sum(count * (rows + columns) for rows, columns, _, count in projections)
    return config.num_layers * rank_1_size * config.lora_rank


def count_forward_flops(config: GPTConfig, context: int) -> int:
    """For one token: 2 for each active weight, plus attention over half the context on average."""
    projections = list_projections(config, config.experts_per_token)
    weights = sum(count * rows * columns for rows, columns, _, count in projections)
    weights += config.num_experts * config.d_model
    attention = config.num_heads * config.head_dim * context
    return 2 * (config.num_layers * (weights + attention) + config.vocab_size * config.d_model)


def count_training_flops(config: GPTConfig) -> int:
    """For one token. Backward costs twice the forward pass; frozen weights need half of that."""
    return (2 if config.lora_rank else 3) * count_forward_flops(config, config.train_seq_len)


def count_sampled_flops(config: GPTConfig) -> int:
    """`count_training_flops`, with the head reduced to the size of any sampled softmax."""
    candidate_count = min(config.vocab_size, config.sampled_tokens or config.vocab_size)
    return count_training_flops(replace(config, vocab_size=candidate_count))


def estimate_state_bytes(config: GPTConfig, precision: str) -> int:
    """On each rank: fp32 weights, and for trainable ones a gradient and two moments."""
    total = 4 * count_parameters(config) + 12 * count_trainable_parameters(config)
    if uses_fsdp(config):
        return total // get_world_size()
    if config.lora_rank and precision == "bf16":  # the frozen blocks are held in 16 bits
        total -= 2 * (count_parameters(config) - count_parameters(replace(config, num_layers=1)))
    return total


def estimate_activation_bytes(config: GPTConfig, precision: str) -> int:
    """The activations saved for backward for one sequence, uncompiled."""
    active = config.experts_per_token if config.num_experts else 1
    element_size = 4 if precision == "fp32" else 2
    block = 28 * config.d_model + element_size * (
        8 * config.d_model + 4 * active * config.ffn_hidden
    )
    if config.activation_checkpointing:
        return config.train_seq_len * (config.num_layers * 4 * config.d_model + 2 * block)
    return config.train_seq_len * (config.num_layers + 1) * block


def estimate_memory(
    config: GPTConfig,
    device: torch.device,
    precision: str,
    sequences: int,
    stores_all_logits: bool = False,
) -> int:
    logits = sequences * config.train_seq_len * config.vocab_size
    if not stores_all_logits:
        logits = min(logits, get_hardware(device).max_logits)
    # The logits, their log-softmax in fp32, and both gradients. A CPU chunks the log-softmax too.
    loss = (8 if get_hardware(device).is_cpu and not stores_all_logits else 14) * logits
    loss += 8 * config.vocab_size * config.d_model
    activations = sequences * estimate_activation_bytes(config, precision)
    return estimate_state_bytes(config, precision) + activations + loss


def choose_micro_batch(
    config: GPTConfig, device: torch.device, precision: str, stores_all_logits: bool = False
) -> int:
    """Sequences in one forward pass: on a GPU as many as fit. Raises if not even one fits."""
    hardware = get_hardware(device)
    size, memory = math.ceil(config.sequences_per_step / get_world_size()), hardware.memory
    if config.micro_batch:
        size = min(size, config.micro_batch)
    elif hardware.max_micro_batch_tokens:
        size = min(size, max(1, hardware.max_micro_batch_tokens // config.train_seq_len))
    if memory is None:
        return size
    if (required_bytes := estimate_memory(config, device, precision, 1)) > memory:
        remedy = "Use --activation-checkpointing or a lower --max-seq-len"
        if estimate_state_bytes(config, precision) > memory / 2:
            remedy = "Choose a smaller model, or shard it over more devices with --parallel fsdp"
        raise UserError(
            f"Training {count_parameters(config):,} parameters needs about {required_bytes / 1e9:,.1f} GB of "
            f"memory, and {device} has {memory / 1e9:,.1f} GB available. {remedy}."
        )
    limit = hardware.memory_fraction * memory
    while size > 1 and estimate_memory(config, device, precision, size, stores_all_logits) > limit:
        size = math.ceil(size / 2)
    return size


def estimate_seconds(
    config: GPTConfig, tokens: int, device: torch.device, dtype: torch.dtype
) -> float:
    """A rough estimate: a step reaches about half the FLOP/s of one large matmul."""
    for side in (256, 512, 1024, 2048, 4096):  # until it is long enough to time
        matrix = torch.ones(side, side, device=device, dtype=dtype)
        times = timeit.repeat(lambda m=matrix: (m @ m)[0, 0].item(), number=1, repeat=3)  # type: ignore[misc]
        if min(times) > 0.002:
            break
    flops = tokens * count_sampled_flops(config) / get_world_size()
    return flops / (0.5 * 2 * side**3 / min(times))
