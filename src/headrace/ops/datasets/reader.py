"""A dataset, and one pass over it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from headrace.dtypes import Array
from headrace.errors import CancelledError, DeadlineExceededError, Error, InvalidArgumentError
from headrace.ops.datasets import chunks
from headrace.ops.datasets.chunks import Chunk
from headrace.ops.host_arrays import scalar

INFINITE, UNKNOWN = -1, -2
"""Cardinalities."""

MANY = 256
"""How many elements to ask for at once, where all of them will be needed."""

_MOST_BYTES = 1 << 25

INTERRUPTIONS = (CancelledError, DeadlineExceededError)
"""Errors that belong to no element."""


class Reader(ABC):
    """An error takes the place of one element: those before it come first, and more may follow."""

    is_in_memory = False
    """Whether reading ahead costs next to nothing, and has no effect."""

    def __init__(self) -> None:
        self._held: deque[Chunk | Error] = deque()
        self._wanted = 1
        self._has_ended = False

    @abstractmethod
    def produce(self, wanted: int) -> Chunk | None:
        """The next elements, about `wanted` if that is convenient, or None at the end."""

    def expect(self, wanted: int) -> Reader:
        """Say that it pays to produce this many at a time, however few are read."""
        self._wanted = max(self._wanted, wanted)
        return self

    def read(self, limit: int) -> Chunk | None:
        """At least one element and at most `limit`, or None at the end."""
        if self._held:
            if isinstance(chunk := self._held.popleft(), Error):
                raise chunk
        else:
            self._wanted = max(self._wanted, limit)
            if self._has_ended or (produced := self.produce(self._wanted)) is None:
                self._has_ended = True
                return None
            chunk = produced
        return self.keep_only(limit, chunk)

    def keep_only(self, count: int, chunk: Chunk) -> Chunk:
        """Put back all but the first elements of what was just read."""
        if chunks.length(chunk) <= count:
            return chunk
        self._held.appendleft(chunks.rows(chunk, slice(count, None)))
        return chunks.rows(chunk, slice(count))

    def fill(self, limit: int) -> Chunk | None:
        """Like `read`, but it gathers elements of one shape until it has enough, or many bytes."""
        if (first := self.read(limit)) is None or (count := chunks.length(first)) == limit:
            return first
        missing = max(0, min(limit, _MOST_BYTES * count // chunks.size_in_bytes(first)) - count)
        parts, shapes = [first], chunks.row_shapes(first)
        try:
            while missing and (part := self.read(missing)):
                if chunks.row_shapes(part) != shapes:
                    self._held.appendleft(part)
                    break
                parts.append(part)
                missing -= chunks.length(part)
        except INTERRUPTIONS:
            self._held.extendleft(reversed(parts))
            raise
        except Error as error:
            self._held.appendleft(error)
        return chunks.joined(parts)

    def next_element(self) -> list[Any] | None:
        chunk = self.read(1)
        return chunk and chunks.element(chunk)

    def elements(self, ahead: int = MANY) -> Iterator[list[Any]]:
        while chunk := self.read(ahead):
            yield from (chunks.element(chunk, row) for row in range(chunks.length(chunk)))


class Listed(Reader):
    """Chunks from an iterator. An error ends it."""

    def __init__(self, source: Iterator[Chunk]) -> None:
        super().__init__()
        self._source = source

    def produce(self, wanted: int) -> Chunk | None:
        return next(self._source, None)


class Converted(Reader):
    """One element at a time, through a function of its components."""

    def __init__(self, source: Reader, convert: Callable[[list[Any]], list[Any]]) -> None:
        super().__init__()
        self._source, self._convert = source, convert

    def produce(self, wanted: int) -> Chunk | None:
        element = self._source.next_element()
        return element and chunks.of_element(self._convert(element))


@dataclass(frozen=True, eq=False)
class Dataset:
    open: Callable[[], Reader]
    cardinality: int = UNKNOWN


def dataset_of(value: Any) -> Dataset:
    if not isinstance(value, Dataset):
        raise InvalidArgumentError("it needs a dataset, but got another kind of value")
    return value


def positive(value: Array, name: str) -> int:
    if (number := int(scalar(value, name))) < 1:
        raise InvalidArgumentError(f"{name} must be greater than zero, but is {number}")
    return number
