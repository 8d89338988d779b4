"""Where elements come from: tensors, ranges and files."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from headrace.dtypes import Array, DType
from headrace.errors import InvalidArgumentError
from headrace.formats.filesystem.snapshot import Readable
from headrace.formats.filesystem.streams import read_lines
from headrace.formats.records.tfrecord import read_records
from headrace.ops.context import Context
from headrace.ops.datasets import chunks
from headrace.ops.datasets.chunks import Chunk
from headrace.ops.datasets.reader import (
    INFINITE,
    Dataset,
    Listed,
    Reader,
)
from headrace.ops.flow.variants import shape_of
from headrace.ops.host_arrays import elements, scalar, vector
from headrace.ops.registry import host_kernel


def of_chunk(chunk: Chunk) -> Dataset:
    count = chunks.length(chunk)
    return Dataset(lambda: Listed(iter([chunk] if count else [])), count)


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


class _Range(Reader):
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


class _Files(Reader):
    """After an error it goes on with the next file."""

    def __init__(self, context: Context, files: Iterator[Iterator[list[bytes]]]) -> None:
        super().__init__()
        self._context, self._files = context, files
        self._file: Iterator[list[bytes]] | None = iter(())

    def produce(self, wanted: int) -> Chunk | None:
        while self._file is not None:
            self._context.host.check_deadline()
            if strings := next(self._file, None):
                return [vector(strings)]
            self._file = next(self._files, None)
        return None


def _of_files(
    context: Context, filenames: Array, read: Callable[[int, Readable], Iterator[list[bytes]]]
) -> Dataset:
    if filenames.ndim > 1:
        raise InvalidArgumentError("the file names must be a scalar or a vector")

    def strings(position: int, name: bytes) -> Iterator[list[bytes]]:
        yield from read(position, context.readable(name))

    names = elements(filenames)
    return Dataset(lambda: _Files(context, itertools.starmap(strings, enumerate(names))))


def _compression(compression: Array) -> str:
    return bytes(scalar(compression, "compression_type")).decode(errors="replace")


@host_kernel("TFRecordDataset", "TFRecordDatasetV2", harmless=True)
def tfrecords(
    context: Context, filenames: Array, compression: Array, _: Array, offsets: Array | None = None
) -> Dataset:
    starts, kind = (
        [0] * filenames.size if offsets is None else elements(offsets),
        _compression(compression),
    )
    if len(starts) != filenames.size or min(starts, default=0) < 0:
        raise InvalidArgumentError("each file needs one byte offset, which is not negative")
    return _of_files(context, filenames, lambda i, path: read_records(path, kind, starts[i]))


@host_kernel("TextLineDataset", harmless=True)
def text_lines(context: Context, filenames: Array, compression: Array, _: Array) -> Dataset:
    kind = _compression(compression)
    return _of_files(context, filenames, lambda _, path: read_lines(path, kind))
