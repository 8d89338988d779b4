"""The gradients of convolutions. That of the input is also known as a transposed convolution."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from headrace import dtypes
from headrace.errors import InvalidArgumentError
from headrace.ir import sizes
from headrace.ir.core import Value
from headrace.ir.sizes import Shape, Size
from headrace.ops.arrays.checks import require_rank, require_shape
from headrace.ops.builder import OpBuilder
from headrace.ops.networks.blocks import interleave
from headrace.ops.networks.convolution import Convolution, as_grouped, check_attrs
from headrace.ops.networks.window import Ints, Layout, Window, shape_input
from headrace.ops.registry import lowering


def _fit(convolution: Convolution, x: Shape, filters: Shape, dy: Value) -> tuple[Window, int]:
    """The forward window and the number of groups, once the three shapes are seen to agree."""
    inputs, outputs = filters[-2:]
    groups = 1 if x[-1] == inputs else int(x[-1] // inputs) if inputs > 0 else 0
    if groups < 1 or groups * inputs != x[-1] or outputs % groups != 0:
        raise InvalidArgumentError(f"filters of shape {list(filters)} do not fit input {list(x)}")
    window = convolution.window(x, filters)
    require_shape(dy.shape, (x[0], *window.counts, outputs), "out_backprop")
    return window, groups


@dataclass(frozen=True)
class _Phases:
    """Neighbouring phases of one axis that read the same cells of the gradient.

    Position `step * stride + phase` of the padded input meets only some of the filter's taps.
    """

    lags: tuple[int, ...]
    """Each of them pairs with the gradient at `step - lag`. They fall, evenly spaced."""
    taps: list[tuple[int, ...]]
    """For each phase, the tap at each lag."""


def _split_by_phase(size: int, stride: int, dilation: int) -> list[_Phases]:
    runs: list[_Phases] = []
    for phase in range(stride):
        taps = tuple(tap for tap in reversed(range(size)) if tap * dilation % stride == phase)
        lags = tuple(tap * dilation // stride for tap in taps)
        if not runs or runs[-1].lags != lags:
            runs.append(_Phases(lags, []))
        runs[-1].taps.append(taps)
    return runs


def _phase_filters(b: OpBuilder, filters: Value, runs: Sequence[_Phases], groups: int) -> Value:
    """[*lags, outputs / groups, (groups, *phases, inputs)]"""
    rank, end = len(runs), 2 * len(runs)
    for axis, run in enumerate(runs):
        filters = b.take(filters, b.const(run.taps, dtypes.INT32), 2 * axis)
    filters = b.reshape(filters, (*filters.shape[:-1], groups, filters.shape[-1] // groups))
    filters = b.transpose(filters, [*range(1, end, 2), end + 2, end + 1, *range(0, end, 2), end])
    return b.reshape(filters, (*filters.shape[: rank + 1], -1))


def transposed(b: OpBuilder, dy: Value, filters: Value, window: Window, groups: int) -> Value:
    """Convolutions of stride 1 give the phases as channels, which are then interleaved.

    Phases with fewer taps get a convolution of their own: padding their filters with zeros would
    waste work, and carry a NaN or an infinity to positions that it does not reach.
    """
    axes = list(zip(map(int, window.size), window.strides, window.dilations))
    reaches = [(size - 1) * dilation // stride for size, stride, dilation in axes]
    spacings = [dilation // math.gcd(stride, dilation) for _, stride, dilation in axes]
    low, high, starts = [], [], []
    for axis, (stride, margin) in enumerate(zip(window.strides, window.low)):
        skipped = sizes.minimum(margin // stride, reaches[axis])  # they would give only padding
        needed = sizes.ceildiv(margin + window.image[axis], stride)
        low.append(reaches[axis] - skipped)
        high.append(sizes.maximum(needed - window.counts[axis], 0))
        starts.append(margin - skipped * stride)
    dy = b.pad(dy, (0, *low, 0), (0, *high, 0))
    steps = [size - reach for size, reach in zip(dy.shape[1:], reaches)]
    inputs = filters.shape[-2]

    def phases(*runs: _Phases) -> Value:
        """[batch, *steps, groups, *phases, inputs], whole along the axes that `runs` leave out."""
        if len(runs) < window.rank:
            parts = [phases(*runs, run) for run in _split_by_phase(*axes[len(runs)])]
            return b.concat(parts, 2 + window.rank + len(runs))
        shape = (dy.shape[0], *steps, groups, *(len(run.taps) for run in runs), inputs)
        if not all(run.lags for run in runs):
            return b.zeros(shape, dy.dtype)
        first = [reach - run.lags[0] for reach, run in zip(reaches, runs)]
        spans = [count + run.lags[0] - run.lags[-1] for count, run in zip(steps, runs)]
        read = b.slice(dy, (0, *first, 0), (dy.shape[0], *spans, dy.shape[-1]))
        taken = _phase_filters(b, filters, runs, groups)
        return b.reshape(b.conv(read, taken, [1] * window.rank, spacings), shape)

    dx = b.move_axis(phases(), 1 + window.rank, -2)
    depth = sizes.product(window.strides) * groups * inputs
    dx = interleave(b, b.reshape(dx, (dy.shape[0], *steps, depth)), window.strides)
    return b.slice(dx, (0, *starts, 0), (dx.shape[0], *window.image, dx.shape[-1]))


def _scattered(b: OpBuilder, dy: Value, filters: Value, window: Window, groups: int) -> Value:
    """The same as `transposed`, slowly: each cell of `dy` times each tap, added where it lands."""
    rank, (*size, inputs, outputs) = window.rank, filters.shape
    split = b.reshape(b.widen(filters), (*size, inputs, groups, outputs // groups))
    pointwise = b.reshape(
        b.transpose(split, [-1, -2, *range(rank + 1)]), (*[1] * rank, outputs // groups, -1)
    )
    terms = b.conv(b.widen(dy), pointwise, [1] * rank, [1] * rank)
    terms = b.reshape(terms, (*dy.shape[:-1], groups, sizes.product(size), inputs))
    terms = b.transpose(terms, [*range(1, rank + 1), rank + 2, 0, rank + 1, rank + 3])
    zeros = b.zeros((*window.image, dy.shape[0], groups, inputs), terms.dtype)
    dx = b.scatter("add", zeros, terms, *window.cells(b, b.iota(sizes.product(size))))
    shape = (dy.shape[0], *window.image, groups * inputs)
    return b.convert(b.emit("reshape", [b.move_axis(dx, rank, 0)], shape=shape), dy.dtype)


def _meets_padding(window: Window) -> bool:
    """Whether `transposed` may multiply a weight by a cell that lies outside the gradient."""
    axes = zip(
        window.size, window.strides, window.dilations, window.counts, window.low, window.image
    )
    return any(
        (size - 1) * dilation >= stride or sizes.low(count * stride - low - length) < 0
        for size, stride, dilation, count, low, length in axes
    )


@lowering(
    "Conv2DBackpropInput",
    "Conv2DBackpropInputV2",
    "Conv3DBackpropInput",
    "Conv3DBackpropInputV2",
    "DepthwiseConv2dNativeBackpropInput",
    validate=check_attrs,
)
def input_gradient(
    b: OpBuilder,
    x: Value,
    filters: Value,
    gradient: Value,
    *,
    strides: Ints,
    padding: str,
    explicit_paddings: Ints = (),
    data_format: str = "NDHWC",
    dilations: Ints,
) -> Value:
    layout = Layout.named(data_format)
    dy = layout.enter(b, gradient, "out_backprop")
    require_rank(filters, layout.rank, "the filter")
    # Filters seldom change size, and splitting symbolic ones by phase takes long to compile.
    filters = b.reshape(filters, [int(size) for size in filters.shape])
    if b.node_op in ("Conv2DBackpropInputV2", "Conv3DBackpropInput"):
        shape = layout.enter(b, x).shape
    elif b.node_op == "Conv2DBackpropInput" and x.shape == (2,):
        shape = (dy.shape[0], *shape_input(b, x, 2, "input_sizes"), filters.shape[2])
    else:
        shape = layout.ordered(shape_input(b, x, layout.rank, "input_sizes"), "input_sizes")
    if "Depthwise" in b.node_op:
        filters = b.reshape(filters, as_grouped(filters.shape, shape[-1]))
    convolution = Convolution.of(layout, strides, dilations, padding, explicit_paddings)
    window, groups = _fit(convolution, shape, filters.shape, dy)
    if filters.size == 0:
        return layout.leave(b, b.zeros(shape, dy.dtype))
    fast, careful = (partial(f, b, dy, filters, window, groups) for f in (transposed, _scattered))
    if not (dtypes.is_float(dy.dtype) and _meets_padding(window)):
        return layout.leave(b, fast())
    # TensorFlow pads nothing here, so a weight that is not finite must not meet a zero of ours.
    if filters.constant is not None:
        return layout.leave(b, fast() if np.isfinite(filters.constant).all() else careful())
    is_finite = b.convert(b.all(b.abs(filters) < math.inf), dtypes.INT32)
    return layout.leave(b, b.case(is_finite, [lambda: [careful()], lambda: [fast()]])[0])


def _correlate(b: OpBuilder, patches: Value, dy: Value, groups: int) -> Value:
    """[*window, inputs, groups, outputs / groups], without the groups if there is only one."""
    places = dy.rank - 1
    if groups == 1:
        patches = b.transpose(patches, [*range(places, patches.rank), *range(places)])
        return b.dot(patches, dy, contract=places)
    inputs: Size = patches.shape[-1] // groups
    dy = b.reshape(dy, (*dy.shape[:-1], groups, dy.shape[-1] // groups))
    if sizes.same(inputs, 1):
        over_taps = dy[(..., *[None] * (places - 1), slice(None), slice(None))]
        return b.sum(b.widen(patches[..., None]) * b.widen(over_taps), range(places))
    patches = b.reshape(patches, (*patches.shape[:-1], groups, inputs))
    patches = b.transpose(patches, [-2, *range(places, patches.rank - 2), -1, *range(places)])
    return b.move_axis(b.dot(patches, b.move_axis(dy, -2, 0), 1, places), 0, -2)


@lowering(
    "Conv2DBackpropFilter",
    "Conv2DBackpropFilterV2",
    "Conv3DBackpropFilter",
    "Conv3DBackpropFilterV2",
    "DepthwiseConv2dNativeBackpropFilter",
    validate=check_attrs,
)
def filter_gradient(
    b: OpBuilder,
    x: Value,
    filters: Value,
    gradient: Value,
    *,
    strides: Ints,
    padding: str,
    explicit_paddings: Ints = (),
    data_format: str = "NDHWC",
    dilations: Ints,
) -> Value:
    layout = Layout.named(data_format)
    x, dy = layout.enter(b, x), layout.enter(b, gradient, "out_backprop")
    if b.node_op in ("Conv2DBackpropFilterV2", "Conv3DBackpropFilter"):
        require_rank(filters, layout.rank, "the filter")
        shape = filters.shape
    else:
        shape = tuple(shape_input(b, filters, layout.rank, "filter_sizes"))
    grouped = as_grouped(shape, x.shape[-1]) if "Depthwise" in b.node_op else shape
    convolution = Convolution.of(layout, strides, dilations, padding, explicit_paddings)
    window, groups = _fit(convolution, x.shape, grouped, dy)
    return b.convert(b.reshape(_correlate(b, window.patches(b, x), dy, groups), shape), x.dtype)
