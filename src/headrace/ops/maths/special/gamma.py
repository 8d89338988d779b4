"""The logarithm of the gamma function, its derivatives, and the Hurwitz zeta function."""

from __future__ import annotations

import functools
import math
import operator

from headrace import dtypes
from headrace.ir.core import Value
from headrace.ops.builder import OpBuilder
from headrace.ops.maths.common import in_double, piecewise, polynomial
from headrace.ops.maths.special.series import BERNOULLI
from headrace.ops.registry import lowering

_SHIFT = 10
"""From this argument on, the asymptotic series are exact to rounding."""

_STIRLING = [number / (2 * k * (2 * k - 1)) for k, number in enumerate(BERNOULLI[:7], 1)]
_DIGAMMA_TAIL = [number / (2 * k) for k, number in enumerate(BERNOULLI[:7], 1)]


def _is_whole(b: OpBuilder, x: Value) -> Value:
    return b.equal(x, b.floor(x))


def _is_even(b: OpBuilder, x: Value) -> Value:
    return _is_whole(b, 0.5 * x)


def lgamma_of_positive(b: OpBuilder, x: Value) -> Value:
    small = x < _SHIFT
    rising = functools.reduce(operator.mul, (x + k for k in range(1, _SHIFT)), x)
    z = b.select(small, x + _SHIFT, x)
    inverse = 1 / z
    tail = inverse * polynomial(inverse * inverse, _STIRLING) + 0.5 * math.log(2 * math.pi / math.e)
    result = (z - 0.5) * (b.log(z) - 1) + tail - b.log(b.select(small, rising, 1))
    return b.select(b.equal(x, 1) | b.equal(x, 2), 0, result)


@lowering("Lgamma")
@in_double
def lgamma(b: OpBuilder, x: Value) -> Value:
    direct = lgamma_of_positive(b, b.select(x < 0, 1 - x, x))
    reflected = -b.log(b.abs(b.sin(math.pi * (x - b.round(x)))) / math.pi) - direct
    return piecewise(b, (b.equal(x, -math.inf), math.inf), (x < 0, reflected), otherwise=direct)


def digamma_of_positive(b: OpBuilder, x: Value) -> Value:
    steps = functools.reduce(operator.add, (1 / (x + k) for k in range(_SHIFT)))
    inverse = 1 / (x + _SHIFT)
    square = inverse * inverse
    return b.log(x + _SHIFT) - 0.5 * inverse - square * polynomial(square, _DIGAMMA_TAIL) - steps


@lowering("Digamma")
@in_double
def digamma(b: OpBuilder, x: Value) -> Value:
    direct = digamma_of_positive(b, b.select(x < 0, 1 - x, x))
    reflected = direct - math.pi / b.tan(math.pi * (x - b.round(x)))
    return b.select(x < 0, b.select(_is_whole(b, x), math.nan, reflected), direct)


def _zeta_of_positive(b: OpBuilder, x: Value, q: Value) -> Value:
    """The first terms of the sum, and the rest by the Euler-Maclaurin formula."""
    head = b.sum(b.pow(q[..., None] + b.iota(_SHIFT, q.dtype), -x[..., None]), [-1])
    start = q + _SHIFT
    inverse_square = 1 / (start * start)
    tail, factor = start / (x - 1) + 0.5, x / start
    for k, number in enumerate(BERNOULLI, 1):
        tail = tail + factor * (number / math.factorial(2 * k))
        factor = factor * (x + (2 * k - 1)) * (x + 2 * k) * inverse_square
    first = b.pow(start, -x)
    return head + b.select(b.equal(first, 0), 0, first * tail)


@lowering("Zeta")
@in_double
def zeta(b: OpBuilder, x: Value, q: Value) -> Value:
    def of_any_sign() -> list[Value]:
        # The terms with a negative base are the difference of two sums with positive ones.
        fraction = q - b.floor(q)
        starts = b.stack([b.select(q < 0, fraction, q), 1 - fraction, 1 - q], -1)
        sums = _zeta_of_positive(b, x[..., None], starts)
        mirrored = b.select(q < 0, sums[..., 1] - sums[..., 2], 0)
        return [sums[..., 0] + b.select(_is_even(b, x), mirrored, -mirrored)]

    any_negative = b.convert(b.reduce("or", q < 0), dtypes.INT32)
    (total,) = b.case(any_negative, [lambda: [_zeta_of_positive(b, x, q)], of_any_sign])
    at_pole = (q <= 0) & _is_whole(b, q)
    return piecewise(
        b,
        (b.equal(x, 1), math.inf),
        (x < 1, math.nan),
        (at_pole & _is_even(b, x), math.inf),
        (at_pole | ((q <= 0) & ~_is_whole(b, x)), math.nan),
        otherwise=total,
    )


@lowering("Polygamma")
@in_double
def polygamma(b: OpBuilder, n: Value, x: Value) -> Value:
    size = b.exp(lgamma_of_positive(b, n + 1)) * zeta(b, n + 1, x)
    return piecewise(
        b,
        ((n < 0) | ~_is_whole(b, n) | (b.equal(n, 0) & b.equal(x, 0)), math.nan),
        (b.equal(n, 0), digamma(b, x)),
        (_is_even(b, n), -size),
        otherwise=size,
    )
