"""Parsing the command line into a command's validated options."""

import argparse
import ast
from dataclasses import MISSING, Field, fields
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin

from gptconfig import GPTConfig, get_field_names
from langur_gpt.cli.args import COMMANDS
from langur_gpt.planning.options import DataArgs, TrainArgs, find_similar_flag, merge_config_file
from options import Options, format_flag, get_field_type
from sampling import Sampling

COMMON_FLAGS = ["data", "val_data", "out", "preset", "max_minutes", "max_steps", "tokenizer"]
COMMON_FLAGS += ["init", "lora_rank", "resume"]
OBJECTIVE_FLAGS = ["dpo_beta", "chosen_weight", "reward", "group_size", "max_new_tokens", "teacher"]
EXAMPLES = """examples (`python main.py` is the same as `langur-gpt`):
  langur-gpt --data my_books/ --preset auto --max-minutes 5
  langur-gpt generate --prompt "It was a dark"
  langur-gpt --init HuggingFaceTB/SmolLM2-135M --data examples.jsonl --lora-rank 8
  langur-gpt chat

Defaults in [ ] are those of the small preset."""


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}\nSee {self.prog} --help.\n")

    def reject_argument(self, argument: str) -> NoReturn:
        match = find_similar_flag(argument.split("=")[0], [*self._option_string_actions, *COMMANDS])
        hint = f" Did you mean {match}?" if match and match != argument else ""
        self.error(f"unknown argument {argument}.{hint}")


class StoreOnce(argparse.Action):
    """Reject a repeated flag, of which argparse would silently keep the last value."""

    def __call__(self, parser: Any, namespace: Any, value: Any, flag: str | None = None) -> None:
        if getattr(namespace, self.dest) not in (None, value):
            parser.error(f'pass {flag} once: a directory, or a quoted glob such as "books/*.txt".')
        setattr(namespace, self.dest, value)


def add_flag(group: Any, field: Field[Any]) -> None:
    """Every flag defaults to None, which distinguishes an omitted flag from a given one."""
    field_type, metadata, default = get_field_type(field), field.metadata, field.default
    kwargs = {k: metadata[k] for k in ("metavar", "choices", "nargs", "required") if k in metadata}
    if field_type is bool:
        kwargs["action"] = argparse.BooleanOptionalAction
    elif field_type in (int, float):
        kwargs |= {"type": field_type, "metavar": "N"}
    elif field_type == list[str]:
        kwargs["action"] = "store" if "nargs" in kwargs else "append"
    elif get_origin(field_type) is Literal:
        kwargs |= {"choices": get_args(field_type), "type": type(get_args(field_type)[0])}
    elif field_type is not str:
        kwargs["type"] = ast.literal_eval
    elif metadata.get("once"):
        kwargs["action"] = StoreOnce
    suffix = "" if default in (None, MISSING) or default is False else f" [{default}]"
    name = field.name if "nargs" in kwargs else format_flag(field.name)
    group.add_argument(name, help=(metadata.get("help", "") + suffix).replace("%", "%%"), **kwargs)


def build_command_parser(command: str) -> Parser:
    positional = "RUN..." if command == "plot" else "[MODEL]"
    parser = Parser(
        f"langur-gpt {command}",
        usage=f"%(prog)s {positional} [options]",
        description=COMMANDS[command].__doc__,
        allow_abbrev=False,
    )
    sampling_names = {field.name for field in fields(Sampling)}
    for field in fields(COMMANDS[command]):
        if field.metadata or field.name in sampling_names:  # users add those without help text
            add_flag(parser, field)
    return parser


def build_train_parser() -> Parser:
    commands = "\n".join(f"  {name:<10}{args.__doc__}" for name, args in COMMANDS.items())
    parser = Parser(
        "langur-gpt",
        usage="%(prog)s [COMMAND] [options]",
        description=f"commands, each with its own --help:\n{commands}\n\n{EXAMPLES}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    remaining = {field.name: field for field in (*fields(TrainArgs), *fields(GPTConfig))}
    del remaining["hyperparameters"]
    runtime_names = get_field_names("routine")
    groups = {
        "common options": COMMON_FLAGS,
        "data loading": ["mix", "val_split", "data_tokens", *(f.name for f in fields(DataArgs))],
        "DPO, GRPO and distillation": OBJECTIVE_FLAGS,
        "model architecture": get_field_names("model"),
        "optimization": [f.name for f in fields(GPTConfig) if f.name not in runtime_names],
        "runtime": list(remaining),
    }
    for title, names in groups.items():  # a flag goes into the first group that lists it
        group = parser.add_argument_group(title)
        for name in names:
            if name in remaining:
                add_flag(group, remaining.pop(name))
    group.add_argument(
        "--config", metavar="FILE.toml", help="flags as TOML keys; flags override it"
    )
    return parser


def parse_command_line(argv: list[str]) -> Options:
    """Return an instance of a class in `COMMANDS`, validated without loading PyTorch."""
    command, argv = (argv[0], argv[1:]) if argv and argv[0] in COMMANDS else ("train", argv)
    parser = build_train_parser() if command == "train" else build_command_parser(command)
    for argument in argv:
        has_surrogates = any("\ud800" <= character <= "\udfff" for character in argument)
        if has_surrogates and not Path(argument).exists():
            parser.error(
                f"{argument!r} is invalid in the terminal's encoding. Use a UTF-8 terminal."
            )
    namespace, unknown = parser.parse_known_args(argv)
    if unknown:
        parser.reject_argument(unknown[0])
    flags = {name: value for name, value in vars(namespace).items() if value is not None}
    if command == "train":
        return TrainArgs.from_flags(merge_config_file(flags))
    return COMMANDS[command](**flags)
