"""Arithmetic, comparisons, conversions and built-in functions, as the Python form has them."""

from __future__ import annotations

import ast
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from headrace.backends.cpu.codegen.assembler import Reg
from headrace.backends.cpu.codegen.conversions import register_kind
from headrace.backends.cpu.routines.code import Code
from headrace.backends.cpu.routines.containers import Container, SpanValue, VectorValue
from headrace.backends.cpu.routines.values import (
    Literal,
    OutsideSubset,
    Scalar,
    Static,
    Value,
    scalar,
    settled,
)
from headrace.errors import InternalError
from headrace.ir.routine import Vector, scalars
from headrace.ir.routine.faults import Fault
from headrace.ir.routine.python_form import OPERATORS
from headrace.ir.routine.scalars import DTYPES, float32, uint64

_BITWISE: dict[type, str] = {ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor"}
_INTEGER = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul"} | _BITWISE
_FLOAT: dict[type, str] = {ast.Add: "fadd", ast.Sub: "fsub", ast.Mult: "fmul", ast.Div: "fdiv"}
_INSTRUCTIONS = {bool: _BITWISE, int: _INTEGER, uint64: _INTEGER, float32: _FLOAT, float: _FLOAT}
_TESTS = {ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne"}


def _alike(a: Value, b: Value) -> tuple[Any, Reg, Reg]:
    typed = [x for x in (a, b) if not isinstance(x, Literal)]
    kind = scalar(typed[0]).kind if typed else float if "float" in (a.type, b.type) else int
    if len(typed) == 2 and not a.is_like(b):
        raise OutsideSubset(f"{a.type} and {b.type} do not mix: convert one of them")
    return kind, scalar(a, kind).x, scalar(b, kind).x


def _folded(f: Code, op: ast.AST, *operands: Literal) -> Literal:
    try:
        return Literal(f, OPERATORS[type(op)](*(x.number for x in operands)))
    except (TypeError, InternalError) as problem:
        raise OutsideSubset(str(problem)) from None


def binary(f: Code, op: ast.operator, a: Value, b: Value) -> Value:
    if isinstance(a, Literal) and isinstance(b, Literal) and type(op) in OPERATORS:
        return _folded(f, op, a, b)
    if isinstance(op, ast.LShift | ast.RShift) and (left := scalar(a)).kind in (int, uint64):
        count = scalar(b, int).x
        f.require(f.compare("lt", count, 64, signed=False), Fault.SHIFT, count)
        name = "shl" if isinstance(op, ast.LShift) else "ashr" if left.kind is int else "lshr"
        return Scalar(left.kind, f.binary(name, left.x, count))
    kind, x, y = _alike(a, b)
    if isinstance(op, ast.FloorDiv | ast.Mod) and kind in (int, uint64):
        return Scalar(kind, _divmod(f, x, y, signed=kind is int)[isinstance(op, ast.Mod)])
    if type(op) not in _INSTRUCTIONS[kind]:
        raise OutsideSubset(f"this operator is not defined for {kind.__name__}")
    return Scalar(kind, f.binary(_INSTRUCTIONS[kind][type(op)], x, y))


def _divmod(f: Code, x: Reg, y: Reg, *, signed: bool) -> tuple[Reg, Reg]:
    f.require(f.compare("ne", y, 0), Fault.DIVISION)
    if not signed:
        return f.binary("udiv", x, y), f.binary("urem", x, y)
    negates = f.compare("eq", y, -1)  # the processor traps on the lowest integer over -1
    divisor = f.select(negates, 1, y)
    quotient, rest = (
        f.select(negates, -x, f.binary("sdiv", x, divisor)),
        f.binary("srem", x, divisor),
    )
    is_above = f.compare("ne", rest, 0) & (rest ^ y < 0)
    return f.select(is_above, quotient - 1, quotient), f.select(is_above, rest + y, rest)


def unary(f: Code, op: ast.unaryop, a: Value) -> Value:
    if isinstance(op, ast.Not):
        return Scalar(bool, ~truth(a))
    if isinstance(a, Literal) and type(op) in OPERATORS:
        return _folded(f, op, a)
    a = scalar(a)
    if isinstance(op, ast.USub) and a.kind is not bool:
        return Scalar(a.kind, -a.x)
    if isinstance(op, ast.Invert) and a.kind in (int, uint64):
        return Scalar(a.kind, ~a.x)
    raise OutsideSubset(f"this operator is not defined for {a.type}")


def compare(f: Code, op: ast.cmpop, a: Value, b: Value) -> Reg:
    if type(op) not in _TESTS:
        raise OutsideSubset("`is` and `in` are not in the subset")
    if isinstance(a, Container) and isinstance(op, ast.Eq | ast.NotEq):
        return a.equals(b) ^ isinstance(op, ast.NotEq)
    kind, x, y = _alike(a, b)
    return f.compare(_TESTS[type(op)], x, y, signed=kind is int)


def truth(value: Value) -> Reg:
    x = scalar(value).x
    return x.f.compare("ne", x, 0)


def _convert(kind: Any, f: Code, value: Value) -> Scalar:
    is_large = isinstance(value, Literal) and value.type == "int" and value.number > scalars.HIGHEST
    source = scalar(value, uint64 if is_large else None)
    x, register = source.x, register_kind(DTYPES[kind])
    if kind is source.kind:
        return source
    if kind is bool:
        return Scalar(bool, truth(source))
    if kind in (int, uint64):
        if not x.is_float:
            return Scalar(kind, f.cast("zext", x, register))
        name = f"llvm.fpto{'si' if kind is int else 'ui'}.sat.i64.{x.mangled}"
        return Scalar(kind, f.call(name, register, [x]))
    widen = "fpext" if x.is_float else "sitofp" if source.kind is int else "uitofp"
    return Scalar(kind, f.cast("fptrunc", f.cast(widen, x, "double"), register))


def _extreme(beats: ast.cmpop, f: Code, first: Value, second: Value, *more: Value) -> Scalar:
    """The first of equals wins, and a NaN wins only if it is first."""
    best = scalar(first)
    for other in map(scalar, (second, *more)):
        best = Scalar(best.kind, f.select(compare(f, beats, other, best), other.x, best.x))
    return best


def _abs(f: Code, value: Value) -> Scalar:
    a = scalar(value)
    if a.x.is_float:
        return Scalar(a.kind, f.intrinsic("fabs", a.x))
    x = scalar(a, int).x
    return Scalar(int, f.select(x < 0, -x, x))


def _len(f: Code, value: Value) -> Scalar:
    if not isinstance(value, Container):
        raise OutsideSubset(f"{value.type} has no length")
    return Scalar(int, value.length)


def _ord(f: Code, value: Value) -> Literal:
    if not (isinstance(value, Static) and isinstance(value.object, str) and len(value.object) == 1):
        raise OutsideSubset("ord takes one character")
    return Literal(f, ord(value.object))


def _vector(f: Code, dtype: Value) -> VectorValue:
    if not (isinstance(dtype, Static) and isinstance(dtype.object, np.dtype)):
        raise OutsideSubset(f"Vector takes a dtype, not {dtype.type}")
    return VectorValue(f, dtype.object)


def _bits(f: Code, value: Value) -> Scalar:
    x = scalar(value).x
    if x.is_float:
        x = f.cast("bitcast", x, "i32" if x.kind == "float" else "i64")
    return Scalar(int, f.cast("zext", x, "i64"))


def _from_bits(kind: Any, f: Code, value: Value) -> Scalar:
    x = f.cast("trunc", scalar(value, int).x, "i32" if kind is float32 else "i64")
    return Scalar(kind, f.cast("bitcast", x, register_kind(DTYPES[kind])))


def _load(width: int, f: Code, data: Value, at: Value) -> Scalar:
    if not (isinstance(data, SpanValue) and data.dtype == np.uint8):
        raise OutsideSubset(f"expected a Span[uint8], not {data.type}")
    start, kind = scalar(at, int).x, f"i{8 * width}"
    word = f.value(f"load {kind}, {data.slice(start, start + width).data}, align 1", kind)
    return Scalar(uint64, f.cast("zext", word, "i64"))


def _of_float(name: str, f: Code, value: Value) -> Scalar:
    return Scalar(float, f.intrinsic(name, scalar(settled(value), float).x))


BUILTINS: dict[Any, Callable[..., Value]] = {
    **{kind: partial(_convert, kind) for kind in DTYPES},
    **{x: partial(_of_float, x.__name__) for x in (scalars.exp, scalars.log, scalars.sqrt)},
    min: partial(_extreme, ast.Lt()),
    max: partial(_extreme, ast.Gt()),
    abs: _abs,
    len: _len,
    ord: _ord,
    Vector: _vector,
    scalars.bits: _bits,
    scalars.load32: partial(_load, 4),
    scalars.load64: partial(_load, 8),
    scalars.float32_from_bits: partial(_from_bits, float32),
    scalars.float_from_bits: partial(_from_bits, float),
}
