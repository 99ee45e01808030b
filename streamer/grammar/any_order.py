"""A Lark rule for an object's members in any order, each at most once.

It uses llguidance's parametric rules. A rule's parameter has 64 bits: here, one for each member
that has been written, and two that count the repeatable members written early.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from .lark import Lark, either, repeat

MAX_TRACKED = 62  # members with a bit of their own
MAX_EARLY = 3
_EARLY_BITS = f"[{MAX_TRACKED}:64]"


class Member(NamedTuple):
    """Lark for one property: its key, and its value with either of the two things that follow."""

    key: str  # a terminal, unless the member is repeatable
    value_and_separator: str
    value_and_end: str

    @property
    def more(self) -> str:
        return f"{self.key} {self.value_and_separator}"

    @property
    def last(self) -> str:
        return f"{self.key} {self.value_and_end}"


def can_count(num_listed: int, has_repeatable: bool) -> bool:
    """Whether `any_order` can enforce `least` and `most` for such members."""
    return not num_listed or (num_listed <= MAX_TRACKED and not has_repeatable)


def any_order(
    lark: Lark,
    required: Sequence[Member],
    optional: Sequence[Member],
    repeatable: Sequence[Member],
    least: int,
    most: int | None,
    max_early: int,
) -> str | None:
    """The rule for `least` to `most` members, and at least one. None if that is impossible.

    Only `max_early` repeatable members may come before the last required one. Otherwise a model
    that does not think of that one could never end the object. Members past `MAX_TRACKED` may
    repeat or be missing.
    """
    members = [*required, *optional]
    if not can_count(len(members), bool(repeatable)):
        least, most = 0, None
    unlisted = [member.more for member in repeatable]
    untracked = _merge_keys(lark, members[MAX_TRACKED:])
    repeatable = [*untracked, *repeatable]
    members = members[:MAX_TRACKED]
    needed = min(len(required), MAX_TRACKED)
    if not repeatable:
        most = len(members) if most is None else min(most, len(members))
    if most is not None and most < max(least, needed, 1):
        return None

    other_last = either([member.last for member in repeatable])
    other = lark.rule(either([member.more for member in repeatable])) if repeatable else ""
    if not members:
        count = repeat(max(least - 1, 0), most and most - 1)
        return lark.rule(other_last if most == 1 else f"{other}{count} {other_last}")

    name = lark.new_name()
    step = lark.new_name() if repeatable else name
    has_required = [f"is_ones([0:{needed}])"] if needed else []
    choices = []
    for bit, member in enumerate(members):
        may_go_on = [f"bit_clear({bit})"]
        if most is not None:  # another member has to fit, and so do all that are required
            may_go_on.append(f"bit_count_lt(_, {most - 1})")
            if bit >= needed and most < len(members):
                may_go_on.append(f"bit_count_lt([{needed}:{len(members)}], {most - needed})")
        may_end = [f"bit_clear({bit})"]
        may_end += [f"bit_count_ge([0:{needed}], {needed - 1})"] if bit < needed else has_required
        if least > 1:
            may_end.append(f"bit_count_ge(_, {least - 1})")
        choices.append(f"{member.more} {name}::set_bit({bit}){_if(may_go_on)}")
        choices.append(f"{member.last}{_if(may_end)}")
    if repeatable:
        choices.append(lark.rule(other_last) + _if(has_required))
        starts = [f"{lark.rule(other + '*')} {step}::_{_if(has_required)}"]
        if needed:
            lacks_required = f"bit_count_lt([0:{needed}], {needed})"
            listed = either([member.more for member in untracked])
            skip = lark.rule(f"{listed}*") if untracked else ""
            starts.append(f"{skip} {step}::_{_if([lacks_required])}")
            if max_early and unlisted:
                has_room = _if([lacks_required, f"lt({_EARLY_BITS}, {max_early})"])
                choices.append(f"{either(unlisted)} {name}::incr({_EARLY_BITS}){has_room}")
        lark.define(f"{name}::_", "\n  | ".join(starts))
    lark.define(f"{step}::_", "\n  | ".join(choices))
    return lark.rule(f"{name}::0x0")


def _merge_keys(lark: Lark, members: Sequence[Member]) -> list[Member]:
    """One member for all that differ only in their keys, which keeps the Earley rows small."""
    keys: dict[tuple[str, str], list[str]] = {}
    for member in members:
        keys.setdefault(member[1:], []).append(member.key)
    return [Member(lark.terminal(either(each)), *values) for values, each in keys.items()]


def _if(conditions: Sequence[str]) -> str:
    """The `%if` clause that holds when all of `conditions` do."""
    return f" %if {functools.reduce('and({}, {})'.format, conditions)}" if conditions else ""
