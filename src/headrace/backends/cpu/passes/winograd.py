"""Winograd's convolution: up to four times fewer multiplications for small windows of stride 1.

A tile of the input and the filter are both evaluated as polynomials at a few points, multiplied
point by point (a matmul over the channels), and interpolated back. Rounding errors are
about five times the direct method's, but follow the largest values of the whole tile. So an output
whose own window is far weaker than its tile, as beside an outlier or a NaN, is computed directly.
The matmul kernel skips the rows that nothing selects, which on ordinary data are all.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from headrace import dtypes
from headrace.backends.cpu.passes.weights import fixed_values
from headrace.ir import sizes
from headrace.ir.builder import Builder
from headrace.ir.core import Program, Value
from headrace.ir.rewrite import Rewriter
from headrace.ir.sizes import Shape

Ints = tuple[int, ...]
Matrix = tuple[tuple[float, ...], ...]

# By the length of a tile; infinity is the last point. These six lose the least accuracy.
_POINTS = {1: (), 4: (0, 1, -1), 6: (0, 2**-0.5, -(2**-0.5), 2**0.5, -(2**0.5))}

# In multiplications: to transform one element, to move one through memory, and to fetch one weight.
_TRANSFORM, _FINISH, _FETCH = 22, 12, 6
_WORTH_IT = 0.8
_MAX_WEIGHTS = 1 << 23

_TINY, _FINITE = 2.0**-126, 2.0**127
_CONTRAST = 256  # a tile's sum of squares over a window's; it is about 4 on ordinary data
_GAIN = 2.0**20  # lifts small inputs, so that their squares do not underflow
_LARGEST_WEIGHT = 2.0**32  # with it, no transform of a tile whose squares are finite overflows
_WEIGHT_SPREAD = 128  # a quarter of a filter's weights must be this near its largest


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
            and old not in self._fixed
            and {attrs["groups"], *attrs["strides"], *attrs["dilations"]} == {1}
            and (tile := _tile_for(old.shape, tuple(map(int, operands[1].shape))))
        ):
            return self._convolve(operands[0], operands[1], tile, old.shape)
        return super().pure(old, operands, attrs)

    def _convolve(self, x: Value, filters: Value, tile: tuple[int, ...], shape: Shape) -> Value:
        b, window, ones = self.b, tuple(map(int, filters.shape[:-2])), (1,) * len(tile)
        steps = tuple(length - taps + 1 for length, taps in zip(tile, window))
        counts = [sizes.ceildiv(size, step) for size, step in zip(shape[1:], steps)]
        needed = (count * step + taps - 1 for count, step, taps in zip(counts, steps, window))
        extra = (0, *(sizes.maximum(n - size, 0) for n, size in zip(needed, x.shape[1:])), 0)
        none = (0,) * x.rank
        padded = b.emit("pad", [x, b.const(0, x.dtype)], low=none, high=extra, interior=none)
        is_spoiled = _spoiled(b, padded, filters, tile, steps)
        fast = _by_tiles(b, padded, filters, tile, steps)
        # As a view of `padded`, so that only one copy of the input is stored.
        direct = b.emit(
            "conv", [_corner(b, padded, x.shape), filters], strides=ones, dilations=ones, groups=1
        )
        pixels = _corner(b, is_spoiled, shape[:-1])
        mask = b.emit("broadcast", [pixels], shape=shape, axes=tuple(range(pixels.rank)))
        return b.emit("select", [mask, direct, _corner(b, fast, shape)])


def _corner(b: Builder, x: Value, shape: Shape) -> Value:
    return b.emit("slice", [x], starts=(0,) * x.rank, shape=shape, steps=(1,) * x.rank)


def _by_tiles(b: Builder, x: Value, filters: Value, tile: Ints, steps: Ints) -> Value:
    """The convolution of an input that whole tiles cover."""
    rank, window = len(tile), map(int, filters.shape[:-2])
    inputs, weights, outputs = zip(*map(_transforms, tile, window))
    tiles = b.windows(x, tile, steps)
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
    return b.emit("reshape", [result], shape=(x.shape[0], *covered, filters.shape[-1]))


def _spoiled(b: Builder, x: Value, filters: Value, tile: Ints, steps: Ints) -> Value:
    """For each pixel of `_by_tiles`, whether its error may be large beside its own terms."""
    rank = len(tile)
    gains = b.emit("broadcast", [_gains(b, filters)], shape=x.shape, axes=(x.rank - 1,))
    weighted = b.emit("mul", [x, gains])
    energy, taps = b.sum(weighted * weighted, [-1]), range(1 + rank, 1 + 2 * rank)
    of_tiles = b.sum(b.windows(energy, tile, steps), taps)
    # A window counts without its masked taps and its strongest pixel, which may meet a weight of 0.
    is_used = b.reduce("or", b.not_equal(filters, 0), [-2, -1])
    windows = b.windows(energy, filters.shape[:-2])
    mask = b.emit("broadcast", [is_used], shape=windows.shape, axes=tuple(taps))
    used = b.emit("select", [mask, windows, b.zeros(windows.shape, x.dtype)])
    of_windows = b.sum(used, taps) - b.reduce("max", windows, taps)
    split = (x.shape[0], *(n for pair in zip(of_tiles.shape[1:], steps) for n in pair))
    around = b.emit("broadcast", [of_tiles], shape=split, axes=(0, *range(1, 2 * rank, 2)))
    own = b.emit("reshape", [of_windows], shape=split)
    is_sound = b.emit("le", [around, b.minimum(own * _CONTRAST, _FINITE)])
    return b.emit("reshape", [b.emit("copy", [~is_sound])], shape=of_windows.shape)


def _gains(b: Builder, filters: Value) -> Value:
    """How much each input channel counts. NaN where the filters themselves hold outliers.

    The error of such a weight would reach outputs in which it meets only zeros or padding.
    """
    magnitudes = b.reshape(b.abs(filters), (-1, *filters.shape[-2:]))
    by_channel = b.reduce("max", magnitudes, [0])
    peaks = b.reduce("max", by_channel, [0])

    def count(condition: Value) -> Value:
        return b.sum(b.convert(condition, dtypes.INT32), [0, 1])

    is_even = 4 * count(magnitudes >= peaks / _WEIGHT_SPREAD) >= count(magnitudes > 0)
    shares = b.reduce("max", by_channel / b.maximum(peaks, _TINY), [1])
    is_ordinary = b.all(is_even & (peaks <= _LARGEST_WEIGHT))
    return b.select(is_ordinary, b.maximum(shares * _GAIN, 1), math.nan)
