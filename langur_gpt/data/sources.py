"""Text sources. A source yields documents, and each document is an iterable of text blocks."""

import glob
import os
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import asdict, astuple, dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

from langur_gpt import hub
from langur_gpt.data import data_files, readers
from langur_gpt.data.cache import get_or_create_cache_file
from langur_gpt.data.chat_formats import PROMPT_OR_MESSAGE_COLUMNS
from langur_gpt.data.hub_datasets import WIKITEXT, read_wikitext_articles, stream_hub_rows
from langur_gpt.data.readers import Columns, Record
from langur_gpt.errors import UserError
from langur_gpt.file_utils import File, get_file_format, read_blocks


@dataclass(frozen=True)
class Source:
    """`spec` is `wikitext`, `sample`, a file, a directory, a glob or a Hub dataset id."""

    spec: str
    encoding: str = "utf-8"
    column: str | None = None  # defaults to `text`, unless the rows are conversations
    config: str | None = None
    split: str | None = None
    separator: str | None = None
    columns: Columns = Columns()
    special_tokens: bool | None = None  # whether text such as <|im_start|> encodes to that token
    limit: int | None = None  # in tokens
    excluded_paths: frozenset[str] = frozenset()  # real paths of files to exclude

    @property
    def name(self) -> str:
        names = {"wikitext": "WikiText-103", "sample": "sample (the Python language reference)"}
        suffix = f" ({self.split})" if self.split and self.all_files else ""
        return names.get(self.spec, self.spec) + suffix

    @property
    def text_column(self) -> str:
        return readers.normalize_column_name(self.column or "text")

    @property
    def is_wikitext(self) -> bool:
        return self.spec in ("wikitext", WIKITEXT[0]) and not self.files

    @property
    def is_streamed(self) -> bool:
        """True for a Hub dataset other than WikiText."""
        return not self.files and self.spec != "sample" and not self.is_wikitext

    @cached_property
    def all_files(self) -> list[File]:
        """The files of all splits. Empty for the sample and for a Hub dataset."""
        if self.spec in ("sample", "wikitext"):
            return []
        spec = os.path.expanduser(self.spec)
        if os.path.exists(spec):
            files = list(data_files.list_data_files(Path(spec)))
        elif hub.looks_like_hub_id(spec):
            return []
        elif matches := sorted(glob.glob(spec, recursive=True)):
            paths = [Path(m) for m in matches if not data_files.is_ignored_name(Path(m).name)]
            groups = (data_files.list_data_files(path, is_explicit=False) for path in paths)
            files = list({str(file): file for group in groups for file in group}.values())
        else:
            raise UserError(
                f"No file or directory matches {spec}. Check the path, or pass --data sample."
            )
        if not files:
            raise UserError(f"{spec} is empty. Add text files, or pass --data sample.")
        if self.config:
            raise UserError(f"--data-config applies only to Hub datasets, and {spec} is local.")
        return files

    @cached_property
    def splits(self) -> dict[str, list[File]]:
        """The files by split name: "train", "valid", "test", and "" for all others."""
        return data_files.group_files_by_split(self.all_files) if len(self.all_files) > 1 else {}

    @cached_property
    def files(self) -> list[File]:
        files = self.all_files
        if files and self.split is not None and self.split != "all":
            patterns = data_files.SPLIT_PATTERNS.items()
            names = [name for name, pattern in patterns if re.fullmatch(pattern, self.split)]
            if not names or names[0] not in self.splits:
                raise UserError(f"{self.spec} has no split {self.split!r}. Omit the split flag.")
            files = self.splits[names[0]]
        if self.excluded_paths:
            files = [f for f in files if os.path.realpath(str(f)) not in self.excluded_paths]
        return files

    @cached_property
    def first_row_fields(self) -> dict[str, Any]:
        """The first row's field names, as keys. Cached for a Hub dataset, to resume offline."""

        def read_names(_stream: Any = None) -> list[str]:
            return list(next(self.iterate_records(), ("", {}))[1])

        if not self.is_streamed:
            return dict.fromkeys(read_names())
        key = [self.spec, self.config, self.split]
        return dict.fromkeys(get_or_create_cache_file("columns", key, [], read_names)[1])

    def get_cache_key(self) -> dict[str, Any]:
        """Return the cache key: the location and all reading options."""
        spec = os.path.abspath(self.spec) if self.files else self.spec
        return asdict(self) | {"spec": spec, "excluded_paths": sorted(self.excluded_paths)}

    def get_version(self) -> list[Any]:
        """Return a value that changes with the text. A Hub dataset is assumed to be immutable."""
        if self.spec == "sample":
            return [sys.version]
        versions = []
        for file in self.files:
            stat = os.stat(file if isinstance(file, Path) else str(file.root.filename))
            path = os.path.abspath(str(file))
            versions.append([path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns])
        return versions

    def iterate_records(self) -> Iterator[Record]:
        """Yield the rows of a Hub dataset or of the tabular files. Text files have none."""
        if self.is_streamed:
            yield from stream_hub_rows(self.spec, self.config, self.split or "train", stream=True)
        explicit_columns = filter(None, astuple(self.columns))
        alternatives = [*explicit_columns, *sorted(PROMPT_OR_MESSAGE_COLUMNS), "chosen"]
        for file in self.files:
            if get_file_format(file) in readers.RECORD_FORMATS:
                yield from readers.read_records(file, self.encoding, self.text_column, alternatives)

    def iterate_documents(self) -> Iterator[Iterable[str]]:
        for document in self.iterate_unsplit_documents():
            yield from split_document(document, self.separator) if self.separator else [document]

    def iterate_unsplit_documents(self) -> Iterator[Iterable[str]]:
        """Yield one document per file, row or article, ignoring `separator`."""
        column = self.text_column
        if self.spec == "sample":
            from pydoc_data.topics import topics

            yield from ([text] for text in dict.fromkeys(topics.values()))  # some are duplicates
        elif self.is_wikitext:
            rows = stream_hub_rows(WIKITEXT[0], self.config or WIKITEXT[1], self.split or "train")
            yield from ([text] for text in read_wikitext_articles(row["text"] for _, row in rows))
        elif not self.files:
            rows = self.iterate_records()
            yield from ([readers.get_text_field(*record, column)] for record in rows)
        for file in self.files:
            if get_file_format(file) in readers.RECORD_FORMATS:
                rows = readers.read_records(file, self.encoding, column)
                yield from ([readers.get_text_field(*record, column)] for record in rows)
            else:
                yield read_blocks(file, self.encoding)


def split_document(blocks: Iterable[str], separator: str) -> Iterator[Iterable[str]]:
    """Split a document at each `separator`, including one that spans two blocks."""

    def iterate_indexed_blocks() -> Iterator[tuple[int, str]]:
        document_index, pending = 0, ""
        for block in blocks:
            *finished_texts, tail = (pending + block).split(separator)
            for text in finished_texts:
                yield document_index, text
                document_index += 1
            safe_length = max(0, len(tail) - len(separator) + 1)
            yield document_index, tail[:safe_length]
            pending = tail[safe_length:]
        yield document_index, pending

    for _, group in groupby(iterate_indexed_blocks(), key=lambda pair: pair[0]):
        yield (text for _, text in group)
