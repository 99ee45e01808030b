"""Reads RDNA 3.5's instruction formats, as the ISA guide's chapter "Microcode Formats" has them.

Opcodes' names and their operands' types come from AMD's machine-readable ISA, through the tables
that tinygrad generates from it.
"""

from dataclasses import dataclass, field
from enum import Enum
from functools import cache
from typing import NamedTuple

from tinygrad.runtime.autogen.amd.rdna3 import enum as opcodes
from tinygrad.runtime.autogen.amd.rdna3.operands import OPERANDS

from .operands import DPP16, EXEC, LITERAL, V0, VCC, UnsupportedError, bits, signed_bits


class Format(NamedTuple):
    name: str
    prefix: str  # the first word's highest bits
    size: int  # without a literal or a DPP word
    opcode: tuple[int, int]  # its lowest bit and its width
    sources: tuple[tuple[int, int], ...] = ()


THREE_SOURCES = ((32, 9), (41, 9), (50, 9))
FORMATS = (  # a prefix comes before those that it starts with
    Format("SOP1", "101111101", 4, (8, 8), ((0, 8),)),
    Format("SOPC", "101111110", 4, (16, 7), ((0, 8), (8, 8))),
    Format("SOPP", "101111111", 4, (16, 7)),
    Format("SOPK", "1011", 4, (23, 5)),
    Format("SOP2", "10", 4, (23, 7), ((0, 8), (8, 8))),
    Format("VOP1", "0111111", 4, (9, 8), ((0, 9),)),
    Format("VOPC", "0111110", 4, (17, 8), ((0, 9),)),
    Format("VOP2", "0", 4, (25, 6), ((0, 9),)),
    Format("VOP3P", "11001100", 8, (16, 7), THREE_SOURCES),
    Format("VOPD", "110010", 8, (22, 4), ((0, 9), (32, 9))),
    Format("VOP3", "110101", 8, (16, 10), THREE_SOURCES),
    Format("SMEM", "111101", 8, (18, 8)),
    Format("DS", "110110", 8, (18, 8)),
    Format("FLAT", "110111", 8, (18, 7)),
    Format("MUBUF", "111000", 8, (18, 8)),
)
CARRY_OPCODES = {opcode.value for opcode in opcodes.VOP3SDOp}


class Encoded(NamedTuple):
    format: Format
    opcode: Enum
    name: str
    size: int
    word: int  # all of it
    extra: int  # the literal or the DPP word


@dataclass
class Operand:
    number: int
    size: int = 32  # in bits
    type: str = "B32"
    low_half: int = 0  # which of the register's halves feeds the operand's low half
    high_half: int = 1
    negate: int = 0  # sign bits to flip
    absolute: int = 0  # sign bits to clear


@dataclass
class Operation:
    """An instruction of the ALUs."""

    name: str
    dst: Operand | None
    sources: list[Operand] = field(default_factory=list)
    literal: int = 0
    mask_dst: int | None = None
    clamp: bool = False
    flags: int = 0
    dpp: int | None = None


@cache
def _format_of(highest_bits):
    for candidate in FORMATS:
        if f"{highest_bits:09b}".startswith(candidate.prefix):
            return candidate
    raise UnsupportedError(f"the format {highest_bits:09b}")


def _opcode(table, number):
    try:
        return getattr(opcodes, f"{table}Op")(number)
    except ValueError:
        raise UnsupportedError(f"opcode {number} of {table}") from None


def _name(opcode):
    return opcode.name.removesuffix("_E32").removesuffix("_E64").replace("DUAL_", "")


