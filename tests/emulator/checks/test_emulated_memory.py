"""Loads, stores and atomics in each space, against the ISA guide's pseudocode."""

import re

import numpy as np
import pytest
from assembly import SCRATCH_BYTES, run, run_on_registers
from isa_guide import TEXTS, execute
from isa_values import integer

LANES = np.arange(32, dtype="u4")
EMULATED = re.compile(
    r"(DS|GLOBAL|SCRATCH|BUFFER)_"
    r"((LOAD|STORE)(_2ADDR)?(_D16(_HI)?)?_[BUI]\d+(_D16(_HI)?)?|(ATOMIC_)?ADD(_RTN)?_U32)"
)
DESCRIPTOR = "s_mov_b64 s[8:9], s[4:5]; s_mov_b32 s10, {size}; s_mov_b32 s11, 0x31027000"
# Each lane has 32 bytes of memory, its data in v[10:13], and v[14:17] for what it loads.
LANE = np.dtype([("memory", "u1", 32), ("data", "u1", 16), ("loaded", "u1", 16)])
ENTER = """
    v_mad_u32_u24 v2, v0, 64, s3; v_lshlrev_b32 v3, 5, v0
    global_load_b128 v[20:23], v2, s[4:5]; global_load_b128 v[24:27], v2, s[4:5] offset:16
    global_load_b128 v[10:13], v2, s[4:5] offset:32; global_load_b128 v[14:17], v2, s[4:5] offset:48
    s_waitcnt 0"""
LEAVE = "s_waitcnt 0; global_store_b128 v2, v[14:17], s[4:5] offset:48; s_addk_i32 s3, 2048"
COPY_BACK = """s_waitcnt 0
    global_store_b128 v2, v[20:23], s[4:5]; global_store_b128 v2, v[24:27], s[4:5] offset:16"""
AROUND = {
    "DS": f"""
        ds_store_b128 v3, v[20:23]; ds_store_b128 v3, v[24:27] offset:16
        {{line}}
        ds_load_b128 v[20:23], v3; ds_load_b128 v[24:27], v3 offset:16
        {COPY_BACK}""",
    "SCRATCH": f"""
        scratch_store_b128 off, v[20:23], off; scratch_store_b128 off, v[24:27], off offset:16
        {{line}}
        scratch_load_b128 v[20:23], off, off; scratch_load_b128 v[24:27], off, off offset:16
        {COPY_BACK}""",
    "GLOBAL": "{line}",
    "BUFFER": "{line}",
}
OFFSET = 16


class Memory:
    """The pseudocode's MEM: the 32 bits at an address."""

    def __init__(self, contents):
        self.bytes = bytearray(contents)

    def __getitem__(self, address):
        return integer(int.from_bytes(self.bytes[address : address + 4], "little"))

    def __setitem__(self, address, value):
        self.bytes[address : address + 4] = value.bits.to_bytes(4, "little")


def registers(first, count):
    return f"v{first}" if count == 1 else f"v[{first}:{first + count - 1}]"


def line_of(name):
    space = name.split("_")[0]
    count = (int(re.findall(r"_[BUI](\d+)", name)[0]) + 31) // 32
    two = "2ADDR" in name
    data = [registers(10, count), registers(12, count)][: 1 + two] * ("LOAD" not in name)
    loaded = [registers(14, count * (1 + two))] * bool(re.search("LOAD|RTN|ATOMIC", name))
    operands = {
        "DS": [*loaded, "v3", *data],
        "GLOBAL": [*loaded, "v2", *data, "s[4:5]"],
        "SCRATCH": [*loaded, "off", *data, "off"],
        "BUFFER": [*(loaded or data), "v2", "s[8:11]", "0 offen"],
    }[space]
    offsets = "offset0:3 offset1:1" if two else f"offset:{OFFSET}"
    return f"{name.lower()} {', '.join(operands)} {offsets}" + " glc" * ("ATOMIC" in name)


