"""The values of the ISA guide's pseudocode, and the functions that it takes for granted."""

import math
import operator
import re
import struct
from fractions import Fraction
from functools import cache
from typing import NamedTuple

import numpy as np

LETTERS = {16: "<e", 32: "<f", 64: "<d"}
MANTISSA_BITS = {16: 10, 32: 23, 64: 52}


class Value(NamedTuple):
    kind: str  # "u", "i" or "f"
    width: int
    bits: int

    @property
    def number(self):
        if self.kind == "f":
            raw = self.bits.to_bytes(self.width // 8, "little")
            return struct.unpack(LETTERS[self.width], raw)[0]
        is_negative = self.kind == "i" and self.bits >> self.width - 1
        return self.bits - (is_negative << self.width)


def integer(number, width=32, kind="u"):
    return Value(kind, width, int(number) & (1 << width) - 1)


def truth(condition):
    return integer(bool(condition), 1)


def real(number, width=32):
    with np.errstate(over="ignore"):
        rounded = np.array(float(number)).astype(LETTERS[width])
    return Value("f", width, int.from_bytes(rounded.tobytes(), "little"))


def is_nan(value):
    return math.isnan(value.number)


def quiet_bit(value):
    return 1 << MANTISSA_BITS[value.width] - 1


def is_signalling(value):
    return is_nan(value) and not value.bits & quiet_bit(value)


def view(value, type_):
    """`x.i16`: the same bits."""
    return integer(value.bits, int(type_[1:]), type_[0].replace("b", "u"))


def cast(value, type_):
    """`64'F(x)`: the same number."""
    width, letter = type_.split("'")
    if letter != "F":
        return integer(value.number, int(width), "i" if letter == "I" else "u")
    converted = real(value.number, int(width))
    if is_signalling(value):
        return converted._replace(bits=converted.bits & ~quiet_bit(converted) | 1)
    return converted


@cache
def literal(token):
    width, digits, suffix = re.fullmatch(r"(?:(\d+)')?(0x[0-9a-f]+|[\d.]+)([FUL]*)", token).groups()
    if "." in digits:
        return real(float(digits), int(width or (32 if suffix else 64)))
    is_unsigned = "U" in suffix or (width and "x" in digits)
    return integer(
        int(digits, 0), int(width or (64 if "L" in suffix else 32)), "iu"[bool(is_unsigned)]
    )


COMPARISONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "<>": lambda x, y: x < y or x > y,
    "&&": lambda x, y: x and y,
    "||": lambda x, y: x or y,
}
ARITHMETIC = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.floordiv,
    "%": operator.mod,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "<<": operator.lshift,
    ">>": operator.rshift,
}
FLOAT_ARITHMETIC = {"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide}


def binary(symbol, left, right):
    if symbol in COMPARISONS:
        return truth(COMPARISONS[symbol](left.number, right.number))
    if symbol == "**":  # only ever a factor, which need not fit the result's type
        return real(left.number ** max(min(right.number, 400), -400), 64)
    if left.kind == "f":
        with np.errstate(all="ignore"):
            return real(FLOAT_ARITHMETIC[symbol](left.number, right.number), left.width)
    result = ARITHMETIC[symbol](left.number, right.number)
    if symbol in ("<<", ">>"):
        return integer(result, left.width, left.kind)
    kind = "i" if left.kind == right.kind == "i" else "u"
    return integer(result, max(left.width, right.width), kind)


def unary(symbol, value):
    if symbol == "!":
        return truth(not value.number)
    if symbol == "-" and value.kind == "f":
        return value._replace(bits=value.bits ^ 1 << value.width - 1)
    if symbol == "+":
        return value
    return integer(-value.number if symbol == "-" else ~value.bits, value.width, value.kind)


def _elementary(function):
    def apply(*values):
        with np.errstate(all="ignore"):
            return real(function(*(value.number for value in values)), values[0].width)

    return apply


def _fma(a, b, c):
    """An inexact sum is made odd, so that it is no tie when it is rounded again."""
    nearest = a * b + c  # the product is exact
    if not math.isfinite(nearest):
        return nearest
    error = Fraction(a * b) + Fraction(c) - Fraction(nearest)
    if error and real(nearest, 64).bits % 2 == 0:
        return math.nextafter(nearest, math.copysign(math.inf, error))
    return nearest


def _conversion(target):
    """Such as f32_to_i32. A float becomes an integer by truncation, saturating; a NaN is 0."""
    width = int(target[1:])

    def convert(value):
        if target[0] == "f":
            return real(value.number, width)
        lowest = -(1 << width - 1) if target[0] == "i" else 0
        clamped = min(max(value.number, lowest), lowest + (1 << width) - 1)
        return integer(0 if is_nan(value) else clamped, width, target[0])

    return convert


def _exponent(value):
    shift = MANTISSA_BITS[value.width]
    return integer(integer(value.bits, value.width - 1).bits >> shift, kind="i")


def _signext_from_bit(value, count):
    width = min(count.number, value.width)
    return integer(view(value, f"i{width}").number if width else 0, value.width, "i")


TYPES = ("f16", "f32", "i16", "i32", "u4", "u8", "u16", "u32")
FUNCTIONS = {
    **{f"{source}_to_{target}": _conversion(target) for source in TYPES for target in TYPES},
    "abs": _elementary(np.abs),
    "floor": _elementary(np.floor),
    "trunc": _elementary(np.trunc),
    "fract": _elementary(lambda x: x - np.floor(x)),
    "sqrt": _elementary(np.sqrt),
    "log2": _elementary(np.log2),
    "pow": _elementary(np.power),
    "fma": _elementary(_fma),
    "mantissa": _elementary(lambda x: np.frexp(x)[0]),
    "exponent": _exponent,
    "sign": lambda value: truth(value.bits >> value.width - 1),
    "isEven": lambda value: truth(math.isfinite(value.number) and value.number % 2 == 0),
    "isNAN": lambda value: truth(is_nan(value)),
    "isSignalNAN": lambda value: truth(is_signalling(value)),
    "isQuietNAN": lambda value: truth(is_nan(value) and not is_signalling(value)),
    "cvtToQuietNAN": lambda value: value._replace(bits=value.bits | quiet_bit(value)),
    "signext": lambda value: integer(value.number, 64, "i"),
    "signext_from_bit": _signext_from_bit,
    "s_ff1_i32_b32": lambda value: integer((value.bits & -value.bits).bit_length() - 1),
}
