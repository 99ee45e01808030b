# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""Which context a row of the batch belongs to, and its position there.

`step` is a table of two 64-bit numbers for each decode row: the address of its context's state,
and its position. So one graph serves any contexts at any step. Prefill has more rows than the
table: those past its end continue from its last entry.
"""

import triton
import triton.language as tl


@triton.jit
def entry_of(row, C: tl.constexpr):
    return tl.minimum(row, C.last_entry)


@triton.jit
def position_of(step, row, C: tl.constexpr):
    entry = entry_of(row, C)
    return tl.load(step + entry * C.step.stride + 2) + (row - entry)


@triton.jit
def cache_at(step, row, offset, S: tl.constexpr, C: tl.constexpr):
    """A pointer to the cache. `offset` is into the row's state, or else an absolute address."""
    address = offset.to(tl.int64)
    if S.in_state:
        entry = step + entry_of(row, C) * C.step.stride
        address += tl.load(entry.to(tl.pointer_type(tl.int64)))
    return tl.multiple_of(address.to(tl.pointer_type(tl.uint8)), S.alignment)
