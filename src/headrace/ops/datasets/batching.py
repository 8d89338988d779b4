"""Stages that gather elements into one, and take one apart."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from headrace.dtypes import VARIANT, Array, DType
from headrace.errors import DataLossError, InvalidArgumentError
from headrace.graph.model import PartialShape
from headrace.ops.datasets import chunks
from headrace.ops.datasets.chunks import Chunk
from headrace.ops.datasets.reader import (
    Dataset,
    Listed,
    Reader,
    dataset_of,
    positive,
)
from headrace.ops.datasets.recycling import LARGE_BYTES, Recycler
from headrace.ops.flow.variants import stacked, tensor_of
from headrace.ops.host_arrays import elements, scalar
from headrace.ops.registry import host_kernel
from headrace.ops.sparse.packing import serialize

Stacker = Callable[[list[Chunk]], Chunk]

_MOST_BYTES_AHEAD = 1 << 30  # a batch size may be far beyond the number of elements


class _Batches(Reader):
    def __init__(self, source: Reader, size: int, drops_remainder: bool, stack: Stacker) -> None:
        super().__init__()
        self._source, self._size, self._drops, self._stack = source, size, drops_remainder, stack

    def produce(self, wanted: int) -> Chunk | None:
        parts, missing = list[Chunk](), self._size
        while missing and (part := self._source.read(missing)):
            missing -= chunks.length(part)
            parts = self._gather(parts, part)
        if not parts or (missing and self._drops):
            return None
        return chunks.rows(self._stack(parts), None)

    def _gather(self, parts: list[Chunk], part: Chunk) -> list[Chunk]:
        parts.append(part)
        return parts


class _PlainBatches(_Batches):
    """A large batch is filled as its parts come, so that their memory serves the next ones."""

    def __init__(self, source: Reader, size: int, drops: bool, memory: dict[int, Recycler]) -> None:
        super().__init__(source, size, drops, _stacked)
        self._memory, self._whole = memory, list[Array]()

    def _gather(self, parts: list[Chunk], part: Chunk) -> list[Chunk]:
        if not parts:
            self._whole = self._room_for(part)
        shapes = chunks.row_shapes
        if not self._whole or len(parts) > 1 or shapes(part) != shapes(self._whole):
            return super()._gather(parts, part)
        start = chunks.length(parts[0]) if parts else 0
        end = start + chunks.length(part)
        for column, rows in zip(self._whole, part):
            column[start:end] = rows
        return [chunks.rows(self._whole, slice(end))]

    def _room_for(self, part: Chunk) -> list[Array]:
        count = chunks.length(part)
        if count == self._size or not all(type(x) is np.ndarray for x in part):
            return []
        sizes = [0 if x.dtype.hasobject else x.nbytes // count * self._size for x in part]
        if not LARGE_BYTES <= max(sizes) <= _MOST_BYTES_AHEAD:
            return []
        return [
            (self._memory[i].empty if size >= LARGE_BYTES else np.empty)(
                (self._size, *x.shape[1:]), x.dtype
            )
            for i, (x, size) in enumerate(zip(part, sizes))
        ]


def _batches(
    source: Any, size: Array, drop_remainder: Array | None, stack: Stacker | None
) -> Dataset:
    inner, count = dataset_of(source), positive(size, "the batch size")
    drops = drop_remainder is not None and bool(scalar(drop_remainder, "drop_remainder"))
    known = inner.cardinality
    cardinality = known if known < 0 else (known + (0 if drops else count - 1)) // count
    if stack is None:
        memory = defaultdict[int, Recycler](Recycler)
        return Dataset(lambda: _PlainBatches(inner.open(), count, drops, memory), cardinality)
    return Dataset(lambda: _Batches(inner.open(), count, drops, stack), cardinality)


def _stacked(parts: list[Chunk]) -> Chunk:
    try:
        return chunks.joined(parts)
    except ValueError:
        first = chunks.row_shapes(parts[0])
        other = next(shapes for shapes in map(chunks.row_shapes, parts) if shapes != first)
        problem = f"cannot batch elements of different shapes, {first} and {other}"
        raise InvalidArgumentError(f"{problem}; padded_batch can") from None


@host_kernel("BatchDataset", "BatchDatasetV2")
def batch(source: Any, size: Array, drop_remainder: Array | None = None) -> Dataset:
    return _batches(source, size, drop_remainder, None)


@host_kernel("ParallelBatchDataset")
def parallel_batch(source: Any, size: Array, _: Array, drop_remainder: Array) -> Dataset:
    return batch(source, size, drop_remainder)


def _padded(parts: Sequence[Array], wanted: list[int], filler: Array) -> Array:
    if any(part.ndim != len(wanted) + 1 for part in parts):
        raise InvalidArgumentError(
            f"an element does not have the rank of the padded shape {wanted}"
        )
    largest = [max(sizes) for sizes in zip(*(part.shape[1:] for part in parts))]
    shape = [most if size < 0 else size for size, most in zip(wanted, largest)]
    if any(most > size for size, most in zip(shape, largest)):
        raise DataLossError(f"cannot pad elements of up to {largest} to the shape {wanted}")
    result, row = np.full((sum(map(len, parts)), *shape), filler, filler.dtype), 0
    for part in parts:
        result[slice(row, row + len(part)), *map(slice, part.shape[1:])] = part
        row += len(part)
    return result


@host_kernel("PaddedBatchDataset", "PaddedBatchDatasetV2")
def padded_batch(
    source: Any,
    size: Array,
    shapes: list[Array],
    fillers: list[Array],
    drop_remainder: Array | None = None,
) -> Dataset:
    if len(shapes) != len(fillers) or any(filler.ndim for filler in fillers):
        raise InvalidArgumentError("each component needs a padded shape and a scalar to pad with")
    settings = list(zip(map(elements, shapes), chunks.kept(fillers)))

    def stack(parts: list[Chunk]) -> Chunk:
        if len(parts[0]) != len(settings):
            raise InvalidArgumentError(f"the elements do not have {len(settings)} components")
        return [_padded(column, *setting) for column, setting in zip(zip(*parts), settings)]

    return _batches(source, size, drop_remainder, stack)


@host_kernel("DenseToSparseBatchDataset")
def sparse_batch(source: Any, size: Array, row_shape: Array) -> Dataset:
    limits = elements(row_shape)
    if row_shape.ndim != 1 or min(limits, default=0) < -1:
        raise InvalidArgumentError("row_shape must be a vector of sizes, or of -1 for any")

    def stack(parts: list[Chunk]) -> Chunk:
        arrays = [part[0] for part in parts]
        if any(type(x) is not np.ndarray or x.ndim != len(limits) + 1 for x in arrays):
            raise InvalidArgumentError(f"an element does not have the rank of {limits}")
        largest = np.max([x.shape for x in arrays], 0)[1:].tolist()
        if any(0 <= limit < most for limit, most in zip(limits, largest)):
            raise DataLossError(f"elements of up to {largest} do not fit the row shape {limits}")
        indices, rows = [], 0
        for x in arrays:
            indices.append(np.indices(x.shape).reshape(x.ndim, -1).T)
            indices[-1][:, 0] += rows
            rows += len(x)
        shape = [rows, *(most if limit < 0 else limit for limit, most in zip(limits, largest))]
        values = np.concatenate([x.ravel() for x in arrays])
        return [serialize(np.concatenate(indices), values, np.array(shape), out_type=VARIANT)]

    return _batches(source, size, None, stack)


class _Rebatched(Reader):
    def __init__(self, source: Reader, sizes: Sequence[int], drops: bool, empty: Chunk) -> None:
        super().__init__()
        self._rows, self._sizes = _Unbatched(source), itertools.cycle(sizes)
        self._drops, self._empty, self._is_drained = drops, empty, False

    def produce(self, wanted: int) -> Chunk | None:
        if self._is_drained:
            return None
        parts, missing = [], next(self._sizes)
        while missing and (part := self._rows.read(missing)):
            parts.append(part)
            missing -= chunks.length(part)
        self._is_drained = missing > 0
        if missing and (self._drops or not parts):
            return None
        return chunks.rows(_stacked(parts) if parts else self._empty, None)


@host_kernel("RebatchDatasetV2")
def rebatch(
    source: Any,
    batch_sizes: Array,
    drop_remainder: Array,
    *,
    output_types: list[DType],
    output_shapes: list[PartialShape],
) -> Dataset:
    """The sizes take turns."""
    inner, sizes = dataset_of(source), elements(batch_sizes)
    if batch_sizes.ndim > 1 or min(sizes, default=-1) < 0 or not any(sizes):
        raise InvalidArgumentError("the batch sizes must be a scalar or a vector, and not all zero")
    shapes = (tuple(n or 0 for n in (shape or ())[1:]) for shape in output_shapes)
    empty = [stacked([], shape, dtype) for shape, dtype in zip(shapes, output_types)]
    drops = bool(scalar(drop_remainder, "drop_remainder"))
    return Dataset(lambda: _Rebatched(inner.open(), sizes, drops, empty))


class _Unbatched(Reader):
    def __init__(self, source: Reader) -> None:
        super().__init__()
        self._source = source

    def produce(self, wanted: int) -> Chunk | None:
        while batches := self._source.read(1):
            shapes = chunks.row_shapes(batches)
            if not all(shapes) or len({shape[0] for shape in shapes}) > 1:
                raise InvalidArgumentError(f"the components must have as many rows, not {shapes}")
            if shapes[0][0]:
                return chunks.element(batches)
        return None


@host_kernel("UnbatchDataset", "ExperimentalUnbatchDataset")
def unbatch(source: Any) -> Dataset:
    inner = dataset_of(source)
    return Dataset(lambda: _Unbatched(inner.open()))


def _column_dataset(rows: Sequence[Any]) -> Dataset:
    return Dataset(lambda: Listed([row] for row in rows), len(rows))


class _Windows(Reader):
    def __init__(self, source: Reader, size: int, shift: int, stride: int, drops: bool) -> None:
        super().__init__()
        self._source, self._shift, self._stride, self._drops = source, shift, stride, drops
        self._span = (size - 1) * stride + 1
        self._rows: list[Chunk] = []
        self._to_skip = 0

    def produce(self, wanted: int) -> Chunk | None:
        while len(self._rows) < self._span and (row := self._source.expect(self._span).read(1)):
            if self._to_skip:
                self._to_skip -= 1
            else:
                self._rows.append(chunks.kept(row))
        if len(self._rows) < (self._span if self._drops else 1):
            return None
        columns = zip(*self._rows[:: self._stride])
        self._to_skip = max(0, self._shift - len(self._rows))
        self._rows = self._rows[self._shift :]
        return [tensor_of([_column_dataset(column)], (1,)) for column in columns]


@host_kernel("WindowDataset")
def window(source: Any, size: Array, shift: Array, stride: Array, drop_remainder: Array) -> Dataset:
    inner, drops = dataset_of(source), bool(scalar(drop_remainder, "drop_remainder"))
    count, step, gap = positive(size, "size"), positive(shift, "shift"), positive(stride, "stride")
    known = inner.cardinality
    if known >= 0:
        known = len(range(0, known - (count - 1) * gap * drops, step))
    return Dataset(lambda: _Windows(inner.open(), count, step, gap, drops), known)
