"""Saving a model from a custom training loop."""

from dataclasses import replace
from pathlib import Path

from torch import nn

from gpt import GPT
from langur_gpt.checkpoint.manager import add_tokenizer_probe, gather_to_rank_0
from langur_gpt.checkpoint.serialization import CheckpointInfo, save_checkpoint
from langur_gpt.errors import UserError
from langur_gpt.nn.lora import is_adapter, merge_adapter
from langur_gpt.nn.modifications import compute_probe
from langur_gpt.nn.prepacked_linear import PrepackedLinear
from langur_gpt.runtime.distributed import get_rank
from tokenizer import Tokenizer


def save_model(model: nn.Module, tokenizer: Tokenizer, path: str | Path) -> Path:
    """Write what `load_model` and the commands open. Adapters are merged in.

    The model may be compiled or wrapped. If it is sharded, every rank must call this.
    """
    gpt = next((module for module in model.modules() if isinstance(module, GPT)), None)
    if gpt is None or any(isinstance(module, PrepackedLinear) for module in gpt.modules()):
        raise UserError("save_model takes a GPT with plain weights. Load it in fp32.")
    path, tensors = Path(path).expanduser(), gather_to_rank_0(gpt.state_dict())
    if get_rank() == 0:
        weights = {
            n: merge_adapter(n, t, tensors, gpt.config)
            for n, t in tensors.items()
            if not is_adapter(n)
        }
        path = path / "model.pt" if path.is_dir() else path
        path.parent.mkdir(parents=True, exist_ok=True)
        info = CheckpointInfo(probe=add_tokenizer_probe(compute_probe(gpt), tokenizer))
        config = replace(gpt.config, lora_rank=0)
        save_checkpoint(path, config, tokenizer, weights=weights, info=info)
    return path
