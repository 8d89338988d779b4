"""Convolutions of one to three dimensions: plain, grouped, depthwise and dilated."""

from __future__ import annotations

from dataclasses import dataclass

from headrace.errors import InvalidArgumentError
from headrace.ir import sizes
from headrace.ir.core import Value
from headrace.ir.sizes import Shape
from headrace.ops.arrays.checks import require_rank
from headrace.ops.builder import OpBuilder
from headrace.ops.networks.window import Ints, Layout, Padding, Window
from headrace.ops.registry import lowering


@dataclass(frozen=True)
class Convolution:
    """The checked attrs of a convolution or of its gradient."""

    layout: Layout
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: Padding

    @staticmethod
    def of(
        layout: Layout, strides: Ints, dilations: Ints, padding: str, explicit_paddings: Ints
    ) -> Convolution:
        return Convolution(
            layout,
            layout.spatial(strides, "strides"),
            layout.spatial(dilations or [1] * layout.rank, "dilations"),
            layout.padding(padding, explicit_paddings),
        )

    def window(self, image: Shape, filters: Shape) -> Window:
        """From the whole shapes of the input, with its channels last, and of the filters."""
        return Window.over(image[1:-1], filters[:-2], self.strides, self.padding, self.dilations)

    def apply(self, b: OpBuilder, x: Value, filters: Value) -> Value:
        """On an input whose channels are last."""
        require_rank(filters, self.layout.rank, "the filter")
        if sizes.product(filters.shape[:-1]) == 0:
            raise InvalidArgumentError(f"the filter of shape {list(filters.shape)} is empty")
        window = self.window(x.shape, filters.shape)
        if x.shape[-1] == 0:  # TensorFlow takes this for no groups, whatever the filter's depth
            shape = x.shape[0], *window.counts, filters.shape[-1]
            if b.node_op == "Conv3D" and sizes.product(shape) != 0:
                raise InvalidArgumentError("the input has no channels")
            return b.zeros(shape, x.dtype)
        return window.trim(b, b.conv(window.pad(b, x), filters, self.strides, self.dilations))


def check_attrs(
    *,
    strides: Ints,
    padding: str,
    explicit_paddings: Ints = (),
    data_format: str = "NDHWC",
    dilations: Ints,
) -> None:
    Convolution.of(Layout.named(data_format), strides, dilations, padding, explicit_paddings)


def as_grouped(filters: Shape, channels: sizes.Size) -> Shape:
    """The shape of depthwise filters, as those of a convolution with a group for each channel."""
    if len(filters) != 4 or filters[2] != channels:
        raise InvalidArgumentError(f"filters {list(filters)} do not fit {channels} channels")
    return (*filters[:2], 1, filters[2] * filters[3])


@lowering("Conv2D", "Conv3D", "DepthwiseConv2dNative", validate=check_attrs)
def convolve(
    b: OpBuilder,
    x: Value,
    filters: Value,
    *,
    strides: Ints,
    padding: str,
    explicit_paddings: Ints = (),
    data_format: str,
    dilations: Ints,
) -> Value:
    layout = Layout.named(data_format)
    x = layout.enter(b, x)
    if "Depthwise" in b.node_op:
        filters = b.reshape(filters, as_grouped(filters.shape, x.shape[-1]))
    convolution = Convolution.of(layout, strides, dilations, padding, explicit_paddings)
    return layout.leave(b, convolution.apply(b, x, filters))


@lowering("Conv")
def convolve_any_rank(
    b: OpBuilder,
    x: Value,
    filters: Value,
    *,
    strides: Ints,
    padding: str,
    explicit_paddings: Ints,
    data_format: str,
    dilations: Ints,
    batch_dims: int,
    groups: int,
) -> Value:
    if batch_dims < 0 or not 1 <= x.rank - batch_dims - 1 <= 3:
        raise InvalidArgumentError(f"shape {list(x.shape)} does not have 1 to 3 spatial axes")
    batch, image = x.shape[:batch_dims], x.shape[batch_dims:]
    layout = Layout(1 + len(image), data_format == "CHANNELS_FIRST")
    x = layout.enter(b, b.reshape(x, (sizes.product(batch), *image)))
    if groups < 1 or filters.rank < 2 or filters.shape[-2] * groups != x.shape[-1]:
        problem = f"filters {list(filters.shape)} in {groups} groups"
        raise InvalidArgumentError(f"{problem} do not fit {x.shape[-1]} channels")
    convolution = Convolution.of(layout, strides, dilations, padding, explicit_paddings)
    y = layout.leave(b, convolution.apply(b, x, filters))
    return b.reshape(y, (*batch, *y.shape[1:]))