def split(code):
    """The instruction that the bytes `code` start with."""
    word = int.from_bytes(code[:12], "little")
    layout = _format_of(bits(word, 23, 9))
    number = bits(word, *layout.opcode)
    table = layout.name
    if table == "FLAT":
        table = ("FLAT", "SCRATCH", "GLOBAL", "FLAT")[bits(word, 16, 2)]
    elif table == "VOP3" and number in CARRY_OPCODES:
        table = "VOP3SD"
    opcode = _opcode(table, number)
    name = _name(opcode)
    names = name + _name(_opcode(table, bits(word, 17, 5))) if table == "VOPD" else name
    sources = [bits(word, *place) for place in layout.sources]
    has_extra = LITERAL in sources or DPP16 in sources or "FMAAK" in names or "FMAMK" in names
    size = layout.size + 4 * has_extra
    word = bits(word, 0, 8 * size)
    return Encoded(layout, opcode, name, size, word, word >> 8 * layout.size)


@cache
def _types(opcode):
    """(size, type) of the destination, whether that is a VGPR, and (size, type) of each source."""
    dst = None
    in_vgpr = False
    sources = {}
    for role, (kind, size, place) in OPERANDS.get(opcode, {}).items():
        type_ = kind.name.removeprefix("FMT_").removeprefix("NUM_")
        described = (32 if type_ == "M64" else size, type_)  # a lane mask has 32 bits in wave32
        if "src" in role:
            sources[role[-1]] = described
        elif role.startswith("vdst") or (role == "sdst" and opcode.name.startswith("S_")):
            dst = described
            in_vgpr = place.name == "OPR_VGPR"
    return dst, in_vgpr, [sources[digit] for digit in sorted(sources)]


def _operation(opcode, dst_number, source_numbers, literal):
    dst_type, in_vgpr, source_types = _types(opcode)
    dst = Operand(dst_number + V0 * in_vgpr, *dst_type) if dst_type else None
    described = zip(source_numbers, source_types, strict=False)
    sources = [Operand(number, *type_) for number, type_ in described]
    return Operation(_name(opcode), dst, sources, literal)


def _scalar(encoded):
    word = encoded.word
    sources = [bits(word, *place) for place in encoded.format.sources]
    return _operation(encoded.opcode, bits(word, 16, 7), sources, encoded.extra)


def _scalar_with_immediate(encoded):
    register = Operand(bits(encoded.word, 16, 7))
    read = bits if encoded.name.endswith("U32") else signed_bits
    literal = read(encoded.word, 0, 16)
    name = encoded.name.replace("K_", "_")
    if "MOV" in name:
        return Operation(name.replace("I32", "B32"), register, [Operand(LITERAL)], literal)
    dst = None if "CMP" in name else register
    return Operation(name, dst, [register, Operand(LITERAL)], literal)


def _short_vector(opcode, dst, first, second, extra):
    """VOP1, VOP2, VOPC, or a half of VOPD. Lane masks go through VCC."""
    operation = _operation(opcode, dst, [first, V0 + second], extra)
    if first == DPP16:
        _take_dpp(operation, extra)
        for i, source in enumerate(operation.sources):
            source.negate = bits(extra, 20 + 2 * i, 1) << source.size - 1
            source.absolute = bits(extra, 21 + 2 * i, 1) << source.size - 1
    for operand in filter(None, [operation.dst, *operation.sources]):
        if operand.size == 16 and operand.number >= V0 + 128:  # names a high half
            operand.number -= 128
            operand.low_half = 1
    if "_CMP" in operation.name:
        operation.dst = Operand(VCC)
    if "_CO_CI_" in operation.name:
        operation.mask_dst = VCC
    if "_CO_CI_" in operation.name or "CNDMASK" in operation.name:
        operation.sources.append(Operand(VCC))
    return operation


def _take_dpp(operation, word):
    operation.dpp = word
    operation.sources[0].number = V0 + bits(word, 0, 8)


def _long_vector(encoded):
    """VOP3 or VOP3P, before their modifiers."""
    numbers = [bits(encoded.word, *place) for place in THREE_SOURCES]
    operation = _operation(encoded.opcode, bits(encoded.word, 0, 8), numbers, encoded.extra)
    operation.clamp = bool(bits(encoded.word, 15, 1))
    if numbers[0] == DPP16:
        _take_dpp(operation, encoded.extra)
    return operation


