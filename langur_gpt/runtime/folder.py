"""A run's directory: its files, its lock, and the archive of earlier runs."""

import os
import re
import shutil
import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from langur_gpt.checkpoint.serialization import (
    METADATA_FILENAME,
    DamagedCheckpoint,
    load_checkpoint,
)
from langur_gpt.errors import UserError
from langur_gpt.file_utils import atomic_write, rename_with_retry
from langur_gpt.logging_utils import log_info
from langur_gpt.runtime.distributed import barrier, get_rank

NFS_TIMEOUT_SECONDS = 65  # for up to a minute, NFS caches that a file was missing
HEADER_KEYS = ("version", "config", "tokenizer", "info", "progress")
STEP_FILE = re.compile(r"checkpoint_step_(\d+)\.(pt|shards|damaged)")


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.checkpoints = self.path / "checkpoints"
        self.model = self.checkpoints / "model.pt"
        self.metadata = self.checkpoints / METADATA_FILENAME
        self.metrics = self.path / "metrics.jsonl"
        self.plot = self.path / "loss_curve.png"
        self.tensorboard = self.path / "tensorboard"
        self._lock, self._nesting_depth = FileLock(self.checkpoints.absolute() / ".lock"), 0
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"--out {path} is a file. Pass a directory.")

    def __enter__(self) -> "RunFolder":
        self._nesting_depth += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._nesting_depth -= 1
        if not self._nesting_depth:
            self._lock.release(force=True)

    def lock(self) -> None:
        """The lock is held until the outermost `with` block or the process ends."""
        if get_rank() == 0:
            self.checkpoints.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire(timeout=0)
            except Timeout as error:
                raise UserError(
                    f"Another run is writing to {self.path.resolve()}. Wait for it, or choose "
                    "another --out."
                ) from error

    def lock_and_verify(self) -> None:
        """Lock the directory, and check that every rank can see it."""
        self.lock()
        barrier()
        deadline = time.monotonic() + NFS_TIMEOUT_SECONDS
        while not self.checkpoints.exists():
            if time.monotonic() > deadline:
                raise UserError(
                    f"Rank {get_rank()} cannot see {self.path}. Put --out on a shared disk."
                )
            time.sleep(0.5)
            for directory in reversed(self.checkpoints.absolute().parents):
                with suppress(OSError):  # listing a directory refreshes the NFS cache
                    os.listdir(directory)

    def contains_checkpoint(self, model: Path) -> bool:
        """Whether `model` names a checkpoint in this directory."""
        path, checkpoints = model.resolve(), self.checkpoints.resolve()
        return checkpoints in (path, path.parent, path / "checkpoints")

    def get_step_path(self, step: int) -> Path:
        return self.checkpoints / f"checkpoint_step_{step}.pt"

    def list_saved_steps(self) -> list[int]:
        """Newest first."""
        matches = (STEP_FILE.fullmatch(path.name) for path in self.checkpoints.glob("*.pt"))
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def load_latest_checkpoint(self, verify: bool = True) -> dict[str, Any] | None:
        """The latest checkpoint that passes the integrity check, without its tensors."""
        for step in self.list_saved_steps():
            path = self.get_step_path(step)
            try:
                contents = load_checkpoint(path, verify)
                if verify and (checksums := contents.get("shards")):
                    from langur_gpt.checkpoint.distributed import compute_checksums

                    if compute_checksums(path.with_suffix(".shards")) != checksums:
                        raise DamagedCheckpoint(path, "its shards have changed")
                return {key: contents[key] for key in HEADER_KEYS}
            except DamagedCheckpoint:
                log_info(f"{path} is damaged; trying the previous checkpoint.")
        return None

    def discard_after(self, step: int) -> None:
        """Delete partial files, and rename the damaged checkpoints after `step`."""
        for partial in self.checkpoints.glob(".*.pt.partial"):
            partial.unlink()
        for saved_step in self.list_saved_steps():
            if saved_step > step:
                path = self.get_step_path(saved_step)
                path.replace(path.with_suffix(".damaged"))
        self.prune(len(self.list_saved_steps()))

    def prune(self, keep: int) -> None:
        for step in self.list_saved_steps()[keep:]:
            with suppress(PermissionError):  # on Windows, while open; the next save retries
                self.get_step_path(step).unlink()
        for shards in self.checkpoints.glob("checkpoint_step_*.shards"):
            if not shards.with_suffix(".pt").exists():
                shutil.rmtree(shards)

    def get_next_archive_path(self) -> Path:
        paths = (self.path / "earlier_runs" / str(number) for number in count(1))
        return next(path for path in paths if not path.exists())

    def archive_model(self, keep_original: bool) -> None:
        """Copy `model.pt` before a resumed run overwrites it: it may be an adapter's base."""
        if self.model.exists():
            target = self.get_next_archive_path() / "checkpoints" / "model.pt"
            target.parent.mkdir(parents=True)
            with self.model.open("rb") as source, atomic_write(target) as stream:
                shutil.copyfileobj(source, stream)
            if not keep_original:
                self.model.unlink()
            log_info(f"Kept a copy of {self.model} at {target}")

    def list_earlier_runs(self) -> list["RunFolder"]:
        """Newest first."""
        archives = [path for path in self.path.glob("earlier_runs/*/") if path.name.isdigit()]
        return [RunFolder(path) for path in sorted(archives, key=lambda path: -int(path.name))]

    def move_results(self, destination: Path) -> bool:
        """Move only the files that a run writes. A base model stays: other runs may use it."""
        steps = [path for path in self.checkpoints.glob("*") if STEP_FILE.fullmatch(path.name)]
        events = self.tensorboard.glob("events.out.tfevents.*.langur")
        paths = (self.model, self.metrics, self.plot, *events, *steps)
        results = [path for path in paths if path.exists()]
        if results and self.metadata.exists():
            results.insert(0, self.metadata)
        for path in results:
            target = destination / path.relative_to(self.path)
            target.parent.mkdir(parents=True, exist_ok=True)
            rename_with_retry(shutil.move, path, target)
        return bool(results)

    def archive_results(self) -> None:
        if self.move_results(destination := self.get_next_archive_path()):
            log_info(f"Moved the earlier run's results to {destination}")

    def restore_results(self, archive: "RunFolder") -> None:
        self.archive_results()
        archive.move_results(self.path)
        for directory in (archive.checkpoints, archive.tensorboard, archive.path):
            with suppress(OSError):
                directory.rmdir()
