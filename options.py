"""Dataclass fields with help text and limits, for gptconfig.py and sampling.py.

>>> @dataclass
... class Oven(Options):
...     heat: int = option(180, "degrees", 50, 250)
>>> Oven(heat=900)
Traceback (most recent call last):
options.UserError: heat (--heat) must be from 50 to 250, not 900.
"""

import math
from dataclasses import Field, InitVar, dataclass, field, fields
from itertools import takewhile
from typing import Any, get_args, get_origin


class UserError(ValueError):
    """A problem that the user can fix. The message names the cause and the remedy."""


def option(default: Any, help: str, low: float = 0, high: float = math.inf, **metadata: Any) -> Any:
    """A field from `low` to `high` inclusive. `metadata` may give `above` or `choices`."""
    return field(default=default, metadata={"help": help, "low": low, "high": high, **metadata})


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def get_field_type(setting: Field[Any]) -> Any:
    """The field's type, without any `| None`."""
    union_members = get_args(setting.type)
    return union_members[0] if type(None) in union_members else setting.type


def check_option(setting: Field[Any], value: Any) -> None:
    """Reject a value of the wrong type, or outside the field's limits."""
    field_type, limits, expected = get_field_type(setting), setting.metadata, None
    low, high = limits.get("low", -math.inf), limits.get("high", math.inf)
    is_sequence = (get_origin(field_type) or field_type) in (list, tuple)
    if value is None and (setting.default is None or field_type is not setting.type):
        return
    if "choices" in limits and value not in limits["choices"]:
        expected = f"one of {', '.join(limits['choices'])}"
    elif field_type in (bool, str) and not isinstance(value, field_type):
        expected = "true or false" if field_type is bool else "a string"
    elif is_sequence and not isinstance(value, list | tuple):
        expected = "a list, such as [1,2]"
    elif field_type in (int, float):
        if isinstance(value, bool) or not isinstance(value, int | field_type):
            expected = "an integer" if field_type is int else "a number"
        elif "above" in limits and not limits["above"] < value:
            expected = f"above {limits['above']}"
        elif not low <= value <= high or (limits and value == math.inf):
            expected = f"{low} or more" if high == math.inf else f"from {low} to {high}"
    if expected:
        flag = format_flag(setting.name)
        raise UserError(f"{setting.name} ({flag}) must be {expected}, not {value!r}.")


@dataclass
class Options:
    """Validates its fields, and records in `derived` the values that it computed."""

    # An InitVar, so that `dataclasses.replace` passes it to the copy and `asdict` omits it.
    derived: InitVar[Any] = field(default=None, kw_only=True)

    def __new__(cls, *_: Any, **kwargs: Any) -> Any:
        # `dataclasses.replace` passes the caller's changes, then `derived`, then the copied values.
        # Only that order distinguishes a change from a copied value that should be derived again.
        self = super().__new__(cls)
        changed = set(takewhile(lambda name: name != "derived", kwargs))
        copied = {n: v for n, v in kwargs.get("derived", {}).items() if n not in changed}
        vars(self)["derived"] = copied
        return self

    def __post_init__(self, derived: Any) -> None:
        for name, value in vars(self)["derived"].items():
            if getattr(self, name) == value:
                setattr(self, name, None)
        vars(self)["derived"] = {}
        for setting in fields(self):
            check_option(setting, getattr(self, setting.name))
        self.complete()

    def is_derived(self, name: str) -> bool:
        return name in vars(self)["derived"]

    def complete(self) -> None:
        """For subclasses: derive the unset fields, and check that the fields are consistent."""

    def derive(self, **values: Any) -> None:
        """Set the fields that are None."""
        unset = {name: value for name, value in values.items() if getattr(self, name) is None}
        vars(self).update(unset, derived=vars(self)["derived"] | unset)
