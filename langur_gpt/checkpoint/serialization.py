"""Reading and writing a checkpoint file. docs/formats.md describes its contents."""

import dataclasses
import errno
import json
import os
import pickle
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import torch

from gptconfig import GPTConfig
from langur_gpt.checkpoint.migrations import VERSION, migrate_checkpoint
from langur_gpt.errors import UserError, summarize_error
from langur_gpt.file_utils import atomic_write
from langur_gpt.nn.modifications import Probe
from tokenizer import Tokenizer

FORMAT = "langur-gpt"
METADATA_FILENAME = "run.json"


class BaseReference(TypedDict):
    """Identifies the model that was fine-tuned."""

    source: NotRequired[str]  # a path or a hub id
    hash: str


class CheckpointInfo(TypedDict, total=False):
    step: int
    run: str  # an id, the same in all files of one run
    val_loss: float | None
    val_items: int
    probe: Probe
    base: BaseReference
    conversations: bool
    preferences: bool  # whether it was trained with DPO, with its base as the reference
    # The rest may contain the user's text or paths, and is never in `model.pt`.
    data: str
    prompts: list[list[int]]
    files: dict[str, list[int]]  # each data file's size and modification time
    limits: list[int | None]  # each source's token limit
    auto: dict[str, Any]  # the flags that `--preset auto` chose
    method: dict[str, Any]  # the name and settings of a non-default objective
    date: str  # passed to the chat template
    options: dict[str, Any]  # the flags
    # With the config, the tokenizer and the probe, these decide whether a run is resumed.
    data_digest: str
    items_digest: str
    loss_probe: float | None
    optimizer: str
    rates: str  # the optimizer's parameter groups


def strip_private_info(info: CheckpointInfo) -> CheckpointInfo:
    public = CheckpointInfo(run=info["run"], conversations=info.get("conversations", False))
    if info.get("preferences"):
        public["preferences"] = True
    if base := info.get("base"):
        is_hub_id = not os.path.isabs(base.get("source", os.sep))
        public["base"] = base if is_hub_id else BaseReference(hash=base["hash"])
    return public


def read_run_metadata(path: Path, info: CheckpointInfo) -> CheckpointInfo:
    """The private info of the checkpoint at `path`, if it is still in its run's directory."""
    with suppress(OSError, ValueError, AttributeError):
        metadata = json.loads(path.with_name(METADATA_FILENAME).read_bytes())
        if metadata.get("run") == info.get("run"):
            return metadata
    return CheckpointInfo()


class DamagedCheckpoint(UserError):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(
            f"{path} is damaged or is not a Langur GPT checkpoint ({cause}). Use another "
            "checkpoint of the run, or copy this one again."
        )


def save_checkpoint(
    path: Path, config: GPTConfig, tokenizer: Tokenizer | None, **contents: Any
) -> None:
    header = {"format": FORMAT, "version": VERSION, "config": dataclasses.asdict(config)}
    try:
        with atomic_write(path) as stream:
            torch.save(header | {"tokenizer": tokenizer and tokenizer.state} | contents, stream)
    except (OSError, RuntimeError) as error:
        raise create_write_error(path, error) from error


def create_write_error(path: Path, error: BaseException) -> UserError:
    cause: BaseException | None = error  # torch wraps the OSError in another exception
    while cause and not isinstance(cause, OSError):
        cause = cause.__context__
    reason = cause.strerror if isinstance(cause, OSError) else summarize_error(error)
    if isinstance(cause, OSError) and cause.errno == errno.ENOSPC:
        reason = "the disk is full"
    remedy = "Free some disk space"
    if isinstance(cause, PermissionError):
        remedy = "Close any program that has it open, and check its permissions"
    return UserError(
        f"Cannot write {path}: {reason}. Earlier checkpoints are intact. {remedy}, then run the "
        "same command to resume."
    )


def load_checkpoint(path: Path, verify: bool = True) -> dict[str, Any]:
    """Tensors are memory-mapped. No code from the file runs."""
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not verify the checksums
            if verify and archive.testzip():
                raise DamagedCheckpoint(path, "a checksum does not match")
        # Windows cannot move or replace a file while it is mapped.
        contents = torch.load(path, map_location="cpu", weights_only=True, mmap=os.name != "nt")
    except (UserError, PermissionError):
        raise
    except pickle.UnpicklingError as error:
        raise DamagedCheckpoint(
            path, "it contains objects other than tensors and plain data"
        ) from error
    except (OSError, RuntimeError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise DamagedCheckpoint(path, summarize_error(error)) from error
    if not isinstance(contents, dict) or contents.get("format") != FORMAT:
        raise DamagedCheckpoint(path, "it has no format key")
    if contents.get("version") not in range(1, VERSION + 1):
        raise UserError(
            f"{path} has format version {contents.get('version')}, and this release reads "
            f"up to {VERSION}. Upgrade langur-gpt."
        )
    if missing := {"config", "tokenizer", "weights", "info"} - contents.keys():
        raise DamagedCheckpoint(path, f"it lacks {', '.join(sorted(missing))}")
    migrate_checkpoint(contents)
    return contents
