"""What convolution and pooling share: data formats, and a window that slides over padded axes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from headrace import dtypes
from headrace.errors import InvalidArgumentError, UnimplementedError
from headrace.ir import sizes
from headrace.ir.core import Operand, Value
from headrace.ir.sizes import Shape, Size
from headrace.ops.arrays.checks import require_rank, require_shape
from headrace.ops.builder import OpBuilder

T = TypeVar("T")
Ints = Sequence[int]


def shape_input(b: OpBuilder, value: Value, length: int, name: str) -> list[Size]:
    """A vector of `length` sizes."""
    require_shape(value.shape, [length], name)
    shape = b.sizes(value)
    if any(size < 0 for size in shape):
        raise InvalidArgumentError(f"{name} must not be negative, but is {shape}")
    return shape


@dataclass(frozen=True)
class Layout:
    """Lowerings work with the channels last. This takes tensors and attrs there and back."""

    rank: int
    channels_first: bool = False

    @staticmethod
    def named(data_format: str) -> Layout:
        if data_format == "NCHW_VECT_C":
            raise UnimplementedError("the format NCHW_VECT_C exists only on GPUs")
        return Layout(len(data_format), data_format.startswith("NC"))

    def enter(self, b: OpBuilder, x: Value, name: str = "the input") -> Value:
        require_rank(x, self.rank, name)
        return b.move_axis(x, 1, -1) if self.channels_first else x

    def leave(self, b: OpBuilder, x: Value) -> Value:
        return b.move_axis(x, -1, 1) if self.channels_first else x

    def ordered(self, values: Sequence[T], name: str) -> tuple[T, ...]:
        """One entry for each axis, with that of the channels last."""
        if len(values) != self.rank:
            raise InvalidArgumentError(f"{name} must have {self.rank} entries, not {len(values)}")
        return (values[0], *values[2:], values[1]) if self.channels_first else tuple(values)

    def spatial(self, values: Ints, name: str) -> tuple[int, ...]:
        """The spatial entries of strides, say, which must be 1 for the batch and the channels."""
        batch, *spatial, channels = self.ordered(values, name)
        if batch != 1 or channels != 1:
            raise UnimplementedError(f"{name} must be 1 for the batch and the channels")
        if min(spatial) < 1 or max(spatial) >> 31:
            raise InvalidArgumentError(f"{name} must be positive and fit int32, not {list(values)}")
        return tuple(spatial)

    def padding(self, padding: str, amounts: Ints = ()) -> Padding:
        if padding != "EXPLICIT":
            if amounts:
                raise InvalidArgumentError(f"explicit_paddings do not go with {padding} padding")
            return padding
        if len(amounts) != 2 * self.rank or min(amounts) < 0:
            raise InvalidArgumentError(f"explicit_paddings must be {2 * self.rank} sizes")
        batch, *spatial, channels = self.ordered([*zip(amounts[::2], amounts[1::2])], "padding")
        if any((*batch, *channels)):
            raise InvalidArgumentError("the batch and the channels cannot be padded")
        return spatial


Padding = str | Sequence[tuple[int, int]]
"""SAME, VALID, or the amounts before and after each spatial axis."""


@dataclass(frozen=True)
class Window:
    """Each field has an entry for each spatial axis."""

    image: Shape
    size: Shape
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    low: Shape
    high: Shape
    counts: Shape
    """How many positions the window takes."""

    @staticmethod
    def over(
        image: Shape, size: Sequence[Size], strides: Ints, padding: Padding, dilations: Ints = ()
    ) -> Window:
        dilations = tuple(dilations) or (1,) * len(image)
        axes = []
        for axis, (length, stride) in enumerate(zip(image, strides)):
            span = (size[axis] - 1) * dilations[axis] + 1
            if padding == "SAME":
                count = sizes.ceildiv(length, stride)
                needed = sizes.maximum((count - 1) * stride + span - length, 0)
                axes.append((needed // 2, sizes.ceildiv(needed, 2), count))
                continue
            low, high = (0, 0) if isinstance(padding, str) else padding[axis]
            room = low + length + high - span + stride
            if room <= -stride:  # TensorFlow's division truncates, so a near miss is just empty
                raise InvalidArgumentError(f"a window of {span} does not fit in size {length}")
            axes.append((low, high, sizes.maximum(room // stride, 0)))
        lows, highs, counts = zip(*axes)
        return Window(image, tuple(size), tuple(strides), dilations, lows, highs, counts)

    @property
    def rank(self) -> int:
        return len(self.size)

    @property
    def tap_axes(self) -> range:
        """The axes of `patches` that run inside one window."""
        return range(1 + self.rank, 1 + 2 * self.rank)

    def pad(self, b: OpBuilder, x: Value, fill: Operand = 0) -> Value:
        rest = (0,) * (x.rank - 1 - self.rank)
        return b.pad(x, (0, *self.low, *rest), (0, *self.high, *rest), fill)

    def patches(self, b: OpBuilder, x: Value, fill: Operand = 0) -> Value:
        """[batch, *counts, *size, channels]"""
        return self.trim(
            b, b.windows(self.pad(b, x, fill), self.size, self.strides, self.dilations)
        )

    def trim(self, b: OpBuilder, x: Value) -> Value:
        """Restate the counts in their simplest form, so that equal symbolic sizes look equal."""
        return b.emit("reshape", [x], shape=(x.shape[0], *self.counts, *x.shape[1 + self.rank :]))

    def starts(self, b: OpBuilder, axis: int) -> Value:
        """Where each window begins along a spatial axis, shaped to broadcast over the output."""
        starts = b.iota(self.counts[axis]) * self.strides[axis] - self.low[axis]
        return b.reshape(starts, (self.counts[axis], *[1] * (self.rank - axis)))

    def output_shape(self, x: Shape) -> Shape:
        return (x[0], *self.counts, x[-1])

    def cells(self, b: OpBuilder, tap: Value) -> list[Value]:
        """The coordinates in the image of each window's cell number `tap`, perhaps outside it."""
        coordinates = []
        for axis in range(self.rank):
            offset = tap // sizes.product(self.size[axis + 1 :]) % self.size[axis]
            coordinates.append(self.starts(b, axis) + offset * self.dilations[axis])
        return coordinates

    def flat_patches(self, b: OpBuilder, patches: Value) -> Value:
        """[batch, *counts, cells, channels]"""
        shape = patches.shape
        return b.reshape(patches, (*shape[: 1 + self.rank], sizes.product(self.size), shape[-1]))

    def inside(self, b: OpBuilder) -> Value:
        """Which cells of `patches` are not padding."""
        return self.patches(b, b.full((1, *self.image, 1), True, dtypes.BOOL), False)


def element_indices(b: OpBuilder, shape: Shape, cells: Sequence[Value]) -> list[Value]:
    """Indices that take each element of an output to `cells`, in its own image and channel."""
    return [b.positions(shape, 0), *cells, b.positions(shape, -1)]
