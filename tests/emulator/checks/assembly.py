"""Runs a few lines of gfx1151 assembly on the emulator, through HIP."""

import ctypes
import mmap
import os
import tempfile
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path

import numpy as np
from emulator import hip
from triton._C.libtriton import amd, llvm

LDS_BYTES = 1024
SCRATCH_BYTES = 64
KERNEL = """
.amdgcn_target "amdgcn-amd-amdhsa--gfx1151"
.text
.globl test
.p2align 8
.type test,@function
test:
    s_load_b64 s[4:5], s[0:1], 0
    s_waitcnt lgkmcnt(0)
    v_lshlrev_b32 v1, 2, v0
{body}
    s_endpgm
.rodata
.p2align 6
.amdhsa_kernel test
    .amdhsa_user_sgpr_kernarg_segment_ptr 1
    .amdhsa_wavefront_size32 1
    .amdhsa_next_free_vgpr 64
    .amdhsa_next_free_sgpr 64
    .amdhsa_float_denorm_mode_32 3
    .amdhsa_group_segment_fixed_size {lds}
    .amdhsa_private_segment_fixed_size {scratch}
.end_amdhsa_kernel
.amdgpu_metadata
amdhsa.version: [1, 2]
amdhsa.kernels:
  - .name: test
    .symbol: test.kd
    .args: [{{.offset: 0, .size: 8, .value_kind: global_buffer, .address_space: global}}]
    .kernarg_segment_size: 8
    .kernarg_segment_align: 8
    .group_segment_fixed_size: {lds}
    .private_segment_fixed_size: {scratch}
    .max_flat_workgroup_size: 256
    .wavefront_size: 32
    .sgpr_count: 64
    .vgpr_count: 64
.end_amdgpu_metadata
"""


class Stopped(Exception):
    """The emulator refused the binary or stopped the launch. The text is its finding."""


def assemble(body):
    llvm.init_targets()
    source = KERNEL.format(body=body.replace(";", "\n"), lds=LDS_BYTES, scratch=SCRATCH_BYTES)
    with tempfile.TemporaryDirectory() as folder:
        unlinked = Path(folder, "test.o")
        linked = Path(folder, "test.hsaco")
        unlinked.write_bytes(amd.assemble_amdgcn(source, "gfx1151", "+real-true16"))
        amd.link_hsaco(str(unlinked), str(linked))
        return linked.read_bytes()


def _call(name, *arguments):
    library = hip.load()
    if getattr(library, name)(*arguments):
        library.hipGetLastError()
        raise Stopped(Path(os.environ["EMULATOR_FINDINGS"]).read_text())


def run(body, memory, waves=1, groups=1, launches=1):
    """The array `memory` afterwards. Lines end at a semicolon too.

    s[4:5] is its address, s2 the workgroup's number, v0 the thread's, and v1 four times that.
    """
    pages = mmap.mmap(-1, memory.nbytes)
    shared = np.frombuffer(pages, memory.dtype).reshape(memory.shape)
    shared[...] = memory
    address = c_void_p(shared.ctypes.data)
    arguments = (c_void_p * 1)(ctypes.addressof(address))
    kernel = c_void_p()
    stream = c_void_p()
    _call("hipModuleLoadDataEx", byref(kernel), assemble(body), 0, None, None)
    _call("hipStreamCreateWithFlags", byref(stream), 1)
    _call("hipHostRegister", address, c_size_t(memory.nbytes), 2)
    try:
        for _ in range(launches):
            shape = (groups, 1, 1, 32 * waves, 1, 1)
            _call("hipModuleLaunchKernel", kernel, *shape, 0, stream, arguments, None)
    finally:
        _call("hipHostUnregister", address)
        _call("hipStreamDestroy", stream)
    return shared


def run_on_registers(body, rows):
    """`rows` [registers, 32] of 32-bit values start in v10 and up. Returns them afterwards."""
    places = [(f"v{10 + i}", f"s[4:5] offset:{128 * i}") for i in range(len(rows))]
    loads = [f"global_load_b32 {register}, v1, {place}" for register, place in places]
    stores = [f"global_store_b32 v1, {register}, {place}" for register, place in places]
    lines = [*loads, "s_waitcnt vmcnt(0)", body, "s_waitcnt 0", "s_mov_b32 exec_lo, -1", *stores]
    return run("\n".join(lines), np.asarray(rows))
