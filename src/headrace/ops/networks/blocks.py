"""Ops that move blocks of pixels to the channels or the batch, and back."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain
from typing import TypeVar

from headrace.errors import InvalidArgumentError
from headrace.ir import sizes
from headrace.ir.core import Value
from headrace.ir.sizes import Size
from headrace.ops.arrays.checks import require_rank, require_shape
from headrace.ops.builder import OpBuilder
from headrace.ops.networks.window import Ints, Layout, Window
from headrace.ops.registry import lowering

T = TypeVar("T")


def alternate(first: Iterable[T], second: Iterable[T]) -> list[T]:
    return list(chain.from_iterable(zip(first, second)))


def _divide(size: Size, block: Size, what: str) -> Size:
    if size % block != 0:
        raise InvalidArgumentError(f"{what} {size} is not divisible by {block}")
    return size // block


def interleave(b: OpBuilder, x: Value, block: Ints) -> Value:
    """[n, *spatial, (*block, channels)] to [n, *(spatial * block), channels]."""
    rank, (batch, *spatial, depth) = len(block), x.shape
    channels = _divide(depth, sizes.product(block), "the depth")
    x = b.reshape(x, (batch, *spatial, *block, channels))
    x = b.transpose(x, [0, *alternate(range(1, 1 + rank), range(1 + rank, 1 + 2 * rank)), -1])
    return b.reshape(x, (batch, *(n * k for n, k in zip(spatial, block)), channels))


@lowering("DepthToSpace")
def depth_to_space(b: OpBuilder, x: Value, *, block_size: int, data_format: str) -> Value:
    layout = Layout.named(data_format)
    return layout.leave(b, interleave(b, layout.enter(b, x), [block_size] * 2))


@lowering("SpaceToDepth")
def space_to_depth(b: OpBuilder, x: Value, *, block_size: int, data_format: str) -> Value:
    layout = Layout.named(data_format)
    x = layout.enter(b, x)
    batch, channels = x.shape[0], x.shape[3]
    rows, columns = (_divide(size, block_size, "the image size") for size in x.shape[1:3])
    x = b.reshape(x, (batch, rows, block_size, columns, block_size, channels))
    x = b.transpose(x, [0, 1, 3, 2, 4, 5])
    return layout.leave(b, b.reshape(x, (batch, rows, columns, block_size**2 * channels)))


def _margins(b: OpBuilder, x: Value, block: Ints, margins: Value) -> tuple[list[Size], list[Size]]:
    """The paddings or crops before and after every axis of `x`."""
    if x.rank <= len(block) or min(block, default=1) < 1:
        raise InvalidArgumentError(f"blocks of {list(block)} do not fit shape {list(x.shape)}")
    require_shape(margins.shape, (len(block), 2), "the paddings or crops")
    amounts, rest = b.sizes(margins), [0] * (x.rank - 1 - len(block))
    if any(amount < 0 for amount in amounts):
        raise InvalidArgumentError(f"the paddings or crops {amounts} must not be negative")
    return [0, *amounts[::2], *rest], [0, *amounts[1::2], *rest]


def _space_to_batch(b: OpBuilder, x: Value, block: Ints, paddings: Value) -> Value:
    x, rank = b.pad(x, *_margins(b, x, block, paddings), b.zeros((), x.dtype)), len(block)
    batch, rest = x.shape[0], x.shape[1 + rank :]
    counts = [_divide(n, k, "the padded size") for n, k in zip(x.shape[1:], block)]
    x, end = b.reshape(x, (batch, *alternate(counts, block), *rest)), 1 + 2 * rank
    x = b.transpose(x, [*range(2, end, 2), 0, *range(1, end, 2), *range(end, x.rank)])
    return b.reshape(x, (batch * sizes.product(block), *counts, *rest))


def _batch_to_space(b: OpBuilder, x: Value, block: Ints, crops: Value) -> Value:
    (low, high), rank = _margins(b, x, block, crops), len(block)
    batch = _divide(x.shape[0], sizes.product(block), "the batch size")
    counts, rest = x.shape[1 : 1 + rank], x.shape[1 + rank :]
    x, end = b.reshape(x, (*block, batch, *counts, *rest)), 1 + 2 * rank
    x = b.transpose(x, [rank, *alternate(range(rank + 1, end), range(rank)), *range(end, x.rank)])
    x = b.reshape(x, (batch, *(n * k for n, k in zip(counts, block)), *rest))
    return b.slice(x, low, [n - before - after for n, before, after in zip(x.shape, low, high)])


@lowering("SpaceToBatchND")
def space_to_batch_nd(b: OpBuilder, x: Value, block_shape: Value, paddings: Value) -> Value:
    require_rank(block_shape, 1, "block_shape")
    return _space_to_batch(b, x, b.integers(block_shape), paddings)


@lowering("BatchToSpaceND")
def batch_to_space_nd(b: OpBuilder, x: Value, block_shape: Value, crops: Value) -> Value:
    require_rank(block_shape, 1, "block_shape")
    return _batch_to_space(b, x, b.integers(block_shape), crops)


@lowering("SpaceToBatch")
def space_to_batch(b: OpBuilder, x: Value, paddings: Value, *, block_size: int) -> Value:
    require_rank(x, 4, "the input")
    return _space_to_batch(b, x, [block_size] * 2, paddings)


@lowering("BatchToSpace")
def batch_to_space(b: OpBuilder, x: Value, crops: Value, *, block_size: int) -> Value:
    require_rank(x, 4, "the input")
    return _batch_to_space(b, x, [block_size] * 2, crops)


@lowering("ExtractImagePatches", "ExtractVolumePatches")
def extract_patches(
    b: OpBuilder, x: Value, *, ksizes: Ints, strides: Ints, padding: str, rates: Ints = (1,) * 5
) -> Value:
    layout = Layout(4 if b.node_op == "ExtractImagePatches" else 5)
    size, steps = layout.spatial(ksizes, "ksizes"), layout.spatial(strides, "strides")
    x = layout.enter(b, x)
    window = Window.over(x.shape[1:-1], size, steps, padding, layout.spatial(rates, "rates"))
    depth = sizes.product(size) * x.shape[-1]
    return b.reshape(window.patches(b, x), (x.shape[0], *window.counts, depth))
