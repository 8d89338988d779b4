"""Complex arithmetic, in terms of real primitives."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from headrace.ir.core import Value

if TYPE_CHECKING:
    from headrace.ir.builder import Builder


def _mul(b: Builder, x: Value, y: Value) -> Value:
    p, q, r, s = b.real(x), b.imag(x), b.real(y), b.imag(y)
    return b.complex(p * r - q * s, p * s + q * r)


def _abs(b: Builder, x: Value) -> Value:
    p, q = b.abs(b.real(x)), b.abs(b.imag(x))
    large = b.maximum(p, q)
    ratio = b.select(b.equal(p, q), 1, b.minimum(p, q) / large)
    return large * b.sqrt(1 + ratio * ratio)


RULES: dict[str, Callable[..., Value]] = {
    "add": lambda b, x, y: b.complex(b.real(x) + b.real(y), b.imag(x) + b.imag(y)),
    "sub": lambda b, x, y: b.complex(b.real(x) - b.real(y), b.imag(x) - b.imag(y)),
    "neg": lambda b, x: b.complex(-b.real(x), -b.imag(x)),
    "mul": _mul,
    "abs": _abs,
    "eq": lambda b, x, y: b.equal(b.real(x), b.real(y)) & b.equal(b.imag(x), b.imag(y)),
    "ne": lambda b, x, y: ~b.equal(x, y),
}
