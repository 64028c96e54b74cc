"""From the data flags to the sources that a command reads, and their token limits."""

import codecs
import os
import re
from dataclasses import fields, replace
from typing import NamedTuple

from langur_gpt.data.corpus import SAME_SOURCE_MESSAGE
from langur_gpt.data.readers import Columns, normalize_column_name
from langur_gpt.data.sources import Source
from langur_gpt.logging_utils import log_info
from langur_gpt.planning.options import DataArgs, TrainArgs

LARGE_SOURCE_BYTES = 2**28


class Sources(NamedTuple):
    pairs: list[tuple[Source, Source | None]]  # each --data, with its validation source if any
    shared_validation_source: Source | None = None  # one --val-data for several --data

    @property
    def train(self) -> list[Source]:
        return [train for train, _ in self.pairs]

    @property
    def val(self) -> list[Source]:
        sources = [*(val for _, val in self.pairs), self.shared_validation_source]
        return [source for source in sources if source]


def unescape_separator(separator: str) -> str:
    r"""Expand \n and \t, which a shell passes literally, unless they start a word like \newpage."""
    separator = re.sub(r"\\t(?![a-z])", "\t", separator)
    return re.sub(r"(\\r)?\\n(?![a-z])", "\n", separator).replace("\r\n", "\n")


def create_source(options: DataArgs, spec: str, split: str | None, config: str | None) -> Source:
    column_names = [getattr(options, f"{field.name}_column") for field in fields(Columns)]
    source = Source(
        spec,
        encoding=codecs.lookup(options.encoding or "utf-8").name,
        column=options.text_column,
        config=config,
        split=split,
        separator=options.separator and unescape_separator(options.separator),
        columns=Columns(*(name and normalize_column_name(name) for name in column_names)),
        special_tokens=options.special_tokens,
    )
    source.get_version()  # reports an invalid path before any slow work
    return source


def select_named_split(source: Source, *candidates: str) -> Source:
    """Select the first of `candidates` that occurs in the file names, unless a split is set."""
    split = next((name for name in candidates if name in source.splits), None)
    return replace(source, split=split) if split and not source.split else source


def get_training_sources(options: TrainArgs) -> Sources:
    specs, val_specs = options.data or ["wikitext"], options.val_data or []
    if len(specs) == 1:
        return Sources([get_source_pair(options, specs[0], val_specs[0] if val_specs else None)])
    pairs = []
    for index, spec in enumerate(specs):
        # In a mixture, --data-config and the split flags apply only to sources that support them.
        source, source_options = create_source(options, spec, None, None), options
        if source.files or spec == "sample":
            source_options = replace(options, data_config=None)
            if not source.splits.keys() - {""}:
                source_options = replace(source_options, split=None, val_split=None)
        val_spec = val_specs[index] if len(val_specs) > 1 else None
        pairs.append(get_source_pair(source_options, spec, val_spec))
    if len(val_specs) != 1:
        return Sources(pairs)
    shared_source = create_source(options, val_specs[0], options.val_split, None)
    return Sources(pairs, select_named_split(shared_source, "valid"))


def get_source_pair(
    options: TrainArgs, spec: str, val_spec: str | None
) -> tuple[Source, Source | None]:
    """Return the training source and any validation source. No file is in both."""
    source = create_source(options, spec, options.split, options.data_config)
    train, val = select_named_split(source, "train"), None
    if val_spec or options.val_split or source.is_wikitext:
        config = options.data_config if val_spec in (None, spec) else None
        val = create_source(options, val_spec or spec, options.val_split, config)
        if val.is_wikitext:
            val = replace(val, split=val.split or "validation")
        val = select_named_split(val, "valid")
    elif "valid" in source.splits and train.split == "train":
        val = replace(source, split="valid")
    if train is not source:
        used = {str(file) for file in [*train.files, *(val.files if val else [])]}
        message = f"{source.spec} is split by file name; --split all reads it as one split."
        if unused := [str(file) for file in source.files if str(file) not in used]:
            message += f" Not read: {', '.join(unused[:3])}{', ...' if len(unused) > 3 else ''}."
        log_info(message)
    if val is None:
        return train, None
    val_paths = frozenset(os.path.realpath(str(file)) for file in val.files)
    if shared := [file for file in train.files if os.path.realpath(str(file)) in val_paths]:
        if len(shared) == len(train.files):
            log_info(SAME_SOURCE_MESSAGE)
            return train, None
        log_info(
            f"Excluding {len(shared):,} validation files from {train.name}, such as {shared[0]}."
        )
        train = replace(train, excluded_paths=val_paths)
    return train, val


def needs_token_limit(source: Source, options: TrainArgs) -> bool:
    """True for a stream, and for a large source if tokenizing counts towards the time limit."""
    if source.is_streamed or options.preset != "auto":
        return source.is_streamed
    byte_count = sum(size for _, size, *_ in source.get_version()) if source.files else 0
    return source.is_wikitext or byte_count > LARGE_SOURCE_BYTES


def apply_token_limits(
    sources: Sources,
    options: TrainArgs,
    required_tokens: int | None,
    stored_limits: list[int | None],
) -> Sources:
    """Limit each source to --data-tokens, the resumed run's limit, or `required_tokens`."""
    limits = [options.data_tokens] * len(sources.train)
    if options.resume and not options.data_tokens and len(stored_limits) == len(limits):
        limits = stored_limits
    elif required_tokens and not (options.resume or options.data_tokens):
        for index, source in enumerate(sources.train):
            if needs_token_limit(source, options):
                limits[index] = required_tokens
                log_info(
                    f"Reading the first {required_tokens:,} tokens of {source.name}; "
                    "--data-tokens sets this limit."
                )
    pairs = [
        (replace(train, limit=limit), val)
        for (train, val), limit in zip(sources.pairs, limits, strict=True)
    ]
    return sources._replace(pairs=pairs)
