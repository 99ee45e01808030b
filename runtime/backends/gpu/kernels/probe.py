# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""A kernel that only reads, to measure memory bandwidth."""

import triton
import triton.language as tl


@triton.jit
def read_words(sums, words, C: tl.constexpr):
    words += tl.program_id(0).to(tl.int64) * C.n
    tl.store(sums + tl.program_id(0) % 1024, tl.sum(tl.load(words + tl.arange(0, C.n)), 0))
