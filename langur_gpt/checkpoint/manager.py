"""Saving and restoring a run in progress: with any optimizer, sharded or not."""

from collections import defaultdict
from collections.abc import Callable
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gpt import GPT
from gptconfig import GPTConfig
from langur_gpt.checkpoint.migrations import migrate_optimizer_state
from langur_gpt.checkpoint.serialization import CheckpointInfo, load_checkpoint, save_checkpoint
from langur_gpt.data.tokenizer_probe import compute_tokenizer_probe
from langur_gpt.errors import UserError
from langur_gpt.nn.hooks import get_hook_ids
from langur_gpt.nn.modifications import Probe, compute_probe
from langur_gpt.nn.properties import cache_by_structure
from langur_gpt.nn.shards import get_local_shard, is_sharded, shard_like, unshard
from langur_gpt.runtime.distributed import barrier, get_rank
from langur_gpt.runtime.folder import RunFolder
from tokenizer import Tokenizer

OPTIMIZER_PREFIX = "optimizer/"


@dataclass
class TrainerState:
    """With the weights and the optimizer state, all that resuming needs.

    The schedule, the data position and every random generator follow from the seed and `step`.
    The field names are checkpoint keys.
    """

    step: int = 0
    tokens: int = 0
    seconds: float = 0.0  # including validation and saving
    step_seconds: float = 0.0  # in the steps alone
    validated_at: int = 0
    val_items: int = 0  # size of a periodic validation
    skipped: int = 0  # consecutive steps with a non-finite gradient
    val_loss_before: float | None = None  # of the base model
    before: dict[str, Any] = field(default_factory=dict)  # its other validation metrics
    finished: bool = False


def get_trained_weights(model: GPT) -> dict[str, Tensor]:
    """Parameters and buffers, excluding the parameters that LoRA freezes."""
    parameters = model.named_parameters(remove_duplicate=False) if model.config.lora_rank else ()
    frozen = {name for name, parameter in parameters if not parameter.requires_grad}
    return {name: tensor for name, tensor in model.state_dict().items() if name not in frozen}


