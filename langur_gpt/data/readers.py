"""Read records from JSON, JSONL, CSV and Parquet files, each with its location in the file."""

import csv
import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import Any

from langur_gpt.errors import UserError, summarize_error
from langur_gpt.file_utils import File, get_file_format, open_bytes, read_blocks, read_lines
from langur_gpt.logging_utils import log_info

Record = tuple[str, dict[str, Any]]  # location ("file, line 3") and fields
RECORD_FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
MAX_JSON_CHARACTERS = 2**28
CSV_DELIMITERS = "\t;|,"  # by priority: the comma is the most likely to be part of a column name
COLUMN_HINT = "Pass --text-column or, for prompts, --prompt-column (and --answer-column)."


@dataclass(frozen=True)
class Columns:
    """The column names that the user passed, in lowercase."""

    prompt: str | None = None
    answer: str | None = None
    system: str | None = None
    messages: str | None = None


class FloatWithLiteral(float):
    """A JSON float that keeps its literal: as a completion, 2.50 differs from 2.5."""

    def __init__(self, literal: str) -> None:
        self.literal = literal


JSON_DECODER = json.JSONDecoder(parse_float=FloatWithLiteral)


def normalize_column_name(name: Any) -> str:
    return str(name).strip().lower()


def normalize_keys(row: dict[str, Any]) -> dict[str, Any]:
    return {normalize_column_name(name): value for name, value in row.items()}


def read_records(
    file: File,
    encoding: str,
    column: str,
    alternative_columns: Collection[str] = (),
    preserve_names: bool = False,
) -> Iterator[Record]:
    """Yield the records of `file`, with lowercase field names unless `preserve_names`.

    A CSV header must contain `column` or one of `alternative_columns`.
    """
    file_format = get_file_format(file)
    if file_format == ".parquet":
        records = read_parquet(file, None if alternative_columns else column)
    elif file_format in (".csv", ".tsv"):
        records = read_csv(file, encoding, [column, *alternative_columns])
    elif file_format == ".json":
        records = read_json_document(file, encoding)
    else:
        records = read_json_lines(file, encoding)
    for location, row in records:
        if not isinstance(row, dict):
            raise UserError(f'{location}: expected a JSON object, such as {{"{column}": "..."}}.')
        yield location, row if preserve_names else normalize_keys(row)


def get_text_field(location: str, row: dict[str, Any], name: str) -> str:
    """Return `row[name]` with LF line endings. A null value is the empty string."""
    if name not in row:
        fields = ", ".join(map(repr, list(row)[:12]))
        raise UserError(f"{location} has no {name!r}, only {fields}. {COLUMN_HINT}")
    value = "" if row[name] is None else row[name]
    if not isinstance(value, str):
        raise UserError(f"{location}: {name!r} should be text, not {type(value).__name__}.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{location}: {name!r} has a lone \\u surrogate. Remove it.") from error
    return value.replace("\r\n", "\n").replace("\r", "\n") if "\r" in value else value


def read_json_lines(file: File, encoding: str) -> Iterator[Record]:
    file_name = str(file)
    for line_number, line in enumerate(read_lines(file, encoding), 1):
        if not line.strip():
            continue
        if line_number == 1 and line.lstrip().startswith("["):  # a JSON array named .jsonl
            yield from read_json_document(file, encoding)
            return
        location = f"{file_name}, line {line_number}"
        try:
            yield location, JSON_DECODER.decode(line)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise UserError(
                f"{location} is not valid JSON ({cause}). Put one object on each line."
            ) from error


def read_json_document(file: File, encoding: str) -> Iterator[Record]:
    """Yield the items of a top-level array, or a single top-level object."""
    blocks, length = [], 0
    for block in read_blocks(file, encoding):
        blocks.append(block)
        length += len(block)
        if length > MAX_JSON_CHARACTERS:
            raise UserError(f"{file} is over 256 MB. Save it as .jsonl, which is streamed.")
    text = "".join(blocks)
    try:
        document = JSON_DECODER.decode(text) if text.strip() else []
    except (ValueError, RecursionError) as error:
        # `datasets` writes JSON Lines whatever the extension is.
        if getattr(error, "msg", "") == "Extra data" and text.lstrip().startswith("{"):
            yield from read_json_lines(file, encoding)
            return
        raise UserError(f"{file} is not valid JSON: {error}. Correct the file.") from error
    for item_number, row in enumerate(document if isinstance(document, list) else [document], 1):
        yield f"{file}, item {item_number}", row


