"""The flags that a checkpoint stores, and the unfinished run that a plan continues."""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from gptconfig import get_field_names
from langur_gpt.checkpoint.resume import PreviousRun
from langur_gpt.errors import UserError
from langur_gpt.evaluation.metrics import BUILT_IN_METRICS
from langur_gpt.planning.data_config import Sources
from langur_gpt.planning.hyperparameters import LENGTH_FIELDS
from langur_gpt.planning.options import TrainArgs
from langur_gpt.runtime.distributed import broadcast_object, get_rank
from langur_gpt.runtime.folder import RunFolder

FileStats = dict[str, list[int]]
TRANSIENT_FLAGS = {"out", "resume", "restart", "device", "json", "allow_modified_code"}
PATH_FLAGS = {"data", "val_data", "init", "teacher", "tokenizer"}
RESERVED_NAMES = ("sample", "wikitext", "gpt2", "char", "bpe")

# Config fields that a resumed run keeps, because planning derives them from measured throughput.
PLANNED_FIELDS = ["token_noise", "average", "exact_end", "counted_start", "dropout"]
PLANNED_FIELDS += ["weight_decay", "min_lr_ratio", "sampled_tokens", "warmup_steps"]


def get_stored_flags(options: TrainArgs, preset: str) -> dict[str, Any]:
    """Return the flags to store in checkpoints, valid from any working directory and device."""
    flags = {n: value for n, value in options.to_flags().items() if n not in TRANSIENT_FLAGS}
    for name in flags.keys() & PATH_FLAGS:
        specs = [flags[name]] if isinstance(flags[name], str) else flags[name]
        paths = [make_absolute(name, spec) for spec in specs]
        flags[name] = paths[0] if len(paths) == 1 else paths
    return flags if options.init else flags | {"preset": preset}


def make_absolute(flag_name: str, spec: str) -> str:
    """Return a local path or glob as an absolute path, and a hub id or reserved name unchanged."""
    path = os.path.expanduser(spec)
    is_reserved = flag_name not in ("init", "teacher") and path in RESERVED_NAMES
    is_local = os.path.exists(path) or path.endswith(".pt") or set(path) & set("*?[")
    return os.path.abspath(path) if is_local and not is_reserved else spec


def merge_stored_flags(options: TrainArgs, previous: PreviousRun) -> TrainArgs:
    """For --resume. Any given length flag replaces all the stored ones."""
    stored = previous.info.get("options", {})
    if LENGTH_FIELDS & options.hyperparameters.keys():
        stored = {name: value for name, value in stored.items() if name not in LENGTH_FIELDS}
    if stored.get("reward", "exact") not in BUILT_IN_METRICS and not options.reward:
        raise UserError(
            f"A checkpoint may not execute code. If you trust it, pass --reward {stored['reward']}."
        )
    return TrainArgs.from_flags(stored | options.to_flags())


def has_same_flags(checkpoint: dict[str, Any], flags: dict[str, Any]) -> bool:
    """Compare the flags that affect the trained weights."""
    stored = checkpoint["info"].get("options", {})
    names = (stored | flags).keys() - get_field_names("routine") - {"tensorboard", "wandb"}
    return all(stored.get(name) == flags.get(name) for name in names)


def get_file_stats(sources: Sources) -> FileStats:
    """Return the size and modification time of each data file."""
    local_sources = (source for source in sources.train + sources.val if source.files)
    return {path: stats[:2] for source in local_sources for path, *stats in source.get_version()}


def get_checkpoint_stats(directory: RunFolder) -> FileStats:
    """Lock `directory`, and return the size and timestamps of each checkpoint file and shard."""
    stats = {}
    if get_rank() == 0 and directory.checkpoints.exists():
        directory.lock()
        for pattern in ("checkpoint_step_*.pt", "checkpoint_step_*.shards/*"):
            for path in directory.checkpoints.glob(pattern):
                with suppress(OSError):  # such as a broken link, which loading reports
                    stat = path.stat()
                    stats[str(path.absolute())] = [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
    return broadcast_object(stats)


def iterate_unfinished_checkpoints(previous: PreviousRun) -> Iterator[dict[str, Any]]:
    """Yield the output directory's unfinished run, then those in its earlier_runs/."""
    if previous.restart:
        return
    if previous.is_resumable:
        yield previous.saved
    for directory in previous.directory.list_earlier_runs():
        checkpoint = directory.load_latest_checkpoint(verify=False)
        if checkpoint and not checkpoint["progress"]["finished"]:
            yield checkpoint


def find_resumable_checkpoint(
    previous: PreviousRun, flags: dict[str, Any], sources: Sources
) -> dict[str, Any]:
    """Return the metadata of the checkpoint to resume, or an empty dict."""
    if previous.resume:
        return previous.saved
    if get_rank() == 0:
        file_stats = get_file_stats(sources)
        for checkpoint in iterate_unfinished_checkpoints(previous):
            has_same_files = checkpoint["info"].get("files", file_stats) == file_stats
            if has_same_files and has_same_flags(checkpoint, flags):
                return broadcast_object(checkpoint)
    return broadcast_object({})


def get_planned_settings(checkpoint: dict[str, Any], has_new_length: bool) -> dict[str, Any]:
    """Return the checkpoint's planned fields. With a new length, tunable ones are derived again."""
    config = checkpoint["config"]
    excluded = get_field_names("tunable") if has_new_length else []
    return {name: config[name] for name in PLANNED_FIELDS if name not in excluded}
