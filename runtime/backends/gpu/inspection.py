"""What the compiler made of a kernel, read from its assembly. Needs no GPU."""

from __future__ import annotations

import re
import subprocess
import tempfile
from typing import Any

import triton

from .launch import Shape, Variant, compile_for
from .targets import Target

# Strix Halo: 40 CUs of 64 lanes at 2.9 GHz, each issuing one vector instruction a cycle.
LANE_RATE = 40 * 64 * 2.9e9
BANDWIDTH = 240e9


def inspect(target: Target, variant: Variant) -> dict[str, Any]:
    compiled = compile_for(target, variant)
    usage = _amd_usage(compiled.asm["amdgcn"]) if target.amd else _nvidia_usage(compiled)
    entry = {"name": variant.name, **usage, "lds": compiled.metadata.shared}
    if target.amd and usage["dot_instructions"]:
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


def _loop_cost(variant: Variant, assembly: str) -> dict[str, float]:
    """Vector instructions for each weight in the first decode loop, and how many the bus allows.

    One pass of the loop serves up to `rows_per_pass` rows of a step.
    """
    constants: dict[str, Any] = dict(variant.constants)
    weight: Shape = constants.get("gate") or constants["weight"]
    loops = re.finditer(r"^(\.LBB\w+):(?=(.*?)s_c?branch\w*\s+\1\s)", assembly, re.M | re.S)
    body = min((loop[2] for loop in loops if "v_dot4" in loop[2]), key=len, default=assembly)
    depth = constants["n"] * constants["units"] // constants["lanes"]
    dot_rows = depth + weight.has_low  # `low` needs one more
    weights = 4 * body.count("v_dot4") * depth / dot_rows / constants["m"]
    limit = LANE_RATE / (BANDWIDTH * 16 * weight.parts / weight.block_bytes)
    vector = len(re.findall(r"^\s*v_", body, re.M))
    return {
        "per_weight": round(vector / weights, 2),
        "per_weight_limit": round(limit, 2),
        "rows_per_pass": constants["m"],
    }
