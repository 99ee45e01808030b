"""Each arithmetic opcode, in each of its encodings, against the ISA guide's pseudocode.

LLVM encodes the instruction, the emulator runs it, and `isa_guide` says what should come out.
"""

import re
from functools import cache

import numpy as np
import pytest
from assembly import run
from elftools.elf.elffile import ELFFile
from emulator import library
from isa_guide import TEXTS, execute
from isa_values import MANTISSA_BITS, Value, integer, is_nan
from tinygrad.runtime.autogen.amd.rdna3.operands import OPERANDS

TABLES = ("SOP1", "SOP2", "SOPC", "SOPK", "VOP1", "VOP2", "VOPC", "VOP3", "VOP3SD", "VOP3P")
# The other test files have these. The guide's pseudocode for division's three parts does not give
# a quotient, and it has none for WMMA.
ELSEWHERE = re.compile(
    "LANE|WMMA|_DIV_|_CLAMP$|PC_B64|BRANCH|WAITCNT|S_ENDPGM|S_BARRIER|S_TRAP|S_CODE"
)
APPROXIMATE = re.compile("V_(RCP|SQRT|RSQ|EXP|LOG)_")
IMMEDIATE = 0x9ABC
LITERAL = 0x40490FDB
# One lane's inputs. Afterwards `dst` is the result, `flag` VCC's bit or SCC, and `exec` EXEC.
LANE = np.dtype([("sources", "u8", 3), ("dst", "u8"), ("flag", "u4"), ("exec", "u4"), ("", "u8")])

LOAD = """
    global_load_b128 v[10:13], v2, s[4:5]; global_load_b128 v[14:17], v2, s[4:5] offset:16
    global_load_b64 v[18:19], v2, s[4:5] offset:32; s_waitcnt vmcnt(0)"""
STORE = "global_store_b128 v2, v[16:19], s[4:5] offset:24; v_add_nc_u32 v2, {stride}, v2"
AROUND_VECTOR = """
    v_cmp_ne_u32 vcc_lo, 0, v18; {line}; {mask}; v_cndmask_b32 v18, 0, 1, vcc_lo"""
AROUND_SCALAR = (  # once for each lane
    "s_mov_b32 s3, 0; 1:"
    + "".join(f"v_readlane_b32 s{i}, v{i}, s3;" for i in range(10, 20))
    + "s_mov_b32 exec_lo, s19; s_cmp_lg_u32 s18, 0; {line};"
    + "s_cselect_b32 s18, 1, 0; s_mov_b32 s19, exec_lo; s_mov_b32 exec_lo, -1;"
    + "".join(f"v_writelane_b32 v{i}, s{i}, s3;" for i in range(16, 20))
    + "s_add_u32 s3, s3, 1; s_cmp_lt_u32 s3, 32; s_cbranch_scc1 1b"
)


@cache
def implemented():
    with library.build().open("rb") as file:
        symbols = ELFFile(file).get_section_by_name(".dynsym").iter_symbols()
        return {symbol.name for symbol in symbols if re.match("[SV]_", symbol.name)}


def plain_name(opcode):
    return opcode.name.removesuffix("_E32").removesuffix("_E64")


def function_name(opcode):
    """Variants of an opcode share a function."""
    name = re.sub("FMA(C|AK|MK|_MIX(LO|HI)?)_", "FMA_", plain_name(opcode))
    name = re.sub("(CMP|ADD|MUL)[XK]", r"\1", name).replace("MOVK_I32", "MOV_B32")
    return name.replace("DOT2ACC", "DOT2").replace("V_SWAP_B32", "V_MOV_B32")


def opcodes_of(table):
    return [
        opcode
        for opcode in OPERANDS
        if type(opcode).__name__ == f"{table}Op"
        and function_name(opcode) in implemented()
        and not ELSEWHERE.search(opcode.name)
    ]


def source_types(opcode):
    roles = sorted((role for role in OPERANDS[opcode] if "src" in role), key=lambda role: role[-1])
    return [OPERANDS[opcode][role] for role in roles]


def dst_type(opcode):
    return OPERANDS[opcode].get("vdst") or OPERANDS[opcode].get("sdst")