def gather_to_rank_0(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Unshard one tensor at a time into rank 0's CPU memory. Other ranks get an empty dict."""
    unsharded = ((name, unshard(tensor)) for name, tensor in tensors.items())
    return {name: tensor.cpu() for name, tensor in unsharded if get_rank() == 0}


def add_tokenizer_probe(model_probe: Probe, tokenizer: Tokenizer | None) -> Probe:
    probe = model_probe.copy()
    if tokenizer:
        probe["tokenizer"] = compute_tokenizer_probe(tokenizer)
    return probe


@torch.no_grad()
def copy_into(tensors: dict[str, Tensor], stored: dict[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        if name not in stored or stored[name].shape != tensor.shape:
            raise UserError(
                f"The checkpoint has no {name} of shape {tuple(tensor.shape)}. Revert the change "
                "to the model, or pass --restart."
            )
        get_local_shard(tensor).copy_(shard_like(stored[name], tensor))


@dataclass(frozen=True)
class CheckpointManager:
    directory: RunFolder
    config: GPTConfig
    tokenizer: Tokenizer | None
    info: CheckpointInfo
    model: GPT
    optimizer: torch.optim.Optimizer
    scaler: torch.amp.GradScaler
    ema_tensors: dict[str, Tensor]
    # Computed once for each run, and again if a callback changes a layer or a hook.
    get_probe: Callable[[GPT], Probe] = field(
        default_factory=lambda: cache_by_structure(
            compute_probe, lambda m: get_hook_ids(m.modules())
        )
    )

    def get_parameters(self) -> dict[str, Tensor]:
        """The optimizer's parameters, in order. Those outside the model are named by index."""
        names = {parameter: name for name, parameter in self.model.named_parameters()}
        parameters = (p for group in self.optimizer.param_groups for p in group["params"])
        return {names.get(p, str(index)): p for index, p in enumerate(parameters)}

    def get_external_parameters(self) -> dict[str, Tensor]:
        return {f"outside/{n}": p.detach() for n, p in self.get_parameters().items() if n.isdigit()}

    def write_file(self, path: Path, info: Any, **contents: Any) -> None:
        info = info | {"probe": add_tokenizer_probe(self.get_probe(self.model), self.tokenizer)}
        save_checkpoint(path, self.config, self.tokenizer, info=info, **contents)

    def save(self, state: TrainerState) -> None:
        path, weights = self.directory.get_step_path(state.step), get_trained_weights(self.model)
        entries = self.get_external_parameters() | self.ema_tensors
        for name, parameter in self.get_parameters().items():
            for key, value in self.optimizer.state.get(parameter, {}).items():
                entries[f"{OPTIMIZER_PREFIX}{name}/{key}"] = value
        contents: dict[str, Any] = {"weights": weights, "optimizer": entries}
        if any(map(is_sharded, weights.values())):
            from langur_gpt.checkpoint.distributed import compute_checksums, save_shards

            sharded = {name: entry for name, entry in entries.items() if is_sharded(entry)}
            save_shards(path.with_suffix(".shards"), weights | sharded)
            contents["weights"] = {}
            contents["optimizer"] = {n: entry for n, entry in entries.items() if n not in sharded}
            if get_rank() == 0:
                contents["shards"] = compute_checksums(path.with_suffix(".shards"))
        if get_rank() == 0:
            contents |= {"progress": asdict(state), "scaler": self.scaler.state_dict()}
            info = {key: value for key, value in self.info.items() if key != "prompts"}
            self.write_file(path, info | {"step": state.step}, **contents)
            self.directory.prune(self.config.keep_checkpoints)
        barrier()

    def restore(self, step: int) -> TrainerState:
        """The checkpoint need not be sharded as the model is now."""
        path, parameters = self.directory.get_step_path(step), self.get_parameters()
        contents, weights = load_checkpoint(path), get_trained_weights(self.model)
        stored, stored_weights = contents.get("optimizer", {}), contents["weights"]
        shapes = {n: t.shape for n, t in stored.items() if isinstance(t, Tensor) and t.ndim}
        if "shards" in contents:
            from langur_gpt.checkpoint.distributed import load_shards, read_shapes

            shapes |= read_shapes(path.with_suffix(".shards"))

        tensors = {}
        for entry, shape in shapes.items():
            if entry.startswith(OPTIMIZER_PREFIX):
                parameter = parameters[entry.split("/")[1]]
                if shape == parameter.shape:  # elementwise state is sharded like its parameter
                    tensors[entry] = torch.empty_like(parameter)
                else:
                    tensors[entry] = torch.empty(shape)
        ema = {n: t for n, t in self.ema_tensors.items() if n in shapes or n in stored}
        targets = weights | tensors | ema | self.get_external_parameters()
        in_shards = {n: targets.pop(n) for n in [*targets] if n in shapes and n not in stored}
        if in_shards:
            load_shards(path.with_suffix(".shards"), in_shards)
        copy_into(targets, stored | stored_weights)
        for name in self.ema_tensors.keys() - ema.keys():  # averaging starts with this resume
            self.ema_tensors[name].copy_(weights[name.removeprefix("average/")])

        state: dict[int, dict[str, Any]] = defaultdict(dict)
        indices = {name: index for index, name in enumerate(parameters)}
        scalars = {
            n: v for n, v in stored.items() if n.startswith(OPTIMIZER_PREFIX) and n not in tensors
        }
        for entry, value in (deepcopy(scalars) | tensors).items():
            _, name, key = entry.split("/")
            state[indices[name]][key] = value
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})
        migrate_optimizer_state(self.optimizer)
        if contents["scaler"]:
            self.scaler.load_state_dict(contents["scaler"])
        if get_rank() == 0:
            self.directory.discard_after(step)
            if contents["progress"]["finished"]:
                self.directory.archive_model(keep_original=True)
        return TrainerState(**contents["progress"] | {"finished": False})
