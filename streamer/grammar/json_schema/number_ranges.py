"""Regexes for the JSON numbers in a range. Their length is bounded, so that a number ends."""

from __future__ import annotations

import math
import sys
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

MAX_DIGITS = 80  # on each side of the point: enough for a 256-bit integer
MAX_ENDINGS = 200  # of the multiples of a fraction

_FRACTION = rf"(\.[0-9]{{1,{MAX_DIGITS}}})?"
_ANY_NUMBER = (
    rf"-?(0|[1-9][0-9]{{0,{MAX_DIGITS - 1}}}){_FRACTION}"
    r"([eE](-[0-9]{1,3}|\+?([0-2]?[0-9]{1,2}|30[0-8])))?"
)


class Bound(NamedTuple):
    value: Decimal
    exclusive: bool = False

    def negated(self) -> Bound:
        return Bound(self.value.copy_negate(), self.exclusive)


_LONGEST = Bound(Decimal(10**MAX_DIGITS), exclusive=True)
_SMALLEST_FLOAT = Bound(Decimal("5e-324"))
_LARGEST_FLOAT = Bound(Decimal(repr(sys.float_info.max)))


def tightest_low(*bounds: Bound) -> Bound:
    return max(bounds)


def tightest_high(*bounds: Bound) -> Bound:
    return max(bound.negated() for bound in bounds).negated()


def number_regex(low: Bound | None, high: Bound | None, integer: bool) -> str | None:
    """A regex for the numbers from `low` to `high`, or None if there are none."""
    if not (low or high or integer):
        return _ANY_NUMBER
    low = low or _LARGEST_FLOAT.negated()
    high = high or _LARGEST_FLOAT
    choices = []
    for sign, least, most in (("", low, high), ("-", high.negated(), low.negated())):
        least = tightest_low(least, Bound(Decimal(0), exclusive=bool(sign) and most.value == 0))
        if integer:
            sizes = _integers(least, most)
        else:
            sizes = _decimals(least, most, fraction=True) + _scientific(least, most)
        if sizes:
            choices.append(sign + _group(sizes))
    return "|".join(choices) or None


def multiples_regex(step: Decimal) -> str | None:
    """A regex for the multiples of a `step` that divides 1: only the fraction's digits matter.

    None for any other step, and where there would be too many endings to list.
    """
    count = 1 / Fraction(step)
    places = len(f"{step:f}".partition(".")[2].rstrip("0"))
    if count == 10**places:
        endings = f"[0-9]{{1,{places}}}" if places else "0"
    elif count.denominator == 1 and count <= MAX_ENDINGS:
        fractions = (f"{step * i:f}".partition(".")[2].rstrip("0") for i in range(int(count)))
        endings = _group([fraction or "0" for fraction in fractions])
    else:
        return None
    return rf"-?[0-9]+(\.{endings}0*)?"


def _group(choices: list[str]) -> str:
    return f"({'|'.join(choices)})"


def _is_empty(low: Bound, high: Bound) -> bool:
    return low.value > high.value or (low.value == high.value and (low.exclusive or high.exclusive))


def _integers(low: Bound, high: Bound) -> list[str]:
    first = math.floor(low.value) + 1 if low.exclusive else math.ceil(low.value)
    last = math.ceil(high.value) - 1 if high.exclusive else math.floor(high.value)
    return _decimals(Bound(Decimal(first)), Bound(Decimal(last)), fraction=False)


def _decimals(low: Bound, high: Bound, fraction: bool) -> list[str]:
    """Regexes for the numbers with no sign or exponent. `low` is 0 or more."""
    high = tightest_high(high, _LONGEST)
    if _is_empty(low, high):
        return []
    low_whole, _, low_rest = f"{low.value.copy_abs():f}".partition(".")
    high_whole, _, high_rest = f"{high.value.copy_abs():f}".partition(".")
    low_digits = (low_whole + low_rest).rstrip("0")
    high_digits = (high_whole + high_rest).rstrip("0")
    shortest = _Digits(len(low_whole), fraction, low.exclusive, high.exclusive)
    if len(low_whole) == len(high_whole):
        return shortest.between(low_digits, high_digits)
    longest = _Digits(len(high_whole), fraction, False, high.exclusive)
    choices = shortest.between(low_digits, None) + longest.between("1", high_digits)
    if len(high_whole) - len(low_whole) > 1:
        count = f"{{{len(low_whole)},{len(high_whole) - 2}}}"
        choices.append(f"[1-9][0-9]{count}{_FRACTION if fraction else ''}")
    return choices


