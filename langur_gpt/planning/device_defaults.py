"""Training defaults that depend on the device type."""

from dataclasses import dataclass

import torch

from langur_gpt.hardware import get_hardware


@dataclass(frozen=True)
class DeviceDefaults:
    """The field defaults are those of a CPU."""

    preset: str = "tiny"
    auto_minutes: float = 5.0  # time limit of `--preset auto`
    min_tokens_per_step: int = 1024  # in a smaller step, call overhead exceeds the arithmetic
    # A constant and not a measurement, so that a command always reads the same amount of data.
    flops_per_minute: float = 2e13
    finetuning_seq_len: int = 512
    finetuning_tokens_per_step: int = 1024
    finetuning_max_steps: int = 100  # exceeded only to complete the first epoch
    grpo_prompts_per_step: int = 4
    grpo_min_new_tokens: int = 32  # lower bound of the default --max-new-tokens


DEVICE_DEFAULTS = {
    "cpu": DeviceDefaults(),
    "mps": DeviceDefaults(min_tokens_per_step=4096, flops_per_minute=6e13),
    "cuda": DeviceDefaults(
        preset="small",
        auto_minutes=15.0,
        min_tokens_per_step=16384,
        flops_per_minute=1e16,
        finetuning_seq_len=1024,
        finetuning_tokens_per_step=8192,
        finetuning_max_steps=2000,
        grpo_prompts_per_step=16,
        grpo_min_new_tokens=256,  # a GPU can afford chain-of-thought completions
    ),
}


def get_device_defaults(device: torch.device) -> DeviceDefaults:
    return DEVICE_DEFAULTS[get_hardware(device).kind]
