"""The builder's methods that move elements and do not compute with them."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from headrace import dtypes
from headrace.dtypes import DType
from headrace.errors import InvalidArgumentError
from headrace.ir import primitives, sizes
from headrace.ir.core import SIZE_LIMIT, Operand, Value
from headrace.ir.emitter import Emitter
from headrace.ir.sizes import Shape, Size, Sym

_MOST_UNNAMED = 4


def as_shape(shape: Iterable[Size]) -> Shape:
    return tuple(size if isinstance(size, Sym) else int(size) for size in shape)


def normalize_axis(axis: Size, rank: int) -> int:
    axis = int(axis)
    if not -rank <= axis < rank:
        raise InvalidArgumentError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def broadcast_shapes(*shapes: Shape) -> Shape:
    result: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            have = result[axis]
            # The order of the tests keeps the guards few: equal sizes never ask whether they are 1.
            if sizes.same(have, 1):
                result[axis] = size
            elif sizes.same(size, 1):
                continue
            elif sizes.hint(size) == sizes.hint(have) and size == have:
                result[axis] = have if isinstance(size, Sym) else size
            elif sizes.hint(have) == 1 and have == 1:
                result[axis] = size
            elif size != 1 and size != have:  # guarded too, since a caller may act on the error
                if have != 1:  # an error rests on guards alone, and never on a hint
                    listed = " and ".join(str(list(shape)) for shape in shapes)
                    raise InvalidArgumentError(f"shapes {listed} do not broadcast")
                result[axis] = size
    return tuple(result)


def slice_bounds(key: slice, size: Size) -> tuple[Size, Size, int]:
    """The start, count and step that a Python slice selects along an axis."""
    step = 1 if key.step is None else int(key.step)
    first, last = (0, size) if step > 0 else (-1, size - 1)

    is_computed = sizes.computed_in((key.start, key.stop, size))

    def clamp(bound: Size | None, default: Size) -> Size:
        if bound is None:
            return default
        bound = as_shape([bound])[0]
        if is_computed:
            is_negative = sizes.minimum(sizes.maximum(-bound, 0), 1)
            return sizes.minimum(sizes.maximum(bound + is_negative * size, first), last)
        if bound < 0:
            return bound + size if bound + size >= first else first
        return bound if bound <= last else last

    start = clamp(key.start, first if step > 0 else last)
    stop = clamp(key.stop, last if step > 0 else first)
    span = stop - start if step > 0 else start - stop
    if is_computed:
        return start, sizes.ceildiv(sizes.maximum(span, 0), abs(step)), step
    return (start, sizes.ceildiv(span, abs(step)), step) if span >= 0 else (0, 0, step)


class ShapingBuilder(Emitter):
    """Each method raises InvalidArgumentError for shapes that do not fit."""

    def const(self, value: Any, dtype: DType | None = None) -> Value:
        """A value from an array, a number or a size."""
        if isinstance(value, Sym):
            size = self.emit("size", [], size=value, dtype=dtypes.INT64)
            return self._builder.convert(size, dtype or dtypes.INT64)
        with np.errstate(all="ignore"):
            return self.constant(np.asarray(value, dtype))

    def operand(self, value: Operand, dtype: DType) -> Value:
        return value if isinstance(value, Value) else self.const(value, dtype)

    def from_sizes(self, values: Sequence[Size], dtype: DType) -> Value:
        if sizes.is_static(values):
            return self.const(np.array(values, np.int64).astype(dtype))
        return self.stack([self.const(size, dtype) for size in values])

    def full(self, shape: Sequence[Size], fill: Operand, dtype: DType) -> Value:
        return self.broadcast_to(self.operand(fill, dtype), shape)

    def zeros(self, shape: Sequence[Size], dtype: DType) -> Value:
        return self.full(shape, b"" if dtype == dtypes.STRING else 0, dtype)

    def iota(self, size: Size, dtype: DType = dtypes.INT32) -> Value:
        """0, 1, ... up to `size`, exclusive."""
        whole = dtype if dtype == dtypes.INT64 else dtypes.INT32
        counted = self.emit("iota", [], size=as_shape([size])[0], dtype=whole)
        return self._builder.convert(counted, dtype)

    def positions(self, shape: Sequence[Size], axis: int, dtype: DType = dtypes.INT32) -> Value:
        """Each element's own index along `axis`."""
        axis = normalize_axis(axis, len(shape))
        return self.emit(
            "broadcast", [self.iota(shape[axis], dtype)], shape=as_shape(shape), axes=(axis,)
        )

    def broadcast_to(self, x: Value, shape: Sequence[Size]) -> Value:
        shape = as_shape(shape)
        if sizes.same_shape(x.shape, shape):
            return x
        problem = f"cannot broadcast shape {list(x.shape)} to {list(shape)}"
        if x.rank > len(shape) or any(size < 0 for size in shape):
            raise InvalidArgumentError(problem)
        if sizes.computed_in((x.shape, shape)):
            x = self._stretched(x, shape[len(shape) - x.rank :])
        axes = []
        for axis, size in enumerate(x.shape, len(shape) - x.rank):
            if sizes.same(size, 1):
                continue
            if sizes.hint(size) == sizes.hint(shape[axis]) and size == shape[axis]:
                axes.append(axis)
            elif size != 1:
                if size != shape[axis]:
                    raise InvalidArgumentError(problem)
                axes.append(axis)
        kept = self.emit("reshape", [x], shape=tuple(shape[axis] for axis in axes))
        return self.emit("broadcast", [kept], shape=shape, axes=tuple(axes))

    def broadcast(self, *values: Value) -> list[Value]:
        if all(sizes.same_shape(x.shape, values[0].shape) for x in values[1:]):
            return list(values)
        shape = self.broadcast_shapes(*(x.shape for x in values))
        return [self.broadcast_to(x, shape) for x in values]

    def broadcast_shapes(self, *shapes: Shape) -> Shape:
        """Where run-time sizes meet, it checks that they fit, and asks nothing of them."""
        if not sizes.computed_in(shapes):
            return broadcast_shapes(*shapes)
        rank = max(map(len, shapes))
        axes = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes))
        return tuple(functools.reduce(self._broadcast_size, axis) for axis in axes)

    def _broadcast_size(self, a: Size, b: Size) -> Size:
        a, b = self.facts.refined(a), self.facts.refined(b)
        if not sizes.computed_in((a, b)):
            return broadcast_shapes((a,), (b,))[0]
        for part, whole in (a, b), (b, a):
            if sizes.same(part, 1) or sizes.same(part, whole) or self._is_stretchable(part, whole):
                return whole
        for size in a, b:
            if sizes.low(size) > 1 or sizes.same(size, 0):
                return size
        x, y = (self.const(size, dtypes.INT64) for size in (a, b))
        either = self._builder.select(self._builder.equal(x, 1), y, x)
        most = min(max(sizes.high(a), sizes.high(b)), SIZE_LIMIT - 1)
        return self.as_size(either, high=most, hint=max(sizes.hint(a), sizes.hint(b)))

    def _is_stretchable(self, size: Size, wanted: Size) -> bool:
        return bool(self.facts.get(("stretches", str(size), str(wanted))))

    def _stretched(self, x: Value, shape: Shape) -> Value:
        """Along each axis where a run-time size is involved, `x` gets the size in `shape`."""
        equal, target = self._builder.equal, list(x.shape)
        for axis, (size, wanted) in enumerate(zip(x.shape, shape)):
            if sizes.computed_in((size, wanted)) and not sizes.same(size, 1):
                target[axis] = wanted
                if not sizes.same(size, wanted) and not self._is_stretchable(size, wanted):
                    have, need = (self.const(n, dtypes.INT64) for n in (size, wanted))
                    problem = f"cannot broadcast size {{}} to {{}} along axis {axis}"
                    self.check(equal(have, need) | equal(have, 1), problem, have, need)
                    self.facts.put(("stretches", str(size), str(wanted)), True)
        if sizes.same_shape(x.shape, target):
            return x
        return self.emit("stretch", [x], shape=tuple(target))

    def reshape(self, x: Value, shape: Sequence[Size]) -> Value:
        """One size may be -1, for "the rest"."""
        new = list(as_shape(shape))
        problem = f"cannot reshape {list(x.shape)} to {new}"
        negative = [i for i, size in enumerate(new) if not _joins_axes(size, x.shape) and size < 0]
        if len(negative) > 1 or any(new[axis] != -1 for axis in negative):
            raise InvalidArgumentError(problem)
        if negative:
            others = new[: negative[0]] + new[negative[0] + 1 :]
            have: Sequence[Size] = x.shape
            if sizes.product(others) == 0:  # TensorFlow then leaves the zeros of both sides out
                have, others = ([size for size in side if size != 0] for side in (have, others))
            new[negative[0]] = sizes.floordiv(sizes.product(have), sizes.product(others))
        if sizes.product(new) != x.size:
            raise InvalidArgumentError(problem)
        return self.emit("reshape", [x], shape=tuple(new))

    def expand_dims(self, x: Value, axis: Size) -> Value:
        axis = normalize_axis(axis, x.rank + 1)
        return self.emit("reshape", [x], shape=(*x.shape[:axis], 1, *x.shape[axis:]))

    def squeeze(self, x: Value, axes: Iterable[Size]) -> Value:
        dropped = {normalize_axis(axis, x.rank) for axis in axes}
        for axis in dropped:
            if x.shape[axis] != 1:
                raise InvalidArgumentError(f"cannot squeeze axis {axis} of shape {list(x.shape)}")
        kept = tuple(size for axis, size in enumerate(x.shape) if axis not in dropped)
        return self.emit("reshape", [x], shape=kept)

    def transpose(self, x: Value, order: Iterable[Size]) -> Value:
        axes = tuple(normalize_axis(axis, x.rank) for axis in order)
        if sorted(axes) != list(range(x.rank)):
            raise InvalidArgumentError(f"{list(axes)} is no permutation of {x.rank} axes")
        return self.emit("transpose", [x], order=axes)

    def move_axis(self, x: Value, source: int, destination: int) -> Value:
        order = list(range(x.rank))
        axis = order.pop(normalize_axis(source, x.rank))
        order.insert(normalize_axis(destination, x.rank), axis)
        return self.transpose(x, order)

    def slice(
        self,
        x: Value,
        starts: Sequence[Size],
        shape: Sequence[Size],
        steps: Sequence[int] | None = None,
    ) -> Value:
        """`shape` elements from `starts` on. Steps may be negative."""
        steps = (1,) * x.rank if steps is None else tuple(map(int, steps))
        starts, shape = as_shape(starts), as_shape(shape)
        if not len(starts) == len(shape) == len(steps) == x.rank or not all(
            map(_slice_fits, x.shape, starts, shape, steps)
        ):
            wanted = f"{list(shape)} elements from {list(starts)}"
            raise InvalidArgumentError(f"cannot take {wanted} out of shape {list(x.shape)}")
        return self.emit("slice", [x], starts=starts, shape=shape, steps=steps)

    def slice_axis(self, x: Value, axis: int, start: Size, count: Size, step: int = 1) -> Value:
        starts: list[Size] = [0] * x.rank
        shape, steps = list(x.shape), [1] * x.rank
        starts[axis], shape[axis], steps[axis] = start, count, step
        return self.slice(x, starts, shape, steps)

    def reverse(self, x: Value, axes: Iterable[int]) -> Value:
        flipped = {normalize_axis(axis, x.rank) for axis in axes}
        starts = tuple(n - 1 if axis in flipped else 0 for axis, n in enumerate(x.shape))
        steps = tuple(-1 if axis in flipped else 1 for axis in range(x.rank))
        return self.emit("slice", [x], starts=starts, shape=x.shape, steps=steps)

    def index(self, x: Value, key: Sequence[Any]) -> Value:
        """NumPy's basic indexing."""
        spare = x.rank - sum(item is not None and item is not ... for item in key)
        if spare < 0:
            raise InvalidArgumentError(f"too many indices for shape {list(x.shape)}")
        split = next((i for i, item in enumerate(key) if item is ...), len(key))
        bounds: list[tuple[Size, Size, int]] = []
        shape: list[Size] = []
        for item in (*key[:split], *[slice(None)] * spare, *key[split + 1 :]):
            if item is None:
                shape.append(1)
                continue
            size = x.shape[len(bounds)]
            if isinstance(item, slice):
                bounds.append(slice_bounds(item, size))
                shape.append(bounds[-1][1])
            elif -size <= item < size:
                bounds.append((item + size if item < 0 else item, 1, 1))
            else:
                raise InvalidArgumentError(f"index {item} is out of range for size {size}")
        starts, counts, steps = (as_shape(bound[i] for bound in bounds) for i in range(3))
        part = self.emit("slice", [x], starts=starts, shape=counts, steps=steps)
        return self.emit("reshape", [part], shape=tuple(shape))

    def windows(
        self,
        x: Value,
        window: Sequence[Size],
        strides: Sequence[int] | None = None,
        dilations: Sequence[int] | None = None,
    ) -> Value:
        """Sliding windows over the axes after the first: [n, *counts, *window, *rest]."""
        ones = (1,) * len(window)
        steps = {"strides": as_shape(strides or ones), "dilations": as_shape(dilations or ones)}
        if x.rank <= len(window) or any(min(s, default=1) < 1 for s in steps.values()):
            raise InvalidArgumentError(f"no windows of {list(window)} in shape {list(x.shape)}")
        return self.emit("windows", [x], window=as_shape(window), **steps)

    def pad(
        self,
        x: Value,
        low: Sequence[Size],
        high: Sequence[Size],
        fill: Operand = 0,
        interior: Sequence[int] | None = None,
    ) -> Value:
        """`interior` elements go between neighbours. No amount may be negative."""
        low, high, gaps = as_shape(low), as_shape(high), as_shape(interior or (0,) * x.rank)
        if not len(low) == len(high) == x.rank or any(n < 0 for n in (*low, *high, *gaps)):
            amounts = f"{list(low)} and {list(high)}"
            raise InvalidArgumentError(f"cannot pad shape {list(x.shape)} by {amounts}")
        filler = self.reshape(self.operand(fill, x.dtype), ())
        require_same_dtype(x, filler)
        padded = self.emit("pad", [x, filler], low=low, high=high, interior=gaps)
        # A computed amount is clamped at 0, which hides that it fills an axis to a fixed length.
        totals = map(primitives.padded_size, x.shape, low, high, gaps)
        shape = tuple(n if type(n) is int else m for n, m in zip(totals, padded.shape))
        if sizes.same_shape(shape, padded.shape):
            return padded
        return self.emit("slice", [padded], starts=(0,) * x.rank, shape=shape, steps=(1,) * x.rank)

    def concat(self, parts: Sequence[Value], axis: Size = 0) -> Value:
        axis, first = normalize_axis(axis, parts[0].rank), parts[0].shape
        require_same_dtype(*parts)
        for shape in (part.shape for part in parts):
            if len(shape) != len(first) or (
                shape[:axis] + shape[axis + 1 :] != first[:axis] + first[axis + 1 :]
            ):
                shapes = f"{list(first)} and {list(shape)}"
                raise InvalidArgumentError(f"cannot join shapes {shapes} along axis {axis}")
        return self._named_size(self.emit("concat", parts, axis=axis), axis)

    def _named_size(self, x: Value, axis: int) -> Value:
        """With one symbol for a long sum of run-time sizes, or each user would work it out."""
        size = x.shape[axis]
        if len(sizes.computed(size)) <= _MOST_UNNAMED or not self.computes_sizes:
            return x
        bounds = {"low": sizes.low(size), "high": min(sizes.high(size), SIZE_LIMIT - 1)}
        name = self.as_size(self.const(size, dtypes.INT64), **bounds, hint=sizes.hint(size))
        return self.emit("reshape", [x], shape=(*x.shape[:axis], name, *x.shape[axis + 1 :]))

    def stack(self, parts: Sequence[Value], axis: int = 0) -> Value:
        return self.concat([self.expand_dims(part, axis) for part in parts], axis)

    def _starts(self, x: Value, starts: Sequence[Operand], shape: Shape) -> list[Value]:
        if not len(starts) == len(shape) == x.rank or not all(
            0 <= part <= whole for part, whole in zip(shape, x.shape)
        ):
            raise InvalidArgumentError(f"shape {list(shape)} does not fit in {list(x.shape)}")
        scalars = (self.reshape(self.operand(start, dtypes.INT64), ()) for start in starts)
        return [self._builder.convert(scalar, dtypes.INT64) for scalar in scalars]

    def dynamic_slice(self, x: Value, starts: Sequence[Operand], shape: Sequence[Size]) -> Value:
        """The starts are scalars, clamped so that the slice fits."""
        shape = as_shape(shape)
        return self.emit("dynamic_slice", [x, *self._starts(x, starts, shape)], shape=shape)

    def dynamic_update_slice(self, x: Value, update: Value, starts: Sequence[Operand]) -> Value:
        require_same_dtype(x, update)
        return self.emit(
            "dynamic_update_slice", [x, update, *self._starts(x, starts, update.shape)]
        )

    def gather(self, x: Value, *indices: Value, in_range: bool = False) -> Value:
        """NumPy's `x[i, j, ...]` on the leading axes. The indices broadcast, and are clamped.

        `in_range` says that they were checked, or cannot be otherwise. That spares the question
        whether a run-time size is 0.
        """
        if len(indices) > x.rank:
            raise InvalidArgumentError(f"too many indices for shape {list(x.shape)}")
        at = self.broadcast(*indices)
        if has_empty_axis(x, at, in_range):  # there is no element to clamp to
            return self.zeros((*at[0].shape, *x.shape[len(at) :]), x.dtype)
        return self.emit("gather", [x, *at])

    def take(self, x: Value, indices: Value, axis: int, *, in_range: bool = False) -> Value:
        """NumPy's `take`, with clamped indices."""
        axis = normalize_axis(axis, x.rank)
        taken = self.gather(self.move_axis(x, axis, 0), indices, in_range=in_range)
        count, end = indices.rank, indices.rank + axis
        return self.transpose(taken, [*range(count, end), *range(count), *range(end, taken.rank)])

    def take_along_axis(
        self, x: Value, indices: Value, axis: int, *, in_range: bool = False
    ) -> Value:
        axis = normalize_axis(axis, x.rank)
        at = [indices if i == axis else self.positions(indices.shape, i) for i in range(x.rank)]
        return self.gather(x, *at, in_range=in_range)


def has_empty_axis(x: Value, indices: Sequence[Value], in_range: bool) -> bool:
    """Work on run-time sizes stays behind its checks, so checked indices imply their elements."""
    has_run_time_count = bool(sizes.computed_in(indices[0].shape))
    return any(
        n == 0
        for n in x.shape[: len(indices)]
        if not (in_range and isinstance(n, Sym) and (n.computed or has_run_time_count))
    )


def _joins_axes(size: Size, shape: Shape) -> bool:
    """Whether a run-time size is a product of leading sizes of a tensor, and so not negative."""
    products = itertools.accumulate(shape, operator.mul) if sizes.computed(size) else ()
    return any(sizes.same(size, product) for product in products)


def _slice_fits(size: Size, start: Size, count: Size, step: int) -> bool:
    if step == 0 or count < 0:
        return False
    if step == 1:
        return start >= 0 and start + count <= size
    return count == 0 or (0 <= start < size and 0 <= start + (count - 1) * step < size)


def require_same_dtype(*values: Value) -> None:
    if any(x.dtype != values[0].dtype for x in values):
        listed = ", ".join(dtypes.name(x.dtype) for x in values)
        raise InvalidArgumentError(f"operands must have one dtype, but have {listed}")
