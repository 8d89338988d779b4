"""Max and average pooling, with their gradients."""

from __future__ import annotations

from headrace import dtypes
from headrace.dtypes import DType, finite_lowest
from headrace.errors import InvalidArgumentError, UnimplementedError
from headrace.ir import sizes
from headrace.ir.core import Value
from headrace.ir.sizes import Shape
from headrace.ops.arrays.checks import require_shape
from headrace.ops.builder import OpBuilder
from headrace.ops.networks.window import Ints, Layout, Window, element_indices, shape_input
from headrace.ops.registry import lowering

_NHWC = Layout(4)


def _window(
    x: Shape, layout: Layout, ksize: Ints, strides: Ints, padding: str, explicit: Ints = ()
) -> Window:
    if min((*ksize, *strides), default=1) < 1:
        raise InvalidArgumentError(f"ksize {ksize} and strides {strides} must be positive")
    size, amounts = layout.spatial(ksize, "ksize"), layout.padding(padding, explicit)
    if not isinstance(amounts, str) and any(max(pair) >= n for pair, n in zip(amounts, size)):
        raise InvalidArgumentError(f"the padding {amounts} must be smaller than the window")
    return Window.over(x[1:-1], size, layout.spatial(strides, "strides"), amounts)


def _vector(b: OpBuilder, value: Value | None, attr: Ints) -> Ints:
    """The V2 ops take as inputs what the others take as attrs."""
    return attr if value is None else b.integers(value)


@lowering("MaxPool", "MaxPoolV2", "MaxPool3D")
def max_pool(
    b: OpBuilder,
    x: Value,
    ksize_input: Value | None = None,
    strides_input: Value | None = None,
    *,
    ksize: Ints = (),
    strides: Ints = (),
    padding: str,
    data_format: str,
    explicit_paddings: Ints = (),
) -> Value:
    ksize, strides = _vector(b, ksize_input, ksize), _vector(b, strides_input, strides)
    layout = Layout.named(data_format)
    x = layout.enter(b, x)
    if layout.rank == 4 and layout.ordered(ksize, "ksize")[-1] > 1:
        y = _pool_channels(b, x, layout.ordered(ksize, "ksize"), layout.ordered(strides, "strides"))
    else:
        window = _window(x.shape, layout, ksize, strides, padding, explicit_paddings)
        y = b.reduce("max_number", window.patches(b, x, dtypes.lowest(x.dtype)), window.tap_axes)
        if layout.rank == 4 and dtypes.is_float(x.dtype):
            y = b.maximum(y, finite_lowest(x.dtype))
    return layout.leave(b, y)


