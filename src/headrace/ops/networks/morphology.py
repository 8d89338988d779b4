"""Greyscale dilation, a convolution in the (max, +) algebra, and its gradients."""

from __future__ import annotations

from headrace.dtypes import finite_lowest
from headrace.errors import InvalidArgumentError
from headrace.ir.core import Value
from headrace.ops.arrays.checks import require_rank, require_shape
from headrace.ops.builder import OpBuilder
from headrace.ops.networks.window import Ints, Layout, Window, element_indices
from headrace.ops.registry import lowering

_NHWC = Layout(4)


def _candidates(
    b: OpBuilder, x: Value, filters: Value, strides: Ints, rates: Ints, padding: str
) -> tuple[Window, Value]:
    require_rank(x, 4, "the input")
    if filters.rank != 3 or filters.shape[2] != x.shape[3]:
        raise InvalidArgumentError(f"filter {list(filters.shape)} does not fit {list(x.shape)}")
    steps, gaps = _NHWC.spatial(strides, "strides"), _NHWC.spatial(rates, "rates")
    window = Window.over(x.shape[1:3], filters.shape[:2], steps, padding, gaps)
    sums = b.select(window.inside(b), window.patches(b, x) + filters, finite_lowest(x.dtype))
    return window, sums


@lowering("Dilation2D")
def dilation(
    b: OpBuilder, x: Value, filters: Value, *, strides: Ints, rates: Ints, padding: str
) -> Value:
    window, sums = _candidates(b, x, filters, strides, rates, padding)
    return b.maximum(b.reduce("max_number", sums, window.tap_axes), finite_lowest(x.dtype))


@lowering("Dilation2DBackpropInput", "Dilation2DBackpropFilter")
def dilation_grad(
    b: OpBuilder,
    x: Value,
    filters: Value,
    gradient: Value,
    *,
    strides: Ints,
    rates: Ints,
    padding: str,
) -> Value:
    window, sums = _candidates(b, x, filters, strides, rates, padding)
    require_shape(gradient.shape, window.output_shape(x.shape), "out_backprop")
    tap = b.reduce("argmax", window.flat_patches(b, sums), [-2])
    if b.node_op.endswith("Input"):
        at = element_indices(b, tap.shape, [b.maximum(n, 0) for n in window.cells(b, tap)])
        return b.scatter("add", b.zeros(x.shape, x.dtype), gradient, *at)
    at = [tap // filters.shape[1], tap % filters.shape[1], b.positions(tap.shape, -1)]
    return b.scatter("add", b.zeros(filters.shape, x.dtype), gradient, *at)
