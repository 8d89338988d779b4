"""The regularised incomplete gamma and beta functions, and derivatives of the first."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from headrace.ir.core import Value
from headrace.ir.shaping import broadcast_shapes
from headrace.ops.builder import OpBuilder
from headrace.ops.maths.common import in_double, piecewise, require_same_shape
from headrace.ops.maths.special.gamma import digamma_of_positive, lgamma_of_positive
from headrace.ops.maths.special.series import converge
from headrace.ops.registry import lowering

_TOLERANCE = 1e-15

_Step = tuple[Value, Sequence[Value]]


class _Tail(NamedTuple):
    """The smaller side of the gamma distribution: `scale * ratio`."""

    is_upper: Value
    order: Value
    """`a` above and `a + 1` below, which keeps a pole at a = 0 out of both factors."""
    scale: Value
    """x^a exp(-x) / gamma(order)"""
    ratio: Value
    log_slope: Value
    """The derivative of the ratio's logarithm with respect to `a`."""


def _lower_series(b: OpBuilder, a: Value, x: Value) -> tuple[Value, Value]:
    """The sum of x^n / ((a + 1) ... (a + n)), and its logarithmic derivative."""

    def add_term(n: Value, term: Value, harmonic: Value, total: Value, slope: Value) -> _Step:
        inverse = 1 / (a + n)
        term, harmonic = term * x * inverse, harmonic + inverse
        return term > _TOLERANCE * total, [term, harmonic, total + term, slope - term * harmonic]

    zero = b.zeros(broadcast_shapes(a.shape, x.shape), x.dtype)
    *_, total, slope = converge(b, add_term, [zero + 1, zero, zero + 1, zero])
    return total, slope / total


def _upper_fraction(b: OpBuilder, a: Value, x: Value) -> tuple[Value, Value]:
    """Legendre's continued fraction by Lentz's method, and its logarithmic derivative.

    `up` is the ratio of two successive numerators, and `down` the inverse ratio of two successive
    denominators. Each goes with the derivative of its logarithm.
    """
    first = x + 1 - a

    def extend(
        n: Value, up: Value, down: Value, d_up: Value, d_down: Value, value: Value, slope: Value
    ) -> _Step:
        partial, offset = n * (a - n), first + 2 * n
        next_up, next_down = offset + partial / up, 1 / (offset + partial * down)
        d_up = ((n - partial * d_up) / up - 1) / next_up
        d_down = (1 - (n + partial * d_down) * down) * next_down
        factor, change = next_up * next_down, d_up + d_down
        changing = (b.abs(factor - 1) > _TOLERANCE) | (b.abs(change) * first > _TOLERANCE)
        return changing, [next_up, next_down, d_up, d_down, value / factor, slope - change]

    zero, inverse = b.const(0, a.dtype), 1 / first
    *_, value, slope = converge(b, extend, [first, zero, -inverse, zero, inverse, inverse])
    return value, slope


def _is_invalid(a: Value, x: Value) -> Value:
    return ~((a > 0) & (x >= 0))


def _smaller_tail(b: OpBuilder, a: Value, x: Value) -> _Tail:
    is_upper, valid = (x >= 1) & (x > a), ~_is_invalid(a, x)
    # A NaN settles at once, so an element never holds up the iteration that it does not need.
    lower = _lower_series(b, a, b.select(valid & ~is_upper, x, math.nan))
    upper = _upper_fraction(b, a, b.select(valid & is_upper, x, math.nan))
    order = b.select(is_upper, a, a + 1)
    exponent = a * b.log(x) - x - lgamma_of_positive(b, order)
    scale = b.select(b.is_nan(exponent), 0, b.exp(exponent))
    ratio, log_slope = (b.select(is_upper, *pair) for pair in zip(upper, lower))
    return _Tail(is_upper, order, scale, ratio, log_slope)


