"""Where elements come from: tensors and ranges."""

from __future__ import annotations

from typing import Any

import numpy as np

from headrace.dtypes import Array, DType
from headrace.errors import InvalidArgumentError
from headrace.ops.datasets import chunks
from headrace.ops.datasets.chunks import Chunk
from headrace.ops.datasets.reader import (
    INFINITE,
    Dataset,
    Listed,
    Reader,
)
from headrace.ops.flow.variants import shape_of
from headrace.ops.host_arrays import scalar
from headrace.ops.registry import host_kernel
from headrace.ops.sparse.packing import rows_of_sparse


def of_chunk(chunk: Chunk) -> Dataset:
    count = chunks.length(chunk)
    return Dataset(lambda: _Stored(iter([chunk] if count else [])), count)


@host_kernel("TensorDataset", harmless=True)
def tensors(components: list[Any]) -> Dataset:
    return of_chunk(chunks.of_element(chunks.kept(components)))


@host_kernel("TensorSliceDataset", harmless=True)
def slices(components: list[Any]) -> Dataset:
    shapes = [shape_of(x) for x in components]
    if not all(shapes) or len({shape[0] for shape in shapes}) > 1:
        listed = ", ".join(str(list(shape)) for shape in shapes)
        raise InvalidArgumentError(f"the components must have as many rows, but are {listed}")
    return of_chunk(chunks.kept(components))


@host_kernel("ListDataset", harmless=True)
def listed(components: list[Any], *, output_types: list[DType]) -> Dataset:
    held, width = chunks.kept(components), len(output_types)
    rows = [chunks.of_element(held[i : i + width]) for i in range(0, len(held), width)]
    return Dataset(lambda: Listed(iter(rows)), len(rows))


@host_kernel("SparseTensorSliceDataset", harmless=True)
def sparse_slices(indices: Array, values: Array, shape: Array) -> Dataset:
    indices, values, shape = chunks.kept([indices, values, shape])
    rows = [*map(chunks.of_element, rows_of_sparse(indices, values, shape, 1))]
    return Dataset(lambda: Listed(iter(rows)), len(rows))


class _Stored(Listed):
    is_in_memory = True


class _Range(Reader):
    is_in_memory = True

    def __init__(self, numbers: range, dtype: DType) -> None:
        super().__init__()
        self._rest, self._dtype = numbers, dtype

    def produce(self, wanted: int) -> Chunk | None:
        now, self._rest = self._rest[:wanted], self._rest[wanted:]
        if not now:
            return None
        numbers = np.arange(len(now), dtype=np.int64) * now.step + now.start
        return [numbers.astype(self._dtype, copy=False)]


@host_kernel("RangeDataset", harmless=True)
def range_(start: Array, stop: Array, step: Array, *, output_types: list[DType]) -> Dataset:
    if not scalar(step, "step"):
        raise InvalidArgumentError("the step must not be zero")
    numbers = range(scalar(start, "start"), scalar(stop, "stop"), step.item())
    # This is how `Dataset.counter` says "for ever".
    is_endless = numbers.stop in (np.iinfo(np.int64).max, np.iinfo(np.int64).min) and bool(numbers)
    count = max(0, -((numbers.start - numbers.stop) // numbers.step))
    return Dataset(lambda: _Range(numbers, output_types[0]), INFINITE if is_endless else count)
