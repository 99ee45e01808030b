"""A memory instruction as steps: the access, then its place in the queue that a wait counts."""

import re
from typing import NamedTuple

from .alu_steps import SIXTEEN, StepList
from .operands import (
    DISCARD,
    NULL,
    V0,
    ZEROS,
    UnsupportedError,
    bits,
    register_set,
    signed_bits,
)

# As in machine/memory.h and machine/machine.h.
LOAD, STORE, ATOMIC_ADD = range(3)
SIGNED = 4
WIDE_ADDRESS = 8
VECTOR_LOADS, LDS_ACCESSES, SCALAR_LOADS = range(3)

NAME = re.compile(
    r"[A-Z]+_(?P<verb>LOAD|STORE|ADD|ADD_RTN|ATOMIC_ADD)(?P<two>_2ADDR(?P<far>_STRIDE64)?)?"
    r"(_D16(_HI)?)?_(?P<letter>[BUI])(?P<bits>\d+)(_D16(_HI)?)?"
)


class Access(NamedTuple):
    kind: int
    size: int  # bytes a lane moves at each address
    is_signed: bool
    half: str | None  # "low" or "high" where only that half of a register is meant
    pair_stride: int  # bytes for each unit of the two offsets; 0 with one address
    returns: bool

    @property
    def registers(self):
        return (self.size + 3) // 4


def _access(name, atomic_returns):
    parts = NAME.fullmatch(name)
    if not parts or ("ADD" in parts["verb"] and parts["bits"] != "32"):
        raise UnsupportedError(name)
    kind = {"LOAD": LOAD, "STORE": STORE}.get(parts["verb"], ATOMIC_ADD)
    size = int(parts["bits"]) // 8
    half = "high" if "_D16_HI" in name else "low" if "_D16" in name else None
    pair_stride = size * (64 if parts["far"] else 1) if parts["two"] else 0
    returns = kind == LOAD or (kind == ATOMIC_ADD and atomic_returns)
    return Access(kind, size, parts["letter"] == "I", half, pair_stride, returns)


def _add_access(out, opcode, access, dst, data, *, flags=0, **address):
    flags |= access.kind | SIGNED * access.is_signed
    target = dst if access.returns else DISCARD
    if access.half and access.kind == LOAD:
        target = out.temporary()
    elif access.half == "high":
        data = out.compute("V_LSHRREV_B32", SIXTEEN, data)
    out.add(opcode, target, c=data, size=access.size, flags=flags, **address)
    if access.half == "low" and access.kind == LOAD:
        out.add("V_MOV_B16", dst, target)
    elif access.half == "high" and access.kind == LOAD:
        out.add("V_PACK_B32_F16", dst, dst, target)


def _data_registers(access, data):
    return 0 if access.kind == LOAD else register_set(data, access.registers)


def _row(scalar):
    return ZEROS if scalar == NULL else scalar


def _vector_memory(opcode, access, dst, data, address_registers, **address):
    out = StepList()
    _add_access(out, opcode, access, dst, data, **address)
    if access.returns:
        out.add("ISSUE", dst, size=access.registers, flags=VECTOR_LOADS)
    return out.finish(address_registers | _data_registers(access, data))


def global_or_scratch_steps(encoded):
    word = encoded.word
    access = _access(encoded.name, atomic_returns=bool(bits(word, 14, 1)))
    address = V0 + bits(word, 32, 8)
    data = V0 + bits(word, 40, 8)
    base = _row(bits(word, 48, 7))
    dst = V0 + bits(word, 56, 8)
    named = {"b": base, "literal": signed_bits(word, 0, 13)}
    if encoded.name.startswith("GLOBAL"):
        is_wide = base == ZEROS
        uses = register_set(address, 1 + is_wide) | register_set(base, 2)
        flags = WIDE_ADDRESS * is_wide
        return _vector_memory(
            "ACCESS_GLOBAL", access, dst, data, uses, a=address, flags=flags, **named
        )
    if encoded.name.startswith("SCRATCH"):
        address = address if bits(word, 55, 1) else ZEROS
        uses = register_set(address) | register_set(base)
        return _vector_memory("ACCESS_SCRATCH", access, dst, data, uses, a=address, **named)
    raise UnsupportedError(encoded.name)


def buffer_steps(encoded):
    word = encoded.word
    if bits(word, 55, 1):
        raise UnsupportedError(f"{encoded.name} with an index")
    access = _access(encoded.name, atomic_returns=bool(bits(word, 14, 1)))
    offsets = V0 + bits(word, 32, 8) if bits(word, 54, 1) else ZEROS
    data = V0 + bits(word, 40, 8)
    descriptor = 4 * bits(word, 48, 5)
    scalar_offset = _row(bits(word, 56, 8))
    uses = register_set(offsets) | register_set(descriptor, 4) | register_set(scalar_offset)
    address = {
        "a": offsets,
        "b": descriptor,
        "mask_dst": scalar_offset,
        "literal": bits(word, 0, 12),
    }
    return _vector_memory("ACCESS_BUFFER", access, data, data, uses, **address)


def lds_steps(encoded):
    word = encoded.word
    out = StepList()
    offset = bits(word, 0, 16)
    address = V0 + bits(word, 32, 8)
    data = (V0 + bits(word, 40, 8), V0 + bits(word, 48, 8))
    dst = V0 + bits(word, 56, 8)
    uses = register_set(address)
    if encoded.name in ("DS_BPERMUTE_B32", "DS_SWIZZLE_B32"):
        out.add(encoded.name, dst, address, data[0], literal=offset)
        out.add("ISSUE", dst, size=1, flags=LDS_ACCESSES)
        return out.finish(uses | register_set(data[0]) * ("PERMUTE" in encoded.name))

    access = _access(encoded.name, atomic_returns="_RTN_" in encoded.name)
    offsets = [offset]
    if access.pair_stride:
        offsets = [bits(word, low, 8) * access.pair_stride for low in (0, 8)]
        if access.kind == LOAD and dst <= address < dst + access.registers:
            address = out.compute("V_MOV_B32", address)  # the first load overwrites it
    for i, offset in enumerate(offsets):
        part = dst + i * access.registers
        _add_access(out, "ACCESS_LDS", access, part, data[i], a=address, literal=offset)
        uses |= _data_registers(access, data[i])
    filled = access.registers * len(offsets) if access.returns else 0
    out.add("ISSUE", dst, size=filled, flags=LDS_ACCESSES)
    return out.finish(uses)


def scalar_load_steps(encoded):
    if not encoded.name.startswith("S_LOAD_B"):
        raise UnsupportedError(encoded.name)
    word = encoded.word
    size = int(encoded.name.removeprefix("S_LOAD_B")) // 8
    base = 2 * bits(word, 0, 6)
    dst = bits(word, 6, 7)
    offset = _row(bits(word, 57, 7))
    out = StepList()
    out.add("LOAD_SCALARS", dst, base, offset, literal=signed_bits(word, 32, 21), size=size)
    out.add("ISSUE", dst, size=size // 4, flags=SCALAR_LOADS)
    return out.finish(register_set(base, 2) | register_set(offset))