def read_csv(file: File, encoding: str, text_columns: list[str]) -> Iterator[Record]:
    """Yield the rows under the header, which must contain one of `text_columns`."""
    csv.field_size_limit(2**31 - 1)  # the default rejects fields over 128 kB
    lines, line_offset = read_lines(file, encoding), 0
    # Spreadsheets may write empty rows or a "sep=;" line above the header.
    for header_line in lines:
        if header_line.strip(CSV_DELIMITERS + ' "\n') and not header_line.startswith("sep="):
            break
        line_offset += 1
    else:
        return
    sniffer = csv.Sniffer()
    sniffer.preferred = list(CSV_DELIMITERS)
    try:
        delimiter = sniffer.sniff(header_line, CSV_DELIMITERS).delimiter
    except csv.Error:  # a single column
        delimiter = "\t" if get_file_format(file) == ".tsv" else ","
    is_padded = f"{delimiter} " in header_line  # otherwise a leading space is part of the text
    lines = chain([header_line], lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_padded, strict=True)
    try:
        names = [name.strip() for name in next(reader)]
        header = [normalize_column_name(name) for name in names]
        text_index = find_text_column(file, header, text_columns)
        # Unnamed and repeated columns, such as the index that pandas writes, are named by position.
        keys = [
            name if name and header.index(header[index]) == index else f"column {index + 1}"
            for index, name in enumerate(names)
        ]
        for cells in reader:
            location = f"{file}, line {line_offset + reader.line_num}"
            if [normalize_column_name(cell) for cell in cells] == header:
                log_info(f"Skipping {location}, which repeats the header.")
            elif "".join(cells).strip():
                if any(cells[len(header) :]) or len(cells) <= text_index:
                    raise UserError(
                        f"{location} has {len(cells)} fields, but the header has {len(header)}. "
                        f"Quote any field that contains {delimiter!r} or a line break."
                    )
                fields = zip_longest(keys, names, cells, fillvalue="")
                yield location, {key: cell for key, name, cell in fields if name or cell}
    except csv.Error as error:
        raise UserError(
            f"{file}, line {line_offset + reader.line_num}: {error}. Close each quoted field, and "
            "double any quote inside it."
        ) from error


def find_text_column(file: File, header: list[str], text_columns: list[str]) -> int:
    """Return the index of the first of `text_columns` that is in `header`."""
    column = next((name for name in text_columns if name in header), None)
    if column is None:
        raise UserError(
            f"{file} has no column {text_columns[0]!r}: its first row has the fields "
            f"{str(header)[:120]}. Put the header in the first row. {COLUMN_HINT}"
        )
    # Any column of an instruction record can be used, but only one column of a plain text table.
    for name in header if text_columns[1:] and column != "text" else [column]:
        if name and header.count(name) > 1:
            raise UserError(f"{file} has two columns named {name!r}. Rename one.")
    return header.index(column)


def read_parquet(file: File, column: str | None) -> Iterator[Record]:
    """Yield rows that hold only `column`, or all columns if the file does not have it."""
    import pyarrow
    import pyarrow.parquet

    try:
        with open_bytes(file) as stream:
            table = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
            names = table.schema_arrow.names
            selected_names = [name for name in names if normalize_column_name(name) == column]
            batches = table.iter_batches(batch_size=256, columns=selected_names or None)
            rows = chain.from_iterable(batch.to_pylist() for batch in batches)
            for row_number, row in enumerate(rows, 1):
                yield f"{file}, row {row_number}", row
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"Cannot read {file} as Parquet: {summarize_error(error)}") from error
