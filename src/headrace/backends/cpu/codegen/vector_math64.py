"""The common float64 transcendentals as vector code, by series that are long enough to be exact."""

from __future__ import annotations

import math
from collections.abc import Callable

from headrace.backends.cpu.codegen.assembler import Reg
from headrace.backends.cpu.codegen.vector_math import at_least, at_most, polynomial, with_log_limits

_EXP = [1 / math.factorial(k) for k in range(2, 14)]
_ATANH = [2 / k for k in range(3, 23, 2)]

_LN2_HIGH, _LN2_LOW = float.fromhex("0x1.62e42ffp-1"), -4.2009150726810846e-11
_ROUNDER = 1.5 * 2**52
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD
_SMALLEST_EXP, _LARGEST_EXP = -708.3964185322641, 709.782712893384


def _bits(x: Reg) -> Reg:
    return x.f.cast("bitcast", x, "i64")


def _float(bits: Reg) -> Reg:
    return bits.f.cast("bitcast", bits, "double")


def _parts(x: Reg, bias: int) -> tuple[Reg, Reg]:
    """`expm1(r)` and `(n + bias) << 52`, where `x = n ln 2 + r` and `r` is small."""
    f = x.f
    shifted = f.fma(x, 1 / math.log(2), _ROUNDER + bias)
    n = shifted - (_ROUNDER + bias)
    r = f.fma(n, -_LN2_LOW, f.fma(n, -_LN2_HIGH, x))
    return f.fma(polynomial(r, _EXP), r * r, r), _bits(shifted) << 52


def exp(x: Reg) -> Reg:
    f = x.f
    small, exponent = _parts(x, 0)
    result = _float(_bits(small + 1.0) + exponent)
    return f.select(x < _SMALLEST_EXP, 0.0, f.select(x <= _LARGEST_EXP, result, x + math.inf))


def tanh(x: Reg) -> Reg:
    f = x.f
    small, exponent = _parts(2.0 * at_most(f.intrinsic("fabs", x), 20.0), 1023)
    grown = f.fma(small, _float(exponent), _float(exponent) - 1.0)
    return f.intrinsic("copysign", grown / (grown + 2.0), x)


def logistic(x: Reg) -> Reg:
    return 1.0 / (exp(at_least(-x, -700.0)) + 1.0)


def log(x: Reg) -> Reg:
    f = x.f
    exponent = (_bits(x) - _SQRT_HALF_BITS) >> 52
    m = _float(_bits(x) - (exponent << 52)) - 1.0
    n = f.cast("sitofp", f.cast("trunc", exponent, "i32"), "double")
    # log(1 + m) = 2 atanh(s), whose first term 2s is m - s m: that keeps the large part exact.
    s = m / (m + 2.0)
    small = f.fma(s, f.fma(polynomial(s * s, _ATANH), s * s, -m), n * _LN2_LOW)
    return with_log_limits(x, f.fma(n, _LN2_HIGH, small + m))


FUNCTIONS: dict[str, Callable[..., Reg]] = {
    "exp": exp,
    "tanh": tanh,
    "logistic": logistic,
    "log": log,
}
