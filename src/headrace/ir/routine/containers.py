"""A routine's arrays, as its Python form has them. Every index is checked, and none is negative."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Generic, TypeVar, cast, overload

import numpy as np

from headrace.dtypes import Array, DType
from headrace.ir.failure import EXCERPT_WORDS, TEXT_SLOT, filled, text_word
from headrace.ir.routine.faults import Fault
from headrace.ir.routine.scalars import CONVERSIONS, scalar_type

T = TypeVar("T")

_LONGEST = ContextVar("longest", default=math.inf)


class TooLong(Exception):
    pass


@contextmanager
def vectors_up_to(length: float) -> Iterator[None]:
    """A vector that would grow longer raises `TooLong`."""
    token = _LONGEST.set(length)
    try:
        yield
    finally:
        _LONGEST.reset(token)


class Span(Generic[T]):
    """Elements that cannot be changed: an operand, a slice of one, or a constant table."""

    def __init__(self, array: Array) -> None:
        self.dtype: DType = array.dtype
        self._array = np.require(array, requirements=["C", "A"]).reshape(-1)
        # A memoryview gives Python's scalars, and an array NumPy's.
        is_plain = scalar_type(array.dtype) in (bool, int, float)
        self._items: Any = self._array.data if is_plain else self._array

    def __len__(self) -> int:
        return len(self._items)

    def __str__(self) -> str:
        """Bytes, as a message shows them."""
        words = [text_word(cast(Span[int], self), i, EXCERPT_WORDS) for i in range(EXCERPT_WORDS)]
        return filled(TEXT_SLOT * EXCERPT_WORDS, words)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Span) and list(self._items) == list(other._items)

    def __iter__(self) -> Iterator[T]:
        yield from self._items

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> Span[T]: ...
    def __getitem__(self, index: int | slice) -> Any:
        length = len(self._items)
        if isinstance(index, slice):
            start, stop = index.start or 0, length if index.stop is None else index.stop
            if not 0 <= start <= stop <= length:
                raise Fault.SLICE.error(start, stop, length)
            return Span(self._array[start:stop])
        if not 0 <= index < length:
            raise Fault.INDEX.error(index, length)
        return self._items[index]

    def to_array(self) -> Array:
        return np.array(self._items, self.dtype)


class MutableSpan(Span[T]):
    """An operand that is changed in place. A program cannot pass one: only the host can."""

    def __setitem__(self, index: int, value: T) -> None:
        if not 0 <= index < len(self._items):
            raise Fault.INDEX.error(index, len(self._items))
        self._items[index] = self._stored(value)

    @functools.cached_property
    def _stored(self) -> Callable[[Any], Any]:
        return _storing(self.dtype)


class Vector(MutableSpan[T]):
    """Elements that start empty and can grow: an output, or scratch. It has no slices."""

    def __init__(self, dtype: DType) -> None:
        self.dtype, self._items, self._longest = dtype, [], _LONGEST.get()

    def _allow(self, length: int) -> None:
        if length > self._longest:
            raise TooLong

    def append(self, value: T) -> None:
        self._allow(len(self._items) + 1)
        self._items.append(self._stored(value))

    def extend(self, elements: Span[T]) -> None:
        self._allow(len(self._items) + len(elements))
        self._items.extend(elements._items)

    def pop(self) -> T:
        last = self[len(self._items) - 1]
        del self._items[-1]
        return last

    def resize(self, length: int, fill: T | int = 0) -> None:
        """New elements are `fill`."""
        if length < 0:
            raise Fault.LENGTH.error(length)
        self._allow(length)
        del self._items[length:]
        self._items += [self._stored(fill)] * (length - len(self._items))

    def clear(self) -> None:
        self._items.clear()


def _storing(dtype: DType) -> Callable[[Any], Any]:
    kind = scalar_type(dtype)
    if kind is None:
        raise TypeError(f"a routine cannot hold {dtype}")
    if kind is not int:
        return CONVERSIONS[kind]
    lowest, count = int(np.iinfo(dtype).min), 1 << 8 * dtype.itemsize
    return lambda x: (x - lowest) % count + lowest
