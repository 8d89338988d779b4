"""Stages that call a function on each element."""

from __future__ import annotations

import os
from typing import Any

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array
from headrace.errors import Error, InvalidArgumentError
from headrace.graph.model import FunctionRef
from headrace.ops.context import Context
from headrace.ops.datasets import chunks
from headrace.ops.datasets.applying import Applied, UserFunction
from headrace.ops.datasets.batching import batch
from headrace.ops.datasets.chunks import Chunk
from headrace.ops.datasets.reader import (
    UNKNOWN,
    Dataset,
    Reader,
    dataset_of,
    positive,
)
from headrace.ops.host_arrays import scalar
from headrace.ops.registry import host_kernel


@host_kernel("MapDataset", "ParallelMapDataset", "ParallelMapDatasetV2")
def map_(
    context: Context,
    source: Any,
    captured: list[Any],
    *_: Array,
    f: FunctionRef,
    preserve_cardinality: bool,
) -> Dataset:
    inner, function = dataset_of(source), UserFunction(context, f, captured)
    count = inner.cardinality if preserve_cardinality else UNKNOWN
    return Dataset(lambda: Applied(inner.open(), function), count)


@host_kernel("MapAndBatchDataset", "ExperimentalMapAndBatchDataset")
def map_and_batch(
    context: Context,
    source: Any,
    captured: list[Any],
    size: Array,
    _: Array,
    drop_remainder: Array,
    *,
    f: FunctionRef,
    preserve_cardinality: bool,
) -> Dataset:
    mapped = map_(context, source, captured, f=f, preserve_cardinality=preserve_cardinality)
    return batch(mapped, size, drop_remainder)


class _Filtered(Reader):
    def __init__(self, source: Reader, predicate: UserFunction, stops: bool) -> None:
        super().__init__()
        self._judged, self._stops = Applied(source, predicate, keeps_input=True), stops
        self._has_stopped = False

    def produce(self, wanted: int) -> Chunk | None:
        while not self._has_stopped and (judged := self._judged.read(wanted)):
            mask, *chunk = judged
            if getattr(mask, "dtype", None) != dtypes.BOOL or mask.ndim != 1:
                raise InvalidArgumentError("the predicate must return a boolean scalar")
            if mask.all():
                return chunk
            if self._stops:
                mask, self._has_stopped = np.logical_and.accumulate(mask), True
            if mask.any():
                return chunks.rows(chunk, mask)
        return None


@host_kernel("FilterDataset", "ParallelFilterDataset", "TakeWhileDataset")
def filter_(
    context: Context, source: Any, captured: list[Any], *_: Array, predicate: FunctionRef
) -> Dataset:
    inner, function = dataset_of(source), UserFunction(context, predicate, captured)
    return Dataset(lambda: _Filtered(inner.open(), function, context.node.op == "TakeWhileDataset"))


class _Scanned(Reader):
    def __init__(self, source: Reader, function: UserFunction, state: list[Any]) -> None:
        super().__init__()
        self._source, self._function, self._state = source, function, state

    def produce(self, wanted: int) -> Chunk | None:
        if (element := self._source.expect(wanted).next_element()) is None:
            return None
        results, width = self._function([*self._state, *element]), len(self._state)
        if len(results) <= width:
            raise InvalidArgumentError("the function must give the new state and an element")
        self._state = chunks.kept(results[:width])
        return chunks.of_element(results[width:])


@host_kernel("ScanDataset")
def scan(
    context: Context,
    source: Any,
    state: list[Any],
    captured: list[Any],
    *,
    f: FunctionRef,
    preserve_cardinality: bool,
) -> Dataset:
    inner, function, first = (
        dataset_of(source),
        UserFunction(context, f, captured),
        chunks.kept(state),
    )
    count = inner.cardinality if preserve_cardinality else UNKNOWN
    return Dataset(lambda: _Scanned(inner.open(), function, first), count)


class _Interleaved(Reader):
    """Takes `block` elements from each of `cycle` open datasets in turn."""

    def __init__(self, source: Reader, function: UserFunction, cycle: int, block: int) -> None:
        super().__init__()
        self._source, self._function, self._cycle, self._block = source, function, cycle, block
        self._open: dict[int, Reader] = {}
        self._turn, self._taken = 0, 0
        self._is_drained = False

    def _pass_turn(self) -> None:
        self._turn, self._taken = (self._turn + 1) % self._cycle, 0
        if self._is_drained and self._open and self._turn not in self._open:
            self._turn = min(self._open, key=lambda turn: (turn - self._turn) % self._cycle)

    def _count(self, taken: int) -> None:
        self._taken += taken
        if self._taken >= self._block:
            self._pass_turn()

    def produce(self, wanted: int) -> Chunk | None:
        while self._open or not self._is_drained:
            if reader := self._open.get(self._turn):
                limit = wanted if self._cycle == 1 else min(wanted, self._block - self._taken)
                try:
                    chunk = reader.expect(wanted).read(limit)
                except Error:
                    self._count(1)
                    raise
                if chunk:
                    self._count(chunks.length(chunk))
                    return chunk
                del self._open[self._turn]
            elif element := self._source.next_element():
                self._open[self._turn] = dataset_of(self._function(element)[0]).open()
                continue
            else:
                self._is_drained = True
            self._pass_turn()
        return None


@host_kernel("FlatMapDataset")
def flat_map(context: Context, source: Any, captured: list[Any], *, f: FunctionRef) -> Dataset:
    return interleave(context, source, captured, np.array(1), np.array(1), f=f)


@host_kernel("InterleaveDataset", "ParallelInterleaveDataset", "LegacyParallelInterleaveDatasetV2")
@host_kernel(*(f"ParallelInterleaveDatasetV{version}" for version in (2, 3, 4)))
def interleave(
    context: Context,
    source: Any,
    captured: list[Any],
    cycle_length: Array,
    block_length: Array,
    *_: Array,
    f: FunctionRef,
) -> Dataset:
    inner, function = dataset_of(source), UserFunction(context, f, captured)
    is_automatic = scalar(cycle_length, "cycle_length") == -1
    cycle = os.cpu_count() or 1 if is_automatic else positive(cycle_length, "cycle_length")
    block = positive(block_length, "block_length")
    return Dataset(lambda: _Interleaved(inner.open(), function, cycle, block))