def register(file, number, type_):
    kind, size, _ = type_
    if kind.name.endswith("M64"):
        return "vcc_lo"
    if size == 64:
        return f"{file}[{number}:{number + 1}]"
    return f"{file}{number}" + ".l" * (size == 16 and file == "v")


def line_of(opcode, table):
    name = opcode.name.lower()
    file = name[0]
    operands = [register(file, 10 + 2 * i, type_) for i, type_ in enumerate(source_types(opcode))]
    if table == "SOPK":
        return f"{name} s16, {IMMEDIATE:#x}"
    if "fmaak" in name or "fmamk" in name:
        operands.insert(
            2 if "fmaak" in name else 1, hex(LITERAL & (0xFFFF if "16" in name else -1))
        )
    if table == "VOP2" and re.search("cndmask|co_ci", name):
        operands.append("vcc_lo")
    if "_co_" in name or table == "VOP3SD" or (table == "VOPC" and "cmpx" not in name):
        operands.insert(0, "vcc_lo")
    if dst_type(opcode) and "cmpx" not in name:
        operands.insert(0, register(file, 16, dst_type(opcode)))
    if "_mix" in name:
        operands[0] = "v16"
        operands[-1] += " op_sel:[0,1,0] op_sel_hi:[1,1,0]"
    if "_iu" in name:
        operands[-1] += " neg_lo:[1,0,0]"
    suffix = "_e64" if table.startswith("VOP3") and not name.endswith("_e64") else ""
    return f"{name}{suffix} {', '.join(operands)}"


def floats(rng, dtype, count):
    limits = np.finfo(dtype)
    edges = [
        0,
        0.5,
        1,
        1.5,
        2.5,
        255.5,
        6e4,
        limits.max,
        limits.tiny,
        limits.tiny / 4,
        np.inf,
        np.nan,
    ]
    ordinary = rng.normal(size=count) * 2.0 ** rng.integers(
        limits.minexp - 8, limits.maxexp - 4, count
    )
    choices = [rng.choice(edges, count), ordinary, rng.normal(size=count) * 20]
    values = np.choose(rng.integers(0, 3, count), choices) * rng.choice([-1, 1], count)
    bits = values.astype(dtype).view(f"u{limits.bits // 8}")
    signalling = np.array(np.inf, dtype).view(bits.dtype) | 1
    return np.where(rng.random(count) < 0.02, signalling, bits)


def samples(rng, type_, count):
    """[count] of 64 bits, rich in the values at which opcodes of this type go wrong."""
    if type_ and type_[0].name.endswith("F32"):
        return floats(rng, np.float32, 2 * count).view("u8")
    if type_ and type_[0].name.endswith("F16"):
        return floats(rng, np.float16, 4 * count).view("u8")
    edges = [0, 1, 31, 32, 0x7FFF, 0x8000, 0xFFFF, 1 << 23, 2**31 - 1, 2**31, 2**32 - 1]
    anything = rng.integers(0, 2**32, 2 * count)
    choices = [rng.choice(edges, 2 * count), anything, anything & 0x0F1F0F1F]
    return np.choose(rng.integers(0, 3, 2 * count), choices).astype("u4").view("u8")


def inputs_for(rng, opcode, count):
    lanes = np.zeros(count, LANE)
    for i, type_ in enumerate(source_types(opcode)):
        lanes["sources"][:, i] = samples(rng, type_, count)
    equal = rng.random(count) < 0.1
    lanes["sources"][equal, 1] = lanes["sources"][equal, 0]
    lanes["dst"] = samples(rng, dst_type(opcode), count)
    lanes["flag"] = rng.integers(0, 2, count)
    lanes["exec"] = rng.integers(0, 2**32, count)
    return lanes


