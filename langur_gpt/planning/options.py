"""The training options. Each field is a flag, a TOML key and a keyword of `plan_training`."""

import codecs
import difflib
import math
import os
import tomllib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from gptconfig import PRESETS, GPTConfig
from langur_gpt.errors import UserError
from langur_gpt.file_utils import read_blocks
from options import Options, check_option, format_flag, option

PRECISIONS = ("auto", "fp32", "bf16", "fp16")
SOURCE_HELP = "wikitext, sample, a file, a directory, a glob or a hub dataset"
METRIC_METAVAR = "exact|number|FILE.py:NAME"
ALLOW_MODIFIED_CODE_HELP = "load a checkpoint even if the model code now computes other outputs"
# Other trainers' flags, whose spelling is too different for a fuzzy match.
SYNONYMS = {"--lr": "--learning-rate", "--epochs": "--max-passes", "--context": "--max-seq-len"}


def string_option(metavar: str, help: str, default: str | None = None, **metadata: Any) -> Any:
    return option(default, help, metavar=metavar, **metadata)


def check_encoding(name: str | None) -> None:
    try:
        codecs.lookup(name or "utf-8")
        "".encode(name or "utf-8")  # rejects binary codecs, such as hex
    except LookupError:
        raise UserError(f"--encoding {name} is unknown. Try utf-8 or latin-1.") from None


@dataclass
class DataArgs(Options):
    data_config: str | None = string_option("NAME", "config of a hub dataset")
    split: str | None = string_option(
        "NAME", "split of a hub dataset, or of a directory: train, valid, test, all"
    )
    text_column: str | None = string_option("NAME", "column with the text [text]")
    prompt_column: str | None = string_option("NAME", "column with the prompt")
    answer_column: str | None = string_option("NAME", "column with the completion")
    system_column: str | None = string_option("NAME", "column with the system prompt [system]")
    messages_column: str | None = string_option("NAME", "column with chat messages [messages]")
    special_tokens: bool | None = option(None, "parse special tokens such as <|im_start|> in text")
    separator: str | None = string_option("TEXT", "document separator within a file")
    encoding: str | None = string_option("NAME", "encoding of files without a BOM [utf-8]")

    def complete(self) -> None:
        check_encoding(self.encoding)


@dataclass
class CommonArgs(Options):
    device: str = string_option("DEVICE", "cpu, cuda, cuda:1 or mps", "auto")
    json: bool = option(False, "print the result as one JSON object")


