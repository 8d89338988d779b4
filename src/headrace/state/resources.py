"""Variables, and the values other than tensors that pass between nodes."""

from __future__ import annotations

import functools
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from threading import RLock
from typing import Any, Self

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array, DType
from headrace.errors import FailedPreconditionError, InvalidArgumentError
from headrace.forking import in_each_child, new_lock
from headrace.graph.model import PartialShape
from headrace.ir.core import Value
from headrace.mapping import mapped_file

_BYTES_COPIED_A_SECOND = 2e9
_NAP_SECONDS = 5e-5


def fresh_seed() -> Array:
    """The first state of a random op that has no seed: its counter's halves and its key."""
    return np.frombuffer(bytes(8) + os.urandom(16), np.uint64)


class Store:
    """What all of a model's variables share."""

    def __init__(self) -> None:
        self.lock = new_lock()
        self.epoch = 0
        """Counts writes, so that one comparison shows that no variable has changed."""


class Variable:
    """Copy-on-write: an array that `read` gave never changes, and is the same until a write."""

    def __init__(self, name: str, dtype: DType, store: Store) -> None:
        self.name, self.dtype, self._store = name, dtype, store
        self.is_written_often = False
        self.is_anonymous = False
        """Whether it is made anew in each call, so that no program can be tied to it."""
        self.content: Any = None
        """Only `read` gives the elements: after a write on a device, this has just the type."""
        self.initial: Callable[[], Any] | None = None
        """Makes the first content of a node's private variable."""
        self._is_shared = True
        self._readers: set[object] = set()
        self._on_device: Any = None
        self._is_behind_device = False

    @property
    def lock(self) -> RLock:
        return self._store.lock

    @property
    def is_seed(self) -> bool:
        """Whether its first value comes from the operating system's randomness."""
        return self.initial is fresh_seed

    def start_as(self, initial: Callable[[], Any]) -> None:
        self.initial = initial
        if self.content is None:
            self.start_with(np.array(initial()))
            if self.is_seed:
                in_each_child(self.start_again)

    def start_with(self, content: Array) -> None:
        """Without the store's lock, which compiling must not wait for. No program has it yet."""
        content.flags.writeable = False
        if self.content is None:
            self.content = content

    def start_again(self) -> None:
        if self.initial:
            self.assign(self.initial())

    def read(self) -> Any:
        with self._store.lock:
            if self.content is None:
                raise FailedPreconditionError(f"variable {self.name!r} is not initialised")
            if self._is_behind_device:
                self.content, self._is_behind_device = np.asarray(self._on_device), False
            if not self._is_shared:
                self.content.flags.writeable = False
                self._is_shared = True
            return self.content

    def assign(self, content: Any) -> None:
        if isinstance(content, np.ndarray):
            if content.dtype != self.dtype:
                have, got = dtypes.name(self.dtype), dtypes.name(content.dtype)
                raise InvalidArgumentError(f"variable {self.name!r} holds {have}, not {got}")
            if mapped_file(content) is None:
                content = np.array(content, order="C")
                content.flags.writeable = False
        self.restore(content)

    def restore(self, content: Any) -> None:
        """Go back to what `read` once gave, or to None for "not initialised"."""
        with self._store.lock:
            self.content, self._is_shared, self._readers = content, True, set()
            self._on_device, self._is_behind_device = None, False
            self._store.epoch += 1

    def borrow(self) -> tuple[Array, Callable[[], None]]:
        """The content, and a function that ends the loan. The caller holds the store's lock.

        Unlike `read`, it does not make the next write take a copy.
        """
        content = self.read() if self._is_shared else self.content
        self._readers.add(reader := object())
        return content, functools.partial(self._readers.discard, reader)

    def buffer(self) -> Array:
        """The content, to be changed in place by a caller that holds the store's lock."""
        if self._readers and not self._is_shared:  # waiting for them may be quicker than copying
            end = time.monotonic() + self.content.nbytes / _BYTES_COPIED_A_SECOND
            while self._readers and time.monotonic() < end:
                time.sleep(_NAP_SECONDS)
        if self._is_shared or self._readers:
            self.content, self._is_shared = np.array(self.read(), order="C"), False
            self._readers = set()
            self._on_device = None
        self.is_written_often = True
        self._store.epoch += 1
        content: Array = self.content
        return content

    def on_device(self, upload: Callable[[Array], Any]) -> Any:
        """The content in a device's memory, which is the same object until a write."""
        with self._store.lock:
            if self._on_device is None:
                self._on_device = upload(self.read())
            return self._on_device

    def assign_on_device(self, array: Any) -> None:
        """Take a device's immutable array. It is copied to the host only if it is read there."""
        with self._store.lock:
            self.restore(np.broadcast_to(np.zeros((), self.dtype), array.shape))
            self._on_device, self._is_behind_device, self.is_written_often = array, True, True


@dataclass(frozen=True)
class Reference:
    """A TF1 reference tensor. It is read when a node takes it as an ordinary tensor."""

    variable: Variable
    shape: PartialShape = None
    """As declared, which the first assignment has to match."""


class KnownResource:
    """A resource other than a variable that is known while lowering, such as a table.

    A program is tied to those that it was lowered with, or to equal ones.
    """

    is_mutable = False
    """Whether the host may change memory of it that programs read."""

    @property
    def is_anonymous(self) -> bool:
        return False


def dereferenced(value: Any) -> Any:
    return value.variable.read() if isinstance(value, Reference) else value


class CompositeValue(ABC):
    """A value made of IR values, such as a list in a buffer. It exists only while lowering.

    Loops and branches carry it as its parts. If it would have to leave the program, the node that
    made it runs on the host instead.
    """

    origin: str
    """`OpBuilder.top_node` at the time of its making."""

    @abstractmethod
    def form(self) -> Hashable:
        """All that there is to it, but for the values and the sizes of its parts."""

    @abstractmethod
    def parts(self) -> list[Value]: ...

    @abstractmethod
    def with_parts(self, parts: Sequence[Value]) -> Self: ...

    @abstractmethod
    def widened_to(self, other: CompositeValue) -> Self:
        """This value in a form that can also hold `other`.

        A loop's body shows so what shape the elements of an empty list have. Only the types of
        `other`'s parts may be used, not their values. Raises NotCompilable if there is none.
        """
