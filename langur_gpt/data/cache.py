"""Cache of files derived from the user's data, rebuilt when they are stale or corrupt."""

import hashlib
import json
import linecache
import sys
from abc import ABC
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import CodeType
from typing import IO, Any

from filelock import FileLock
from tqdm import tqdm

from langur_gpt.data.tokenizer_probe import compute_tokenizer_probe
from langur_gpt.file_utils import atomic_write, compute_digest, get_cache_directory
from langur_gpt.logging_utils import is_main_process
from tokenizer import Tokenizer

CACHE_VERSION = 2


def get_or_create_cache_file(
    kind: str, key: Any, version: Any, write: Callable[[IO[bytes]], Any]
) -> tuple[Path, Any, str]:
    """Return the file's path, the JSON metadata that `write` returned, and the file's digest.

    A new `version` of the same `key` replaces the previous file.
    """
    directory, key_digest = get_cache_directory(), compute_digest([CACHE_VERSION, kind, key])
    path = directory / f"{key_digest}-{compute_digest(version)}.{kind}"
    metadata_path = path.with_suffix(".json")
    with FileLock(directory / f"{key_digest}.lock"):  # one process writes while the others wait
        with suppress(OSError, ValueError, TypeError):
            metadata, checksum = json.loads(metadata_path.read_bytes())
            digest = compute_file_digest(path)
            if checksum == compute_digest([metadata, digest]):
                return path, metadata, digest
        for stale_path in directory.glob(f"{key_digest}-*"):
            stale_path.unlink()
        with atomic_write(path) as stream:
            metadata = write(stream)
        digest = compute_file_digest(path)
        with atomic_write(metadata_path) as stream:
            stream.write(json.dumps([metadata, compute_digest([metadata, digest])]).encode())
        return path, metadata, digest


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def get_tokenizer_key(tokenizer: Tokenizer) -> list[Any]:
    """Return a cache key that covers the tokenizer's state, source files and probe ids."""
    classes = [cls for cls in type(tokenizer).__mro__ if cls not in (ABC, object)]
    paths = {getattr(sys.modules.get(cls.__module__), "__file__", None) or "" for cls in classes}
    definitions = [cls.__qualname__ for cls in classes]
    # A monkeypatched method is defined outside the file of its class.
    for member in [value for owner in (tokenizer, *classes) for value in vars(owner).values()]:
        if isinstance(code := getattr(member, "__code__", None), CodeType):
            paths.add(code.co_filename)
            definitions.append(f"{code.co_qualname}:{code.co_firstlineno}")
    linecache.checkcache()  # rereads edited files; unlike open(), linecache also has notebook cells
    sources = sorted(linecache.getlines(path) for path in paths)
    pattern = getattr(tokenizer, "SPLIT_PATTERN", "")
    code_digest = compute_digest([sources, definitions, pattern])
    return [tokenizer.fingerprint, code_digest, compute_tokenizer_probe(tokenizer)]


def create_progress_bar(unit: str) -> "tqdm[Any]":
    disable = None if is_main_process() else True  # None disables it when stderr is not a terminal
    return tqdm(desc="Tokenizing", unit=unit, unit_scale=True, delay=2, disable=disable)
