"""Fractional pooling (Graham, 2014), whose cells come in two sizes in a random order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from headrace import dtypes
from headrace.dtypes import finite_lowest
from headrace.errors import InvalidArgumentError, UnimplementedError
from headrace.ir import sizes
from headrace.ir.core import Value
from headrace.ir.sizes import Shape
from headrace.ops.arrays.checks import require_rank, require_shape
from headrace.ops.builder import OpBuilder
from headrace.ops.networks.window import shape_input
from headrace.ops.random import distributions
from headrace.ops.random.philox import Stream, reserve
from headrace.ops.registry import lowering


def _check_attrs(
    *, pooling_ratio: Sequence[float], deterministic: bool, seed: int, seed2: int
) -> None:
    if len(pooling_ratio) != 4 or min(pooling_ratio) < 1:
        raise InvalidArgumentError("pooling_ratio must be four numbers, none below 1")
    if pooling_ratio[0] != 1 or pooling_ratio[3] != 1:
        raise UnimplementedError("pooling_ratio must be 1 for the batch and the channels")
    if (seed or seed2) and not deterministic:
        raise InvalidArgumentError("seeds go only with deterministic=True")


def _borders(stream: Stream, length: int, cells: int, pseudo_random: bool) -> tuple[Value, Stream]:
    """Where the cells begin, then the length; and what is left of the stream."""
    b, (least, longer) = stream.b, divmod(length, cells)
    if pseudo_random:
        ratio = length / cells
        room = min((least + 2) / ratio - 1, (length + 1 - least) / ratio - (cells - 1))
        phase = distributions.uniform(stream, (), dtypes.FLOAT64) * room
        inner = b.ceil((b.iota(cells, dtypes.FLOAT64)[1:] + phase) * ratio) - 1
        inner, used = b.convert(inner, dtypes.INT64), 1
    else:
        widths = b.convert(distributions.permutation(stream, cells) < longer, dtypes.INT64) + least
        inner, used = b.cumulative("add", widths, 0)[:-1], (cells + 3) // 4
    return b.pad(b.pad(inner, [1], [0]), [0], [1], length), stream.skip(used)


class Cells(NamedTuple):
    """The pixels of each cell. The indices broadcast to [batch, rows, columns, pixels]."""

    indices: list[Value]
    used: Value

    @staticmethod
    def between(b: OpBuilder, x: Shape, borders: Sequence[Value], overlapping: bool) -> Cells:
        lines = []
        for length, edges in zip(x[1:3], borders):
            if edges.rank != 1 or edges.shape[0] < 2:
                raise InvalidArgumentError("a pooling sequence needs two borders or more")
            most = sizes.ceildiv(length, edges.shape[0] - 1) + 1
            first, end = edges[:-1, None], b.minimum(edges[1:, None] + int(overlapping), length)
            b.check(b.all((first >= 0) & (first < end)), "a pooling sequence must rise from 0")
            is_even = b.all(end - first <= most)
            b.check(is_even, "the cells of a pooling sequence are uneven", error=UnimplementedError)
            at = first + b.iota(most, dtypes.INT64)
            lines.append((at, at < end))
        (y, y_used), (x_at, x_used) = lines
        grids = b.broadcast(
            y[:, None, :, None], x_at[:, None], y_used[:, None, :, None] & x_used[:, None]
        )
        shape = *grids[0].shape[:2], sizes.product(grids[0].shape[2:])
        rows, columns, used = (b.reshape(grid, shape) for grid in grids)
        return Cells(
            [b.iota(x[0], dtypes.INT64)[:, None, None, None], rows, columns], used[..., None]
        )

    def pixels(self, b: OpBuilder, x: Value, fill: float) -> Value:
        return b.select(self.used, b.gather(x, *self.indices), fill)

    def areas(self, b: OpBuilder, dtype: dtypes.DType) -> Value:
        return b.sum(b.convert(self.used, dtype), [-2])

    def spread(self, b: OpBuilder, shape: Shape, gradient: Value, receivers: Value) -> Value:
        require_shape(gradient.shape, (shape[0], *self.used.shape[:2], shape[3]), "out_backprop")
        shares = b.select(receivers, b.expand_dims(gradient, -2), 0)
        return b.scatter("add", b.zeros(shape, gradient.dtype), shares, *self.indices)


@lowering("FractionalMaxPool", "FractionalAvgPool", validate=_check_attrs)
def fractional_pool(
    b: OpBuilder,
    x: Value,
    *,
    pooling_ratio: Sequence[float],
    pseudo_random: bool,
    overlapping: bool,
    deterministic: bool,
    seed: int,
    seed2: int,
) -> tuple[Value, ...]:
    require_rank(x, 4, "the input")
    stream, borders = reserve(b, seed, seed2, 0 if deterministic else x.shape[1] + x.shape[2]), []
    for length, ratio in zip(map(int, x.shape[1:3]), pooling_ratio[1:3]):
        if length < ratio:
            raise InvalidArgumentError(f"a size of {length} is below the pooling ratio {ratio}")
        count = int(np.float32(length) / np.float32(ratio))
        edges, stream = _borders(stream, length, count, pseudo_random)
        borders.append(edges)
    cells = Cells.between(b, x.shape, borders, overlapping)
    if "Max" in b.node_op:
        return b.reduce("max_number", cells.pixels(b, x, finite_lowest(x.dtype)), [-2]), *borders
    return b.sum(cells.pixels(b, x, 0), [-2]) / cells.areas(b, x.dtype), *borders


@lowering("FractionalMaxPoolGrad")
def fractional_max_pool_grad(
    b: OpBuilder, x: Value, y: Value, gradient: Value, *borders: Value, overlapping: bool
) -> Value:
    require_rank(x, 4, "orig_input")
    require_shape(y.shape, gradient.shape, "orig_output")
    cells = Cells.between(b, x.shape, borders, overlapping)
    pixels = cells.pixels(b, x, dtypes.lowest(x.dtype))
    winners = b.reduce("argmax", pixels, [-2], keep_dims=True)
    return cells.spread(b, x.shape, gradient, b.equal(winners, b.positions(pixels.shape, -2)))


@lowering("FractionalAvgPoolGrad")
def fractional_average_pool_grad(
    b: OpBuilder, input_shape: Value, gradient: Value, *borders: Value, overlapping: bool
) -> Value:
    shape = tuple(shape_input(b, input_shape, 4, "orig_input_tensor_shape"))
    cells = Cells.between(b, shape, borders, overlapping)
    shares = b.convert(gradient, dtypes.FLOAT64) / cells.areas(b, dtypes.FLOAT64)
    return b.convert(cells.spread(b, shape, shares, cells.used), gradient.dtype)
