"""Slices, read and written. A start that does not decide a size stays a run-time value."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from headrace import dtypes
from headrace.errors import InvalidArgumentError
from headrace.ir import primitives, sizes
from headrace.ir.core import Value
from headrace.ir.shaping import slice_bounds
from headrace.ir.sizes import Shape, Size
from headrace.ops.arrays.checks import require_rank, require_shape
from headrace.ops.builder import OpBuilder
from headrace.ops.flow.windows import moving_length
from headrace.ops.registry import lowering

_MAX_LOOK_THROUGH = 4


class Span(NamedTuple):
    """What a slice takes along one axis. A run-time start has a step of 1."""

    start: Size | Value
    length: Size
    step: int = 1


class Masks(NamedTuple):
    begin: int
    end: int
    ellipsis: int
    new_axis: int
    shrink_axis: int

    @classmethod
    def of_node(cls, b: OpBuilder) -> Masks:
        return cls(*(b.context.node.attrs[f"{name}_mask"] for name in cls._fields))


@dataclass
class Region:
    """A part of a tensor: a span for each of its axes, and the shape that the part is seen in."""

    spans: list[Span]
    shape: Shape

    @property
    def lengths(self) -> Shape:
        return tuple(span.length for span in self.spans)

    def read(self, b: OpBuilder, x: Value) -> Value:
        # The spans are known to fit, and the builder's own checks would only add guards.
        fixed = [
            Span(0, size) if isinstance(span.start, Value) else span
            for span, size in zip(self.spans, x.shape)
        ]
        starts, lengths, steps = (tuple(span[i] for span in fixed) for i in range(3))
        part = b.emit("slice", [x], starts=starts, shape=lengths, steps=steps)
        if any(isinstance(span.start, Value) for span in self.spans):
            moving = [span.start if isinstance(span.start, Value) else 0 for span in self.spans]
            part = b.dynamic_slice(part, moving, self.lengths)
        return b.emit("reshape", [part], shape=self.shape)

    def write(self, b: OpBuilder, x: Value, part: Value, *, keep_gaps: bool = True) -> Value:
        """`x` with the region replaced. Without `keep_gaps`, what a step skips becomes zero."""
        backwards = [axis for axis, span in enumerate(self.spans) if span.step < 0]
        part = b.reverse(b.reshape(part, self.lengths), backwards)
        starts = [start + (n - 1) * step if step < 0 else start for start, n, step in self.spans]
        gaps, none = [abs(span.step) - 1 for span in self.spans], [0] * x.rank
        if any(gaps):
            part = b.pad(part, none, none, b.zeros((), x.dtype), gaps)
            if keep_gaps:
                chosen = b.pad(b.full(self.lengths, True, dtypes.BOOL), none, none, False, gaps)
                part = b.select(chosen, part, b.dynamic_slice(x, starts, part.shape))
        return b.dynamic_update_slice(x, part, starts)

    def assign(self, b: OpBuilder, x: Value, value: Value) -> Value:
        """Like `write`, for a value that broadcasts as in NumPy's assignment."""
        if any(sizes.same(length, 0) for length in self.lengths):
            return x
        value = b.squeeze(value, range(value.rank - len(self.shape)))
        return self.write(b, x, b.broadcast_to(value, self.shape))


def element_of(b: OpBuilder, vector: Value, position: int, depth: int = 0) -> Value:
    """`vector[position]`, built so that it does not depend on the other elements."""
    if vector.op in primitives.ELEMENTWISE and depth < _MAX_LOOK_THROUGH:
        operands = [element_of(b, x, position, depth + 1) for x in vector.operands]
        return b.emit(vector.op, operands, **vector.attrs)
    return vector[position]


def _size_at(b: OpBuilder, vector: Value, position: int) -> Size:
    if vector.constant is not None:
        return int(vector.constant[position])
    return b.size(element_of(b, vector, position))


def _start_at(b: OpBuilder, vector: Value, position: int) -> Size | Value:
    """A size where that costs no recompile, and otherwise an int64 scalar."""
    if vector.constant is not None:
        return int(vector.constant[position])
    element = element_of(b, vector, position)
    known = b.peek(element)
    if known is None or (sizes.computed(start := known.item()) and sizes.low(start) < 0):
        return b.convert(element, dtypes.INT64)
    return b.size(element)


def _single(b: OpBuilder, index: Size | Value, size: Size, axis: int) -> Span:
    problem = f"slice index {{}} of axis {axis} is out of bounds for size {{}}"
    if isinstance(index, Value):
        limit = b.const(size, dtypes.INT64)
        b.check((index >= -limit) & (index < limit), problem, index, limit)
        if size < 1:
            raise InvalidArgumentError(f"cannot take an element of axis {axis}, which is empty")
        return Span(b.select(index < 0, index + limit, index), 1)
    start = index + size if index < 0 else index
    if not 0 <= start < size:
        raise InvalidArgumentError(problem.format(index, size))
    return Span(start, 1)


