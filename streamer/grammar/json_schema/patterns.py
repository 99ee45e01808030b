"""JSON Schema's `pattern` and `format`, for the grammar and for the check of a finished value."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from dsv41_stream.grammar.errors import too_complex

if TYPE_CHECKING:
    import regex

MAX_UNROLLED = 20_000  # the `regex` library compiles x{n} to n copies of x

# An escape, a character class, a count such as {2,5}, or any other character.
_TOKEN = re.compile(
    r"\\[pPxu]\{[^}]{0,64}\}|\\.|\[(?:\\.|[^\]\\])*\]|\{\d+(?:,\d*)?\}|.", re.DOTALL
)
_ASCII_CLASS = re.compile(r"\\[dDwWbB]")
_ANY = "(?s:.*)"

_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"(\d{{4}}-{_DAY}|{_LEAP_YEAR}-02-29)"
_HOURS_MINUTES = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_HOURS_MINUTES}:([0-5]\d|60)(\.\d{{1,20}})?([zZ]|[+-]{_HOURS_MINUTES})"
_COUNT = r"\d{1,20}"
_SPAN = rf"T({_COUNT}H({_COUNT}M)?({_COUNT}S)?|{_COUNT}M({_COUNT}S)?|{_COUNT}S)"
_DAYS = rf"({_COUNT}Y({_COUNT}M)?({_COUNT}D)?|{_COUNT}M({_COUNT}D)?|{_COUNT}D)"
_LABEL = r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_HEX = "[0-9A-Fa-f]"
_ATOM = r"[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"
_URI_CHARACTERS = rf"([A-Za-z0-9._~:/?@!$&'()*+,;=\[\]-]|%{_HEX}{{2}})*"


def _ipv6() -> str:
    group = f"{_HEX}{{1,4}}"
    forms = [f"({group}:){{7}}{group}", f"({group}:){{6}}{_IPV4}"]
    for before in range(8):  # groups ahead of the "::", which stands for at least one
        head = f"({group}:){{{before}}}:" if before else "::"
        tails = [""]
        if before < 7:
            tails.append(f"({group}:){{0,{6 - before}}}{group}")
        if before < 6:
            tails.append(f"({group}:){{0,{5 - before}}}{_IPV4}")
        forms.append(f"{head}({'|'.join(tails)})")
    return "|".join(forms)


FORMATS = {
    name: f"^({pattern})$"
    for name, pattern in {
        "date": _DATE,
        "time": _TIME,
        "date-time": f"{_DATE}[tT]{_TIME}",
        "duration": f"P({_DAYS}({_SPAN})?|{_SPAN}|{_COUNT}W)",
        "email": rf"{_ATOM}(\.{_ATOM})*@({_HOST}|\[{_IPV4}\])",
        "hostname": _HOST,
        "ipv4": _IPV4,
        "ipv6": _ipv6(),
        "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
        "uri": f"[A-Za-z][A-Za-z0-9+.-]*:{_URI_CHARACTERS}(#{_URI_CHARACTERS})?",
    }.items()
}


def strip_anchors(pattern: str) -> str | None:
    """`pattern` without the ^ and $ at its ends, if it is anchored at both and nowhere else."""
    tokens = _TOKEN.findall(pattern)
    inner = tokens[1:-1]
    if tokens[:1] != ["^"] or tokens[-1] != "$" or "^" in inner or "$" in inner:
        return None
    return "".join(inner) if len(_alternatives(inner)) == 1 else None


def search_to_fullmatch(pattern: str) -> str | None:
    """A regex with no anchors for the whole strings in which `pattern` finds a match.

    None if the pattern has an anchor in a place where it cannot be removed.
    """
    return _padded(_TOKEN.findall(pattern), _ANY, _ANY, depth=0)


def _padded(tokens: list[str], before: str, after: str, depth: int) -> str | None:
    """Put `before` and `after` around each alternative, except where it has an anchor."""
    choices = []
    for part in _alternatives(tokens):
        head, tail = before, after
        if part[:1] == ["^"]:
            head, part = "", part[1:]
        if part[-1:] == ["$"]:
            tail, part = "", part[:-1]
        if "^" not in part and "$" not in part:
            choices.append(f"{head}(?:{''.join(part)}){tail}")
            continue
        inner = part[3:-1] if part[1:3] == ["?", ":"] else part[1:-1]
        is_group = (part[0], part[-1]) == ("(", ")") and min(_depths(inner), default=0) >= 0
        padded = _padded(inner, head, tail, depth + 1) if is_group and depth < 8 else None
        if padded is None:
            return None
        choices.append(padded)
    return "|".join(choices)


def _depths(tokens: list[str]) -> list[int]:
    """How many groups are open after each token."""
    depths = [0]
    for token in tokens:
        depths.append(depths[-1] + (token == "(") - (token == ")"))
    return depths[1:]


def _alternatives(tokens: list[str]) -> list[list[str]]:
    parts: list[list[str]] = [[]]
    for token, depth in zip(tokens, _depths(tokens), strict=True):
        if token == "|" and depth == 0:
            parts.append([])
        else:
            parts[-1].append(token)
    return parts


def compile_pattern(pattern: str) -> regex.Pattern[str] | None:
    """Compile with the `regex` library, whose searches can time out. None if it is invalid.

    As in JavaScript, \\d and \\w are ASCII, and $ does not match before a final newline.
    """
    import regex

    tokens = _TOKEN.findall(pattern)
    if _unrolled_size(tokens) > MAX_UNROLLED:
        raise too_complex(f"a pattern is over {MAX_UNROLLED:,} long with its repeats written out")
    try:
        return regex.compile("".join(map(_for_python, tokens)), cache_pattern=False)
    except (regex.error, RecursionError, ValueError, OverflowError, KeyError):
        return None


def _for_python(token: str) -> str:
    if token == "$":
        return r"\Z"
    if token == "[^]":
        return "(?s:.)"
    if _ASCII_CLASS.search(token) and r"\p" not in token.lower():
        return f"(?a:{token})"
    return token


def _unrolled_size(tokens: list[str]) -> int:
    """An upper bound on the pattern's size with every x{n} written out."""
    text = "".join(tokens)
    # Syntax that `_TOKEN` may misread: assume that all the counts multiply.
    if re.search(r"\(\?[a-zA-Z0-9-]*[xV#]|\[:|\[\^?\]", text):
        size = len(text)
        for count in re.findall(r"\{[\d\s]+", text):
            size *= max(int("".join(count[1:].split())[:9] or 1), 1)
        return size
    groups = [0]
    last = 0  # the size of what a count would repeat
    for token in tokens:
        if token == "(":
            groups.append(0)
            continue
        if token == ")" and len(groups) > 1:
            last = groups.pop() + 1
        elif token[0] == "{" and len(token) > 1:
            groups[-1] -= last
            last *= max(int(token[1:-1].partition(",")[0][:9]), 1) + ("," in token)
        elif token == "+":  # one copy, and one more in a loop
            groups[-1] -= last
            last *= 2
        else:
            last = 1
        groups[-1] += last
    return sum(groups)
