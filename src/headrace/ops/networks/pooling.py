"""Max and average pooling."""

from __future__ import annotations

from headrace import dtypes
from headrace.ir import sizes
from headrace.ir.core import Value
from headrace.ops.builder import OpBuilder
from headrace.ops.networks.window import Ints, Layout, Window
from headrace.ops.registry import lowering


def pooling_window(
    x: sizes.Shape, layout: Layout, ksize: Ints, strides: Ints, padding: str, amounts: Ints = ()
) -> Window:
    size, steps = layout.spatial(ksize, "ksize"), layout.spatial(strides, "strides")
    return Window.over(x[1:-1], size, steps, layout.padding(padding, amounts))


@lowering("MaxPool", "MaxPool3D")
def max_pool(
    b: OpBuilder,
    x: Value,
    *,
    ksize: Ints,
    strides: Ints,
    padding: str,
    data_format: str,
    explicit_paddings: Ints = (),
) -> Value:
    layout = Layout.named(data_format)
    x = layout.enter(b, x)
    window = pooling_window(x.shape, layout, ksize, strides, padding, explicit_paddings)
    patches = window.patches(b, x, dtypes.lowest(x.dtype))
    return layout.leave(b, b.reduce("max_number", patches, window.tap_axes))


def cells_covered(b: OpBuilder, window: Window, dtype: dtypes.DType) -> Value:
    """How many cells of each window are not padding."""
    count = b.const(1, dtypes.INT32)
    for axis, size in enumerate(window.size):
        if sizes.same(window.low[axis] + window.high[axis], 0):
            count = count * size
        else:
            starts = window.starts(b, axis)
            count = count * (b.minimum(starts + size, window.image[axis]) - b.maximum(starts, 0))
    return b.convert(count, dtype)


@lowering("AvgPool", "AvgPool3D")
def average_pool(
    b: OpBuilder, x: Value, *, ksize: Ints, strides: Ints, padding: str, data_format: str
) -> Value:
    layout = Layout.named(data_format)
    wide = b.widen(layout.enter(b, x))
    window = pooling_window(wide.shape, layout, ksize, strides, padding)
    mean = b.sum(window.patches(b, wide), window.tap_axes) / cells_covered(b, window, wide.dtype)
    return layout.leave(b, b.convert(mean, x.dtype))
