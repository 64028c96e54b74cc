"""Where a run writes its results, and what it stores with them."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch

from gpt import GPT
from gptconfig import GPTConfig
from langur_gpt.checkpoint.manager import CheckpointManager, TrainerState
from langur_gpt.checkpoint.resume import PreviousRun, RunIdentity
from langur_gpt.checkpoint.serialization import CheckpointInfo
from langur_gpt.data.collator import compute_dataset_digest, compute_items_digest
from langur_gpt.file_utils import atomic_write, compute_digest
from langur_gpt.logging_utils import log_info
from langur_gpt.nn.shards import get_local_shard
from langur_gpt.runtime.distributed import broadcast_object, get_rank
from langur_gpt.runtime.folder import RunFolder
from langur_gpt.runtime.micro_batching import MicroBatcher
from tokenizer import Tokenizer

METADATA_KEYS = ("run", "data", "prompts", "base")  # in run.json, read with model.pt


@dataclass(frozen=True)
class Run:
    """Without a `folder`, nothing is written. `info` is stored in the checkpoints."""

    folder: RunFolder | None = None
    tokenizer: Tokenizer | None = None
    info: CheckpointInfo = field(default_factory=CheckpointInfo)
    previous: PreviousRun | None = None  # if the directory has been read already
    tensorboard: bool = False
    wandb: bool = False
    preview: Callable[[GPT], str] | None = None  # printed at each validation but the last
    setup_seconds: float = 0.0  # counted in `max_minutes`
    allow_modified_code: bool = False  # with --resume


def open_run(
    run: Run,
    previous: PreviousRun,
    config: GPTConfig,
    batcher: MicroBatcher,
    optimizer: torch.optim.Optimizer,
    scaler: torch.amp.GradScaler,
    ema_tensors: dict[str, torch.Tensor],
) -> tuple[CheckpointManager, TrainerState]:
    """Restore the matching checkpoint, or else archive the directory's earlier results."""
    model, directory = batcher.engine.model, previous.directory
    excluded = ("params", "lr", "fused")
    groups = [{k: v for k, v in g.items() if k not in excluded} for g in optimizer.param_groups]
    info = run.info | {
        "data_digest": run.info.get("data_digest") or compute_dataset_digest(batcher.data),
        "items_digest": compute_items_digest(batcher.data),
        "loss_probe": broadcast_object(batcher.objective.compute_probe(model)),
        "optimizer": type(optimizer).__name__,
        "rates": repr(groups),
    }
    identity = RunIdentity(model, config, run.tokenizer, info)
    saved = previous.select_checkpoint(identity, run.allow_modified_code)
    info["run"] = saved["info"]["run"] if saved else compute_run_id(identity)
    checkpoints = CheckpointManager(
        directory, config, run.tokenizer, info, model, optimizer, scaler, ema_tensors
    )
    state = TrainerState(seconds=run.setup_seconds)
    if saved:
        state = checkpoints.restore(saved["progress"]["step"])
        log_info(f"Resuming from step {state.step}.")
    elif get_rank() == 0:
        directory.archive_results()
    if get_rank() == 0:
        checkpoints.get_probe(model)  # now, so that it adds nothing to peak memory or to a save
        with atomic_write(directory.metadata) as stream:
            stream.write(json.dumps({k: v for k, v in info.items() if k in METADATA_KEYS}).encode())
    flags = info.get("options", {})
    source_models = [Path(flags[name]) for name in ("init", "teacher") if name in flags]
    if not saved and any(map(directory.contains_checkpoint, source_models)):
        checkpoints.save(state)  # that model was just archived, and a rerun must find it
    return checkpoints, state


def compute_run_id(run: RunIdentity) -> str:
    """A digest of the config, the initial weights, the data, the loss and the optimizer settings."""
    first_weights = [get_local_shard(p).flatten()[:4].tolist() for p in run.model.parameters()]
    info = run.info
    return compute_digest(
        [repr(run.config), first_weights, info["data_digest"], info["loss_probe"], info["rates"]]
    )
