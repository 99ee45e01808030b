"""Translates an instruction into steps: the micro-operations that `machine/` runs."""

from functools import lru_cache

from . import memory_steps
from .alu_steps import alu_steps
from .encoding import operations
from .operands import NULL, VCC, UnsupportedError, bits, register_set, signed_bits
from .structures import Step

# These concern only time and caches.
IGNORED = {
    *("S_NOP", "V_NOP", "S_DELAY_ALU", "S_CLAUSE", "S_SLEEP", "S_SETPRIO", "S_SENDMSG"),
    *("S_SET_INST_PREFETCH_DISTANCE", "S_WAITCNT_DEPCTR", "S_WAITCNT_EXPCNT"),
    *("BUFFER_GL0_INV", "BUFFER_GL1_INV", "S_GL1_INV", "S_DCACHE_INV"),
}
NO_WAIT = 63


def _control_steps(encoded):
    """A branch's literal is still its distance in words."""
    word = encoded.word
    if encoded.name == "S_WAITCNT":
        counts = {"S_WAITCNT_VMCNT": bits(word, 10, 6), "S_WAITCNT_LGKMCNT": bits(word, 4, 6)}
        return [Step(name, literal=count) for name, count in counts.items() if count != NO_WAIT]
    uses = register_set(VCC) if "_VCC" in encoded.name else 0
    return [Step(encoded.name, literal=signed_bits(word, 0, 16), uses=uses)]


def _wait_steps(encoded):
    if bits(encoded.word, 16, 7) != NULL:
        raise UnsupportedError(f"{encoded.name} with a register")
    return [Step(encoded.name, literal=bits(encoded.word, 0, 6))]


@lru_cache(maxsize=1 << 15)
def steps_of(encoded):
    if encoded.name in IGNORED:
        return []
    match encoded.format.name:
        case "SOPP":
            return _control_steps(encoded)
        case "SOPK" if encoded.name.startswith("S_WAITCNT"):
            return _wait_steps(encoded)
        case "SMEM":
            return memory_steps.scalar_load_steps(encoded)
        case "DS":
            return memory_steps.lds_steps(encoded)
        case "FLAT":
            return memory_steps.global_or_scratch_steps(encoded)
        case "MUBUF":
            return memory_steps.buffer_steps(encoded)
        case _:
            return alu_steps(operations(encoded))
