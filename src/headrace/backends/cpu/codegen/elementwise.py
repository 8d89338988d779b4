"""The elementwise primitives, on registers of any width."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from headrace import dtypes
from headrace.backends.cpu.codegen import conversions, vector_math, vector_math64
from headrace.backends.cpu.codegen.assembler import Reg
from headrace.dtypes import DType
from headrace.ir import primitives

_OPERATORS: dict[str, Callable[..., Reg]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "complex": conversions.join_complex,
    "real": lambda x: conversions.complex_part(x, 0),
    "imag": lambda x: conversions.complex_part(x, 1),
    "fma": lambda x, y, z: x.f.fma(x, y, z),
    "select": lambda condition, x, y: x.f.select(condition, x, y),
}
_FLOAT_INTRINSICS = {
    "abs": "fabs",
    "sqrt": "sqrt",
    "floor": "floor",
    "ceil": "ceil",
    "round": "rint",
}


def apply(op: str, operands: Sequence[Reg], source: DType, dtype: DType) -> Reg:
    """`source` is the dtype of the last operand, and `dtype` that of the result."""
    x = operands[0]
    if op in _OPERATORS:
        return _OPERATORS[op](*operands)
    if op in primitives.COMPARISONS:
        return x.f.compare(op, *operands, signed=source.kind == "i")
    if op == "convert":
        return conversions.convert(x, source, dtype)
    if op == "bitcast":
        return x.f.cast("bitcast", x, conversions.register_kind(dtype))
    if dtypes.is_float(dtype):
        is_flushed = op in primitives.FLUSHED_FIRST
        return _on_floats(op, *(map(_flushed, operands) if is_flushed else operands))
    return _on_integers(op, operands, signed=dtype.kind == "i")


def _flushed(x: Reg) -> Reg:
    """The processor takes a subnormal for zero in a comparison. LLVM would drop `x * 1`."""
    f = x.f
    if x.number is not None:
        return x
    return f.select(f.compare("eq", x, 0), f.intrinsic("copysign", 0, x), x)


def _on_floats(op: str, x: Reg, *others: Reg) -> Reg:
    f = x.f
    if op in _FLOAT_INTRINSICS:
        return f.intrinsic(_FLOAT_INTRINSICS[op], x)
    if op == "div":
        return x / others[0]
    if op in ("max", "min", "max_number"):
        return _extreme(op, x, others[0])
    functions = vector_math.FUNCTIONS if x.kind == "float" else vector_math64.FUNCTIONS
    if op in functions:
        return functions[op](x, *others)
    return vector_math.through_libm("fmod" if op == "rem" else op, x, *others)


def _extreme(op: str, x: Reg, y: Reg) -> Reg:
    """One comparison and a select is one instruction, and keeps a NaN in `x` only."""
    f = x.f
    if x.number is not None and op != "max_number":
        x, y = y, x
    result = f.select(y < x if op == "min" else y > x, y, x)
    if op == "max_number" or (y.number is not None and y.number == y.number):
        return result
    return f.select(f.compare("ne", y, y), y, result)


def _on_integers(op: str, operands: Sequence[Reg], *, signed: bool) -> Reg:
    x, y = operands[0], operands[-1]
    f = x.f
    if op == "abs":
        return f.intrinsic("smax", x, -x) if signed else x
    if op in ("max", "min", "max_number"):
        return f.intrinsic(("s" if signed else "u") + op[:3], x, y)
    if op == "popcount":
        return f.intrinsic("ctpop", x)
    if op in ("shift_left", "shift_right"):
        count = y & (int(x.kind[1:]) - 1)
        return f.binary("shl" if op == "shift_left" else "ashr" if signed else "lshr", x, count)
    quotient, remainder = _divide(x, y, signed=signed)
    if op in ("div", "rem") or not signed:
        return quotient if op in ("div", "floordiv") else remainder
    is_rounded_up = f.compare("ne", remainder, 0) & ((remainder ^ y) < 0)
    if op == "floordiv":
        return quotient - f.cast("zext", is_rounded_up, x.kind)
    return f.select(is_rounded_up, remainder + y, remainder)


def _divide(x: Reg, y: Reg, *, signed: bool) -> tuple[Reg, Reg]:
    """Truncating. The hardware traps on zero, and on the lowest value over -1."""
    f, prefix = x.f, "s" if signed else "u"
    if y.number is not None and y.number not in (0, -1):
        return f.binary(f"{prefix}div", x, y), f.binary(f"{prefix}rem", x, y)
    is_zero = f.compare("eq", y, 0)
    is_special = is_zero | f.compare("eq", y, -1) if signed else is_zero
    divisor = f.select(is_special, 1, y)
    quotient = f.select(is_special, x * y, f.binary(f"{prefix}div", x, divisor))
    return quotient, f.binary(f"{prefix}rem", x, divisor)
