"""Layers that TensorFlow's own optimisers have joined with the ops around them."""

from __future__ import annotations

from collections.abc import Sequence

from headrace.errors import InvalidArgumentError, UnimplementedError
from headrace.ir.core import Value
from headrace.ops.arrays.checks import require_shape
from headrace.ops.arrays.pads import mirror_pad
from headrace.ops.builder import OpBuilder
from headrace.ops.images.resize import bilinear
from headrace.ops.maths.fused import activate
from headrace.ops.networks.convolution import Convolution, as_grouped, check_attrs
from headrace.ops.networks.normalization import fused_batch_norm, normalize
from headrace.ops.networks.window import Ints, Layout
from headrace.ops.registry import lowering

_ARGUMENT_COUNTS = {"BiasAdd": 1, "FusedBatchNorm": 4, "Add": 1}


@lowering("_FusedConv2D", "_FusedConv3D", "_FusedDepthwiseConv2dNative", validate=check_attrs)
def fused_convolution(
    b: OpBuilder,
    x: Value,
    filters: Value,
    arguments: list[Value],
    host_arguments: Sequence[Value] = (),
    *,
    strides: Ints,
    padding: str,
    explicit_paddings: Ints = (),
    padding_list: Ints = (),
    data_format: str,
    filter_format: str = "HWIO",
    dilations: Ints,
    fused_ops: Sequence[str],
    epsilon: float,
    leakyrelu_alpha: float,
) -> Value:
    if host_arguments or filter_format != "HWIO":
        raise UnimplementedError("this form of the op exists only on GPUs")
    if padding_list:
        raise UnimplementedError("padding_list is not supported")
    if not fused_ops or len(arguments) != sum(_ARGUMENT_COUNTS.get(op, 0) for op in fused_ops):
        raise InvalidArgumentError(f"{len(arguments)} arguments do not fit {list(fused_ops)}")
    layout, remaining = Layout.named(data_format), iter(arguments)
    convolution = Convolution.of(layout, strides, dilations, padding, explicit_paddings)
    x = layout.enter(b, x)
    if "Depthwise" in b.node_op:
        filters = b.reshape(filters, as_grouped(filters.shape, x.shape[-1]))
    y = convolution.apply(b, b.widen(x), b.widen(filters))
    for op in fused_ops:
        taken = [b.widen(next(remaining)) for _ in range(_ARGUMENT_COUNTS.get(op, 0))]
        if op == "BiasAdd":
            require_shape(taken[0].shape, y.shape[-1:], "the bias")
            y = y + taken[0]
        elif op == "Add":
            y = y + layout.enter(b, taken[0])
        elif op == "FusedBatchNorm":
            scale, offset, mean, variance = taken
            y = normalize(b, y, scale, offset, mean, variance, epsilon)
        else:
            y = activate(b, op, y, leakyrelu_alpha)
    return layout.leave(b, b.convert(y, x.dtype))


@lowering("_FusedBatchNormEx")
def normalize_and_activate(
    b: OpBuilder,
    x: Value,
    scale: Value,
    offset: Value,
    mean: Value,
    variance: Value,
    side_inputs: list[Value],
    *,
    epsilon: float,
    exponential_avg_factor: float,
    activation_mode: str,
    data_format: str,
    is_training: bool,
) -> tuple[Value, ...]:
    y, *statistics = fused_batch_norm(
        b,
        b.widen(x),
        scale,
        offset,
        mean,
        variance,
        epsilon=epsilon,
        exponential_avg_factor=exponential_avg_factor,
        data_format=data_format,
        is_training=is_training,
    )
    for side_input in side_inputs:
        require_shape(side_input.shape, x.shape, "side_input")
        y = y + b.widen(side_input)
    return b.convert(activate(b, activation_mode, y), x.dtype), *statistics


@lowering("FusedPadConv2D")
def pad_and_convolve(
    b: OpBuilder,
    x: Value,
    paddings: Value,
    filters: Value,
    *,
    mode: str,
    strides: Ints,
    padding: str,
) -> Value:
    padded = mirror_pad(b, Layout(4).enter(b, x), paddings, mode=mode)
    return Convolution.of(Layout(4), strides, (), padding, ()).apply(b, padded, filters)


@lowering("FusedResizeAndPadConv2D")
def resize_pad_and_convolve(
    b: OpBuilder,
    x: Value,
    size: Value,
    paddings: Value,
    filters: Value,
    *,
    resize_align_corners: bool,
    mode: str,
    strides: Ints,
    padding: str,
) -> Value:
    resized = b.convert(bilinear(b, x, size, resize_align_corners, False), x.dtype)
    return pad_and_convolve(
        b, resized, paddings, filters, mode=mode, strides=strides, padding=padding
    )