def by_the_guide(opcode, table, lane, number):
    """`dst`, `flag` and `exec` afterwards, for the lane of this number."""
    name = plain_name(opcode)
    sources = [integer(bits, 64) for bits in lane["sources"]]
    dst = integer(lane["dst"], 64)
    flag = int(lane["flag"])
    after = execute(
        name,
        S0=dst if table == "SOPK" else sources[0],
        S1=sources[1],
        S2=sources[2],
        S=sources,
        D0=dst,
        SCC=integer(flag, 1),
        VCC=integer(flag << number, 64),
        EXEC=integer(lane["exec"], 64),
        laneId=integer(number),
        SIMM16=integer(IMMEDIATE, 16),
        SIMM32=integer(LITERAL),
        NEG=integer(0b001),
        OPSEL=integer(0b010),
        OPSEL_HI=integer(0b011),
    )
    if name.startswith("V_CMP"):
        mask = after["EXEC" if "CMPX" in name else "D0"]
        return dst.bits, mask.bits >> number & 1, int(lane["exec"])
    flag = after["SCC"].bits if name[0] == "S" else after["VCC"].bits >> number
    if "D1" in after:
        flag = after["D1"].bits
    width = dst_type(opcode)[1] if dst_type(opcode) else 0
    written = (1 << max(width, 32)) - 1
    result = dst.bits & ~written | after["D0"].bits & written
    return result, flag & 1, after["EXEC"].bits


def floats_agree(name, got, want):
    if is_nan(got) and is_nan(want):
        return True  # whatever their payloads
    if APPROXIMATE.match(name):
        flushed = abs(want.number) < 2**-126 and got.number == 0
        return flushed or abs(got.bits - want.bits) <= 1
    if re.search("RNDNE|MED3", name):  # the pseudocode's arithmetic loses the sign of a zero
        return got.number == want.number
    return got.bits == want.bits


def results_agree(opcode, got, want):
    kind = dst_type(opcode)[0].name if dst_type(opcode) else ""
    if opcode.name == "S_CVT_F16_F32":  # the pseudocode leaves the high half open
        got &= 0xFFFF
        want &= 0xFFFF
    if got == want or not kind.endswith(("F16", "F32")):
        return got == want
    width = int(kind[-2:])
    for shift in range(0, 64, width):
        parts = [Value("f", width, bits >> shift & (1 << width) - 1) for bits in (got, want)]
        if not floats_agree(opcode.name, *parts):
            return False
    return True


def is_left_to_words(opcode, lane):
    """Sources for which the pseudocode is too loose to be run."""
    width = 16 if "F16" in opcode.name else 32
    size = abs(integer(lane["sources"][0], width, "f").number)
    if "RNDNE" in opcode.name:  # adding 0.5 to these would itself round
        return size >= 2 ** MANTISSA_BITS[width]
    if "FREXP_EXP" in opcode.name:  # it is C's frexp
        return size < 2**-126
    return APPROXIMATE.match(opcode.name) and 0 < size < 2**-126  # they are flushed


def disagreements(table, waves):
    rng = np.random.default_rng(0)
    opcodes = opcodes_of(table)
    before = np.stack([inputs_for(rng, opcode, 32 * waves) for opcode in opcodes])
    lines = [f"v_mul_u32_u24 v2, {LANE.itemsize}, v0"]
    for opcode in opcodes:
        mask = "s_mov_b32 vcc_lo, exec_lo; s_mov_b32 exec_lo, -1" * ("CMPX" in opcode.name)
        around = AROUND_SCALAR if table[0] == "S" else AROUND_VECTOR
        lines.append(LOAD)
        lines.append(around.format(line=line_of(opcode, table), mask=mask))
        lines.append(STORE.format(stride=before[0].nbytes))
    after = run("\n".join(lines), before, waves)

    for opcode, given, results in zip(opcodes, before, after, strict=True):
        for number, (lane, result) in enumerate(zip(given, results, strict=True)):
            dst, *flags = by_the_guide(opcode, table, lane, number % 32)
            right = results_agree(opcode, int(result["dst"]), dst)
            right &= flags == [result["flag"], result["exec"]]
            if not right and not is_left_to_words(opcode, lane):
                yield f"{opcode.name}: {lane} gave {result}, not {dst} and {flags}"
                break


@pytest.mark.parametrize("waves", [1, pytest.param(5, marks=pytest.mark.slow)])
@pytest.mark.parametrize("table", TABLES)
def test_opcodes_do_what_the_guide_says(table, waves):
    assert list(disagreements(table, waves)) == []


def test_no_opcode_goes_unchecked():
    checked = [opcode for table in TABLES for opcode in opcodes_of(table)]
    assert all(plain_name(opcode) in TEXTS for opcode in checked)
    unchecked = implemented() - {function_name(opcode) for opcode in checked}
    assert [name for name in unchecked if not ELSEWHERE.search(name)] == []
