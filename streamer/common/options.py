"""Declare an option once, as a dataclass field with its type, default and help.

    @dataclass(kw_only=True)
    class Config:
        threads: int | None = option(None, "CPU threads", low=1, high=256)

        def __post_init__(self) -> None:
            check_options(self)

The field is the keyword argument, and `check_options` validates it. `options_of` lists the
declarations, from which `tools.common.flags` makes the command-line flags.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import numbers
import operator
import os
import typing
from collections.abc import Collection, Iterable, Sequence
from types import NoneType, UnionType
from typing import Any, Literal, TypedDict, TypeVar, Unpack

import numpy as np

from dsv41_stream.errors import InputError

from .sizes import parse_count, parse_size
from .types import FilePath

T = TypeVar("T")
Size = str | int  # bytes, or text such as "96G"
Kind = Literal["bool", "int", "float", "str", "path", "size"]
UNLIMITED = 1 << 62

# An option's annotation is one of these, optionally with `| None` or inside `Sequence[...]`.
_KINDS: dict[object, Kind] = {
    bool: "bool",
    int: "int",
    float: "float",
    str: "str",
    FilePath: "path",
    Size: "size",
}


class Details(TypedDict, total=False):
    """The optional arguments of `option`. `Option` explains them."""

    choices: Collection[str]
    low: float
    high: float
    flags: Sequence[str]
    aliases: Sequence[str]
    unset: Collection[str]
    metavar: str
    group: str
    units: bool


@dataclasses.dataclass(frozen=True)
class Option:
    """One declared option. `name` is its keyword argument."""

    name: str
    kind: Kind
    repeated: bool  # a list, whose flag may be given several times
    default: Any
    help: str
    flags: Sequence[str]  # `--the-name` unless declared; empty for a keyword with no flag
    aliases: Sequence[str] = ()  # the same flag in llama.cpp and vLLM
    unset: Collection[str] = ()  # what they write after it for the default, such as -1
    choices: Collection[str] = ()
    low: float = 0
    high: float = math.inf
    metavar: str | None = None  # what --help calls the value
    group: str | None = None  # for options that only some commands offer
    units: bool = False  # a whole number that may also be text, as in its flag: "32K"

    def check(self, value: Any) -> Any:
        """Return `value` in normal form, or raise InputError. None stands for the default."""
        if value is None:
            return self.default
        if not self.repeated:
            return self._check_one(value)
        is_list = isinstance(value, Iterable) and not isinstance(value, str)
        return tuple(map(self._check_one, value if is_list else [value]))

    def _check_one(self, value: Any) -> Any:
        if self.choices:
            if (choice := str(value).strip().lower()) in self.choices:
                return choice
            remedy = f"Choose one of {', '.join(self.choices)}"
        elif self.kind == "int":
            if self.units and isinstance(value, str):
                is_size = self.metavar == "SIZE"
                value = parse_size(value, total=0) if is_size else parse_count(value) or value
            high = UNLIMITED if self.high == math.inf else int(self.high)
            return whole_number(self.name, value, int(self.low), high)
        elif self.kind == "float":
            return real_number(self.name, value, self.low, self.high)
        elif self.kind == "bool":
            if isinstance(value, numbers.Integral | np.bool_) and value in (0, 1):
                return bool(value)
            remedy = "Give True or False"
        elif self.kind == "size":
            parse_size(value, total=UNLIMITED)  # only checked: its user knows what a % is of
            return value
        elif isinstance(value, str) or (self.kind == "path" and isinstance(value, os.PathLike)):
            return value
        else:
            remedy = "Give a path" if self.kind == "path" else "Give a string"
        raise InputError(f"{self.name} is {repr(value)[:40]}. {remedy}.")


def option(default: T, help: str, **details: Unpack[Details]) -> T:
    """A dataclass field that is an option. `help` says what None means, if that is the default."""
    return dataclasses.field(default=default, metadata={"option": {"help": help, **details}})


@functools.cache
def options_of(cls: Any) -> tuple[Option, ...]:
    """The options that a dataclass declares, in order. Its other fields are left out."""
    hints = typing.get_type_hints(cls)
    options = []
    for field in dataclasses.fields(cls):
        if declared := field.metadata.get("option"):
            details = {"flags": [f"--{field.name.replace('_', '-')}"], **declared}
            options.append(Option(field.name, *_kind(hints[field.name]), field.default, **details))
    return tuple(options)


def _kind(annotation: Any) -> tuple[Kind, bool]:
    """An annotation's kind of value, and whether it is a list of them."""
    if typing.get_origin(annotation) in (UnionType, typing.Union):
        members = [each for each in typing.get_args(annotation) if each is not NoneType]
        annotation = functools.reduce(operator.or_, members)
    if typing.get_origin(annotation) is Sequence:
        return _KINDS[typing.get_args(annotation)[0]], True
    return _KINDS[annotation], False


def check_options(config: Any) -> None:
    """Validate and normalize each option of a dataclass in place. It may be frozen."""
    for each in options_of(config.__class__):
        if (value := getattr(config, each.name)) is not each.default:
            object.__setattr__(config, each.name, each.check(value))


def whole_number(name: str, value: Any, low: int, high: int = UNLIMITED) -> int:
    """Return `value` as an int. Raises InputError unless it is one from `low` to `high`."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or not low <= value <= high:
        limits = f"from {low:,} to {high:,}" if high < UNLIMITED else f"of {low} or more"
        raise InputError(f"{name} is {str(value)[:40]}. Give a whole number {limits}.")
    return operator.index(value)


def real_number(name: str, value: Any, low: float, high: float) -> float:
    """Return `value` as a float. Raises InputError unless it is finite, from `low` to `high`."""
    try:
        number = float(value) if isinstance(value, numbers.Real) else math.nan
    except OverflowError:  # an integer of hundreds of digits
        number = math.inf
    if not (low <= number <= high and math.isfinite(number)):
        limits = f"of {low:g} or more" if high == math.inf else f"from {low:g} to {high:g}"
        shown = number if isinstance(value, numbers.Real) else str(value)[:40]
        raise InputError(f"{name} is {shown}. Give a number {limits}.")
    return number
