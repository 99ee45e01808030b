"""An ALU instruction as steps. Modifiers become steps of their own, through temporary rows."""

from .operands import (
    DISCARD,
    EXEC,
    FIRST_FLOAT,
    INTEGER_ZERO,
    LITERAL,
    NULL,
    TEMPORARIES,
    V0,
    ZEROS,
    UnsupportedError,
    inline_constant,
    register_set,
    signed_bits,
)
from .structures import Step

SIXTEEN = INTEGER_ZERO + 16
DPP_WRITES_ALL = 0xFF080000  # every row and bank, and BOUND_CONTROL


class StepList:
    def __init__(self):
        self.steps = []
        self._free = iter(TEMPORARIES)

    def temporary(self):
        return next(self._free)

    def add(self, *fields, **named):
        self.steps.append(Step(*fields, **named))

    def compute(self, opcode, *sources, **named):
        """The row of the result."""
        row = self.temporary()
        self.add(opcode, row, *sources, **named)
        return row

    def constant(self, *words):
        """The first of the rows that hold `words`."""
        rows = [self.compute("S_MOV_B32", LITERAL, literal=word) for word in words]
        return rows[0]

    def finish(self, uses):
        return [self.steps[0]._replace(uses=uses), *self.steps[1:]]


def _registers(operand):
    return register_set(operand.number, (operand.size + 31) // 32)


def _unmodified_row(out, source, literal):
    number = source.number
    if number in (NULL, INTEGER_ZERO):
        return ZEROS
    if number < INTEGER_ZERO or number >= V0:
        return number
    float_size = 16 if source.type.endswith("F16") else 64 if source.size == 64 else 32
    if number == LITERAL:
        value = signed_bits(literal, 0, 32) if source.type == "I64" else literal
    else:
        value = inline_constant(number, float_size)
    if value is None:
        raise UnsupportedError(f"operand {number}")
    if source.size == 64:
        return out.constant(value, value >> 32)
    if source.size > 64:  # WMMA's accumulators
        return out.constant(*[value] * 8)
    is_half = float_size == 16 and FIRST_FLOAT <= number < LITERAL
    loses_literal = number == LITERAL and _has_modifiers(source)  # their steps have their own
    return out.constant(value) if is_half or loses_literal else number


def _has_modifiers(source):
    return source.low_half or not source.high_half or source.negate or source.absolute


def _modified_row(out, source, row):
    if not _has_modifiers(source):
        return row
    if source.size > 32:
        raise UnsupportedError("a modifier on a wide operand")
    if source.low_half and source.size == 16:
        row = out.compute("V_LSHRREV_B32", SIXTEEN, row)
    elif source.low_half or not source.high_half:
        halves = (0x0100, 0x0302)
        selector = halves[source.low_half] | halves[source.high_half] << 16
        row = out.compute("V_PERM_B32", row, row, LITERAL, literal=selector)
    if source.absolute:
        row = out.compute("V_AND_B32", row, LITERAL, literal=~source.absolute)
    if source.negate:
        row = out.compute("V_XOR_B32", row, LITERAL, literal=source.negate)
    return row


def _source_rows(out, operation):
    """Also the row that EXEC must be restored from, if DPP has switched lanes off."""
    rows = [_unmodified_row(out, source, operation.literal) for source in operation.sources]
    saved_exec = None
    if operation.dpp is not None:
        if operation.dpp & DPP_WRITES_ALL != DPP_WRITES_ALL:
            saved_exec = out.compute("S_MOV_B32", EXEC)
        narrowed = EXEC if saved_exec else DISCARD
        rows[0] = out.compute("SHUFFLE_DPP16", rows[0], literal=operation.dpp, mask_dst=narrowed)
    described = zip(operation.sources, rows, strict=True)
    return [_modified_row(out, source, row) for source, row in described], saved_exec


def _add_mixed_fma(out, operation, target, rows):
    for i, source in enumerate(operation.sources):
        if source.size == 16:
            rows[i] = out.compute("V_CVT_F32_F16", rows[i], literal=operation.literal)
    if operation.dst.size == 32:
        out.add("V_FMA_F32", target, *rows, literal=operation.literal)
    else:
        out.add("V_CVT_F16_F32", target, out.compute("V_FMA_F32", *rows, literal=operation.literal))


def _add_operation(out, operation, dst):
    rows, saved_exec = _source_rows(out, operation)
    if saved_exec and dst == EXEC:
        raise UnsupportedError("V_CMPX with DPP")
    to_high_half = operation.dst and operation.dst.low_half
    target = out.temporary() if to_high_half else dst
    clamps_float = operation.clamp and operation.dst.type in ("F16", "F32")
    if "_MIX" in operation.name:
        _add_mixed_fma(out, operation, target, rows)
    else:
        opcode = operation.name + "_CLAMP" * (operation.clamp and not clamps_float)
        mask_dst = DISCARD if operation.mask_dst in (None, NULL) else operation.mask_dst
        named = {"literal": operation.literal, "mask_dst": mask_dst, "flags": operation.flags}
        out.add(opcode, target, *rows, **named)
    if clamps_float:
        out.add(f"CLAMP_{operation.dst.type}", target, target)
    if to_high_half:
        out.add("V_PACK_B32_F16", dst, dst, target)
    if saved_exec:
        out.add("S_MOV_B32", EXEC, saved_exec)


def _dst_row(operation):
    return DISCARD if not operation.dst or operation.dst.number == NULL else operation.dst.number


def alu_steps(operations):
    out = StepList()
    first = operations[0]
    dst = _dst_row(first)
    if first.name == "V_SWAP_B32":
        other = first.sources[0].number
        kept = out.compute("V_MOV_B32", dst)
        out.add("V_MOV_B32", dst, other)
        out.add("V_MOV_B32", other, kept)
    elif len(operations) == 1:
        _add_operation(out, first, dst)
    else:  # both halves of VOPD read before either writes
        second = operations[1]
        overlaps = any(source.number == dst for source in second.sources)
        held = out.temporary() if overlaps else dst
        _add_operation(out, first, held)
        _add_operation(out, second, _dst_row(second))
        if overlaps:
            out.add("V_MOV_B32", dst, held)

    uses = 0
    for operation in operations:
        for operand in filter(None, [operation.dst, *operation.sources]):
            uses |= _registers(operand)
        if operation.mask_dst is not None:
            uses |= register_set(operation.mask_dst)
    return out.finish(uses)
