"""The small encodings of MLIR bytecode: numbers, lists and sections."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from headrace.errors import InvalidArgumentError

T = TypeVar("T")


def damaged(problem: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"the StableHLO module is damaged: {problem}")


def item(table: Sequence[T], index: int) -> T:
    if index >= len(table):
        raise damaged(f"it refers to entry {index} of a table of {len(table)}")
    return table[index]


class Cursor:
    """Reads a part of the file. Positions count from the file's start, as alignment does."""

    def __init__(self, data: bytes, position: int, end: int) -> None:
        self._data, self._position, self._end = data, position, end

    @property
    def left(self) -> int:
        return self._end - self._position

    def _skip(self, count: int) -> int:
        if count > self._end - self._position:
            raise damaged("it is cut short")
        self._position += count
        return self._position - count

    def part(self, length: int) -> Cursor:
        return Cursor(self._data, self._skip(length), self._position)

    def view(self, length: int) -> memoryview:
        return memoryview(self._data)[self._skip(length) : self._position]

    def byte(self) -> int:
        return self._data[self._skip(1)]

    def number(self) -> int:
        """The first byte has as many trailing zeros as there are further bytes."""
        first = self.byte()
        if first & 1:
            return first >> 1
        if not first:
            return int.from_bytes(self.view(8), "little")
        length = (first & -first).bit_length()
        return (first | int.from_bytes(self.view(length - 1), "little") << 8) >> length

    def signed(self) -> int:
        number = self.number()
        return (number >> 1) ^ -(number & 1)

    def flagged(self) -> tuple[int, bool]:
        number = self.number()
        return number >> 1, bool(number & 1)

    def repeat(self, count: int, read: Callable[[], T]) -> list[T]:
        if count > self.left:
            raise damaged("a list is longer than its section")
        return [read() for _ in range(count)]

    def counted(self, read: Callable[[], T]) -> list[T]:
        return self.repeat(self.number(), read)

    def text(self) -> str:
        """Up to a zero byte."""
        end = self._data.find(0, self._position, self._end)
        if end < 0:
            raise damaged("it is cut short")
        return str(self.view(end + 1 - self._position)[:-1], "utf-8", "replace")

    def section(self) -> tuple[int, Cursor]:
        kind, length = self.byte(), self.number()
        if kind & 0x80:
            alignment = self.number() or 1
            self._skip(-self._position % alignment)
        return kind & 0x7F, self.part(length)
