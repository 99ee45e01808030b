"""Sizes as people type and read them. Every unit is binary: `96G`, `96gb` and `96 GiB` agree."""

import re
from collections.abc import Callable
from fractions import Fraction

from dsv41_stream.errors import InputError

_PREFIXES = "KMGT"
_SIZE = re.compile(r"(\d{1,24}(?:\.\d{0,24})?|\.\d{1,24})\s*(%|B|BYTES|[KMGT]I?B?|)")
_EXAMPLES = "such as 96G, 900M or 80%"


def parse_size(value: str | int, total: int) -> int:
    """Return a size in bytes. An `int` is bytes already, and a percentage is of `total`."""
    size = value if type(value) is int else _parse_text(str(value).strip(), total)
    if size <= 0:
        raise InputError(f"The size {value!r} is not above zero. Give one {_EXAMPLES}.")
    return size


def _parse_text(text: str, total: int) -> int:
    match = _SIZE.fullmatch(text.upper())
    if not match:
        raise InputError(f"{text[:40]!r} is not a size. Give one {_EXAMPLES}.")
    number = Fraction(match[1])
    unit = match[2]
    if not unit:
        meant = f"{text}G" if number < 512 else f"{text}M" if number < 1 << 20 else f"{text}B"
        raise InputError(f"The size {text} has no unit. Did you mean {meant}?")
    if unit == "%":
        if number > 100:
            raise InputError(f"{text} is more than all of the memory. Give a size {_EXAMPLES}.")
        return int(number * total / 100)
    return int(number * (1 << 10 * (_PREFIXES.find(unit[0]) + 1)))


def parse_count(text: str) -> int | None:
    """Return a whole number as people type it: 32768, 32,768 or 32K. None if it is not one."""
    digits = re.sub(r"[,_](?=\d{3})", "", text.strip().lower())
    match = re.fullmatch(r"(\d{1,20})\s*([km]?)", digits)
    return int(match[1]) << {"": 0, "k": 10, "m": 20}[match[2]] if match else None


def format_size(size: float) -> str:
    """Format bytes as `1.25 GiB`, which `parse_size` reads back."""
    unit = "B"
    for prefix in _PREFIXES:
        if abs(size) < 1024:
            break
        size /= 1024
        unit = f"{prefix}iB"
    decimals = 0 if unit == "B" or abs(size) >= 100 else 1 if abs(size) >= 10 else 2
    return f"{size:.{decimals}f} {unit}"


def budget_text(size: int, rounding: Callable[[float], int]) -> str:
    """A round size for --mem-budget, such as 112G or 900M. `rounding` is `math.floor` or `ceil`."""
    if size >= 16 << 30:
        return f"{rounding(size / (1 << 30))}G"
    return f"{rounding(size / (10 << 20)) * 10}M"
