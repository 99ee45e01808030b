"""`--config FILE`: a TOML file of options, by their Python names. Flags outrank it."""

from __future__ import annotations

import argparse
import difflib
import os
import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dsv41_stream import EngineConfig, InputError, SamplingParams
from dsv41_stream.common.folders import config_home
from dsv41_stream.common.options import Option, options_of
from dsv41_stream.common.published import PUBLISHED, hides_pulled_name
from dsv41_stream.common.sizes import parse_count, parse_size
from dsv41_stream.common.text_files import read_text

from .common.console import notice

MAX_CHARACTERS = 1 << 20
MODEL = Option("model", "path", repeated=False, default=None, help="", flags=())
_KEY_OPTIONS = {"api_keys", "api_key_files", "no_api_key"}  # a flag for one outranks all three
_NAMED_FILES = {"model", "draft", "vision"}  # these take words too, such as q2 or off


def add_config_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        metavar="FILE",
        help="a TOML file of options, such as mem_budget = '96G'. Flags outrank it "
        "(default: ~/.config/dsv41-stream/config.toml, if it exists)",
    )


def all_options() -> dict[str, Option]:
    """The options that a file can set, by name. One file serves every verb."""
    from dsv41_stream.server import ServerConfig  # slow to import, so only for a file that exists

    from .serve.command import ServeConfig

    classes = (EngineConfig, ServeConfig, ServerConfig, SamplingParams)
    declared = [option for cls in classes for option in options_of(cls) if option.flags]
    return {option.name: option for option in (MODEL, *declared)}


def given_flags(
    parser: argparse.ArgumentParser, arguments: Sequence[str], args: argparse.Namespace
) -> set[str]:
    """The names in `args` that the command line set, even to their defaults."""
    unset: list[object] = []  # argparse leaves it alone, and copies it before it appends
    names = [name for name, value in vars(args).items() if not callable(value)]
    again = vars(parser.parse_args(arguments, argparse.Namespace(**dict.fromkeys(names, unset))))
    given = {name for name in names if again[name] is not unset}
    return given - {"model"} if args.model is None else given


def apply_config(args: argparse.Namespace) -> None:
    """Set the verb's options from the file, except for those in `args.given`.

    `args.configured` gets the file's keys.
    """
    args.configured = set()
    default = config_home() / "dsv41-stream" / "config.toml"
    if args.config is None and not os.path.lexists(default):
        return
    values = read_config(default if args.config is None else Path(args.config))
    args.configured = set(values)
    if args.config is None:
        notice(f"Using the options in {default}.")
    skipped = args.given | (_KEY_OPTIONS if args.given & _KEY_OPTIONS else set())
    if os.environ.get("DSV41_MODEL"):
        skipped.add("model")
    if "temperature" not in args:  # bench's max_tokens is no sampling option
        skipped.add("max_tokens")
    for name in (values.keys() & vars(args).keys()) - skipped:
        setattr(args, name, values[name])


def read_config(path: Path) -> dict[str, Any]:
    """The file's values, validated. Raises InputError for any key or value that is wrong."""
    try:
        table = tomllib.loads(read_text(path, MAX_CHARACTERS))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(
            f'{path} is not TOML: {error}. Write lines such as mem_budget = "96G", with quotes '
            "around text."
        ) from None
    options = all_options()
    folder = Path(os.path.expanduser(path)).absolute().parent
    values = {}
    for key, value in table.items():
        name = key.lower().replace("-", "_")
        try:
            if isinstance(value, dict):
                raise InputError(f"{key[:40]!r} is a table. Put its options at the top level.")
            if name not in options:
                raise InputError(f"{key[:40]!r} is not an option. {_nearest(name, options)}")
            values[name] = _checked(options[name], value, folder)
        except InputError as error:
            cause = str(error) if key[:40] in str(error) else f"{name}: {error}"
            raise InputError(f"{path}: {cause}") from None
    return values


def absolute(name: str, value: str, folder: Path) -> str:
    """The value of a path option, made independent of the working folder."""
    path = folder / os.path.expanduser(value)
    if name in (*_NAMED_FILES, "mirrors") and value.lower() in PUBLISHED:
        return str(path) if hides_pulled_name(path) else value
    is_word = name in _NAMED_FILES and re.fullmatch(r"[\w-]+", value) and not os.path.exists(path)
    return value if is_word or not value else str(path)


def _checked(option: Option, value: Any, folder: Path) -> Any:
    if option.kind == "int" and isinstance(value, str) and not option.units:
        value = value if parse_count(value) is None else parse_count(value)
    if option.kind == "size" and isinstance(value, int) and value < 1 << 20:
        parse_size(str(value), total=0)  # it raises: 96 is meant to be 96G, and not 96 bytes
    value = option.check(value)
    if option.kind != "path":
        return value
    if option.repeated:
        return [absolute(option.name, each, folder) for each in value]
    return absolute(option.name, value, folder)


def _nearest(name: str, options: dict[str, Option]) -> str:
    """Flags count too, so that `ctx_size` finds `context_length`."""
    spellings = {
        flag.lstrip("-").replace("-", "_"): option.name
        for option in options.values()
        for flag in (option.name, *option.flags)
    }
    for spelling in difflib.get_close_matches(name, spellings, n=1):
        return f"Did you mean {spellings[spelling]}?"
    return "The keys are the flags of `dsv41-stream serve --help`, as in mem_budget."