@dataclass
class TrainArgs(CommonArgs, DataArgs):
    """train or fine-tune a model, then sample from it (the default command)"""

    data: list[str] | None = string_option("SRC", f"{SOURCE_HELP}; may be repeated")
    mix: str | None = string_option("3,1", "sampling weight of each --data [its size]")
    val_data: list[str] | None = string_option(
        "SRC", "validation data, once or for each --data [held out from --data]"
    )
    data_tokens: int | None = option(
        None, "max tokens to read from each source [hub dataset: as many as the run needs]", 1
    )
    val_split: str | None = string_option("NAME", "validation split")
    preset: str | None = option(
        None,
        "model size; auto fits it to the data and --max-minutes [small on CUDA, else tiny]",
        choices=(*PRESETS, "auto"),
    )
    out: str = string_option("DIR", "output directory", ".")
    tokenizer: str | None = string_option("gpt2|char|bpe|PATH", "tokenizer type or file [gpt2]")
    init: str | None = string_option("MODEL", "base model to fine-tune")
    teacher: str | None = string_option("MODEL", "distill this model's next-token distribution")
    reward: str | None = string_option(METRIC_METAVAR, "train with GRPO on this reward function")
    group_size: int | None = option(None, "GRPO: completions per prompt [8]", 2, 1024)
    max_new_tokens: int | None = option(
        None, "GRPO: max tokens per completion [from the reference lengths]", 1, 2**16
    )
    dpo_beta: float | None = option(None, "DPO: strength of the KL constraint [0.1]", above=0)
    chosen_weight: float | None = option(
        None, "DPO: weight of the cross-entropy on the chosen completion [0.2]"
    )
    resume: bool = option(False, "resume the run in --out; given flags override its flags")
    restart: bool = option(False, "train from step 0, even if --out has an unfinished run")
    allow_modified_code: bool = option(False, ALLOW_MODIFIED_CODE_HELP)
    precision: str | None = option(None, "compute precision [auto: by device]", choices=PRECISIONS)
    tensorboard: bool = option(False, "also log to OUT/tensorboard")
    wandb: bool = option(False, "also log to Weights & Biases")
    hyperparameters: dict[str, Any] = field(default_factory=dict)  # the given `GPTConfig` fields

    def complete(self) -> None:
        super().complete()
        for config_field in fields(GPTConfig):
            if config_field.name in self.hyperparameters:
                check_option(config_field, self.hyperparameters[config_field.name])
        sources, val_sources = self.data or ["wikitext"], self.val_data or []
        if invalid := [spec for spec in (*sources, *val_sources) if not isinstance(spec, str)]:
            raise UserError(f"--data and --val-data take paths or names, not {invalid[0]!r}.")
        if duplicates := [spec for spec in sources if sources.count(spec) > 1]:
            raise UserError(f"--data {duplicates[0]} is given twice. Use --mix to weight it.")
        if len(sources) > 1 and len(val_sources) == 1 and val_sources[0] in sources:
            raise UserError(
                f"--val-data {val_sources[0]} is also a --data. Omit it: a validation split is "
                "held out from each source."
            )
        if len(val_sources) not in (0, 1, len(sources)):
            raise UserError("Pass --val-data once, or once for each --data in the same order.")
        if self.reward and self.teacher:
            raise UserError("--reward and --teacher are mutually exclusive. Omit one.")
        is_positive = all(0 < weight < math.inf for weight in self.mix_weights)
        if self.mix and not (is_positive and len(self.mix_weights) == len(sources)):
            raise UserError(
                f"--mix {self.mix} must have {len(sources)} positive weights, one for each --data, "
                "as in 3,1."
            )

    @property
    def mix_weights(self) -> list[float]:
        with suppress(ValueError):
            return [float(weight) for weight in (self.mix or "").split(",")]
        return []

    @classmethod
    def from_flags(cls, flags: Mapping[str, Any]) -> "TrainArgs":
        """Build options from one flat mapping. A value of None selects the default."""
        for name in flags:
            check_option_name(name)
        flags = {name: convert_paths(value) for name, value in flags.items() if value is not None}
        kwargs = {f.name: flags.pop(f.name) for f in fields(cls) if f.name in flags}
        for name in ("data", "val_data"):
            if isinstance(specs := kwargs.get(name), str | tuple):
                kwargs[name] = [specs] if isinstance(specs, str) else list(specs)
        if isinstance(kwargs.get("mix"), list | tuple):
            kwargs["mix"] = ",".join(map(str, kwargs["mix"]))
        return cls(**kwargs, hyperparameters=flags)

    def to_flags(self) -> dict[str, Any]:
        """Return the hyperparameters and the non-default options as one flat mapping."""
        values = {f: getattr(self, f.name) for f in fields(self) if f.name != "hyperparameters"}
        return self.hyperparameters | {f.name: v for f, v in values.items() if v != f.default}


def convert_paths(value: Any) -> Any:
    """Convert path objects to strings, which a checkpoint can store."""
    if isinstance(value, list | tuple):
        return type(value)(map(convert_paths, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def find_similar_flag(flag: str, candidates: Iterable[str]) -> str | None:
    matches = difflib.get_close_matches(SYNONYMS.get(flag, flag), list(candidates), n=1)
    return matches[0] if matches else None


def check_option_name(name: str, location: str = "") -> None:
    known = [f.name for f in (*fields(TrainArgs), *fields(GPTConfig))]
    known.remove("hyperparameters")
    if name not in known:
        names = {format_flag(known_name): known_name for known_name in known}
        flag = find_similar_flag(format_flag(name), names)
        hint = f"Did you mean {names[flag]} ({flag})?" if flag else "See --help."
        raise UserError(f"Unknown option {name!r}{location}. {hint}")


def merge_config_file(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Replace the `config` entry with the keys of that TOML file. The other `flags` override them."""
    flags = dict(flags)
    if not (path := flags.pop("config", None)):
        return flags
    try:
        document = tomllib.loads("".join(read_blocks(Path(path).expanduser())))
    except tomllib.TOMLDecodeError as error:
        raise UserError(
            f"{path} is not valid TOML: {error}. Write lines such as d_model = 256."
        ) from error
    file_flags: dict[str, Any] = {}
    for key, value in document.items():
        name = key.strip().lower().replace("-", "_")
        if isinstance(value, dict) and name not in GPTConfig.__dataclass_fields__:
            raise UserError(f"{path} has a table, [{key}]. Move its keys to the top level.")
        check_option_name(name, f" in {path}")
        if name in file_flags:
            raise UserError(f"{path} sets {name} twice. Remove one of the keys.")
        file_flags[name] = value
    if not flags.get("reward") and file_flags.get("reward", "exact") not in ("exact", "number"):
        raise UserError("A config file may not execute code. Pass --reward on the command line.")
    return file_flags | {name: value for name, value in flags.items() if value is not None}
