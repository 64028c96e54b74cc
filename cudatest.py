"""Report the available devices and their training defaults: `python cudatest.py`.

CUDA requires a CUDA build of PyTorch, NVIDIA's driver, and a visible GPU. This script reports
which one is missing, then verifies the device with a forward and backward pass.

>>> round(run_test_step(torch.device("cpu"), "fp32"))  # uniform over 1,000 tokens: ln(1000) = 6.9
7
"""

import torch

from gpt import GPT
from gptconfig import GPTConfig
from langur_gpt.cli.dispatch import handle_user_errors
from langur_gpt.hardware import get_hardware
from langur_gpt.logging_utils import format_duration
from langur_gpt.planning.device_defaults import get_device_defaults
from langur_gpt.runtime.device import DTYPES, choose_device, diagnose_cuda
from langur_gpt.runtime.memory import estimate_seconds


def run_test_step(device: torch.device, precision: str) -> float:
    """Run a forward and backward pass of a small model, and return the loss."""
    model = GPT(GPTConfig(vocab_size=1000, d_model=128, num_heads=2, num_layers=2)).to(device)
    ids = torch.randint(1000, (4, 65), device=device)
    with torch.autocast(device.type, DTYPES[precision], enabled=precision != "fp32"):
        loss = model.loss(ids[:, :-1], ids[:, 1:])
    loss.backward()
    if not all(p.grad is not None and p.grad.isfinite().all() for p in model.parameters()):
        raise SystemExit(f"Non-finite gradients on {device} in {precision}. Try --precision fp32.")
    return loss.item()


def main() -> None:
    print(f"PyTorch {torch.__version__}, CUDA {torch.version.cuda or 'none'}")
    print(f"cpu: {torch.get_num_threads()} threads")
    for index in range(torch.cuda.device_count()):
        print(f"cuda:{index}: {torch.cuda.get_device_name(index)}")
    if not (torch.cuda.is_available() or torch.backends.mps.is_available()):
        print(f"No GPU: {diagnose_cuda()}")
    device = choose_device()
    hardware, preset = get_hardware(device), get_device_defaults(device).preset
    memory = f" and {hardware.memory / 2**30:.1f} GiB" if hardware.memory else ""
    print(f"Training would use {device}{memory}, in {hardware.precision}, with preset {preset}.")
    loss = run_test_step(device, hardware.precision)
    print(f"A forward and backward step works: loss {loss:.2f}, finite gradients.")
    config = GPTConfig.from_preset(preset)
    token_count = config.max_steps * config.tokens_per_step
    seconds = estimate_seconds(config, token_count, device, DTYPES[hardware.precision])
    print(f"The default run would take about {format_duration(seconds)}.")


if __name__ == "__main__":
    with handle_user_errors():
        main()