def _vop3(encoded):
    word = encoded.word
    operation = _long_vector(encoded)
    if bits(word, 59, 2):
        raise UnsupportedError(f"{encoded.name} with an output modifier")
    for i, source in enumerate(operation.sources):
        source.negate = bits(word, 61 + i, 1) << source.size - 1
    if encoded.opcode.value in CARRY_OPCODES:
        operation.mask_dst = bits(word, 8, 7)
    elif "PERMLANE" in operation.name:
        operation.flags = bits(word, 11, 2)
    else:
        for i, source in enumerate(operation.sources):
            source.absolute = bits(word, 8 + i, 1) << source.size - 1
            source.low_half = bits(word, 11 + i, 1)
        operation.dst.low_half = bits(word, 14, 1)
    return operation


def _vop3p(encoded):
    word = encoded.word
    operation = _long_vector(encoded)
    if "_IU" in operation.name:  # NEG says which sources are signed
        operation.flags = bits(word, 61, 2)
        return operation
    for i, source in enumerate(operation.sources):
        negate_low = bits(word, 61 + i, 1)
        negate_high = bits(word, 8 + i, 1)
        select_low = bits(word, 11 + i, 1)
        select_high = bits(word, (59, 60, 14)[i], 1)
        if "_MIX" in operation.name:  # the high fields mean "is float16" and "absolute"
            source.size = 16 if select_high else 32
            source.type = f"F{source.size}"
            source.low_half = select_low & select_high
            source.negate = negate_low << source.size - 1
            source.absolute = negate_high << source.size - 1
        elif source.type in ("PK2_F16", "PK2_I16", "PK2_U16", "PK2_B16"):
            source.low_half = select_low
            source.high_half = select_high
            source.negate = negate_low << 15 | negate_high << 31
        elif negate_low or negate_high:
            raise UnsupportedError(f"{encoded.name} with a negated source")
    if "MIXHI" in operation.name:
        operation.dst.low_half = 1
    return operation


def _dual(encoded):
    word = encoded.word
    x_dst = bits(word, 56, 8)
    y_dst = bits(word, 49, 7) << 1 | (1 - x_dst % 2)  # in the other bank
    y_opcode = _opcode("VOPD", bits(word, 17, 5))
    return [
        _short_vector(encoded.opcode, x_dst, bits(word, 0, 9), bits(word, 9, 8), encoded.extra),
        _short_vector(y_opcode, y_dst, bits(word, 32, 9), bits(word, 41, 8), encoded.extra),
    ]


def _spell_out(operation):
    """Makes implied operands explicit, so that an opcode's variants share a function."""
    name = operation.name
    dst = operation.dst
    if "FMAC" in name or "DOT2ACC" in name:
        operation.sources.append(Operand(dst.number, dst.size, dst.type, dst.low_half))
    elif "FMAAK" in name or "FMAMK" in name:
        operation.sources.insert(2 if "FMAAK" in name else 1, Operand(LITERAL))
    elif "CMPX" in name:
        operation.dst = Operand(EXEC)
    for variant in ("FMAC", "FMAAK", "FMAMK"):
        name = name.replace(variant, "FMA")
    operation.name = name.replace("DOT2ACC", "DOT2").replace("CMPX", "CMP")
    return operation


def operations(encoded):
    """What an ALU instruction does: one operation, or VOPD's two at once."""
    word = encoded.word
    match encoded.format.name:
        case "SOP1" | "SOP2" | "SOPC":
            found = [_scalar(encoded)]
        case "SOPK":
            found = [_scalar_with_immediate(encoded)]
        case "VOP1" | "VOP2" | "VOPC":
            fields = (bits(word, 17, 8), bits(word, 0, 9), bits(word, 9, 8))
            found = [_short_vector(encoded.opcode, *fields, encoded.extra)]
        case "VOP3":
            found = [_vop3(encoded)]
        case "VOP3P":
            found = [_vop3p(encoded)]
        case "VOPD":
            found = _dual(encoded)
    return [_spell_out(operation) for operation in found]
