"""Hyperbolic and inverse trigonometric functions."""

from __future__ import annotations

import math

from headrace import dtypes
from headrace.ir import complex_math, real_math
from headrace.ir.core import Value
from headrace.ops.builder import OpBuilder
from headrace.ops.maths.common import rounded_once
from headrace.ops.registry import lowering


@lowering("Sinh")
@rounded_once
def sinh(b: OpBuilder, x: Value) -> Value:
    return complex_math.sinh(b, x) if dtypes.is_complex(x.dtype) else real_math.sinh(b, x)


@lowering("Cosh")
@rounded_once
def cosh(b: OpBuilder, x: Value) -> Value:
    return complex_math.cosh(b, x) if dtypes.is_complex(x.dtype) else real_math.cosh(b, x)


@lowering("Asin")
@rounded_once
def asin(b: OpBuilder, x: Value) -> Value:
    if dtypes.is_complex(x.dtype):
        return complex_math.asin(b, x)
    return b.atan2(x, b.sqrt((1 - x) * (1 + x)))


@lowering("Acos")
@rounded_once
def acos(b: OpBuilder, x: Value) -> Value:
    if dtypes.is_complex(x.dtype):
        return complex_math.acos(b, x)
    return b.atan2(b.sqrt((1 - x) * (1 + x)), x)


@lowering("Atan")
def atan(b: OpBuilder, x: Value) -> Value:
    return complex_math.atan(b, x) if dtypes.is_complex(x.dtype) else b.atan2(x, 1)


@lowering("Atan2")
def atan2(b: OpBuilder, y: Value, x: Value) -> Value:
    return b.atan2(y, x)


@lowering("Asinh")
@rounded_once
def asinh(b: OpBuilder, x: Value) -> Value:
    return complex_math.asinh(b, x) if dtypes.is_complex(x.dtype) else real_math.asinh(b, x)


@lowering("Acosh")
@rounded_once
def acosh(b: OpBuilder, x: Value) -> Value:
    if dtypes.is_complex(x.dtype):
        return complex_math.acosh(b, x)
    excess = x - 1 + b.sqrt((x - 1) * (x + 1))
    return b.select(x < 1, math.nan, real_math.log_beyond_one(b, x, excess))


@lowering("Atanh")
@rounded_once
def atanh(b: OpBuilder, x: Value) -> Value:
    if dtypes.is_complex(x.dtype):
        return complex_math.atanh(b, x)
    size = b.abs(x)
    return real_math.with_sign_of(b, 0.5 * b.log1p(2 * size / (1 - size)), x)