def _pool_channels(b: OpBuilder, x: Value, ksize: Ints, strides: Ints) -> Value:
    width = ksize[-1]
    if max(ksize[:-1]) > 1 or strides[-1] != width or x.shape[-1] % width != 0:
        raise UnimplementedError("pooling over channels must cut them into equal, separate runs")
    return b.reduce("max_number", b.reshape(x, (*x.shape[:-1], x.shape[-1] // width, width)), [-1])


def _clamped_cells(b: OpBuilder, window: Window, tap: Value) -> list[Value]:
    return [b.clip(at, 0, n - 1) for at, n in zip(window.cells(b, tap), window.image)]


def _winners(b: OpBuilder, window: Window, x: Value) -> list[Value]:
    """The indices of each window's first maximum. A NaN wins only from the first cell."""
    patches = window.flat_patches(b, window.patches(b, x, dtypes.lowest(x.dtype)))
    tap = b.reduce("argmax", patches, [-2])
    if dtypes.is_float(x.dtype):
        first = _clamped_cells(b, window, b.const(0, dtypes.INT32))
        tap = b.select(b.is_nan(b.gather(x, *element_indices(b, tap.shape, first))), 0, tap)
    # Padding wins only a tie from the first cell, and clamping moves that to the first real one.
    return element_indices(b, tap.shape, _clamped_cells(b, window, tap))


@lowering("MaxPoolWithArgmax")
def max_pool_with_argmax(
    b: OpBuilder,
    x: Value,
    *,
    ksize: Ints,
    strides: Ints,
    padding: str,
    include_batch_in_index: bool,
    Targmax: DType,
) -> tuple[Value, Value]:
    x = _NHWC.enter(b, x)
    winners = _winners(b, _window(x.shape, _NHWC, ksize, strides, padding), x)
    flat = b.const(0, Targmax)
    for axis in range(0 if include_batch_in_index else 1, 4):
        flat = flat * x.shape[axis] + b.convert(winners[axis], Targmax)
    return b.gather(x, *winners), flat


def _argmax_indices(
    b: OpBuilder, x: Value, argmax: Value, ksize: Ints, strides: Ints, padding: str, whole: bool
) -> tuple[Value, Value]:
    """Each maximum's image and its flat position there. A `whole` argmax counts across images."""
    x = _NHWC.enter(b, x)
    shape = _window(x.shape, _NHWC, ksize, strides, padding).output_shape(x.shape)
    require_shape(argmax.shape, shape, "argmax")
    image_size, batch = sizes.product(x.shape[1:]), b.positions(shape, 0, argmax.dtype)
    at = argmax - batch * image_size if whole else argmax
    b.check(b.all((at >= 0) & (at < image_size)), "argmax points outside its image")
    return batch, at


@lowering("MaxPoolGradWithArgmax")
def max_pool_grad_with_argmax(
    b: OpBuilder,
    x: Value,
    gradient: Value,
    argmax: Value,
    *,
    ksize: Ints,
    strides: Ints,
    padding: str,
    include_batch_in_index: bool,
) -> Value:
    batch, at = _argmax_indices(b, x, argmax, ksize, strides, padding, include_batch_in_index)
    require_shape(gradient.shape, argmax.shape, "grad")
    zeros = b.zeros((x.shape[0], sizes.product(x.shape[1:])), x.dtype)
    return b.reshape(b.scatter("add", zeros, gradient, batch, at), x.shape)


@lowering("MaxPoolGradGradWithArgmax")
def max_pool_grad_grad_with_argmax(
    b: OpBuilder,
    x: Value,
    gradient: Value,
    argmax: Value,
    *,
    ksize: Ints,
    strides: Ints,
    padding: str,
    include_batch_in_index: bool,
) -> Value:
    require_shape(gradient.shape, x.shape, "grad")
    batch, at = _argmax_indices(b, x, argmax, ksize, strides, padding, include_batch_in_index)
    return b.gather(b.reshape(gradient, (x.shape[0], sizes.product(x.shape[1:]))), batch, at)


@lowering("MaxPoolGrad", "MaxPoolGradV2", "MaxPool3DGrad")
def max_pool_grad(
    b: OpBuilder,
    x: Value,
    y: Value,
    gradient: Value,
    ksize_input: Value | None = None,
    strides_input: Value | None = None,
    *,
    ksize: Ints = (),
    strides: Ints = (),
    padding: str,
    data_format: str,
    explicit_paddings: Ints = (),
) -> Value:
    ksize, strides = _vector(b, ksize_input, ksize), _vector(b, strides_input, strides)
    layout = Layout.named(data_format)
    x, y, gradient = (layout.enter(b, value) for value in (x, y, gradient))
    window = _window(x.shape, layout, ksize, strides, padding, explicit_paddings)
    require_shape(y.shape, window.output_shape(x.shape), "orig_output")
    require_shape(gradient.shape, y.shape, "grad")
    zeros = b.zeros(x.shape, gradient.dtype)
    if layout.rank == 4:
        return layout.leave(b, b.scatter("add", zeros, gradient, *_winners(b, window, x)))
    # In three dimensions, every cell that is close to the maximum gets the whole gradient.
    patches = b.move_axis(window.flat_patches(b, window.patches(b, x)), -2, 0)
    shares = b.select(b.abs(patches - y) < 1e-5, gradient, 0)
    cells = window.cells(b, b.reshape(b.iota(patches.shape[0]), (patches.shape[0], 1, 1, 1, 1, 1)))
    rows = [b.positions(y.shape[:-1], 0), *(at[..., 0] for at in cells)]
    return layout.leave(b, b.scatter("add", zeros, shares, *rows))


@lowering("MaxPoolGradGrad", "MaxPoolGradGradV2", "MaxPool3DGradGrad")
def max_pool_grad_grad(
    b: OpBuilder,
    x: Value,
    y: Value,
    gradient: Value,
    ksize_input: Value | None = None,
    strides_input: Value | None = None,
    *,
    ksize: Ints = (),
    strides: Ints = (),
    padding: str,
    data_format: str,
) -> Value:
    """The gradient at each window's first cell that equals the output."""
    ksize, strides = _vector(b, ksize_input, ksize), _vector(b, strides_input, strides)
    layout = Layout.named(data_format)
    x, y, gradient = (layout.enter(b, value) for value in (x, y, gradient))
    window = _window(x.shape, layout, ksize, strides, padding)
    require_shape(y.shape, window.output_shape(x.shape), "orig_output")
    require_shape(gradient.shape, x.shape, "grad")
    patches, inside = (window.flat_patches(b, p) for p in (window.patches(b, x), window.inside(b)))
    matches = b.equal(patches, b.expand_dims(y, -2)) & inside
    cells = window.cells(b, b.reduce("argmax", matches, [-2]))
    found = b.gather(gradient, *element_indices(b, y.shape, cells))
    return layout.leave(b, b.select(b.reduce("or", matches, [-2]), found, 0))


def _cells_covered(b: OpBuilder, window: Window, dtype: DType) -> Value:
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
    window = _window(wide.shape, layout, ksize, strides, padding)
    mean = b.sum(window.patches(b, wide), window.tap_axes) / _cells_covered(b, window, wide.dtype)
    return layout.leave(b, b.convert(mean, x.dtype))


@lowering("AvgPoolGrad", "AvgPool3DGrad")
def average_pool_grad(
    b: OpBuilder,
    input_shape: Value,
    gradient: Value,
    *,
    ksize: Ints,
    strides: Ints,
    padding: str,
    data_format: str,
) -> Value:
    layout = Layout.named(data_format)
    shape = layout.ordered(shape_input(b, input_shape, layout.rank, "the shape"), "the shape")
    window = _window(shape, layout, ksize, strides, padding)
    dy = b.widen(layout.enter(b, gradient))
    require_shape(dy.shape, window.output_shape(shape), "grad")
    # Each share goes to its window's last cell; a cell then sums the window that starts at it.
    low = [size - 1 - before for size, before in zip(window.size, window.low)]
    high = [size + stride for size, stride in zip(window.size, window.strides)]
    gaps = [stride - 1 for stride in window.strides]
    shares = dy / _cells_covered(b, window, dy.dtype)
    spread = b.pad(shares, (0, *low, 0), (0, *high, 0), 0, (0, *gaps, 0))
    needed = [n + size - 1 for n, size in zip(window.image, window.size)]
    spread = b.slice(spread, [0] * layout.rank, (shape[0], *needed, shape[-1]))
    dx = b.reshape(b.sum(b.windows(spread, window.size), window.tap_axes), shape)
    return layout.leave(b, b.convert(dx, gradient.dtype))
