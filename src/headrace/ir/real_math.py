"""Functions of float32 and float64 that are no primitive, but that complex arithmetic needs."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from headrace.ir.core import Value

if TYPE_CHECKING:
    from headrace.ir.builder import Builder


def signed_bits(b: Builder, x: Value) -> Value:
    return b.bitcast(x, np.dtype(f"i{x.dtype.itemsize}"))


def with_sign_of(b: Builder, magnitude: Value, x: Value) -> Value:
    """`magnitude`, negated where `x` is negative or -0."""
    return b.select(signed_bits(b, x) < 0, -magnitude, magnitude)


def hypot(b: Builder, x: Value, y: Value) -> Value:
    x, y = b.abs(x), b.abs(y)
    large = b.maximum(x, y)
    ratio = b.select(b.equal(x, y), 1, b.minimum(x, y) / large)
    infinite = b.equal(x, math.inf) | b.equal(y, math.inf)
    return b.select(infinite, math.inf, large * b.sqrt(1 + ratio * ratio))


def cosh(b: Builder, x: Value) -> Value:
    root = b.exp(0.5 * b.abs(x))  # exp(x) itself overflows a little before the result does
    return 0.5 * root * root + 0.5 / (root * root)


def sinh(b: Builder, x: Value) -> Value:
    less_one = b.expm1(0.5 * b.abs(x))
    root = less_one + 1
    # Twice sinh(x / 2) times cosh(x / 2): nothing cancels near zero, or overflows early.
    twice_sinh = less_one + b.select(root < math.inf, less_one / root, 1)
    return with_sign_of(b, twice_sinh * (0.5 * (root + 1 / root)), x)


def log_beyond_one(b: Builder, size: Value, excess: Value) -> Value:
    """log(1 + excess), where 1 + excess tends to twice `size` but may overflow on the way."""
    return b.select(size > 1e9, b.log(size) + math.log(2), b.log1p(excess))


def asinh(b: Builder, x: Value) -> Value:
    size, square = b.abs(x), x * x
    return with_sign_of(b, log_beyond_one(b, size, size + square / (1 + b.sqrt(1 + square))), x)
