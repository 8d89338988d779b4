"""The gradients of convolutions. That of the input is also known as a transposed convolution."""

from __future__ import annotations

from headrace.errors import InvalidArgumentError
from headrace.ir import sizes
from headrace.ir.core import Value
from headrace.ir.sizes import Shape, Size
from headrace.ops.builder import OpBuilder
from headrace.ops.networks.blocks import alternate, interleave
from headrace.ops.networks.convolution import Convolution, as_grouped, check_attrs
from headrace.ops.networks.window import (
    Ints,
    Layout,
    Window,
    require_rank,
    require_shape,
    shape_input,
)
from headrace.ops.registry import lowering


def _fit(convolution: Convolution, x: Shape, filters: Shape, dy: Value) -> tuple[Window, int]:
    """The forward window and the number of groups, once the three shapes are seen to agree."""
    inputs, outputs = filters[-2:]
    groups = 1 if x[-1] == inputs else int(x[-1] // inputs) if inputs > 0 else 0
    if groups < 1 or groups * inputs != x[-1] or outputs % groups != 0:
        raise InvalidArgumentError(f"filters of shape {list(filters)} do not fit input {list(x)}")
    window = convolution.window(x, filters)
    require_shape(dy, (x[0], *window.counts, outputs), "out_backprop")
    return window, groups


def _phase_filters(b: OpBuilder, filters: Value, window: Window, groups: int) -> Value:
    """[*taps, outputs / groups, (groups, *strides, inputs)]: the flipped filter of each phase.

    A position of the input meets only every stride-th tap, starting from its phase.
    """
    rank, strides = window.rank, window.strides
    gaps = [dilation - 1 if s > 1 else 0 for s, dilation in zip(strides, window.dilations)]
    spans = [(size - 1) * (gap + 1) + 1 for size, gap in zip(window.size, gaps)]
    taps = list(map(sizes.ceildiv, spans, strides))
    missing = [count * s - span for count, s, span in zip(taps, strides, spans)]
    filters = b.pad(filters, [0] * filters.rank, (*missing, 0, 0), 0, (*gaps, 0, 0))
    inputs, outputs, end = filters.shape[-2], filters.shape[-1] // groups, 2 * rank
    filters = b.reshape(filters, (*alternate(taps, strides), inputs, groups, outputs))
    filters = b.transpose(filters, [*range(0, end, 2), end + 2, end + 1, *range(1, end, 2), end])
    filters = b.reshape(filters, (*taps, outputs, groups * sizes.product(strides) * inputs))
    return b.reverse(filters, range(rank))


def _transposed(b: OpBuilder, dy: Value, filters: Value, window: Window, groups: int) -> Value:
    """One convolution of stride 1 gives all the phases as channels, which are then interleaved."""
    inputs, strides = filters.shape[-2], window.strides
    filters = _phase_filters(b, filters, window, groups)
    dilations = [1 if s > 1 else dilation for s, dilation in zip(strides, window.dilations)]
    low, high, starts = [], [], []
    for axis, stride in enumerate(strides):
        reach, margin = (filters.shape[axis] - 1) * dilations[axis], window.low[axis]
        skipped = sizes.minimum(margin // stride, reach)  # steps that would give only padding
        steps = sizes.ceildiv(margin + window.image[axis], stride)
        low.append(reach - skipped)
        high.append(sizes.maximum(steps - window.counts[axis], 0))
        starts.append(margin - skipped * stride)
    dx = b.conv(b.pad(dy, (0, *low, 0), (0, *high, 0)), filters, [1] * window.rank, dilations)
    if groups > 1:
        by_group = b.reshape(dx, (*dx.shape[:-1], groups, sizes.product(strides), inputs))
        dx = b.reshape(b.move_axis(by_group, -3, -2), dx.shape)
    dx = interleave(b, dx, strides)
    return b.slice(dx, (0, *starts, 0), (dx.shape[0], *window.image, dx.shape[-1]))


@lowering(
    "Conv2DBackpropInput",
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
    if b.node_op == "Conv3DBackpropInput":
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
    return layout.leave(b, _transposed(b, dy, filters, window, groups))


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
    if b.node_op == "Conv3DBackpropFilter":
        require_rank(filters, layout.rank, "the filter")
        shape = filters.shape
    else:
        shape = tuple(shape_input(b, filters, layout.rank, "filter_sizes"))
    grouped = as_grouped(shape, x.shape[-1]) if "Depthwise" in b.node_op else shape
    convolution = Convolution.of(layout, strides, dilations, padding, explicit_paddings)
    window, groups = _fit(convolution, x.shape, grouped, dy)
    return b.convert(b.reshape(_correlate(b, window.patches(b, x), dy, groups), shape), x.dtype)
