"""Opening the base model (--init) and the teacher, in the version that the run started with."""

import os
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from langur_gpt.checkpoint.resume import PreviousRun
from langur_gpt.errors import UserError
from langur_gpt.formats.base_resolver import copy_base_checkpoint
from langur_gpt.formats.loader import find_base, find_checkpoint, open_model
from langur_gpt.formats.stored import StoredModel
from langur_gpt.planning.options import TrainArgs
from langur_gpt.planning.resuming import has_same_flags, iterate_unfinished_checkpoints
from langur_gpt.runtime.distributed import broadcast_object, get_rank
from langur_gpt.runtime.folder import RunFolder
from options import format_flag


def open_base(
    options: TrainArgs, previous: PreviousRun, flags: dict[str, Any]
) -> StoredModel | None:
    if not options.init:
        return None
    if conflicts := {"preset", "tokenizer"} & options.to_flags().keys():
        flag = format_flag(min(conflicts))
        raise UserError(f"--init determines the architecture and the tokenizer. Omit {flag}.")
    if not options.data:
        raise UserError("--init requires --data: the text or the examples to fine-tune on.")
    original_base = find_original_base(options.init, previous, flags)
    return original_base or copy_and_open_model(options.init, previous.directory)


def open_teacher(
    source: str | None, previous: PreviousRun, flags: dict[str, Any]
) -> StoredModel | None:
    """A teacher in the output directory is copied, because the student will overwrite it."""
    if not source:
        return None
    if not previous.directory.contains_checkpoint(Path(source).expanduser()):
        return open_model(source)
    for checkpoint in iterate_unfinished_checkpoints(previous):
        teacher_hash = checkpoint["info"].get("method", {}).get("teacher")
        if teacher_hash and (previous.resume or has_same_flags(checkpoint, flags)):
            return find_base({"hash": teacher_hash}, previous.directory.model.resolve())
    return copy_and_open_model(source, previous.directory)


def copy_and_open_model(source: str, output_directory: RunFolder) -> StoredModel:
    """Copy the checkpoints that `source` consists of, since their run may replace or prune them."""
    model, path = open_model(source), find_checkpoint(source)
    if get_rank() == 0 and (path or model.base_checkpoints):
        output_directory.lock()
        for base_path in model.base_checkpoints:
            copy_base_checkpoint(base_path, output_directory.checkpoints)
        if path:
            path = copy_base_checkpoint(path, output_directory.checkpoints)
    if not path:
        return model
    return open_model(broadcast_object(path), model.adapter.base.source if model.adapter else None)


def find_original_base(
    source: str, previous: PreviousRun, flags: dict[str, Any]
) -> StoredModel | None:
    """Return the base of the unfinished run that this one continues.

    `source` may since have been deleted, trained further, or overwritten by that run's output.
    """
    path, directory = Path(source).expanduser(), previous.directory
    for checkpoint in iterate_unfinished_checkpoints(previous):
        if checkpoint["info"].get("options", {}).get("init") != os.path.abspath(path):
            continue
        is_current, is_repeat = checkpoint is previous.saved, has_same_flags(checkpoint, flags)
        open_original = partial(find_base, checkpoint["info"]["base"], directory.model.resolve())
        overwrites_base = (is_current or is_repeat) and directory.contains_checkpoint(path)
        if (is_current and previous.resume) or overwrites_base:
            return open_original()
        if is_repeat:
            with suppress(UserError):
                original = open_original()
                run_id = original.info.get("run")
                if not path.exists() or open_model(source).info.get("run", 0) == run_id:
                    return original
    return None