def by_the_guide(name, lane):
    memory = Memory(lane["memory"])
    data, loaded = (
        integer(int.from_bytes(lane[part], "little"), 128) for part in ("data", "loaded")
    )
    if name == "BUFFER_ATOMIC_ADD_U32":
        data = loaded  # one register gives and takes
    after = execute(
        name,
        MEM=memory,
        ADDR=integer(0 if "2ADDR" in name else OFFSET),
        OFFSET=integer(0),
        OFFSET0=integer(3),
        OFFSET1=integer(1),
        DATA=data,
        DATA2=integer(data.bits >> 64, 64),
        VDATA=loaded if "LOAD" in name else data,
        RETURN_DATA=loaded,
    )
    if re.search("LOAD|RTN|ATOMIC", name):
        loaded = after["VDATA" if "LOAD" in name and not name.startswith("DS") else "RETURN_DATA"]
    return bytes(memory.bytes), loaded.bits.to_bytes(16, "little")


@pytest.mark.parametrize("space", AROUND)
def test_against_the_guide(space):
    names = [name for name in TEXTS if name.startswith(space) and EMULATED.fullmatch(name)]
    assert len(names) >= 22
    before = np.random.default_rng(0).integers(0, 256, (len(names), 32 * 64), "u1").view(LANE)
    lines = ["s_mov_b32 s3, 0", DESCRIPTOR.format(size=before.nbytes)]
    for name in names:
        lines += [ENTER, AROUND[space].format(line=line_of(name)), LEAVE]
    after = run("\n".join(lines), before)
    for name, given, results in zip(names, before, after, strict=True):
        for lane in (0, 13, 31):
            got = (results[lane]["memory"].tobytes(), results[lane]["loaded"].tobytes())
            assert got == by_the_guide(name, given[lane]), name


# Memory holds LANES and then FETCHED, and so do v10 and v11.
FETCHED = 100 + LANES
ADDRESSING = {
    "a whole address": (
        """v_add_co_u32 v2, vcc_lo, s4, v1; v_add_co_ci_u32 v3, null, s5, 0, vcc_lo
        global_load_b32 v10, v[2:3], off offset:128""",
        FETCHED,
    ),
    "a negative offset": (
        "v_add_nc_u32 v2, 256, v1; global_load_b32 v10, v2, s[4:5] offset:-128",
        FETCHED,
    ),
    "lanes that are off": (
        "s_mov_b32 exec_lo, 15; global_load_b32 v10, v1, s[4:5] offset:128",
        np.where(LANES < 4, FETCHED, LANES),
    ),
    "a buffer's end": (
        f"""{DESCRIPTOR.format(size=40)}; s_movk_i32 s7, 128
        buffer_load_b32 v10, v1, s[8:11], s7 offen""",
        np.where(LANES < 10, FETCHED, 0),
    ),
    "scalar offsets": (
        """s_movk_i32 s7, 128; s_load_b64 s[8:9], s[4:5], s7 offset:8
        s_waitcnt 0; v_mov_b32 v10, s9""",
        FETCHED[3],
    ),
    "strides of 64": (
        """ds_store_2addr_stride64_b32 v1, v10, v11 offset0:1 offset1:3
        ds_load_b32 v10, v1 offset:768""",
        FETCHED,
    ),
    "a load over its own address": (
        """ds_store_b32 v1, v11 offset:256
        v_mov_b32 v9, v1; ds_load_2addr_b32 v[9:10], v9 offset1:64""",
        FETCHED,
    ),
    "scratch offsets": (
        f"""s_mov_b32 s7, 8; v_mov_b32 v2, {SCRATCH_BYTES - 16}
        scratch_store_b32 v2, v11, s7 offset:4
        scratch_load_b32 v10, off, off offset:{SCRATCH_BYTES - 4}""",
        FETCHED,
    ),
}


@pytest.mark.parametrize("name", ADDRESSING)
def test_addressing(name):
    code, want = ADDRESSING[name]
    np.testing.assert_array_equal(run_on_registers(code, [LANES, FETCHED])[0], want)