def _moving(b: OpBuilder, begin: Value, end: Value, position: int, size: Size) -> Span | None:
    if not begin.depth:
        return None
    first, last = element_of(b, begin, position), element_of(b, end, position)
    length = moving_length(b, first, last, size)
    return None if length is None else Span(b.convert(first, dtypes.INT64), length)


def strided_region(b: OpBuilder, shape: Shape, begin: Value, end: Value, strides: Value) -> Region:
    """The region that the inputs and masks of the node being lowered select."""
    masks = Masks.of_node(b)
    count = int(require_rank(begin, 1, "begin").shape[0])
    require_shape(end.shape, [count], "end")
    require_shape(strides.shape, [count], "strides")
    if masks.ellipsis.bit_count() > 1:
        raise InvalidArgumentError("a slice may have only one ellipsis")
    spare = len(shape) - sum(not (masks.ellipsis | masks.new_axis) >> i & 1 for i in range(count))
    if spare < 0:
        raise InvalidArgumentError(f"too many indices for shape {list(shape)}")

    spans: list[Span] = []
    seen: list[Size] = []
    for i in range(count):
        axis = len(spans)
        if masks.ellipsis >> i & 1:
            spans += (Span(0, size) for size in shape[axis : axis + spare])
            seen += shape[axis : axis + spare]
        elif masks.new_axis >> i & 1:
            seen.append(1)
        elif (step := int(_size_at(b, strides, i))) == 0:
            raise InvalidArgumentError(f"the stride of axis {axis} must not be zero")
        elif masks.shrink_axis >> i & 1:
            if step < 0:
                raise InvalidArgumentError("a single index must have a positive stride")
            spans.append(_single(b, _start_at(b, begin, i), shape[axis], axis))
        elif (
            step == 1
            and not (masks.begin | masks.end) >> i & 1
            and (span := _moving(b, begin, end, i, shape[axis]))
        ):
            spans.append(span)
            seen.append(span.length)
        else:
            first = None if masks.begin >> i & 1 else _size_at(b, begin, i)
            last = None if masks.end >> i & 1 else _size_at(b, end, i)
            spans.append(Span(*slice_bounds(slice(first, last, step), shape[axis])))
            seen.append(spans[-1].length)
    rest = shape[len(spans) :]
    return Region([*spans, *(Span(0, size) for size in rest)], (*seen, *rest))


@lowering("StridedSlice")
def strided_slice(b: OpBuilder, x: Value, begin: Value, end: Value, strides: Value) -> Value:
    return strided_region(b, x.shape, begin, end, strides).read(b, x)


@lowering("StridedSliceGrad")
def strided_slice_grad(
    b: OpBuilder, shape: Value, begin: Value, end: Value, strides: Value, dy: Value
) -> Value:
    zeros = b.zeros(b.sizes(require_rank(shape, 1, "shape")), dy.dtype)
    region = strided_region(b, zeros.shape, begin, end, strides)
    require_shape(dy.shape, region.shape, "dy")
    return region.write(b, zeros, dy, keep_gaps=False)


@lowering("TensorStridedSliceUpdate")
def strided_slice_update(
    b: OpBuilder, x: Value, begin: Value, end: Value, strides: Value, value: Value
) -> Value:
    return strided_region(b, x.shape, begin, end, strides).assign(b, x, value)


@lowering("Slice")
def slice_(b: OpBuilder, x: Value, begin: Value, size: Value) -> Value:
    require_shape(begin.shape, [x.rank], "begin")
    require_shape(size.shape, [x.rank], "size")
    spans = []
    for axis, (length, whole) in enumerate(zip(b.sizes(size), x.shape)):
        to_the_end = length < 0 and length == -1
        start = _size_at(b, begin, axis) if to_the_end else _start_at(b, begin, axis)
        problem = f"cannot take {{}} elements from {{}} on along axis {axis}, which has {{}}"
        if isinstance(start, Value):
            taken, limit = (b.const(n, dtypes.INT64) for n in (length, whole))
            b.check((start >= 0) & (start <= limit - taken), problem, taken, start, limit)
            fits = 0 <= length <= whole
        else:
            length = whole - start if to_the_end else length
            fits = start >= 0 and length >= 0 and start + length <= whole
        if not fits:
            origin = "any start" if isinstance(start, Value) else start
            raise InvalidArgumentError(problem.format(length, origin, whole))
        spans.append(Span(start, length))
    return Region(spans, tuple(span.length for span in spans)).read(b, x)
