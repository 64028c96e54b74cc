"""List the data files in a directory or zip archive, and group them into splits by name."""

import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePath

from langur_gpt.data.readers import RECORD_FORMATS
from langur_gpt.errors import UserError
from langur_gpt.file_utils import File, get_file_format
from langur_gpt.logging_utils import log_info

SYSTEM_FILE_NAMES = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "icon\r"}
# The files of a run whose --out is inside its --data, and the first lines that a run logs.
RUN_OUTPUT_PATH = re.compile(
    r"(^|/)(loss_curves?\.png|inspection/\w+\.png|tensorboard/events\.out\.tfevents\.[^/]*|checkpoints/"
    r"(model\.pt|run\.json|base_\w+\.pt|checkpoint_step_\d+\.(pt|damaged|shards/[^/]*)))$"
)
RUN_STDERR_HEADER = re.compile(rb"Data: {5}.*\r?\nModel: {4}")
RUN_RESULT_HEADER = re.compile(rb'Trained on .* steps in |\{"steps?": \d+, "tokens"')
SPLIT_PATTERNS = {
    "train": "train|training",
    "valid": "valid|validation|val|dev|eval",
    "test": "test|testing",
}
EXACT_SPLIT_NAME = re.compile(rf"(train|test|{SPLIT_PATTERNS['valid']})\.")
METADATA_NAME = re.compile(r"(readme|licen[cs]e|citation|metadata|dataset_infos?|vocab)(\.|$)")
TEXT_FORMATS = (*RECORD_FORMATS, ".txt", ".text", ".raw", ".tokens", ".md", "")


def is_ignored_name(name: str) -> bool:
    return name.startswith(".") or name.endswith("~") or name.lower() in SYSTEM_FILE_NAMES


def is_run_log(path: Path) -> bool:
    """Return whether `path` receives this process's output, or starts with a run's output."""
    for descriptor in (1, 2):
        with suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return True
    prefix = b""
    with suppress(OSError), path.open("rb") as stream:  # the reader reports an unreadable file
        prefix = stream.read(2**14)
    return bool(RUN_STDERR_HEADER.search(prefix) or RUN_RESULT_HEADER.match(prefix))


def list_data_files(path: Path, is_explicit: bool = True) -> Iterator[File]:
    """Yield `path`, or the files in it, sorted by name. An explicit file is never skipped."""
    if path.is_dir():
        for child in sorted(path.iterdir()):
            if not is_ignored_name(child.name):
                yield from list_data_files(child, is_explicit=False)
    elif not path.is_file():
        raise UserError(f"{path} is a pipe or a broken link. Save the text to a file first.")
    elif path.suffix.lower() == ".zip":
        if not zipfile.is_zipfile(path):
            raise UserError(f"{path} is not a valid zip archive. Download or copy it again.")
        archive = zipfile.Path(path).root  # iterdir() would rescan all names for each directory
        for parts in sorted(name.split("/") for name in set(archive.namelist())):
            name = "/".join(parts)
            if parts[-1] and not (any(map(is_ignored_name, parts)) or RUN_OUTPUT_PATH.search(name)):
                yield zipfile.Path(archive, name)
    elif is_explicit:
        yield path
    elif path.stat().st_size and not RUN_OUTPUT_PATH.search(path.absolute().as_posix()):
        if not is_run_log(path):
            yield path
        elif path.name != "metrics.jsonl":
            log_info(f"Skipping {path}, a training log. To read it, pass it to --data.")


def get_split_name(relative_path: PurePath) -> str:
    """Return the split in a path such as `wiki.valid.raw` or `test/a.txt`, or "" if it has none."""
    for part in reversed(relative_path.parts):
        for split, pattern in SPLIT_PATTERNS.items():
            if re.search(rf"(^|[._-])({pattern})([._\d-]|$| set| data)", part):
                return split
    return ""


def group_files_by_split(files: list[File]) -> dict[str, list[File]]:
    """Map each split name to its files, and "" to the others. Return {} if there are no splits."""
    root = os.path.commonpath([os.path.abspath(str(file)) for file in files])
    splits: dict[str, list[File]] = {}
    exact_splits: dict[str, list[File]] = {}  # top-level files such as `valid.txt`
    unassigned = []  # files that name no split and are not metadata
    for file in files:
        path = PurePath(os.path.relpath(str(file), root).lower())
        is_text = get_file_format(file) in TEXT_FORMATS
        split = get_split_name(path) if is_text else ""
        splits.setdefault(split, []).append(file)
        if split and EXACT_SPLIT_NAME.match(str(path)):
            exact_splits.setdefault(split, []).append(file)
        if not split and not METADATA_NAME.match(path.name) and (is_text or path.parent.name):
            unassigned.append(file)

    if "train" in splits and splits.keys() & {"valid", "test"}:
        if "train" in exact_splits or not unassigned:
            return splits
        if "valid" not in exact_splits:
            log_info(
                f"Ignoring the split names in {root}, because {unassigned[0]} has none. To use "
                "them, move that file, or pass each split to --data and --val-data."
            )
    if "valid" in exact_splits:  # all files that are not held out are the training split
        held_out = [*exact_splits["valid"], *exact_splits.get("test", [])]
        if train_files := [file for file in files if file not in held_out]:
            return exact_splits | {"train": train_files}
    return {}
