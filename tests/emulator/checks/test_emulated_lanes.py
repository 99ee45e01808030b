"""Opcodes that move values between lanes, and matmuls."""

import numpy as np
import pytest
from assembly import run_on_registers
from isa_guide import execute
from isa_values import integer

LANES = np.arange(32, dtype="u4")
OLD = 1000 + LANES
SOURCE = 100 + LANES
ROW = LANES & 16
OWN = LANES & 15


@pytest.mark.parametrize(
    "control, want",
    [
        ("quad_perm:[1,0,3,3]", SOURCE[LANES // 4 * 4 + np.tile([1, 0, 3, 3], 8)]),
        ("row_shl:3 bound_ctrl:1", np.where(OWN < 13, SOURCE + 3, 0)),
        ("row_shr:3 bound_ctrl:1", np.where(OWN >= 3, SOURCE - 3, 0)),
        ("row_shr:3", np.where(OWN >= 3, SOURCE - 3, OLD)),
        ("row_ror:3", SOURCE[ROW + (OWN + 13) % 16]),
        ("row_mirror", SOURCE[ROW + 15 - OWN]),
        ("row_half_mirror", SOURCE[LANES // 8 * 8 + 7 - LANES % 8]),
        ("row_share:5", SOURCE[ROW + 5]),
        ("row_xmask:9", SOURCE[LANES ^ 9]),
        ("row_xmask:1 row_mask:2 bank_mask:4", np.where(LANES // 4 == 6, SOURCE[LANES ^ 1], OLD)),
    ],
)
def test_dpp(control, want):
    got = run_on_registers(f"v_mov_b32_dpp v10, v11 {control}", [OLD, SOURCE])
    np.testing.assert_array_equal(got[0], want)


@pytest.mark.parametrize("flags, want", [("", 1000), ("bound_ctrl:1", 0), ("fi:1", 101)])
def test_dpp_from_a_lane_that_is_off(flags, want):
    line = f"s_mov_b32 exec_lo, 1; v_mov_b32_dpp v10, v11 row_xmask:1 {flags}"
    assert run_on_registers(line, [OLD, SOURCE])[0].tolist() == [want, *OLD[1:]]


@pytest.mark.parametrize("encoding", ["v_sub_f32_dpp", "v_sub_f32_e64_dpp"])
def test_dpp_shuffles_only_the_first_source(encoding):
    x = np.linspace(-3, 4, 32, dtype="f4")
    got = run_on_registers(f"{encoding} v10, -v10, |v10| row_xmask:2 bound_ctrl:1", [x])
    np.testing.assert_array_equal(got[0], -x[LANES ^ 2] - abs(x))


@pytest.mark.parametrize(
    "line",
    [
        "v_permlane16_b32 v10, v11, s8, s9 op_sel:[1,0]",
        "v_permlanex16_b32 v10, v11, s8, s9 op_sel:[1,0]",
        "v_writelane_b32 v10, s8, s8",
        "v_readlane_b32 s7, v11, s8",
        "v_readfirstlane_b32 s7, v11",
        "ds_bpermute_b32 v10, v12, v11 offset:12",
    ],
)
def test_against_the_guide(line):
    exec_mask = 0xF7FFBEF4
    first = 0x3B07C5E9
    second = 0xA1D4F268
    rows = np.stack([OLD, SOURCE, 4 * 7 * LANES])
    setup = f"s_mov_b32 exec_lo, {exec_mask}; s_mov_b32 s8, {first}; s_mov_b32 s9, {second}"
    got = run_on_registers(f"{setup}; {line}; s_mov_b32 exec_lo, -1; v_mov_b32 v11, s7", rows)

    vgprs = [[integer(value) for value in lane] for lane in rows.T] + [[integer(0)] * 3] * 32
    after = execute(
        line.split()[0].upper(),
        VGPR=vgprs,
        VDST=integer(0),
        SRC0=integer(1),
        DATA0=integer(1),
        ADDR=integer(2),
        OFFSET=integer(12),
        S0=integer(first),
        S1=integer(first),
        S2=integer(second),
        EXEC=integer(exec_mask, 64),
        EXEC_LO=integer(exec_mask),
    )
    assert got[0].tolist() == [lane[0].bits for lane in vgprs[:32]]
    if "s7" in line:
        assert got[1, 0] == after["D0"].bits


@pytest.mark.parametrize(
    "pattern, lanes",
    [("SWAP,16", LANES ^ 16), ("BROADCAST,8,3", LANES & 24 | 3), ("QUAD_PERM,3,2,1,0", LANES ^ 3)],
)
def test_swizzle(pattern, lanes):
    got = run_on_registers(f"ds_swizzle_b32 v10, v10 offset:swizzle({pattern})", [SOURCE])
    np.testing.assert_array_equal(got[0], SOURCE[lanes])


def as_operand(matrix):
    """[registers, 32]: lanes n and n + 16 hold row n."""
    return np.tile(np.ascontiguousarray(matrix).view("u4").T, 2)


def bfloat16(matrix):
    return (matrix.astype("f4").view("u4") >> 16).astype("u2")


@pytest.mark.parametrize(
    "line, encode, sum_type",
    [
        ("v_wmma_f32_16x16x16_f16 v[10:17], v[18:25], v[26:33], v[10:17]", np.float16, "f4"),
        ("v_wmma_f32_16x16x16_bf16 v[10:17], v[18:25], v[26:33], v[10:17]", bfloat16, "f4"),
        (
            "v_wmma_i32_16x16x16_iu8 v[10:17], v[18:21], v[22:25], v[10:17] neg_lo:[1,1,0]",
            np.int8,
            "i4",
        ),
    ],
)
def test_wmma(line, encode, sum_type):
    """The layout is also the one that Triton's matmuls come out right with."""
    a, b, c = np.random.default_rng(0).integers(-99, 99, (3, 16, 16))
    sums = c.astype(sum_type).view("u4").reshape(8, 32)  # row 2r, then row 2r + 1
    rows = np.concatenate([sums, as_operand(encode(a)), as_operand(encode(b.T))])
    got = run_on_registers(line, rows)[:8].view(sum_type).reshape(16, 16)
    np.testing.assert_array_equal(got, a @ b + c)
