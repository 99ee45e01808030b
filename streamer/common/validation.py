"""Converts JSON data to msgspec structs. This is the one place that words a validation error."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from dsv41_stream.errors import InputError

Json = dict[str, Any]
T = TypeVar("T")

_PATH = re.compile(r" - at (?:`key` in )?`\$([^`]*)`\Z")
_STEP = re.compile(r"\.(\w+)|\[(\d+|\.\.\.)\]")  # msgspec writes [...] for any key of a dict
_TYPE_WORDS = {
    "str": "a string",
    "int": "an integer",
    "float": "a number",
    "bool": "a boolean",
    "array": "a list",
    "object": "an object",
}


def parse(value: object, struct: type[T], where: str = "") -> T:
    """Return `value` as a `struct`. `where` is the path of `value` within the request.

    Raises InputError with the field's path, what is wrong with it, and what is expected.
    """
    try:
        return msgspec.convert(value, struct)
    except msgspec.ValidationError as error:
        message = str(error)
    found = _PATH.search(message)
    problem, path = (message[: found.start()], found[1]) if found else (message, "")
    field = (where + path).lstrip(".")[:200]
    if missing := re.fullmatch(r"Object missing required field `(\w+)`", problem):
        raise InputError(f"{field}.{missing[1]} is missing. It is required.".lstrip("."))
    field = field or "The request"
    if wrong := re.fullmatch(r"Expected `([^`]*)`, got `([^`]*)`", problem):
        raise InputError(f"{field} is {_in_words(wrong[2])}. It must be {_in_words(wrong[1])}.")
    if bound := re.fullmatch(r"Expected `([^`]*)` (.*)", problem):
        raise InputError(f"{field} is out of range. It must be {_in_words(bound[1])} {bound[2]}.")
    steps = [name or index for name, index in _STEP.findall(path)]
    choices = dict.fromkeys(_choices(inspect.type_info(struct), steps))
    if problem.startswith("Invalid enum value ") and choices:
        given = problem.removeprefix("Invalid enum value ")[:80]
        raise InputError(f"{field} is {given}. It must be one of {', '.join(choices)}.")
    raise InputError(f"{field} cannot be used: {problem[:300]}.")


def unknown_keys(value: Json, struct: type[msgspec.Struct], prefix: str = "") -> list[str]:
    """The keys of `value` that are not null and that `struct` has no field for."""
    known = struct.__struct_fields__
    return [prefix + key for key in value if key not in known and value[key] is not None]


def _in_words(types: str) -> str:
    """msgspec's `int | float | null` as "a number"."""
    names = [name for name in types.split(" | ") if name != "null"] or ["null"]
    if "float" in names:
        names = [name for name in names if name != "int"]
    return " or ".join(_TYPE_WORDS.get(name, name) for name in names)


def _choices(info: inspect.Type, steps: Sequence[str]) -> Iterator[str]:
    """The values of the `Literal` that the path `steps` leads to. msgspec does not list them."""
    match info, steps:
        case inspect.UnionType(types=types), _:
            for each in types:
                yield from _choices(each, steps)
        case inspect.LiteralType(values=values), []:
            yield from map(str, values)
        case inspect.CollectionType(item_type=inner) | inspect.DictType(value_type=inner), [_, *_]:
            yield from _choices(inner, steps[1:])
        case inspect.StructType(fields=fields), [name, *rest]:
            for field in fields:
                if field.encode_name == name:
                    yield from _choices(field.type, rest)
