"""Read text in any encoding or compression format, and write files atomically."""

import bz2
import codecs
import gzip
import hashlib
import io
import json
import lzma
import os
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from langur_gpt.errors import UserError, summarize_error

File = Path | zipfile.Path
BLOCK_BYTES = 2**18
RENAME_RETRY_DELAYS = [0.05 * 2**n for n in range(10)]  # 51 seconds in total
COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz", ".zst")


def get_file_format(file: File) -> str:
    """Return the extension without any compression suffix: `.jsonl` for `Corpus.JSONL.gz`."""
    name = Path(file.name.lower())
    return (name.with_suffix("") if name.suffix in COMPRESSION_SUFFIXES else name).suffix


def open_bytes(file: File) -> Any:
    extension = Path(file.name.lower()).suffix
    if extension == ".zst":
        import pyarrow

        return pyarrow.input_stream(file.open("rb"), compression="zstd")
    openers: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
    if extension in openers:
        return openers[extension](file if isinstance(file, Path) else file.open("rb"))
    return file.open("rb")


def read_blocks(file: File, encoding: str = "utf-8") -> Iterator[str]:
    """Yield the text in blocks, with LF line endings. A BOM overrides `encoding`."""
    try:
        with open_bytes(file) as stream:
            yield from decode_blocks(stream, str(file), encoding)
    except (OSError, EOFError, lzma.LZMAError, zlib.error, zipfile.BadZipFile) as error:
        raise UserError(f"Cannot read {file}: {summarize_error(error)}. Check the file.") from error


def decode_blocks(stream: IO[bytes], name: str, encoding: str) -> Iterator[str]:
    import webencodings

    fallback = webencodings.Encoding(encoding, codecs.lookup(encoding))
    decoder = webencodings.IncrementalDecoder(fallback, errors="strict")
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    bytes_read, is_final = 0, False
    while not is_final:
        block = stream.read(BLOCK_BYTES)
        bytes_read, is_final = bytes_read + len(block), not block
        try:
            text = newlines.decode(decoder.decode(block, is_final), is_final)
        except UnicodeDecodeError as error:
            offset = bytes_read - len(error.object) + error.start
            raise UserError(
                f"{name} is not {error.encoding} text: byte 0x{error.object[error.start]:02x} at "
                f"offset {offset}. Convert it to UTF-8, or remove it if it is binary. If all "
                "files share another encoding, pass it, as in --encoding latin-1."
            ) from error
        except UnicodeError as error:  # UTF-16 without a BOM
            raise UserError(f"{name}: {error}. Try --encoding {encoding}-le.") from error
        if "\0" in text:
            raise UserError(
                f"{name} has NUL bytes, so it looks binary. Remove it, or if it is UTF-16 "
                "without a byte-order mark, pass --encoding utf-16-le."
            )
        if text:
            yield text


def read_lines(file: File, encoding: str = "utf-8") -> Iterator[str]:
    """Yield lines with their endings. Split only at LF: JSON strings may contain U+2028."""
    pending: list[str] = []
    for block in read_blocks(file, encoding):
        *complete_lines, tail = block.split("\n")
        for line in complete_lines:
            yield "".join([*pending, line, "\n"])
            pending = []
        pending.append(tail)
    if any(pending):
        yield "".join(pending)


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {summarize_error(error)}. Copy it again.") from error
    if not isinstance(value, dict):
        raise UserError(f"{path} must contain a JSON object. Copy it again.")
    return value


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def rename_with_retry(move: Callable[[Path, Path], Any], source: Path, target: Path) -> None:
    """Retry `move`, which fails on Windows while e.g. a virus scanner has the file open."""
    for delay in RENAME_RETRY_DELAYS:
        try:
            move(source, target)
            return
        except PermissionError:
            time.sleep(delay)
    move(source, target)


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Write a temporary file, then rename it, so that a crash never leaves `path` incomplete."""
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        with temporary_path.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        rename_with_retry(os.replace, temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)


def compute_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


def get_cache_directory() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "langur-gpt"
    directory = Path(os.environ.get("LANGUR_GPT_CACHE") or default)
    directory.mkdir(parents=True, exist_ok=True)
    return directory
