"""`Step` and `Kernel` of `machine/machine.h`."""

import ctypes
import struct
from ctypes import POINTER, c_char_p, c_int32, c_uint32, c_void_p
from typing import NamedTuple

from .operands import DISCARD, ZEROS

_STEP = struct.Struct("<64s I I Q 6H I")


class Step(NamedTuple):
    opcode: str  # the name of a function in `machine/`
    dst: int = DISCARD
    a: int = ZEROS
    b: int = ZEROS
    c: int = ZEROS
    literal: int = 0
    mask_dst: int = DISCARD
    size: int = 0
    flags: int = 0
    uses: int = 0  # a bit for each register

    def pack(self, address, function):
        uses = self.uses.to_bytes(64, "little")
        rows = (self.dst, self.a, self.b, self.c, self.mask_dst)
        literal = self.literal & 0xFFFFFFFF
        return _STEP.pack(uses, address, literal, function, *rows, self.size, self.flags)


class Kernel(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("steps", c_char_p),
        ("image", c_void_p),
        ("argument_offsets", POINTER(c_uint32)),
        ("argument_sizes", POINTER(c_uint32)),
        ("step_count", c_uint32),
        ("image_bytes", c_uint32),
        ("argument_count", c_uint32),
        ("vgprs", c_uint32),
        ("max_threads", c_uint32),
        ("lds_bytes", c_uint32),
        ("scratch_bytes", c_uint32),
        ("arguments_sgpr", c_uint32),
        ("group_id_sgprs", c_int32 * 3),
        ("grid_offset", c_int32),
        ("launches", c_uint32),
    )
