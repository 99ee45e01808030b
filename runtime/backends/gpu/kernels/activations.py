# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator, assignment"
"""Quantizes a decode step's activations to int8, once for all the programs of a matmul.

They are stored in units of 16 values, `UNIT_WORDS` 32-bit words each: four words of int8 codes,
then the scale, then the sum. If the scales had an array of their own, Triton would give each thread
four of them, and then move the weights between threads to match.
"""

import triton
import triton.language as tl

from .blocks import activate
from .words import ONES

UNIT_WORDS = tl.constexpr(6)
ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it leaves the nearest integer in the low bits


@triton.jit
def dot4(left, right, total, ASM: tl.constexpr):
    """`total` plus the products of four pairs of signed bytes."""
    if ASM.text != "":
        operands = [left, right, total]
        return tl.inline_asm_elementwise(ASM.text, ASM.operands, operands, tl.int32, True, 1)
    else:
        for up in tl.static_range(0, 32, 8):
            total += ((left << up).to(tl.int32) >> 24) * ((right << up).to(tl.int32) >> 24)
        return total


@triton.jit
def dot16(left, right, ASM: tl.constexpr):
    total = tl.full(left[0].shape, 0, tl.int32)
    for word in tl.static_range(4):
        total = dot4(left[word], right[word], total, ASM)
    return total.to(tl.float32)


@triton.jit
def rounded_bytes(four, inverse):
    low = tl.fma(four, inverse[:, None], ROUNDER).to(tl.uint32, bitcast=True) & 255
    return tl.sum(low << (8 * tl.arange(0, 4)).to(tl.uint32)[None, :], 1)


@triton.jit
def inputs(x, up, column, C: tl.constexpr):
    """Loads `x`. Given `up`, `x` is an FFN's gate, and the result is their SwiGLU."""
    values = tl.load(x + column)
    if C.up.cols:
        values = activate(values, tl.load(up + column), C.limit)
    return values


@triton.jit
def quantize_part(out, x, up, row, part, C: tl.constexpr):
    """Quantizes `C.lanes` units of one row, one unit in each thread."""
    UNITS: tl.constexpr = C.x.cols // 16
    x += row * C.x.stride
    up += row * C.up.stride
    unit = part * C.lanes + tl.arange(0, C.lanes)
    column = 16 * tl.minimum(unit, UNITS - 1)[:, None] + tl.arange(0, 4)[None, :]  # [lanes, 4]
    fours = ()
    sizes = tl.full((C.lanes, 4), 0, tl.int32)
    for word in tl.static_range(4):
        fours += (inputs(x, up, column + 4 * word, C),)
        sizes = tl.maximum(sizes, tl.abs(fours[word]).to(tl.int32, bitcast=True))
    # As integers, so that a NaN is the largest: it must reach the logits for the step to fail.
    largest = tl.max(sizes, 1).to(tl.float32, bitcast=True)
    inverse = 127.0 / tl.maximum(largest, 1e-30)
    scale = largest * (1.0 / 127.0)
    out += row * C.out.stride + UNIT_WORDS * unit
    ones = tl.full((C.lanes,), ONES, tl.uint32)
    total = tl.full((C.lanes,), 0, tl.int32)
    for word in tl.static_range(4):
        codes = rounded_bytes(fours[word], inverse)
        total = dot4(codes, ones, total, C.dot4)
        tl.store(out + word, codes.to(tl.int32, bitcast=True), unit < UNITS)
    tl.store(out + 4, scale.to(tl.int32, bitcast=True), unit < UNITS)
    tl.store(out + 5, (total * scale).to(tl.int32, bitcast=True), unit < UNITS)


@triton.jit
def quantize_rows(out, x, up, C: tl.constexpr):
    quantize_part(out, x, up, tl.program_id(0), tl.program_id(1), C)


@triton.jit
def store_units(out, first, values, COLS: tl.constexpr):
    """Like `quantize_rows`, for a row's columns `first ..` that are already in registers."""
    COUNT: tl.constexpr = values.shape[0] // 16
    fours = tl.reshape(values, (COUNT, 4, 4))  # [units, words, bytes]
    sizes = tl.abs(fours).to(tl.int32, bitcast=True)
    largest = tl.max(tl.max(sizes, 2), 1).to(tl.float32, bitcast=True)
    inverse = 127.0 / tl.maximum(largest, 1e-30)
    scale = largest * (1.0 / 127.0)
    low = tl.fma(fours, inverse[:, None, None], ROUNDER).to(tl.int32, bitcast=True) & 255
    codes = tl.sum(low << 8 * tl.arange(0, 4)[None, None, :], 2)
    total = tl.sum(tl.sum(low << 24 >> 24, 2), 1)
    unit = first // 16 + tl.arange(0, COUNT)
    real = unit < COLS // 16
    out += UNIT_WORDS * unit
    tl.store(out[:, None] + tl.arange(0, 4)[None, :], codes, real[:, None])
    tl.store(out + 4, scale.to(tl.int32, bitcast=True), real)
    tl.store(out + 5, (total * scale).to(tl.int32, bitcast=True), real)


@triton.jit
def activate_rows(x, up, C: tl.constexpr):
    """SwiGLU with no quantization, for a down matrix of floats. It overwrites the gate `x`."""
    row = tl.program_id(0)
    column = tl.program_id(1) * C.lanes + tl.arange(0, C.lanes)
    inside = column < C.x.cols
    gate = x + row * C.x.stride + column
    ups = tl.load(up + row * C.up.stride + column, inside, 0.0)
    tl.store(gate, activate(tl.load(gate, inside, 0.0), ups, C.limit), inside)


@triton.jit
def word_pair(address):
    pair = tl.load(address)
    return pair.to(tl.uint32), (pair >> 32).to(tl.uint32)


@triton.jit
def load_unit(x, unit):
    """Returns one unit's codes, scale and sum."""
    pairs = x.to(tl.pointer_type(tl.uint64)) + UNIT_WORDS // 2 * unit  # fewer loads compile faster
    codes = word_pair(pairs) + word_pair(pairs + 1)
    scale, total = word_pair(pairs + 2)
    return codes, scale.to(tl.float32, bitcast=True), total.to(tl.float32, bitcast=True)
