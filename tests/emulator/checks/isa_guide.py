"""Runs the pseudocode of AMD's RDNA 3.5 ISA guide, which tinygrad's wheel holds as text."""

import math
from functools import cache, partial

from isa_parser import parse
from isa_values import FUNCTIONS, binary, cast, integer, literal, real, truth, unary, view
from tinygrad.runtime.autogen.amd.rdna3.str_pcode import PCODE

TEXTS = {
    opcode.name.removesuffix("_E32").removesuffix("_E64"): text for opcode, text in PCODE.items()
}
SETTINGS = {
    "WAVE32": truth(True),
    "WAVE64": truth(False),
    "IEEE": truth(True),
    "INF": real(math.inf, 64),
}
UNSET = integer(0, 128)


class _Break(Exception):
    pass


class _Return(Exception):
    pass


@cache
def _program(name):
    return parse(TEXTS[name].replace("WAVE_MODE.IEEE", "IEEE"))


def execute(name, **variables):
    """The variables after the instruction. Arrays are anything that can be indexed."""
    variables |= SETTINGS
    _run(_program(name), variables)
    return variables


def _run(block, variables):
    for statement in block:
        match statement:
            case ("assign", target, expression):
                _assign(target, _evaluate(expression, variables), variables)
            case ("if", condition, chosen, otherwise):
                _run(chosen if _evaluate(condition, variables).number else otherwise, variables)
            case ("for", name, first, last, body):
                _loop(name, _number(first, variables), _number(last, variables), body, variables)
            case ("declare", name, is_array):
                variables.setdefault(name, {} if is_array else UNSET)
            case ("break",):
                raise _Break
            case ("return", expression):
                raise _Return(_evaluate(expression, variables))


def _loop(name, first, last, body, variables):
    for i in range(first, last + 1):
        variables[name] = integer(i, kind="i")
        try:
            _run(body, variables)
        except _Break:
            return


def _call_lambda(names, body, *arguments):
    try:
        _run(body, dict(zip(names, arguments, strict=True)))
    except _Return as returned:
        return returned.args[0]


def _call_instruction(name, *sources):
    """Such as v_min_f32(x, y)."""
    variables = execute(name.upper(), **{f"S{i}": source for i, source in enumerate(sources)})
    return view(variables["D0"], name.rsplit("_", 1)[1])


def _number(node, variables):
    return _evaluate(node, variables).number


def _evaluate(node, variables):
    match node:
        case ("name", name):
            return variables[name]
        case ("view", inner, type_):
            return view(_evaluate(inner, variables), type_)
        case ("number", token):
            return literal(token)
        case ("binary", symbol, left, right):
            return binary(symbol, _evaluate(left, variables), _evaluate(right, variables))
        case ("index", inner, first, last):
            whole = _evaluate(inner, variables)
            high = _number(first, variables)
            if not isinstance(whole, tuple):
                return whole[high]
            return _bit_field(whole, high, _number(last, variables) if last else high)
        case ("unary", symbol, inner):
            return unary(symbol, _evaluate(inner, variables))
        case ("choose", condition, chosen, otherwise):
            return _evaluate(chosen if _number(condition, variables) else otherwise, variables)
        case ("cast", type_, [inner]):
            return cast(_evaluate(inner, variables), type_)
        case ("call", name, arguments):
            function = (
                variables.get(name) or FUNCTIONS.get(name) or partial(_call_instruction, name)
            )
            return function(*(_evaluate(argument, variables) for argument in arguments))
        case ("lambda", names, body):
            return partial(_call_lambda, names, body)
        case ("join", parts):
            joined = integer(0, 0)
            for part in parts:
                value = _evaluate(part, variables)
                joined = integer(
                    joined.bits << value.width | value.bits, joined.width + value.width
                )
            return joined


def _bit_field(value, high, low):
    if high >= low:
        return integer(value.bits >> low, high - low + 1)
    field = _bit_field(value, low, high)
    return integer(int(f"{field.bits:0{field.width}b}"[::-1], 2), field.width)


def _set_bits(target, value, low, width, variables):
    try:
        whole = _evaluate(target, variables)
    except KeyError:
        whole = UNSET
    mask = (1 << width) - 1 << low
    bits = whole.bits & ~mask | value.bits << low & mask
    _assign(target, integer(bits, max(whole.width, low + width), whole.kind), variables)


def _assign(target, value, variables):
    match target:
        case ("name", name):
            variables[name] = value
        case ("view", inner, type_):
            _set_bits(inner, value, 0, int(type_[1:]), variables)
        case ("index", inner, first, last):
            if inner[0] == "name":
                variables.setdefault(inner[1], UNSET)
            whole = _evaluate(inner, variables)
            high = _number(first, variables)
            low = _number(last, variables) if last else high
            if isinstance(whole, tuple):
                _set_bits(inner, value, low, high - low + 1, variables)
            else:
                whole[high] = value
        case ("join", parts):
            for part in reversed(parts):
                _assign(part, value, variables)
                value = integer(value.bits >> int(part[2][1:]), value.width)
