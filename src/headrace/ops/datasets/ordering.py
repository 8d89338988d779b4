"""Stages that choose, repeat and combine elements without looking into them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from headrace.dtypes import Array, DType
from headrace.errors import (
    MODEL_ERRORS,
    Error,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    PermissionDeniedError,
    UnimplementedError,
)
from headrace.formats.checkpoints.checkpoint import Checkpoint, open_checkpoint
from headrace.ops.context import Context
from headrace.ops.datasets import chunks
from headrace.ops.datasets.chunks import Chunk
from headrace.ops.datasets.reader import (
    INFINITE,
    INTERRUPTIONS,
    MANY,
    UNKNOWN,
    Dataset,
    Listed,
    Reader,
    dataset_of,
    positive,
)
from headrace.ops.host_arrays import scalar
from headrace.ops.registry import host_kernel


@host_kernel("PrefetchDataset", "OptionsDataset", "ModelDataset", "FinalizeDataset")
@host_kernel("OptimizeDataset", "OptimizeDatasetV2", "PrivateThreadPoolDataset")
@host_kernel("MaxIntraOpParallelismDataset")
def unchanged(source: Any, *_: Any) -> Dataset:
    """These only tune TensorFlow's runtime. A pipeline's runner prefetches by itself."""
    return dataset_of(source)


class _Every(Reader):
    """The elements whose positions are `start`, `start + step` and so on, below `stop`."""

    def __init__(
        self, context: Context, source: Reader, start: int, stop: float, step: int
    ) -> None:
        super().__init__()
        self._host, self._source = context.host, source
        self._to_skip, self._left, self._step = start, stop, step

    def produce(self, wanted: int) -> Chunk | None:
        span = max(wanted, min(self._to_skip + 1 + (wanted - 1) * self._step, MANY))
        while self._left and (chunk := self._source.read(int(min(span, self._left)))):
            count, first = chunks.length(chunk), self._to_skip
            self._left -= count
            if first < count:
                self._to_skip = (first - count) % self._step
                return chunks.rows(chunk, slice(first, None, self._step))
            self._to_skip -= count
            self._host.check_deadline()
        return None


def _every(context: Context, source: Any, start: int, stop: float, step: int = 1) -> Dataset:
    inner = dataset_of(source)
    count = inner.cardinality
    if count >= 0 or (count == INFINITE and stop < math.inf) or not stop:
        count = len(range(start, int(min(stop, count) if count >= 0 else stop), step))
    return Dataset(lambda: _Every(context, inner.open(), start, stop, step), count)


@host_kernel("TakeDataset")
def take(context: Context, source: Any, count: Array) -> Dataset:
    return _every(context, source, 0, math.inf if scalar(count, "count") < 0 else count.item())


@host_kernel("SkipDataset")
def skip(context: Context, source: Any, count: Array) -> Dataset:
    return _every(context, source, max(scalar(count, "count"), 0), 0 if count < 0 else math.inf)


@host_kernel("ShardDataset")
def shard(context: Context, source: Any, shards: Array, index: Array) -> Dataset:
    if not 0 <= scalar(index, "index") < positive(shards, "the number of shards"):
        raise InvalidArgumentError(f"the index must be in [0, {shards}), but is {index}")
    return _every(context, source, index.item(), math.inf, shards.item())


class _Chained(Reader):
    def __init__(self, context: Context, datasets: Iterator[Dataset], stops_if_empty: bool) -> None:
        super().__init__()
        self._host, self._datasets, self._stops_if_empty = context.host, datasets, stops_if_empty
        self._current: Reader | None = None

    def produce(self, wanted: int) -> Chunk | None:
        if self._current and (chunk := self._current.read(wanted)):
            return chunk
        for dataset in self._datasets:
            self._host.check_deadline()
            self._current = dataset.open()
            if (chunk := self._current.read(wanted)) or self._stops_if_empty:
                return chunk
        return None


@host_kernel("RepeatDataset")
def repeat(context: Context, source: Any, count: Array) -> Dataset:
    inner, times = dataset_of(source), scalar(count, "count")
    known = inner.cardinality
    if times < 0:
        endless = INFINITE if known else 0
        return Dataset(lambda: _Chained(context, itertools.repeat(inner), True), endless)
    total = known * times if known >= 0 or not times else known

    def passes() -> Iterator[Dataset]:
        yield from itertools.repeat(inner, times)
        if times:
            inner.open()  # TensorFlow starts one too many, which uses up seeds of a shuffle

    return Dataset(lambda: _Chained(context, passes(), False), total)


@host_kernel("ConcatenateDataset")
def concatenate(context: Context, first: Any, second: Any) -> Dataset:
    both = [dataset_of(first), dataset_of(second)]
    counts = [dataset.cardinality for dataset in both]
    total = INFINITE if INFINITE in counts else UNKNOWN if UNKNOWN in counts else sum(counts)
    return Dataset(lambda: _Chained(context, iter(both), False), total)


class _Zipped(Reader):
    def __init__(self, sources: list[Reader]) -> None:
        super().__init__()
        self._sources = sources

    def produce(self, wanted: int) -> Chunk | None:
        parts: list[tuple[Reader, Chunk]] = []
        failure = None
        for source in self._sources:
            try:
                if (chunk := source.fill(wanted)) is None:
                    break
            except Error as error:  # the others still give up an element, to stay in step
                failure, wanted = failure or error, 1
            else:
                parts.append((source, chunk))
                wanted = chunks.length(chunk)
        columns = [x for source, chunk in parts for x in source.keep_only(wanted, chunk)]
        if failure:
            raise failure
        return columns if len(parts) == len(self._sources) else None


@host_kernel("ZipDataset")
def zip_(sources: list[Any]) -> Dataset:
    datasets = list(map(dataset_of, sources))
    counts = [dataset.cardinality for dataset in datasets if dataset.cardinality != INFINITE]
    return Dataset(lambda: _Zipped([x.open() for x in datasets]), min(counts, default=INFINITE))


class _Recorded(Reader):
    def __init__(self, source: Reader, on_end: Callable[[list[Chunk]], None]) -> None:
        super().__init__()
        self._source, self._on_end = source, on_end
        self._seen: list[Chunk] = []

    def produce(self, wanted: int) -> Chunk | None:
        if chunk := self._source.fill(wanted):
            self._seen.append(chunks.kept(chunk))
        else:
            self._on_end(self._seen)
        return chunk


@host_kernel("CacheDataset", "CacheDatasetV2")
def cache(
    context: Context, source: Any, filename: Array, *_: Any, output_types: list[DType]
) -> Dataset:
    """It reads a file that TensorFlow has filled, but itself fills only memory, in a whole pass."""
    inner, name = dataset_of(source), scalar(filename, "filename")
    passes: list[list[Chunk]] = []

    def open_() -> Reader:
        if name and (file := _cache_file(context, name)):
            return Listed(_cached_elements(file, len(output_types)))
        return Listed(iter(passes[0])) if passes else _Recorded(inner.open(), passes.append)

    return Dataset(open_, inner.cardinality)


def _cache_file(context: Context, name: bytes) -> Checkpoint | None:
    try:
        return open_checkpoint(context.readable(name, is_checkpoint=True))
    except (NotFoundError, PermissionDeniedError, UnimplementedError):
        return None  # the elements can be computed


def _cached_elements(file: Checkpoint, width: int) -> Iterator[Chunk]:
    """The keys sort by element, and then by component."""
    keys = sorted(file.keys())
    for start in range(0, len(keys), width):
        yield chunks.of_element([np.array(file.read(key)) for key in keys[start : start + width]])


class _Forgiving(Reader):
    def __init__(self, source: Reader) -> None:
        super().__init__()
        self._source = source

    def produce(self, wanted: int) -> Chunk | None:
        while True:
            try:
                return self._source.read(wanted)
            except (*INTERRUPTIONS, PermissionDeniedError, UnimplementedError):
                raise  # these come from headrace, and would silently empty the dataset
            except MODEL_ERRORS:
                continue


@host_kernel("IgnoreErrorsDataset", "ExperimentalIgnoreErrorsDataset")
def ignore_errors(source: Any) -> Dataset:
    inner = dataset_of(source)
    return Dataset(lambda: _Forgiving(inner.open()))


class _Counted(Reader):
    def __init__(self, source: Reader, expected: int) -> None:
        super().__init__()
        self._source, self._expected, self._count = source, expected, 0

    def produce(self, wanted: int) -> Chunk | None:
        left = self._expected - self._count
        chunk = self._source.read(min(wanted, left) if left > 0 else wanted)
        if bool(chunk) != (left > 0 or self._expected == INFINITE):
            self._has_ended = True
            found = "more" if chunk else self._count
            raise FailedPreconditionError(f"{self._expected} elements are expected, not {found}")
        self._count += chunks.length(chunk) if chunk else 0
        return chunk


@host_kernel("AssertCardinalityDataset")
def assert_cardinality(source: Any, cardinality: Array) -> Dataset:
    inner, expected = dataset_of(source), scalar(cardinality, "cardinality")
    return Dataset(lambda: _Counted(inner.open(), expected), expected)
