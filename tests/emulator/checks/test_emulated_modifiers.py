"""What the ISA guide describes in words: operands, modifiers, VOPD, division, branches."""

import ctypes

import numpy as np
import pytest
from assembly import run_on_registers
from emulator import hip

LANES = np.arange(32, dtype="u4")
X, Y, Z = np.random.default_rng(0).normal(size=(3, 32)).astype("f4")
HALVES = np.random.default_rng(1).normal(size=(3, 32, 2)).astype("f2")  # [register, lane, half]


def result(line, *sources):
    """v10 afterwards. The sources start in v10 and up."""
    return run_on_registers(line, sources)[0]


@pytest.mark.parametrize(
    "line, want",
    [
        ("v_add_f32 v10, -v11, |v12|", -Y + abs(Z)),
        ("v_mul_f32 v10, -|v11|, v12", -abs(Y) * Z),
        ("v_add_f32 v10, v11, v12 clamp", np.clip(Y + Z, 0, 1)),
        ("v_mul_f32 v10, -4.0, v11", -4 * Y),
        ("v_mul_f32 v10, 0.15915494, v11", np.float32(0.15915494) * Y),
        ("v_mul_f32 v10, 3.5, -v11", 3.5 * -Y),
        ("v_mul_f32_e64 v10, neg(3.5), |v11|", -3.5 * abs(Y)),
        ("s_mov_b32 s9, 2.5; v_sub_f32 v10, v11, -s9", Y + 2.5),
        ("s_mov_b32 s9, 0xffff; v_cndmask_b32 v10, -v11, v12, s9", np.where(LANES < 16, Z, -Y)),
        ("s_mov_b32 exec_lo, 0xff; v_mov_b32 v10, v11", np.where(LANES < 8, Y, X)),
    ],
)
def test_float_operands(line, want):
    np.testing.assert_array_equal(result(line, X, Y, Z), want)


def test_halves():
    old, x, y = HALVES
    cases = {
        "v_add_f16_e32 v10.h, v11.h, v12.l": (old[:, 0], x[:, 1] + y[:, 0]),
        "v_mul_f16_e64 v10.h, -v11.l, |v12.h|": (old[:, 0], -x[:, 0] * abs(y[:, 1])),
        "v_mul_f16 v10.l, 0.5, v11.h": (x[:, 1] / 2, old[:, 1]),
        "v_pk_add_f16 v10, v11, v12 op_sel:[1,0] op_sel_hi:[0,0]": (x[:, ::-1] + y[:, :1]).T,
        "v_pk_add_f16 v10, v11, v12 neg_lo:[1,0] neg_hi:[0,1]": ((x - y) * [-1, 1]).T,
        "v_pk_mul_f16 v10, v11, 2.0 op_sel_hi:[1,0]": (2 * x).T,
        "v_fma_mixhi_f16 v10, -v11, |v12|, 0 op_sel_hi:[1,1,0]": (
            old[:, 0],
            -x[:, 0] * abs(y[:, 0]),
        ),
    }
    for line, want in cases.items():
        got = result(line, *HALVES.view("u4")[..., 0]).view("f2").reshape(32, 2)
        np.testing.assert_array_equal(got.T, want, line)


def test_every_float16_converts_both_ways():
    """Each lane takes 2,048 of them, and sums what it gets."""
    loop = """
        s_mov_b32 s9, 0
    1:  v_lshl_or_b32 v20, v0, 11, s9; v_cvt_f32_f16 v21, v20.l
        v_cmp_o_f32 vcc_lo, v21, v21; v_cndmask_b32 v21, 0, v21, vcc_lo
        v_xor_b32 v22, 0x1000, v21; v_mov_b32 v23, 0; v_cvt_f16_f32 v23.l, v22
        v_add_nc_u32 v10, v10, v21; v_add_nc_u32 v11, v11, v23
        s_add_u32 s9, s9, 1; s_cmpk_lt_u32 s9, 2048; s_cbranch_scc1 1b"""
    got = run_on_registers(loop, np.zeros((2, 32), "u4"))
    widened = np.arange(1 << 16, dtype="u2").view("f2").astype("f4").reshape(32, -1)
    widened[np.isnan(widened)] = 0
    ties = (widened.view("u4") ^ 0x1000).view("f4")
    with np.errstate(all="ignore"):
        narrowed = np.where(np.isnan(ties), np.copysign(np.nan, ties), ties).astype("f2")
    assert (got[0] == widened.view("u4").sum(1, dtype="u4")).all()
    assert (got[1] == narrowed.view("u2").sum(1)).all()


