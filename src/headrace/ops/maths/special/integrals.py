"""Functions defined by integrals, and the inverse of the error function."""

from __future__ import annotations

import math

import numpy as np

from headrace import dtypes
from headrace.ir.core import Value
from headrace.ir.real_math import with_sign_of
from headrace.ops.builder import OpBuilder
from headrace.ops.maths.common import in_double, piecewise, polynomial, rounded_once
from headrace.ops.maths.special.series import BERNOULLI, gaussian_mean
from headrace.ops.registry import lowering

_WINITZKI = 0.147


def _inverse_erf(b: OpBuilder, y: Value, complement: Value) -> Value:
    """The z >= 0 with erf(z) = y. The caller knows 1 - y better than a subtraction would."""
    # Winitzki's closed form is good to three digits, and each of Halley's steps triples them.
    logarithm = b.log(complement * (1 + y))
    middle = 2 / (math.pi * _WINITZKI) + 0.5 * logarithm
    z = b.sqrt(b.maximum(b.sqrt(middle * middle - logarithm / _WINITZKI) - middle, 0))
    for _ in range(3 if y.dtype == dtypes.FLOAT64 else 2):
        excess = b.select(y < 0.5, b.erf(z) - y, complement - b.erfc(z))
        newton = excess * b.exp(z * z) * (math.sqrt(math.pi) / 2)
        z = z - newton / (1 + z * newton)
    return b.select(b.equal(complement, 0), math.inf, z)


@lowering("Erfinv")
@rounded_once
def erfinv(b: OpBuilder, x: Value) -> Value:
    return with_sign_of(b, _inverse_erf(b, b.abs(x), 1 - b.abs(x)), x)


@lowering("Ndtri")
@rounded_once
def ndtri(b: OpBuilder, p: Value) -> Value:
    size = math.sqrt(2) * _inverse_erf(b, b.abs(2 * p - 1), 2 * b.minimum(p, 1 - p))
    return b.select(p < 0.5, -size, size)


@lowering("Dawsn")
@in_double
def dawson(b: OpBuilder, x: Value) -> Value:
    taylor = [(-2) ** k / math.prod(range(1, 2 * k + 2, 2)) for k in range(12)]
    # Rybicki's sum over the odd multiples of a step, of which only those near x count.
    step = 0.25
    odd = 2 * b.round(x / (2 * step))[..., None] + b.const(np.arange(-25.0, 26, 2))
    distance = x[..., None] - step * odd
    middle = b.sum(b.exp(-distance * distance) / odd, [-1]) / math.sqrt(math.pi)
    return piecewise(
        b,
        (b.abs(x) < 0.5, x * polynomial(x * x, taylor)),
        (b.abs(x) < 1e9, middle),
        otherwise=0.5 / b.abs(x),  # TensorFlow loses the sign out here
    )


@lowering("Expint")
@in_double
def exponential_integral(b: OpBuilder, x: Value) -> Value:
    powers = np.arange(1.0, 111)
    log_divisors = np.array([math.lgamma(k + 1) + math.log(k) for k in powers])
    logarithm = b.log(x)
    terms = b.exp(logarithm[..., None] * b.const(powers) - b.const(log_divisors))
    near = np.euler_gamma + logarithm + b.sum(terms, [-1])
    far = b.exp(x) / x * polynomial(1 / x, [float(math.factorial(k)) for k in range(30)])
    return b.select(x < 40, near, far)


@lowering("FresnelCos", "FresnelSin")
@in_double
def fresnel(b: OpBuilder, x: Value) -> Value:
    odd = int(b.node_op == "FresnelSin")
    size, phase = b.abs(x), math.pi / 2 * x * x
    powers = range(odd, 44, 2)
    taylor = [(-1) ** (n // 2) / (math.factorial(n) * (2 * n + 1)) for n in powers]
    near = (size * phase if odd else size) * polynomial(phase * phase, taylor)

    def remainder(squares: Value) -> Value:
        """The integrands of the auxiliary functions f and g (DLMF 7.7.10-11), combined."""
        t = squares / phase[..., None]
        sine, cosine = b.sin(phase)[..., None], b.cos(phase)[..., None]
        return (cosine + t * sine if odd else t * cosine - sine) / (1 + t * t)

    far = 0.5 - gaussian_mean(b, remainder) / (math.pi * size)
    # Beyond this TensorFlow gives the limit.
    result = piecewise(b, (size < 2.2, near), (size > 36974, 0.5), otherwise=far)
    return b.select(x < 0, -result, result)


@lowering("Spence")
@in_double
def spence(b: OpBuilder, x: Value) -> Value:
    """The dilogarithm of 1 - x. Two reflections bring x within [1/2, 1]."""
    y = b.select(x > 1, 1 / x, x)
    log_y, log_rest = b.log(y), b.log1p(-y)
    u = -b.select(y < 0.5, log_rest, log_y)
    odd_terms = [number / math.factorial(2 * k + 1) for k, number in enumerate(BERNOULLI[:8], 1)]
    series = u * polynomial(u * u, [1, *odd_terms]) - 0.25 * u * u
    of_y = b.select(y < 0.5, math.pi**2 / 6 - log_y * log_rest - series, series)
    return piecewise(
        b, (b.equal(x, 0), math.pi**2 / 6), (x > 1, -of_y - 0.5 * log_y * log_y), otherwise=of_y
    )
