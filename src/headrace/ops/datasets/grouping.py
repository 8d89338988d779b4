"""Stages that gather elements by a key."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from headrace import dtypes
from headrace.errors import InvalidArgumentError
from headrace.graph.model import FunctionRef
from headrace.ops.context import Context
from headrace.ops.datasets import chunks
from headrace.ops.datasets.applying import Applied, UserFunction
from headrace.ops.datasets.chunks import Chunk
from headrace.ops.datasets.reader import Dataset, Listed, Reader, dataset_of, positive
from headrace.ops.registry import host_kernel


class _Keyed:
    def __init__(self, source: Reader, key: UserFunction) -> None:
        self._source, self._ready = (
            Applied(source, key, keeps_input=True),
            deque[tuple[int, Chunk]](),
        )

    def next(self, wanted: int) -> tuple[int, Chunk] | None:
        """One element, with its key."""
        if not self._ready and (chunk := self._source.read(wanted)):
            keys, *columns = chunk
            if getattr(keys, "dtype", None) != dtypes.INT64 or keys.ndim != 1:
                raise InvalidArgumentError("key_func must return an int64 scalar")
            # Each row is a copy, or one that waits long would keep its whole chunk alive.
            self._ready += ((key, chunks.rows(columns, [i])) for i, key in enumerate(keys.tolist()))
        return self._ready.popleft() if self._ready else None


class _Windows(Reader):
    def __init__(self, source: _Keyed, reduce: UserFunction, size: UserFunction) -> None:
        super().__init__()
        self._source, self._reduce, self._size = source, reduce, size
        self._groups: dict[int, list[Chunk]] = {}
        self._sizes: dict[int, int] = {}
        self._last_keys: list[int] | None = None
        self._current: Reader = Listed(iter(()))

    def produce(self, wanted: int) -> Chunk | None:
        while not (chunk := self._current.read(wanted)):
            if (key := self._next_full(max(wanted, 64))) is None:
                return None
            rows = self._groups.pop(key)
            window = Dataset(lambda rows=rows: Listed(iter(rows)), len(rows))  # type: ignore[misc]
            self._current = dataset_of(self._reduce([np.array(key), window])[0]).open()
        return chunk

    def _next_full(self, wanted: int) -> int | None:
        """At the end, all are, in the order of their keys."""
        while self._last_keys is None and (found := self._source.next(wanted)):
            key, row = found
            if key not in self._sizes:
                self._sizes[key] = positive(self._size([np.array(key)])[0], "the window size")
            self._groups.setdefault(key, []).append(row)
            if len(self._groups[key]) == self._sizes[key]:
                return key
        if self._last_keys is None:
            self._last_keys = sorted(self._groups, reverse=True)
        return self._last_keys.pop() if self._last_keys else None


@host_kernel("GroupByWindowDataset")
def group_by_window(
    context: Context,
    source: Any,
    *captured: list[Any],
    key_func: FunctionRef,
    reduce_func: FunctionRef,
    window_size_func: FunctionRef,
) -> Dataset:
    inner, functions = dataset_of(source), (key_func, reduce_func, window_size_func)
    key, reduce, size = (UserFunction(context, *each) for each in zip(functions, captured))
    return Dataset(lambda: _Windows(_Keyed(inner.open(), key), reduce, size))


class _Reduced(Reader):
    def __init__(self, source: _Keyed, *functions: UserFunction) -> None:
        super().__init__()
        self._source, (self._start, self._reduce, self._finish) = source, functions
        self._states: dict[int, list[Any]] = {}
        self._keys: Iterator[int] | None = None

    def produce(self, wanted: int) -> Chunk | None:
        while self._keys is None and (found := self._source.next(max(wanted, 64))):
            key, row = found
            state = self._states.get(key) or self._start([np.array(key)])
            self._states[key] = self._reduce([*state, *chunks.element(row)])
        self._keys = self._keys or iter(sorted(self._states))
        if (following := next(self._keys, None)) is None:
            return None
        return chunks.of_element(self._finish(self._states.pop(following)))


@host_kernel("GroupByReducerDataset", "ExperimentalGroupByReducerDataset")
def group_by_reducer(
    context: Context,
    source: Any,
    *captured: list[Any],
    key_func: FunctionRef,
    init_func: FunctionRef,
    reduce_func: FunctionRef,
    finalize_func: FunctionRef,
) -> Dataset:
    inner, functions = dataset_of(source), (key_func, init_func, reduce_func, finalize_func)
    key, *others = (UserFunction(context, *each) for each in zip(functions, captured))
    return Dataset(lambda: _Reduced(_Keyed(inner.open(), key), *others))


class _Unique(Reader):
    def __init__(self, source: Reader) -> None:
        super().__init__()
        self._source, self._seen = source, set[Hashable]()

    def produce(self, wanted: int) -> Chunk | None:
        while chunk := self._source.read(wanted):
            if len(chunk) != 1 or not isinstance(column := chunk[0], np.ndarray):
                raise InvalidArgumentError("each element must be a single tensor")
            keys = column.tolist() if column.ndim == 1 else [(x.shape, *x.flat) for x in column]
            fresh = []
            for row, key in enumerate(keys):
                if key not in self._seen:
                    self._seen.add(key)
                    fresh.append(row)
            if fresh:
                return [column[fresh]]
        return None


@host_kernel("UniqueDataset")
def unique(source: Any) -> Dataset:
    inner = dataset_of(source)
    return Dataset(lambda: _Unique(inner.open()))
