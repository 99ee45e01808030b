"""What the compiler made of a kernel, read from its assembly. Needs no GPU."""

from __future__ import annotations

import math
import re
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import triton

from dsv41_stream.runtime.backends.gpu.kernels.gemv import gemv
from dsv41_stream.runtime.backends.gpu.launch import Shape, Variant, compile_for
from dsv41_stream.runtime.backends.gpu.targets import Target

# Strix Halo: 40 CUs of 64 lanes at 2.9 GHz, each issuing one vector instruction a cycle.
LANE_RATE = 40 * 64 * 2.9e9
BANDWIDTH = 240e9


def inspect(target: Target, variant: Variant) -> dict[str, Any]:
    """Compiles a binary, and returns its registers, spills, LDS and instruction counts."""
    compiled = compile_for(target, variant)
    usage = _amd_usage(compiled.asm["amdgcn"]) if target.amd else _nvidia_usage(compiled)
    entry = {"name": variant.name, **usage, "lds": compiled.metadata.shared}
    if target.amd and usage["dot_instructions"] and variant.kernel is gemv:
        entry |= _loop_cost(variant, compiled.asm["amdgcn"])
    return entry


def _number(pattern: str, text: str) -> int:
    found = re.search(pattern, text)
    assert found, pattern
    return int(found[1])


def _amd_usage(assembly: str) -> dict[str, int]:
    return {
        "vgprs": _number(r"\.vgpr_count:\s+(\d+)", assembly),
        "spills": _number(r"\.vgpr_spill_count:\s+(\d+)", assembly),
        "scratch": _number(r"\.private_segment_fixed_size:\s+(\d+)", assembly),
        "matrix_instructions": len(re.findall(r"^\s*v_(?:wmma|mfma)", assembly, re.M)),
        "dot_instructions": len(re.findall(r"^\s*v_dot4", assembly, re.M)),
    }


def _nvidia_usage(compiled: Any) -> dict[str, int]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
        binary.write(compiled.asm["cubin"])
        binary.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", binary.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    stack = _number(r"STACK:(\d+)", usage)
    ptx = compiled.asm["ptx"]
    return {
        "vgprs": _number(r"REG:(\d+)", usage),
        "spills": stack // 4,  # these kernels have a stack for nothing else
        "scratch": stack + _number(r"LOCAL:(\d+)", usage),
        "matrix_instructions": len(re.findall(r"mma\.sync|wgmma\.mma_async|tcgen05\.mma", ptx)),
        "dot_instructions": ptx.count("dp4a"),
    }


def basic_blocks(assembly: str) -> Iterator[tuple[str | None, str]]:
    """Each basic block of AMD assembly, after the label of its loop, or None outside any loop."""
    for block in re.split(r"^(?=\.LBB\w+:|; %bb\.\d+:)", assembly, flags=re.M):
        if member := re.search(r"in Loop: Header=(BB\w+)", block):
            yield member[1], block
        elif "Loop Header" in block:
            yield block[2 : block.index(":")], block
        else:
            yield None, block


def _loop_blocks(assembly: str, opcode: str) -> list[str]:
    """The basic blocks of the loop that has this opcode, or all of them if no loop has."""
    blocks = list(basic_blocks(assembly))
    label = next((loop for loop, block in blocks if loop and opcode in block), None)
    return [block for loop, block in blocks if label in (None, loop)]


def _vector_instructions(blocks: Iterable[str]) -> int:
    return sum(len(re.findall(r"^\s*v_", block, re.M)) for block in blocks)


def _loop_cost(variant: Variant, assembly: str) -> dict[str, float]:
    """Vector instructions per weight in a `gemv` loop, and the most that keep it memory-bound.

    A pass serves up to `rows_per_pass` rows. Its first row pays for the decoding; each further one
    is a basic block of its own.
    """
    constants: dict[str, Any] = dict(variant.constants)
    weight: Shape = constants["weight"]
    rows = constants["m"]
    loop = _loop_blocks(assembly, "v_dot4")
    with_dots = sorted((block for block in loop if "v_dot4" in block), key=len)
    further = with_dots[: len(with_dots) // rows * (rows - 1)]
    weights = 4 * "".join(loop).count("v_dot4") / rows
    further_cost = _vector_instructions(further) / weights
    limit = LANE_RATE / (BANDWIDTH * 16 * weight.parts / weight.block_bytes)
    return {
        "per_weight": round(_vector_instructions(loop) / weights - further_cost, 2),
        "per_further_row": round(further_cost / max(rows - 1, 1), 2),
        "per_weight_limit": round(limit, 2),
        "rows_per_pass": rows,
    }


def instructions_per_weight(entry: Mapping[str, Any], rows: int) -> float:
    """Instructions per weight of an inspected `gemv`, when `rows` rows share the weights."""
    passes = math.ceil(rows / entry["rows_per_pass"])
    return float(passes * entry["per_weight"] + (rows - passes) * entry["per_further_row"])
