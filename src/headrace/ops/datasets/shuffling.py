"""Shuffles and random numbers, as TensorFlow gives them for the same seeds."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array
from headrace.errors import Error
from headrace.forking import in_each_child, new_lock
from headrace.ops.builder import OpBuilder
from headrace.ops.context import Context
from headrace.ops.datasets import chunks
from headrace.ops.datasets.chunks import Chunk
from headrace.ops.datasets.ordering import repeat
from headrace.ops.datasets.reader import (
    INFINITE,
    INTERRUPTIONS,
    MANY,
    UNKNOWN,
    Dataset,
    Reader,
    dataset_of,
    positive,
)
from headrace.ops.host_arrays import elements, scalar
from headrace.ops.random.philox import Stream, initial_state
from headrace.ops.registry import host_kernel

_FIRST_BLOCKS, _MOST_BLOCKS = 1 << 8, 1 << 12


def _words(context: Context, seed: int, seed2: int) -> Iterator[int]:
    """The generator's 32-bit words, one at a time."""
    state = initial_state(seed, seed2)

    def batches() -> Iterator[list[int]]:
        done, count = 0, _FIRST_BLOCKS
        while True:
            b = OpBuilder(context)
            low, high, key = (b.const(word, dtypes.UINT64) for word in state)
            words = Stream(b, key, low, high).skip(done).blocks(count)
            blocks = np.stack([b.unwrap(word) for word in words], axis=1)
            yield from map(elements, np.split(blocks, count // _FIRST_BLOCKS))
            done, count = done + count, min(8 * count, _MOST_BLOCKS)

    return itertools.chain.from_iterable(batches())


class _Draws:
    """A generator's words. One that stems from no seed starts anew in a forked child."""

    def __init__(self, context: Context, seeds: tuple[int, int], is_seeded: bool) -> None:
        self._context, self.words = context, _words(context, *seeds)
        if not is_seeded:
            in_each_child(self._reseed)

    def _reseed(self) -> None:
        self.words = _words(self._context, 0, 0)


class _Passes:
    """Gives each pass over a dataset its draws."""

    def __init__(self, context: Context, seed: Array, seed2: Array, differ: bool) -> None:
        given = scalar(seed, "seed"), scalar(seed2, "seed2")
        _, second, first = initial_state(*given).view(np.int64).tolist()
        self._context, self._seeds, self._differ = context, (first, second), differ
        # What is fixed once outlasts a fork, or workers would split the elements differently.
        self._is_fixed = any(given) or not differ
        self._epochs, self.lock = _Draws(context, self._seeds, self._is_fixed), new_lock()

    def next(self) -> _Draws:
        with self.lock:
            words = self._epochs.words if self._differ else iter(self._seeds)
            return _Draws(self._context, (next(words), next(words)), self._is_fixed)


class _Pool:
    """Elements in numbered slots: rows of large columns, until two elements differ in shape."""

    def __init__(self) -> None:
        self._columns: Chunk = []
        self._singles: dict[int, Chunk] | None = None
        self._free: list[int] = []
        self._capacity = 0

    @property
    def is_uniform(self) -> bool:
        return self._singles is None

    def add(self, chunk: Chunk) -> list[int]:
        count = chunks.length(chunk)
        if self._columns and chunks.row_shapes(chunk) != chunks.row_shapes(self._columns):
            used = set(range(self._capacity)).difference(self._free)
            self._singles = {slot: chunks.rows(self._columns, [slot]) for slot in used}
            self._columns = []
        if count > len(self._free):
            self._grow(max(count, self._capacity // 2), chunk)
        slots = self._free[-count:]
        del self._free[-count:]
        if self._singles is None:
            index = np.array(slots)
            for column, new in zip(self._columns, chunk):
                chunks.array_of(column)[index] = chunks.array_of(new)
        else:
            self._singles.update((slot, chunks.rows(chunk, [i])) for i, slot in enumerate(slots))
        return slots

    def _grow(self, extra: int, like: Chunk) -> None:
        if self._singles is None:
            more = chunks.rows(like, np.zeros(extra, np.intp))
            self._columns = chunks.joined([self._columns, more]) if self._columns else more
        self._free += range(self._capacity, self._capacity + extra)
        self._capacity += extra

    def remove(self, slots: list[int]) -> Chunk:
        """Only one at a time, unless the pool is uniform."""
        self._free += slots
        if self._singles is None:
            return chunks.rows(self._columns, np.array(slots))
        return self._singles.pop(slots[0])


class _Shuffled(Reader):
    def __init__(self, source: Reader, size: int, draws: _Draws) -> None:
        super().__init__()
        self._source, self._size, self._draws = source, size, draws
        self._pool = _Pool()
        self._queue: list[int] = []
        """Slots. Each draw is from the first `size` of those after `head`."""
        self._head = 0
        self._is_drained = False
        self._failure: Error | None = None

    def _top_up(self, wanted: int) -> None:
        while not (self._is_drained or self._failure):
            missing = self._size + wanted - 1 - (len(self._queue) - self._head)
            if missing <= 0:
                return
            try:
                chunk = self._source.fill(min(missing, max(wanted, MANY)))
            except INTERRUPTIONS:
                raise
            except Error as error:
                self._failure = error
            else:
                self._is_drained = chunk is None
                self._queue += self._pool.add(chunk) if chunk else ()

    def produce(self, wanted: int) -> Chunk | None:
        self._top_up(wanted)
        queue, head, size = self._queue, self._head, self._size
        end = len(queue)
        available = end - head if self._is_drained else end - head - size + 1
        if available <= 0:
            failure, self._failure = self._failure, None
            if failure:
                raise failure
            return None
        count = min(available, wanted if self._pool.is_uniform else 1)
        for at, word in zip(range(head, head + count), self._draws.words):
            other = at + word % (size if end - at > size else end - at)
            queue[at], queue[other] = queue[other], queue[at]
        drawn, self._head = queue[head : head + count], head + count
        if 2 * self._head > end:
            self._queue, self._head = queue[self._head :], 0
        return self._pool.remove(drawn)


@host_kernel("DummySeedGenerator", "DummyMemoryCache", harmless=True)
def no_resource() -> object:
    """Asks the dataset that takes it to keep state of its own, as ours always do."""
    return object()


@host_kernel("ShuffleDataset", "ShuffleDatasetV3")
def shuffle(
    context: Context,
    source: Any,
    buffer_size: Array,
    seed: Array,
    seed2: Array,
    *_: Any,
    reshuffle_each_iteration: bool,
) -> Dataset:
    inner, takes_all = dataset_of(source), scalar(buffer_size, "buffer_size") == UNKNOWN
    size = sys.maxsize if takes_all else positive(buffer_size, "buffer_size")
    passes = _Passes(context, seed, seed2, reshuffle_each_iteration)

    def open_() -> Reader:
        with passes.lock:
            draws = passes.next()
            return _Shuffled(inner.open(), size, draws)

    return Dataset(open_, inner.cardinality)


class _Random(Reader):
    def __init__(self, draws: _Draws) -> None:
        super().__init__()
        self._draws = draws

    def produce(self, wanted: int) -> Chunk | None:
        return [np.fromiter(self._draws.words, np.int64, wanted)]


@host_kernel("RandomDataset", "RandomDatasetV2")
def random(
    context: Context, seed: Array, seed2: Array, *_: Any, rerandomize_each_iteration: bool = False
) -> Dataset:
    passes = _Passes(context, seed, seed2, rerandomize_each_iteration or not (seed or seed2))
    return Dataset(lambda: _Random(passes.next()), INFINITE)


@host_kernel("ShuffleAndRepeatDataset", "ShuffleAndRepeatDatasetV2")
def shuffle_and_repeat(
    context: Context,
    source: Any,
    buffer_size: Array,
    seed: Array,
    seed2: Array,
    count: Array,
    *_: Any,
    reshuffle_each_iteration: bool,
) -> Dataset:
    again = reshuffle_each_iteration
    shuffled = shuffle(context, source, buffer_size, seed, seed2, reshuffle_each_iteration=again)
    return repeat(context, shuffled, count)