@pytest.mark.parametrize(
    "line, want",
    [
        ("v_add_nc_u32 v10, -16, v11", LANES - 16),
        ("v_add_nc_u32 v10, -16, v11 clamp", np.minimum(LANES, 15) - 16),
        ("v_sub_nc_u32 v10, v11, 7 clamp", np.maximum(LANES, 7) - 7),
        ("v_subrev_nc_u32 v10, 7, v11 clamp", np.maximum(LANES, 7) - 7),
        ("v_sub_nc_u16 v10.l, v11.l, 7 clamp", np.maximum(LANES, 7) - 7),
        ("v_mad_u64_u32 v[9:10], null, v11, 1, -9", np.where(LANES < 9, 2**32 - 1, 0)),
        ("s_mov_b64 s[8:9], -2; v_mov_b32 v10, s9", LANES | 2**32 - 1),
        (
            "s_mov_b32 exec_lo, 6; v_cmp_eq_u32 s9, 0, 0; s_mov_b32 exec_lo, -1; v_mov_b32 v10, s9",
            6,
        ),
        ("v_swap_b32 v11, v10", LANES),
    ],
)
def test_integer_operands(line, want):
    np.testing.assert_array_equal(result(line, 0 * LANES, LANES), want)


def test_the_halves_of_vopd_read_before_they_write():
    got = run_on_registers("v_dual_mov_b32 v10, v11 :: v_dual_add_f32 v11, v10, v12", [X, Y, Z])
    np.testing.assert_array_equal(got, [Y, X + Z, Z])
    line = "v_dual_fmac_f32 v11, 2.0, v12 :: v_dual_fmaak_f32 v10, 0.5, v11, 0x40400000"
    got = run_on_registers(line, [X, Y, Z])
    np.testing.assert_array_equal(got, [Y / 2 + 3, Y + 2 * Z, Z])


def test_llvms_division_is_exact():
    divide = """
        v_div_scale_f32 v20, null, v11, v11, v10; v_div_scale_f32 v21, vcc_lo, v10, v11, v10
        v_rcp_f32 v22, v20; v_fma_f32 v23, -v20, v22, 1.0; v_fmac_f32 v22, v23, v22
        v_mul_f32 v23, v21, v22; v_fma_f32 v24, -v20, v23, v21; v_fmac_f32 v23, v24, v22
        v_fma_f32 v20, -v20, v23, v21; v_div_fmas_f32 v20, v20, v22, v23
        v_div_fixup_f32 v10, v20, v11, v10"""
    edges = np.array([0, 1e-44, 3e-39, -2e-35, 1 / 3, -7, 1e30, 3e38, np.inf, np.nan], "f4")
    pairs = np.stack(np.meshgrid(edges, edges)).reshape(2, -1)
    for dividend, divisor in np.split(np.concatenate([pairs, [X[:28], Y[:28]]], 1), 4, 1):
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(result(divide, dividend, divisor), dividend / divisor)


def test_approximate_opcodes_can_round_either_way():
    ulps = ctypes.c_int.in_dll(hip.load(), "ulps")
    sizes = []
    for setting in (-1, 1, 0):
        ulps.value = setting
        sizes.append(abs(result("v_rcp_f32 v10, v10", X)))
    below, above, nearest = sizes
    assert (np.nextafter(below, np.inf) == above).all()
    assert (nearest == abs(1 / X)).all()
    assert ((nearest == below) | (nearest == above)).all()


@pytest.mark.parametrize(
    "line, taken",
    [
        ("s_branch 1f", True),
        ("s_cmp_eq_u32 0, 1; s_cbranch_scc0 1f", True),
        ("s_cmp_eq_u32 0, 1; s_cbranch_scc1 1f", False),
        ("s_mov_b32 vcc_lo, 0; s_cbranch_vccz 1f", True),
        ("s_mov_b32 vcc_lo, 0; s_cbranch_vccnz 1f", False),
        ("s_cbranch_execz 1f", False),
        ("s_cbranch_execnz 1f", True),
        (
            "s_getpc_b64 s[8:9]; s_add_u32 s8, s8, 16; s_addc_u32 s9, s9, 0; s_setpc_b64 s[8:9]",
            True,
        ),
    ],
)
def test_branches(line, taken):
    got = result(f"{line}; v_mov_b32 v10, 0; 1: s_nop 0; v_add_nc_u32 v10, 1, v10", LANES)
    np.testing.assert_array_equal(got, LANES * taken + 1)
