"""Each kind of fault is caught, and the same code without the fault runs."""

import numpy as np
import pytest
from assembly import LDS_BYTES, SCRATCH_BYTES, Stopped, run

MEMORY = np.arange(1024, dtype="u4")
LOAD_A = "global_load_b32 v10, v1, s[4:5]"
LOAD_B = "global_load_b64 v[11:12], v1, s[4:5]"
STORE = "global_store_b32 v1, v1, s[4:5]"
LDS_LOAD = "ds_load_b32 v10, v1"
SCALAR_LOAD = "s_load_b32 s8, s[4:5], 0"
OTHER_WAVE = "v_xor_b32 v2, 128, v1"  # the place of the other wave's lane
DESCRIPTOR = "s_mov_b64 s[8:9], s[4:5]; s_mov_b32 s11, 0x31027000"
WMMA = "v_wmma_f32_16x16x16_f16 v[10:17], v[20:27], v[20:27], 0"

# name: (code, what makes it right, what makes it wrong, the finding)
WAITS = {
    "a read": (
        f"{LOAD_A}; {{}}; v_mov_b32 v9, v10",
        "s_waitcnt vmcnt(0)",
        "",
        "v10 is used .* vmcnt",
    ),
    "a write": (f"{LOAD_A}; {{}}; v_mov_b32 v10, 0", "s_waitcnt vmcnt(0)", "", "v10 is used"),
    "the other counter": (
        f"{LOAD_A}; s_waitcnt {{}}(0); v_mov_b32 v9, v10",
        "vmcnt",
        "lgkmcnt",
        "v10 is used",
    ),
    "loads return in order": (
        f"{LOAD_A}; {LOAD_B}; s_waitcnt vmcnt(1); v_mov_b32 v9, {{}}",
        "v10",
        "v12",
        "v12 is used",
    ),
    "stores do not count in vmcnt": (
        f"{LOAD_A}; {STORE}; s_waitcnt vmcnt({{}}); v_mov_b32 v9, v10",
        "0",
        "1",
        "v10 is used",
    ),
    "two loads to one register": (
        f"{LOAD_A}; {LOAD_A}; s_waitcnt vmcnt({{}}); v_mov_b32 v9, v10",
        "0",
        "1",
        "v10 is used",
    ),
    "two kinds of load to one register": (f"{LOAD_A}; {{}}", LOAD_A, LDS_LOAD, "v10 is used"),
    "an address": (f"{LOAD_A}; {{}}; ds_load_u8 v9, v10", "s_waitcnt 0", "", "v10 is used"),
    "data to store": (f"{LOAD_B}; {{}}; ds_store_b32 v1, v12", "s_waitcnt 0", "", "v12 is used"),
    "a wide operand's end": (
        f"global_load_b32 v17, v1, s[4:5]; {{}}; {WMMA}",
        "s_waitcnt vmcnt(0)",
        "",
        "v17 is used",
    ),
    "the second half of VOPD": (
        f"{LOAD_A}; {{}}; v_dual_mov_b32 v8, 0 :: v_dual_mov_b32 v9, v10",
        "s_waitcnt_vmcnt null, 0",
        "",
        "v10 is used",
    ),
    "LDS stores count in lgkmcnt": (
        f"{LDS_LOAD}; ds_store_b32 v1, v1; s_waitcnt lgkmcnt({{}}); v_mov_b32 v9, v10",
        "1",
        "2",
        "v10 is used .* lgkmcnt",
    ),
    "a shuffle through LDS": (
        "ds_bpermute_b32 v10, v1, v0; {}; v_mov_b32 v9, v10",
        "s_waitcnt lgkmcnt(0)",
        "",
        "v10 is used",
    ),
    "scalar loads return in any order": (
        f"{SCALAR_LOAD}; s_load_b32 s9, s[4:5], 0; s_waitcnt lgkmcnt({{}}); s_mov_b32 s7, s8",
        "0",
        "1",
        r"s8 is used .* lgkmcnt\(0\)",
    ),
    "a scalar load may overtake LDS": (
        f"{LDS_LOAD}; {SCALAR_LOAD}; s_waitcnt lgkmcnt({{}}); v_mov_b32 v9, v10",
        "0",
        "1",
        "v10 is used",
    ),
    "two scalar loads to one register": (
        f"{SCALAR_LOAD}; {{}}; {SCALAR_LOAD}",
        "s_waitcnt lgkmcnt(0)",
        "",
        "s8 is used",
    ),
    "a loop's next turn": (
        f"s_mov_b32 s8, 2; 1: v_mov_b32 v9, v10; {LOAD_A}; {{}};"
        "s_lshr_b32 s8, s8, 1; s_cbranch_scc1 1b",
        "s_waitcnt vmcnt(0)",
        "",
        "v10 is used",
    ),
}
ADDRESSES = {
    "a load": ("global_load_b32 v10, v1, s[4:5] offset:{}", 3840, 3841, "outside every allocation"),
    "a store": ("global_store_b8 v1, v1, s[4:5] offset:{}", 0, -1, "outside every allocation"),
    "a scalar load": ("s_load_b64 s[8:9], s[4:5], {}", 4088, 4092, "outside every allocation"),
    "a buffer": (
        f"{DESCRIPTOR}; s_mov_b32 s10, {{}}; buffer_load_b32 v10, v1, s[8:11], 0 offen offset:4000",
        4096,
        4100,
        "outside every allocation",
    ),
    "a descriptor": (
        f"{DESCRIPTOR}; s_mov_b32 s10, 4; {{}}; buffer_load_b32 v10, off, s[8:11], 0",
        "",
        "s_bitset1_b32 s9, 20",
        "not that of a raw buffer",
    ),
    "an unset register": (
        "global_load_b32 v10, {}, s[4:5]",
        "v1",
        "v30",
        "outside every allocation",
    ),
    "global alignment": ("global_store_b32 v1, v1, s[4:5] offset:{}", 4, 2, "misaligned"),
    "LDS": ("ds_load_b32 v10, v1 offset:{}", LDS_BYTES - 256, LDS_BYTES - 252, "bytes of LDS"),
    "LDS alignment": ("ds_load_u16 v10, v1 offset:{}", 2, 1, "misaligned access to LDS"),
    "scratch": (
        "scratch_load_b32 v10, off, off offset:{}",
        SCRATCH_BYTES - 4,
        SCRATCH_BYTES,
        "bytes of scratch",
    ),
}
RACES = {
    "LDS, a load after a store": (
        f"{OTHER_WAVE}; ds_store_b32 v1, v0; {{}}; ds_load_b32 v10, v2",
        "s_waitcnt 0; s_barrier",
        "",
        "a race in LDS",
    ),
    "LDS, a later wave only loads": (
        "v_cmpx_gt_u32 32, v0; ds_store_b32 v1, v0; s_mov_b32 exec_lo, -1; {};"
        "v_and_b32 v2, 127, v1; ds_load_b32 v10, v2",
        "s_waitcnt 0; s_barrier",
        "",
        "a race in LDS: another wave stored",
    ),
    "LDS, a later wave stores over a load": (
        "v_and_b32 v2, 127, v1; ds_load_b32 v10, v2; {}; v_cmpx_le_u32 32, v0; ds_store_b32 v2, v0",
        "s_waitcnt 0; s_barrier",
        "",
        "a race in LDS",
    ),
    "LDS, two stores": ("v_and_b32 v2, 127, v1; ds_store_b32 v2, {}", "v2", "v0", "a race in LDS"),
    "LDS, a load among atomics": (
        "v_mov_b32 v2, 0; ds_add_u32 v2, v0; {}; ds_load_b32 v10, v2",
        "s_waitcnt 0; s_barrier",
        "",
        "a race in LDS",
    ),
    "global, no barrier": (
        f"{OTHER_WAVE}; {STORE}; s_waitcnt_vscnt null, 0; {{}}; global_load_b32 v10, v2, s[4:5]",
        "s_barrier",
        "",
        "a race in global memory: wave 0",
    ),
    "global, no wait for the store": (
        f"{OTHER_WAVE}; {STORE}; {{}}; s_barrier; global_load_b32 v10, v2, s[4:5]",
        "s_waitcnt_vscnt null, 0",
        "",
        "did not wait for vscnt",
    ),
}
OTHERS = {
    "WMMA's halves": (f"v_and_b32 v23, {{}}, v0; {WMMA}", 15, 31, "different WMMA operands"),
    "WMMA's lanes": (f"s_mov_b32 exec_lo, {{}}; {WMMA}", -1, -2, "some lanes off"),
    "a trap": ("{}", "", "s_trap 2", "trapped"),
    "a missing opcode": ("{} v10, v0", "v_exp_f32", "v_sin_f32", "needs V_SIN_F32"),
    "a missing access": ("{} v1, v0", "ds_add_u32", "ds_add_f32", r"test\+0x10 needs DS_ADD_F32"),
    "a missing modifier": ("v_add_f32_e64 v9, v0, v0 {}", "", "mul:2", "an output modifier"),
}
FAULTS = WAITS | ADDRESSES | RACES | OTHERS


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_caught(name):
    code, right, wrong, finding = FAULTS[name]
    run(code.format(right), MEMORY, waves=2, launches=2)
    with pytest.raises(Stopped, match=finding):
        run(code.format(wrong), MEMORY, waves=2)


def test_two_workgroups_may_store_only_the_same_value():
    run(STORE, MEMORY, groups=2)
    with pytest.raises(Stopped, match="workgroup 0 stored"):
        run("v_mov_b32 v2, s2; global_store_b32 v1, v2, s[4:5]", MEMORY, groups=2)


def test_a_store_over_another_workgroups_load_shows_in_the_second_launch():
    code = f"{LOAD_A}; s_cmp_eq_u32 s2, 0; s_cbranch_scc1 1f; {STORE}; 1:"
    with pytest.raises(Stopped, match=r"test\+0x10 global_load_b32: .* workgroup 1 stored"):
        run(code, MEMORY, groups=2, launches=2)


def test_nothing_starts_as_zero():
    code = """
        v_mov_b32 v11, s30; ds_load_b32 v12, v1; scratch_load_b32 v13, off, off; s_waitcnt 0
        v_lshlrev_b32 v2, 4, v0; global_store_b128 v2, v[10:13], s[4:5]"""
    assert np.isnan(run(code, np.zeros(128, "f4"))).all()
