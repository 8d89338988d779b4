"""Sums and iterations that several special functions use. All work in float64."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from headrace import dtypes
from headrace.ir.core import Value
from headrace.ops.builder import OpBuilder

BERNOULLI = (
    *(1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66),
    *(-691 / 2730, 7 / 6, -3617 / 510, 43867 / 798, -174611 / 330),
)
"""The Bernoulli numbers of index 2, 4, 6 and so on."""

_STEP = 0.3
_MAX_ITERATIONS = 2000


def gaussian_mean(b: OpBuilder, integrand: Callable[[Value], Value]) -> Value:
    """The mean of a function of s^2 under the density exp(-s^2) / sqrt(pi).

    The function gets the nodes as a vector, and keeps them on its last axis. The trapezoid rule is
    exact to rounding here if no singularity lies within 1.9 of the real line.
    """
    squares = (_STEP * np.arange(22)) ** 2
    weights = np.where(squares, 2, 1) * np.exp(-squares) * _STEP / math.sqrt(math.pi)
    values = integrand(b.const(squares))
    return b.sum(values * b.const(weights, values.dtype), [-1])


def converge(
    b: OpBuilder, step: Callable[..., tuple[Value, Sequence[Value]]], initial: Sequence[Value]
) -> list[Value]:
    """Apply `step(n, *state)` for n = 1, 2, ... It gives where to go on, and the next state."""

    def goes_on(n: Value, unsettled: Value, *state: Value) -> Value:
        return unsettled & (n <= _MAX_ITERATIONS)

    def advance(n: Value, unsettled: Value, *state: Value) -> list[Value]:
        changing, following = step(n, *state)
        return [n + 1, b.reduce("or", changing), *following]

    start = [b.const(1, dtypes.FLOAT64), b.const(True), *b.broadcast(*initial)]
    return b.while_loop(goes_on, advance, start)[2:]
