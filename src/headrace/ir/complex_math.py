"""Complex arithmetic, in terms of real primitives.

Branch cuts are C's, with the sign of a zero choosing the side. Where a part of an operand is
infinite or NaN the result is not finite either, but which part is NaN may differ from C.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from headrace.ir import real_math
from headrace.ir.core import Value
from headrace.ir.real_math import with_sign_of

if TYPE_CHECKING:
    from headrace.ir.builder import Builder


def _parts(b: Builder, z: Value) -> tuple[Value, Value]:
    return b.real(z), b.imag(z)


def _times_i(b: Builder, z: Value) -> Value:
    return b.complex(-b.imag(z), b.real(z))


def _over_i(b: Builder, z: Value) -> Value:
    return b.complex(b.imag(z), -b.real(z))


def _scaled(b: Builder, factor: Value, scale: Value) -> Value:
    """A product in which a zero factor outweighs a scale that has overflowed."""
    return b.select(b.equal(factor, 0), factor, factor * scale)


def _mul(b: Builder, x: Value, y: Value) -> Value:
    (p, q), (r, s) = _parts(b, x), _parts(b, y)
    return b.complex(p * r - q * s, p * s + q * r)


def _div(b: Builder, x: Value, y: Value) -> Value:
    """Smith's method, which never squares the divisor."""
    (p, q), (r, s) = _parts(b, x), _parts(b, y)
    mostly_real = b.abs(r) >= b.abs(s)
    large, small = b.select(mostly_real, r, s), b.select(mostly_real, s, r)
    ratio = b.select(b.equal(small, 0), small, small / large)
    divisor = large + small * ratio
    real = b.select(mostly_real, p + q * ratio, p * ratio + q)
    imaginary = b.select(mostly_real, q - p * ratio, q * ratio - p)
    return b.complex(real / divisor, imaginary / divisor)


def _abs(b: Builder, z: Value) -> Value:
    return real_math.hypot(b, *_parts(b, z))


def _sqrt(b: Builder, z: Value) -> Value:
    x, y = _parts(b, z)
    large = b.sqrt(0.5 * b.abs(x) + 0.5 * _abs(b, z))
    infinite = b.equal(b.abs(y), math.inf)
    small = b.select(infinite | b.equal(large, 0), large, b.abs(y) / (2 * large))
    real, imaginary = b.select(x < 0, small, large), b.select(x < 0, large, small)
    return b.complex(real, with_sign_of(b, imaginary, y))


def _exp(b: Builder, z: Value) -> Value:
    x, y = _parts(b, z)
    size = b.exp(x)
    return b.complex(size * b.cos(y), _scaled(b, b.sin(y), size))


def _expm1(b: Builder, z: Value) -> Value:
    x, y = _parts(b, z)
    half_sine = b.sin(0.5 * y)
    return b.complex(b.expm1(x) * b.cos(y) - 2 * half_sine * half_sine, b.imag(_exp(b, z)))


def _log(b: Builder, z: Value) -> Value:
    return b.complex(b.log(_abs(b, z)), b.atan2(b.imag(z), b.real(z)))


def _log1p(b: Builder, z: Value) -> Value:
    x, y = _parts(b, z)
    plain = _log(b, b.complex(1 + x, y))
    near_zero = b.maximum(b.abs(x), b.abs(y)) < 0.5
    real = b.select(near_zero, 0.5 * b.log1p(x * (2 + x) + y * y), b.real(plain))
    return b.complex(real, b.imag(plain))


def _pow(b: Builder, x: Value, y: Value) -> Value:
    result = b.select(b.equal(x, 0) & (b.real(y) > 0), 0, _exp(b, y * _log(b, x)))
    return b.select(b.equal(y, 0), 1, result)


def sinh(b: Builder, z: Value) -> Value:
    x, y = _parts(b, z)
    return b.complex(real_math.sinh(b, x) * b.cos(y), _scaled(b, b.sin(y), real_math.cosh(b, x)))


def cosh(b: Builder, z: Value) -> Value:
    x, y = _parts(b, z)
    return b.complex(real_math.cosh(b, x) * b.cos(y), _scaled(b, b.sin(y), real_math.sinh(b, x)))


def _tanh(b: Builder, z: Value) -> Value:
    """The addition formula, in which no term overflows."""
    x, y = _parts(b, z)
    hyperbolic, circular, secant = b.tanh(x), b.tan(y), 1 / real_math.cosh(b, x)
    product = hyperbolic * circular
    divisor = 1 + product * product
    return b.complex(
        hyperbolic * (1 + circular * circular) / divisor, circular * secant * secant / divisor
    )


# The inverse functions follow Kahan, "Branch Cuts for Complex Elementary Functions" (1987).
def _roots_about_one(b: Builder, z: Value) -> tuple[Value, Value]:
    x, y = _parts(b, z)
    return _sqrt(b, b.complex(1 - x, -y)), _sqrt(b, b.complex(1 + x, y))


def asin(b: Builder, z: Value) -> Value:
    below, above = _roots_about_one(b, z)
    imaginary = real_math.asinh(b, b.imag(b.conj(below) * above))
    return b.complex(b.atan2(b.real(z), b.real(below * above)), imaginary)


def acos(b: Builder, z: Value) -> Value:
    below, above = _roots_about_one(b, z)
    imaginary = real_math.asinh(b, b.imag(b.conj(above) * below))
    return b.complex(2 * b.atan2(b.real(below), b.real(above)), imaginary)


def asinh(b: Builder, z: Value) -> Value:
    return _over_i(b, asin(b, _times_i(b, z)))


def acosh(b: Builder, z: Value) -> Value:
    angle, size = _parts(b, acos(b, z))
    return b.complex(b.abs(size), with_sign_of(b, angle, b.imag(z)))


def atanh(b: Builder, z: Value) -> Value:
    x, y = _parts(b, z)
    size = b.abs(x)
    real = 0.25 * b.log1p(4 * size / ((1 - size) * (1 - size) + y * y))
    return b.complex(with_sign_of(b, real, x), 0.5 * b.atan2(2 * y, (1 - x) * (1 + x) - y * y))


def atan(b: Builder, z: Value) -> Value:
    return _over_i(b, atanh(b, _times_i(b, z)))


RULES: dict[str, Callable[..., Value]] = {
    "add": lambda b, x, y: b.complex(b.real(x) + b.real(y), b.imag(x) + b.imag(y)),
    "sub": lambda b, x, y: b.complex(b.real(x) - b.real(y), b.imag(x) - b.imag(y)),
    "neg": lambda b, x: b.complex(-b.real(x), -b.imag(x)),
    "mul": _mul,
    "div": _div,
    "abs": _abs,
    "sqrt": _sqrt,
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "pow": _pow,
    "logistic": lambda b, z: 1 / (1 + _exp(b, -z)),
    "tanh": _tanh,
    "sin": lambda b, z: _over_i(b, sinh(b, _times_i(b, z))),
    "cos": lambda b, z: cosh(b, _times_i(b, z)),
    "tan": lambda b, z: _over_i(b, _tanh(b, _times_i(b, z))),
    "eq": lambda b, x, y: b.equal(b.real(x), b.real(y)) & b.equal(b.imag(x), b.imag(y)),
    "ne": lambda b, x, y: ~b.equal(x, y),
}
