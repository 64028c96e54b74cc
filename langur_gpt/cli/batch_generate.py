"""`generate --data FILE --out FILE`: add a completion to every row of a tabular file."""

import json
import os
import random
from collections.abc import Iterator
from contextlib import suppress
from itertools import batched, islice
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from tqdm import tqdm

from langur_gpt.cli import common
from langur_gpt.cli.args import GenerateArgs
from langur_gpt.data import readers
from langur_gpt.data.chat_formats import PROMPT_OR_MESSAGE_COLUMNS
from langur_gpt.data.readers import Columns, Record
from langur_gpt.errors import UserError
from langur_gpt.file_utils import compute_digest, get_file_format
from langur_gpt.formats.stored import hash_files
from langur_gpt.inference.text import generate
from langur_gpt.logging_utils import escape_control_characters, log_info

ROWS_PER_CHUNK = 128  # an interrupted job loses at most one chunk
# Flags that may change on resume. The model and the data are compared by content instead.
UNHASHED_FLAGS = {"model", "data", "out", "json", "allow_modified_code"}
UNHASHED_FLAGS |= {"device", "batch_size", "compile", "speculate"}


def add_columns(row: dict[str, Any], columns: dict[str, Any]) -> dict[str, Any]:
    """Prefix the new `columns` with `model_` until none overwrites a column of `row`."""
    prefix = ""
    while any(prefix + name in row for name in columns):
        prefix += "model_"
    return row | {prefix + name: value for name, value in columns.items()}


def start_or_resume_job(
    output_path: Path, state_path: Path, job_digest: str, seed: int | None
) -> tuple[int, int]:
    """Return the number of complete lines that this job has already written, and its seed."""
    if not output_path.exists():
        seed = random.randrange(2**31) if seed is None else seed
        state_path.write_text(json.dumps([job_digest, seed]))
        return 0, seed
    with suppress(OSError, ValueError):
        stored_digest, seed = json.loads(state_path.read_bytes())
        if stored_digest == job_digest:
            with output_path.open("r+b") as stream:
                line_sizes = [len(line) for line in stream if line.endswith(b"\n")]
                stream.truncate(sum(line_sizes))
            log_info(f"Resuming after {len(line_sizes):,} completions.")
            return len(line_sizes), int(seed or 0)
    raise UserError(f"{output_path} exists and this job cannot resume it. Choose another --out.")


def generate_for_records(args: GenerateArgs) -> None:
    input_path, output_path = Path(args.data or "").expanduser(), Path(args.out or "").expanduser()
    is_jsonl = output_path.suffix.lower() in (".jsonl", ".ndjson")
    if get_file_format(input_path) not in readers.RECORD_FORMATS or not is_jsonl:
        raise UserError("--data takes a CSV, JSON, JSONL or Parquet file, and --out a .jsonl file.")
    column = args.prompt_column and readers.normalize_column_name(args.prompt_column)
    model, stored = common.load_model_from_args(args)
    builder = common.create_prompt_builder(args, stored, Columns(prompt=column))

    def read_rows() -> Iterator[Record]:
        names = [*sorted(PROMPT_OR_MESSAGE_COLUMNS), "text"]
        return readers.read_records(
            input_path, args.encoding, column or "prompt", names, preserve_names=True
        )

    def encode_row(location: str, row: dict[str, Any]) -> list[int]:
        return builder.encode_row(location, readers.normalize_keys(row))

    # Encode every row first, so that an invalid one fails before generation starts.
    if not (row_count := sum(1 for record in read_rows() if encode_row(*record))):
        raise UserError(f"{input_path} has no rows. Check --data.")
    flags = {name: value for name, value in vars(args).items() if name not in UNHASHED_FLAGS}
    job_digest = compute_digest([flags, stored.hash, hash_files([input_path])])
    kwargs = common.get_generation_kwargs(args, stored) | {"samples": args.samples}
    state_path = output_path.with_name(f".{output_path.name}.unfinished")
    lock_path = output_path.with_name(f".{output_path.name}.lock")
    output_path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(lock_path, timeout=0):
            line_count, seed = start_or_resume_job(output_path, state_path, job_digest, args.seed)
            # Resume at a chunk boundary, because each chunk's seed depends on its first row.
            start = line_count // args.samples // ROWS_PER_CHUNK * ROWS_PER_CHUNK
            progress_bar = tqdm(total=row_count, initial=start, unit=" rows", delay=2, disable=None)
            with output_path.open("ab") as stream, progress_bar:
                for records in batched(islice(read_rows(), start, None), ROWS_PER_CHUNK):
                    prompts = [encode_row(*record) for record in records]
                    kwargs["seed"] = seed + start
                    results = generate(model, stored.tokenizer, prompts, **kwargs)
                    skip_count = max(0, line_count - start * args.samples)
                    for index, result in enumerate(results[skip_count:], skip_count):
                        output: dict[str, Any] = {"completion": result.text}
                        output["finish"] = result.finish
                        if args.logprobs:
                            output["logprobs"] = result.logprobs
                        _, row = records[index // args.samples]
                        stream.write(common.format_json_line(add_columns(row, output)))
                    stream.flush()
                    os.fsync(stream.fileno())
                    start += len(records)
                    progress_bar.update(len(records))
            state_path.unlink()
    except Timeout as error:
        raise UserError(
            f"Another job is writing {output_path}. Wait for it, or choose another --out."
        ) from error
    lock_path.unlink(missing_ok=True)
    if args.json:
        completion_count = row_count * args.samples
        common.print_json({"out": str(output_path), "rows": row_count, "answers": completion_count})
    else:
        print(escape_control_characters(str(output_path)))