def _scientific(low: Bound, high: Bound) -> list[str]:
    """Regexes for unsigned numbers such as 1.5e-07, with one digit before the point."""
    low = tightest_low(low, _SMALLEST_FLOAT)
    high = tightest_high(high, _LARGEST_FLOAT)
    if _is_empty(low, high):
        return []
    first, last = low.value.adjusted(), high.value.adjusted()
    low_digits, high_digits = (
        "".join(map(str, bound.value.as_tuple().digits)).rstrip("0") for bound in (low, high)
    )
    lowest = _Digits(1, True, low.exclusive, high.exclusive)
    if first == last:
        parts = [(lowest.between(low_digits, high_digits), first, last)]
    else:
        parts = [
            (lowest.between(low_digits, None), first, first),
            ([f"[1-9]{_FRACTION}"], first + 1, last - 1),
            (_Digits(1, True, False, high.exclusive).between("1", high_digits), last, last),
        ]
    return [
        f"{_group(mantissas)}[eE]{_exponents(least, most)}"
        for mantissas, least, most in parts
        if mantissas and least <= most
    ]


def _exponents(first: int, last: int) -> str:
    choices = []
    for sign, least, most in ((r"\+?", max(first, 0), last), ("-", max(-last, 1), -first)):
        if sizes := _integers(Bound(Decimal(least)), Bound(Decimal(most))):
            choices.append(f"{sign}0?{_group(sizes)}")
    return _group(choices)


class _Digits(NamedTuple):
    """Numbers with `whole` digits before the point, compared with two bounds digit by digit."""

    whole: int
    fraction: bool
    low_exclusive: bool
    high_exclusive: bool

    def between(self, low: str | None, high: str | None, at: int = 0) -> list[str]:
        """Regexes for the digits from place `at` on.

        `low` and `high` are the bounds' digits from there, without trailing zeros. A bound is None
        once the earlier digits have settled the comparison with it.
        """
        if low == "" and not self.low_exclusive:
            low = None
        if low is None and high is None:
            return [self._rest("[0-9]", at)]
        if high == "":
            return [self._rest("0", at)] if low is None and not self.high_exclusive else []
        choices = [""] if at >= self.whole and low is None else []  # the number may end here
        if at >= self.whole + (MAX_DIGITS if self.fraction else 0):
            return choices
        point = r"\." if at == self.whole else ""
        if low == "" and high is None and at >= self.whole:
            more = f"{{0,{MAX_DIGITS // 2}}}"
            return [f"{point}0{more}[1-9][0-9]{more}"]

        first = -1 if low is None else int(low[:1] or 0)
        last = 10 if high is None else int(high[0])
        if last - first > 1:
            choices.append(f"{point}[{first + 1}-{last - 1}]{self._rest('[0-9]', at + 1)}")
        for digit in sorted({first, last} - {-1, 10}):
            next_low = low[1:] if low is not None and digit == first else None
            next_high = high[1:] if high is not None and digit == last else None
            rests = self.between(next_low, next_high, at + 1)
            choices += [f"{point}{digit}{rest}" for rest in rests]
        return choices

    def _rest(self, digit: str, at: int) -> str:
        if at > self.whole:
            return f"{digit}{{0,{self.whole + MAX_DIGITS - at}}}"
        before_point = f"{digit}{{{self.whole - at}}}" if at < self.whole else ""
        return before_point + (rf"(\.{digit}{{1,{MAX_DIGITS}}})?" if self.fraction else "")
