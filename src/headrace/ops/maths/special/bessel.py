"""Bessel functions of order 0 and 1: power series near zero, and Hankel's integral beyond."""

from __future__ import annotations

import math

import numpy as np

from headrace.ir.core import Value
from headrace.ops.builder import OpBuilder
from headrace.ops.maths.common import in_double, piecewise, polynomial
from headrace.ops.maths.special.series import gaussian_mean
from headrace.ops.registry import lowering

# Where each kind changes method, and how many terms its series needs up to there.
_I_LIMIT, _I_TERMS = 21, 36
_K_LIMIT, _K_TERMS = 2, 13
_JY_LIMIT, _JY_TERMS = 5, 18


def _order(b: OpBuilder) -> int:
    return int("1" in b.node_op)


def _coefficients(order: int, terms: int) -> list[float]:
    return [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(terms)]


def _first_kind_series(x: Value, order: int, sign: int, terms: int) -> Value:
    """I for a sign of 1, and J for -1."""
    total = polynomial(sign / 4 * x * x, _coefficients(order, terms))
    return 0.5 * x * total if order else total


def _logarithmic_series(b: OpBuilder, x: Value, order: int, sign: int, terms: int) -> Value:
    """What K (sign 1) and Y (sign -1) have besides their pole: DLMF 10.31.1 and 10.8.1."""
    digammas = np.cumsum([-np.euler_gamma, *(1 / np.arange(1, terms + 1))])
    weights = (digammas[:terms] + digammas[order : terms + order]) / 2
    total = polynomial(sign / 4 * x * x, (weights * _coefficients(order, terms)).tolist())
    regular = 0.5 * x * total if order else total
    return b.log(0.5 * x) * _first_kind_series(x, order, sign, terms) - regular


def _hankel_integral(b: OpBuilder, w: Value, order: int) -> Value:
    """The function of w = 1 / 2x whose series is Hankel's asymptotic expansion of K."""

    def integrand(squares: Value) -> Value:
        squares = b.convert(squares, w.dtype)
        root = b.sqrt(1 + w[..., None] * squares)
        return 2 * squares * root if order else 1 / root

    return gaussian_mean(b, integrand)


@lowering("BesselI0e", "BesselI1e")
@in_double
def scaled_i(b: OpBuilder, x: Value) -> Value:
    order, size = _order(b), b.abs(x)
    near = _first_kind_series(size, order, 1, _I_TERMS) * b.exp(-size)
    far = _hankel_integral(b, -0.5 / size, order) / b.sqrt(2 * math.pi * size)
    result = b.select(size <= _I_LIMIT, near, far)
    return b.select(x < 0, -result, result) if order else result


@lowering("BesselI0", "BesselI1")
def bessel_i(b: OpBuilder, x: Value) -> Value:
    wide = b.widen(x)
    return b.convert(scaled_i(b, wide) * b.exp(b.abs(wide)), x.dtype)


@lowering("BesselK0", "BesselK0e", "BesselK1", "BesselK1e")
@in_double
def bessel_k(b: OpBuilder, x: Value) -> Value:
    order = _order(b)
    series = _logarithmic_series(b, x, order, 1, _K_TERMS)
    near = 1 / x + series if order else -series
    far = _hankel_integral(b, 0.5 / x, order) * b.sqrt(math.pi / 2 / x)
    if b.node_op.endswith("e"):
        near = near * b.exp(x)
    else:
        far = far * b.exp(-x)
    return piecewise(b, (x <= 0, math.inf), (x <= _K_LIMIT, near), otherwise=far)


def _hankel_function(b: OpBuilder, x: Value, order: int) -> Value:
    """J + iY, away from zero."""
    phase, size = x - (2 * order + 1) * math.pi / 4, b.sqrt(2 / math.pi / x)
    wave = b.complex(size * b.cos(phase), size * b.sin(phase))
    return wave * _hankel_integral(b, b.complex(0, 0.5 / x), order)


@lowering("BesselJ0", "BesselJ1")
@in_double
def bessel_j(b: OpBuilder, x: Value) -> Value:
    order, size = _order(b), b.abs(x)
    far = b.real(_hankel_function(b, size, order))
    if order:
        far = b.select(x < 0, -far, far)
    return b.select(size <= _JY_LIMIT, _first_kind_series(x, order, -1, _JY_TERMS), far)


@lowering("BesselY0", "BesselY1")
@in_double
def bessel_y(b: OpBuilder, x: Value) -> Value:
    order = _order(b)
    series = _logarithmic_series(b, x, order, -1, _JY_TERMS)
    near = 2 / math.pi * (series - 1 / x if order else series)
    far = b.imag(_hankel_function(b, x, order))
    return piecewise(b, (x <= 0, -math.inf), (x <= _JY_LIMIT, near), otherwise=far)
