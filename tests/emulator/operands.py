"""How the ISA numbers operands. Each number is also a row of a wave in `machine/machine.h`."""

import math
import struct

VCC = 106
NULL = 124
EXEC = 126
INTEGER_ZERO = 128  # followed by 1 to 64, then -1 to -16
FIRST_FLOAT = 240
DPP16 = 250
LITERAL = 255
V0 = 256

# The emulator's own rows.
ZEROS = 512  # eight of them
DISCARD = 520  # two
TEMPORARIES = range(522, 560)

INTEGERS = (*range(65), *range(-1, -17, -1))
FLOATS = (0.5, -0.5, 1.0, -1.0, 2.0, -2.0, 4.0, -4.0, 1 / (2 * math.pi))


class UnsupportedError(Exception):
    """Valid code, perhaps, but not of a kind that is emulated."""


def bits(word, low, count):
    return word >> low & (1 << count) - 1


def signed_bits(word, low, count):
    sign = 1 << count - 1
    return (bits(word, low, count) ^ sign) - sign


def float_bits(value, size):
    letter = {16: "e", 32: "f", 64: "d"}[size]
    return int.from_bytes(struct.pack("<" + letter, value), "little")


def inline_constant(number, float_size=32):
    """The value that an operand number stands for, or None."""
    if INTEGER_ZERO <= number < INTEGER_ZERO + len(INTEGERS):
        return INTEGERS[number - INTEGER_ZERO]
    if FIRST_FLOAT <= number < FIRST_FLOAT + len(FLOATS):
        return float_bits(FLOATS[number - FIRST_FLOAT], float_size)
    return None


def register_set(first, count=1):
    """A bit for each of these rows that a load can fill."""
    is_register = first < NULL or V0 <= first < ZEROS
    return (1 << count) - 1 << first if is_register else 0


CONSTANTS = [(inline_constant(number) or 0) & 0xFFFFFFFF for number in range(INTEGER_ZERO, V0)]
