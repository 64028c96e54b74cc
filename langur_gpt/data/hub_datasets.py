"""Read datasets from the Hugging Face Hub, and rebuild the articles of WikiText."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from langur_gpt import hub
from langur_gpt.data.readers import Record, normalize_keys
from langur_gpt.errors import UserError, summarize_error

WIKITEXT = ("Salesforce/wikitext", "wikitext-103-raw-v1")
ARTICLE_TITLE = re.compile(r" = [^=].* = \n?")  # section titles have more = signs
SPLIT_SLICE = re.compile(r"(\w+)(?:\[(\d*)(%?):(\d*)(%?)\])?")  # train[:1%] or train[100:200]


def open_streaming_split(name: str, config: str | None, split: str) -> Any:
    """Return an iterator of rows, or None if `split` cannot be streamed."""
    import datasets

    if not (match := SPLIT_SLICE.fullmatch(split)):
        return None
    rows = datasets.load_dataset(name, config, split=match[1], streaming=True)
    row_count = getattr((rows.info.splits or {}).get(match[1]), "num_examples", 0)
    if (match[3] or match[5]) and not row_count:  # a percentage needs the row count
        return None
    start, stop = (
        round(int(bound) * (row_count / 100 if percent else 1)) if bound else None
        for bound, percent in (match.group(2, 3), match.group(4, 5))
    )
    return islice(rows, start, stop)


def stream_hub_rows(
    name: str, config: str | None, split: str, stream: bool = False
) -> Iterator[Record]:
    import datasets

    probe_error = None if Path(name).is_dir() else hub.probe_repository(name, "dataset")
    was_offline = datasets.config.HF_HUB_OFFLINE
    try:
        try:  # in offline mode, `datasets` uses its cached copy or fails immediately
            datasets.config.HF_HUB_OFFLINE = was_offline or bool(probe_error)
            rows = open_streaming_split(name, config, split) if stream and not probe_error else None
            if rows is None:
                rows = (
                    dict(zip(batch, values, strict=True))
                    for batch in datasets.load_dataset(name, config, split=split).iter(1000)
                    for values in zip(*batch.values(), strict=True)
                )
        finally:
            datasets.config.HF_HUB_OFFLINE = was_offline
        for row_number, row in enumerate(rows, 1):
            yield f"{name}, row {row_number}", normalize_keys(row)
    except Exception as error:  # a download can fail in any of several libraries
        if probe_error:
            message = f"{probe_error} Or pass a local path, or --data sample."
            raise type(probe_error)(message) from error
        if type(error) is ValueError:
            raise UserError(
                f"Cannot load {name}: {summarize_error(error)} Check --data-config and --split."
            ) from error
        # Never HubUnreachable: the probe succeeded.
        raise UserError(str(hub.translate_hub_error(name, error))) from error


def read_wikitext_articles(rows: Iterable[str]) -> Iterator[str]:
    """Join WikiText's rows, which are lines, into articles.

    An article starts at a title between two blank lines; a few body lines look like titles but
    lack those. A blank line is an empty row on the Hub, and " \\n" in the original files.
    """
    lines: list[str] = []
    for row in rows:
        is_blank = not row.strip()
        follows_title = len(lines) > 2 and lines[-2] == " \n" and ARTICLE_TITLE.fullmatch(lines[-1])
        if is_blank and follows_title:
            yield "".join(lines[:-2])
            lines = lines[-2:]
        lines.append(" \n" if is_blank else row)
    yield "".join(lines)
