"""Writes grammars in llguidance's Lark syntax."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import NamedTuple

from .errors import too_complex

MAX_CHARACTERS = 2_000_000  # of one grammar's text
MAX_NAMES = 25_000  # of its rules and terminals
# A Lark rule's parameter has 64 bits: one for each item that was written, and two for a count.
MAX_TRACKED = 62
MAX_EARLY = 3
_EARLY_COUNT = f"[{MAX_TRACKED}:64]"


def literal(text: str) -> str:
    """`text` as a string in Lark."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def either(choices: Sequence[str]) -> str:
    return f"({' | '.join(choices)})"


class Item(NamedTuple):
    """One member of a list: its key, then one of two rests."""

    key: str
    rest_and_separator: str
    rest_and_end: str

    @property
    def more(self) -> str:
        return f"{self.key} {self.rest_and_separator}"

    @property
    def last(self) -> str:
        return f"{self.key} {self.rest_and_end}"


class Lark:
    """A grammar under construction. Equal rules and equal terminals share one name."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._count = 0
        self._size = 0

    def text(self) -> str:
        return "\n".join(self._lines)

    def new_name(self, prefix: str = "r") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def define(self, name: str, body: str) -> None:
        self._size += len(name) + len(body)
        if self._size > MAX_CHARACTERS or self._count > MAX_NAMES:
            raise too_complex("its grammar would be too large")
        self._lines.append(f"{name}: {body}")

    def rule(self, body: str) -> str:
        return self._named("r", body)

    def terminal(self, body: str) -> str:
        return self._named("T", body)

    def _named(self, prefix: str, body: str) -> str:
        if (prefix, body) not in self._names:
            self._names[prefix, body] = self.new_name(prefix)
            self.define(self._names[prefix, body], body)
        return self._names[prefix, body]

    def any_order(
        self,
        required: Sequence[Item],
        optional: Sequence[Item],
        repeatable: Sequence[Item],
        fewest: int = 0,
        most: int | None = None,
        early: int = MAX_EARLY,
    ) -> str | None:
        """A rule for one or more items in any order, or None if there is no such list.

        The keys of `required` and `optional` are terminals.

        Only `early` repeatable items may come ahead of the last required one. Otherwise a model
        that does not think of that one could never end the list. Items past `MAX_TRACKED` may
        repeat or be missing. `fewest` and `most` count the items: see `can_count`.
        """
        items = [*required, *optional]
        if not can_count(len(items), bool(repeatable)):
            fewest, most = 0, None
        unlisted = [item.more for item in repeatable]
        untracked = self._merged(items[MAX_TRACKED:])
        repeatable = [*untracked, *repeatable]
        items = items[:MAX_TRACKED]
        needed = min(len(required), MAX_TRACKED)
        if not repeatable:
            most = len(items) if most is None else min(most, len(items))
        if most is not None and most < max(fewest, needed, 1):
            return None

        other_last = either([item.last for item in repeatable])
        other = self.rule(either([item.more for item in repeatable])) if repeatable else ""
        if not items:
            count = f"{{{max(fewest - 1, 0)},{'' if most is None else most - 1}}}"
            return self.rule(other_last if most == 1 else f"{other}{count} {other_last}")

        name = self.new_name()
        step = self.new_name() if repeatable else name
        has_required = [f"is_ones([0:{needed}])"] if needed else []
        choices = []
        for bit, item in enumerate(items):
            unused = [f"bit_clear({bit})"]
            goes_on = list(unused)
            if most is not None:  # another item has to fit, and so do all that are required
                goes_on.append(f"bit_count_lt(_, {most - 1})")
                if bit >= needed and most < len(items):
                    goes_on.append(f"bit_count_lt([{needed}:{len(items)}], {most - needed})")
            ends = list(unused)
            ends += [f"bit_count_ge([0:{needed}], {needed - 1})"] if bit < needed else has_required
            if fewest > 1:
                ends.append(f"bit_count_ge(_, {fewest - 1})")
            choices.append(f"{item.more} {name}::set_bit({bit}){_if(goes_on)}")
            choices.append(f"{item.last}{_if(ends)}")
        if repeatable:
            choices.append(self.rule(other_last) + _if(has_required))
            starts = [f"{self.rule(other + '*')} {step}::_{_if(has_required)}"]
            if needed:
                lacks_required = f"bit_count_lt([0:{needed}], {needed})"
                listed = either([item.more for item in untracked])
                skip = self.rule(f"{listed}*") if untracked else ""
                starts.append(f"{skip} {step}::_{_if([lacks_required])}")
                if early and unlisted:
                    has_room = _if([lacks_required, f"lt({_EARLY_COUNT}, {early})"])
                    choices.append(f"{either(unlisted)} {name}::incr({_EARLY_COUNT}){has_room}")
            self.define(f"{name}::_", "\n  | ".join(starts))
        self.define(f"{step}::_", "\n  | ".join(choices))
        return self.rule(f"{name}::0x0")

    def _merged(self, items: Sequence[Item]) -> list[Item]:
        """One item for all that differ only in their keys, which keeps the parser's rows narrow."""
        keys: dict[tuple[str, str], list[str]] = {}
        for item in items:
            keys.setdefault(item[1:], []).append(item.key)
        return [Item(self.terminal(either(each)), *rests) for rests, each in keys.items()]


def can_count(listed: int, has_repeatable: bool) -> bool:
    """Whether `Lark.any_order` can bound the number of such items."""
    return not listed or (listed <= MAX_TRACKED and not has_repeatable)


def _if(conditions: Sequence[str]) -> str:
    if not conditions:
        return ""
    joined = conditions[0]
    for condition in conditions[1:]:
        joined = f"and({joined}, {condition})"
    return f" %if {joined}"
