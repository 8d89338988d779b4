"""Winograd's convolution: up to four times fewer multiplications for small windows of stride 1.

A tile of the input and the filter are both evaluated as polynomials at a few points, multiplied
point by point (a matrix product over the channels), and interpolated back. Rounding errors are
about five times the direct method's, and one infinite input spoils its whole tile.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from headrace import dtypes
from headrace.backends.native.passes.weights import fixed_values
from headrace.ir import sizes
from headrace.ir.core import Program, Value
from headrace.ir.rewrite import Rewriter
from headrace.ir.sizes import Shape

Matrix = tuple[tuple[float, ...], ...]

# By the length of a tile; infinity is the last point. These six lose the least accuracy.
_POINTS = {1: (), 4: (0, 1, -1), 6: (0, 2**-0.5, -(2**-0.5), 2**0.5, -(2**0.5))}

# In multiplications: to transform one element, to move one through memory, and to fetch one weight.
_TRANSFORM, _FINISH, _FETCH = 22, 12, 6
_WORTH_IT = 0.8
_MAX_WEIGHTS = 1 << 23


class _Transforms(NamedTuple):
    inputs: Matrix
    filters: Matrix
    outputs: Matrix


@functools.cache
def _transforms(tile: int, taps: int) -> _Transforms:
    points = np.array(_POINTS[tile], float)

    def evaluation(count: int) -> Any:
        return np.vstack([points[:, None] ** np.arange(count), np.eye(count)[-1:]])

    interpolation = np.linalg.inv(evaluation(tile)).T
    scales = np.array([row[np.abs(row) > 1e-9][-1] for row in interpolation])[:, None]
    matrices = interpolation / scales, evaluation(taps) * scales, evaluation(tile - taps + 1).T
    return _Transforms(*(tuple(map(tuple, m.round(12).tolist())) for m in matrices))


def use_winograd(program: Program) -> Program:
    return _Winograd(program).run(program)


def _tile_for(shape: Shape, filters: tuple[int, ...]) -> tuple[int, ...] | None:
    """The tile that costs least, if it beats the direct method. `shape` is the result's."""
    *window, inputs, outputs = filters
    images, *extents = map(sizes.hint, shape[:-1])
    weights = inputs * outputs
    best, chosen = (
        _WORTH_IT * math.prod(window) * weights * (images * math.prod(extents) + _FETCH),
        None,
    )
    # Where sizes vary, one choice has to suit them all.
    for length in (6, 4) if sizes.is_static(shape[1:]) else (6,):
        tile = tuple(length if taps > 1 else 1 for taps in window)
        if max(window) >= length or math.prod(tile) * weights > _MAX_WEIGHTS:
            continue
        count = images * math.prod(-(-n // (t - k + 1)) for n, t, k in zip(extents, tile, window))
        cost = math.prod(tile) * (
            weights * (count + _FETCH) + count * _TRANSFORM * (inputs + outputs)
        )
        cost += _FINISH * images * math.prod(extents) * outputs
        if cost < best:
            best, chosen = cost, tile
    return chosen


class _Winograd(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program.body)
        self._fixed = fixed_values(program)

    def pure(self, old: Value, operands: list[Value], attrs: dict[str, Any]) -> Value:
        if (
            old.op == "conv"
            and old.rank in (3, 4)
            and old.dtype == dtypes.FLOAT32
            and old.operands[1] in self._fixed
            and {attrs["groups"], *attrs["strides"], *attrs["dilations"]} == {1}
            and (tile := _tile_for(old.shape, tuple(map(int, operands[1].shape))))
        ):
            return self._convolve(operands[0], operands[1], tile, old.shape)
        return super().pure(old, operands, attrs)

    def _convolve(self, x: Value, filters: Value, tile: tuple[int, ...], shape: Shape) -> Value:
        b, rank, window = self.b, len(tile), tuple(map(int, filters.shape[:-2]))
        inputs, weights, outputs = zip(*map(_transforms, tile, window))
        steps = tuple(length - taps + 1 for length, taps in zip(tile, window))
        counts = [sizes.ceildiv(size, step) for size, step in zip(shape[1:], steps)]
        needed = (count * step + taps - 1 for count, step, taps in zip(counts, steps, window))
        extra = (0, *(sizes.maximum(n - size, 0) for n, size in zip(needed, x.shape[1:])), 0)
        none = (0,) * x.rank
        padded = b.emit("pad", [x, b.const(0, x.dtype)], low=none, high=extra, interior=none)
        tiles = b.emit("windows", [padded], window=tile, strides=steps, dilations=(1,) * rank)
        tile_axes = tuple(range(1 + rank, 1 + 2 * rank))
        left = b.emit("mix", [tiles], axes=tile_axes, matrices=inputs)
        right = b.emit("mix", [filters], axes=tuple(range(rank)), matrices=weights)
        left = b.transpose(left, [*tile_axes, *range(1 + rank), left.rank - 1])
        products = b.emit("dot", [left, right], batch=rank, contract=1)
        # From [*tile, image, *counts, channel] to [image, count, tile, count, tile, channel].
        paired = (axis for i in range(rank) for axis in (rank + 1 + i, i))
        products = b.transpose(products, [rank, *paired, products.rank - 1])
        stored = b.emit("copy", [products])
        result = b.emit("mix", [stored], axes=tuple(range(2, 2 * rank + 1, 2)), matrices=outputs)
        covered = (n * step for n, step in zip(tiles.shape[1:], steps))
        whole = b.emit("reshape", [result], shape=(shape[0], *covered, shape[-1]))
        return b.emit("slice", [whole], starts=none, shape=shape, steps=(1,) * x.rank)