def _sides(b: OpBuilder, a: Value, x: Value) -> tuple[Value, Value]:
    """The probability below `x` and that above it."""
    tail = _smaller_tail(b, a, x)
    mass = b.select(b.equal(tail.scale, 0), 0, b.minimum(tail.scale * tail.ratio, 1))
    mass = b.select(_is_invalid(a, x), math.nan, mass)
    return b.select(tail.is_upper, 1 - mass, mass), b.select(tail.is_upper, mass, 1 - mass)


@lowering("Igamma")
@in_double
def igamma(b: OpBuilder, a: Value, x: Value) -> Value:
    return b.select(b.equal(x, 0), 0, _sides(b, a, x)[0])


@lowering("Igammac")
@in_double
def igammac(b: OpBuilder, a: Value, x: Value) -> Value:
    return _sides(b, a, x)[1]


def _slope_in_a(b: OpBuilder, a: Value, x: Value, *, of_sample: bool) -> Value:
    tail = _smaller_tail(b, a, x)
    slope = tail.ratio * (tail.log_slope + b.log(x) - digamma_of_positive(b, tail.order))
    factor = -b.select(tail.is_upper, x, x / a) if of_sample else tail.scale
    slope = b.select(tail.is_upper, -slope, slope) * factor
    return piecewise(
        b,
        (b.equal(x, 0), 0),
        (_is_invalid(a, x), math.nan),
        (b.equal(tail.scale, 0), 0),
        otherwise=slope,
    )


@lowering("IgammaGradA")
@in_double
def igamma_grad_a(b: OpBuilder, a: Value, x: Value) -> Value:
    return _slope_in_a(b, a, x, of_sample=False)


@lowering("RandomGammaGrad")
@in_double
def random_gamma_grad(b: OpBuilder, alpha: Value, sample: Value) -> Value:
    """How the sample moves with alpha while the probability below it stays the same."""
    return _slope_in_a(b, alpha, sample, of_sample=True)


def _beta_fraction(b: OpBuilder, p: Value, q: Value, x: Value) -> Value:
    """The continued fraction of DLMF 8.17.22 by Lentz's method, two terms a step."""

    def nonzero(value: Value) -> Value:
        return b.select(b.abs(value) < 1e-300, 1e-300, value)

    def extend(n: Value, up: Value, down: Value, value: Value) -> _Step:
        middle = p + 2 * n
        even = n * (q - n) * x / ((middle - 1) * middle)
        odd = -(p + n) * (p + q + n) * x / (middle * (middle + 1))
        for partial in even, odd:
            up, down = nonzero(1 + partial / up), 1 / nonzero(1 + partial * down)
            value = value * up * down
        return b.abs(up * down - 1) > _TOLERANCE, [up, down, value]

    first = 1 / nonzero(1 - (p + q) * x / (p + 1))
    return converge(b, extend, [b.const(1, x.dtype), first, first])[2]


@lowering("Betainc")
@in_double
def betainc(b: OpBuilder, p: Value, q: Value, x: Value) -> Value:
    require_same_shape(*(value for value in (p, q, x) if value.rank))
    invalid = (p < 0) | (q < 0) | (x < 0) | (x > 1) | (b.equal(p, 0) & b.equal(q, 0))
    # The fraction converges quickly only on this side of the mean.
    direct = x <= (p + 1) / (p + q + 2)
    near, far = b.select(direct, p, q), b.select(direct, q, p)
    position = b.select(invalid, math.nan, b.select(direct, x, 1 - x))
    log_beta = lgamma_of_positive(b, p) + lgamma_of_positive(b, q) - lgamma_of_positive(b, p + q)
    scale = b.exp(p * b.log(x) + q * b.log1p(-x) - log_beta) / near
    mass = scale * _beta_fraction(b, near, far, position)
    return piecewise(
        b,
        (invalid, math.nan),
        (b.equal(p, 0), 1),
        (b.equal(q, 0) | b.equal(x, 0), 0),
        (b.equal(x, 1), 1),
        (direct, mass),
        otherwise=1 - mass,
    )
