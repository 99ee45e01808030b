"""Command-line flags for the options that a dataclass declares (see `common.options`)."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from dsv41_stream import InputError
from dsv41_stream.common.options import Option, options_of
from dsv41_stream.common.sizes import parse_count, parse_size

T = TypeVar("T")
_METAVARS = {"int": "N", "float": "X", "str": "TEXT", "path": "FILE", "size": "SIZE"}


def count(text: str) -> int:
    """Parse a whole number as people type it: 32768, 32,768 or 32K."""
    if (number := parse_count(text)) is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a count, such as 4096 or 32K")
    return number


def _byte_count(text: str) -> int:
    try:
        return parse_size(text, total=0)
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def _unless_unset(option: Option, parse: Callable[[str], int], text: str) -> Any:
    return option.default if text.strip().lower() in option.unset else parse(text)


def add_flags(
    parser: argparse.ArgumentParser, title: str, cls: type, group: str | None = None
) -> None:
    """Add a section of flags: one for each option of `cls` that is in `group`."""
    section = parser.add_argument_group(title)
    for option in options_of(cls):
        if option.flags and option.group == group:
            add = partial(section.add_argument, dest=option.name, **_argparse_settings(option))
            try:
                add(*option.flags, *option.aliases)
            except argparse.ArgumentError:  # an alias is this verb's own flag: bench's --parallel
                add(*option.flags)


def add_model(parser: argparse.ArgumentParser, help: str) -> None:
    """Add MODEL, which may also follow `-m`. A `Parser` puts either in `args.model`."""
    parser.add_argument("model", nargs="?", metavar="MODEL", help=help)
    parser.add_argument("-m", "--model", dest="model_flag", metavar="MODEL", help="the same")


def values_of(cls: type, args: argparse.Namespace) -> dict[str, Any]:
    """The parsed flags that are options of `cls`, as keyword arguments."""
    return {each.name: getattr(args, each.name) for each in options_of(cls) if each.name in args}


def from_flags(cls: type[T], args: argparse.Namespace) -> T:
    """Build `cls` from the parsed flags. Options without a flag keep their defaults."""
    return cls(**values_of(cls, args))


def flag_words(option: Option, value: object) -> list[str]:
    """The words of a command line that give `option` this value, or add it to a repeated one."""
    flag = next(flag for flag in option.flags if flag.startswith("--"))
    if option.kind == "bool":
        return [flag if value or flag.startswith("--no-") else f"--no-{flag[2:]}"]
    text = str(value)
    if value is None:  # as -n -1 gives
        text = "-1"
    elif option.kind == "int" and option.metavar == "SIZE":
        text += "B"
    return [f"{flag}={text}"] if text.startswith("-") else [flag, text]


def _argparse_settings(option: Option) -> dict[str, Any]:
    text = option.help.replace("%", "%%")
    if option.kind == "bool":
        action: Any = argparse.BooleanOptionalAction  # --name and --no-name
        if option.flags[-1].startswith("--no-"):
            action = "store_false" if option.default else "store_true"
        return {"action": action, "default": option.default, "help": text}

    settings: dict[str, Any] = {"default": option.default, "help": text}
    if option.repeated:
        settings = {"action": "append", "default": [], "help": f"{text} (repeatable)"}
    elif option.default is not None:
        settings["help"] += " (default: %(default)s)"
    if option.choices:
        choices = list(option.choices)
        return settings | {"choices": choices, "type": str.lower, "metavar": option.metavar}
    if option.kind == "int":
        parse = _byte_count if option.metavar == "SIZE" else count
        settings["type"] = partial(_unless_unset, option, parse)
    elif option.kind == "float":
        settings["type"] = float
    return settings | {"metavar": option.metavar or _METAVARS[option.kind]}
