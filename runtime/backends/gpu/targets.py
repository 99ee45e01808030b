"""The GPUs that kernels are compiled for, and their tiles."""

from __future__ import annotations

import re
from typing import NamedTuple

from dsv41_stream.errors import InputError

SCRATCH_BYTES = 64 << 20  # between the kernels of one operation


class Tiles(NamedTuple):
    """Tile sizes, all powers of two. They set the order of sums, so no batch size changes them."""

    gemv_lanes: int = 64
    gemv_depth: int = 4  # weight rows in each lane
    gemv_m: int = 8  # rows of a decode step that share each decoded block
    gemm_m: int = 128  # tokens
    routed_m: int = 64  # routes of one expert
    gemm_n: int = 128  # weight rows
    gemm_k: int = 64  # columns
    gemm_warps: int = 8
    stages: int = 1  # of Triton's loop pipeliner
    heads: int = 32
    keys: int = 64
    channels: int = 64
    attention_outputs: int = 32768  # heads times channels, in a program of prefill attention
    attention_warps: int = 16  # of that program
    columns: int = 1024  # of a row, in the kernels that walk one
    programs: int = 512  # that keep the device busy


RDNA = Tiles()
NVIDIA = Tiles(gemv_lanes=128, stages=2, attention_outputs=16384, attention_warps=8)
# The interpreter pays for each instruction of each program, and little for their size.
INTERPRETED = Tiles(
    gemv_lanes=8192,
    gemv_m=2,
    gemm_m=256,
    routed_m=8,
    gemm_n=512,
    gemm_k=256,
    gemm_warps=1,
    heads=64,
    keys=128,
    channels=512,
    columns=8192,
    programs=1,
)


class Asm(NamedTuple):
    """One instruction of inline assembly. Without `text`, kernels use plain Triton."""

    text: str = ""
    operands: str = ""


class Target(NamedTuple):
    """A GPU architecture, and how to compile for it.

    `intrinsics` allows inline assembly and, on AMD, loads of unaligned words.
    `avoided` has the keys of binaries that failed the self-check. Simpler forms run in their place.
    """

    arch: str
    tiles: Tiles
    intrinsics: bool = True
    avoided: frozenset[str] = frozenset()

    @classmethod
    def named(cls, arch: str) -> Target:
        arch = arch.strip().lower()
        if not re.fullmatch(r"gfx[1-9][0-9]{1,2}[0-9a-f]|sm_[1-9][0-9]{1,2}", arch):
            raise InputError(f"{arch!r} names no GPU. Give one such as gfx1151 or sm_90.")
        return cls(arch, RDNA if arch.startswith("gfx") else NVIDIA)

    @property
    def amd(self) -> bool:
        return self.arch.startswith("gfx")

    @property
    def warp_size(self) -> int:
        return 64 if self.arch.startswith("gfx9") else 32

    @property
    def amd_intrinsics(self) -> bool:
        return self.intrinsics and self.amd

    @property
    def dot4(self) -> Asm:
        if self.intrinsics and self.arch.startswith(("gfx11", "gfx12")):
            return Asm("v_dot4_i32_iu8 $0, $1, $2, $3 neg_lo:[1,1,0]", "=v,v,v,v")
        if self.intrinsics and self.arch.startswith("sm_"):
            return Asm("dp4a.s32.s32 $0, $1, $2, $3;", "=r,r,r,r")
        return Asm()


INTERPRETER = Target("interpreter", INTERPRETED, intrinsics=False)
