"""What the runtime needs of a back end."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol, runtime_checkable

from headrace.dtypes import Array
from headrace.errors import DeadlineExceededError
from headrace.ir.core import Program

NEVER = 2**63 - 1


class Numerics(NamedTuple):
    """How much rounding the user allows."""

    exact: bool = False
    precision: str = "float32"


PRECISIONS = "float32", "bfloat16", "int8"
DEFAULT_NUMERICS = Numerics()


def _now() -> int:
    return time.perf_counter_ns()  # the clock that generated code reads


class Deadline:
    """When a call has to stop. Python and generated code compare it with the clock now and then."""

    def __init__(self, seconds: float | None = None) -> None:
        self._end = ctypes.c_int64(NEVER)
        self.address = ctypes.addressof(self._end)
        if seconds:
            self.restart(min(seconds, 1e9))

    def restart(self, seconds: float) -> None:
        self._end.value = _now() + int(seconds * 1e9)

    def cancel(self) -> None:
        self._end.value = 0

    def check(self) -> None:
        if self._end.value != NEVER and _now() >= self._end.value:
            raise DeadlineExceededError("the call ran past its timeout")

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For work that is not the call's own, as compiling is."""
        start, end = _now(), self._end.value
        try:
            yield
        finally:
            if 0 < self._end.value < NEVER:
                self._end.value = end + _now() - start


Host = Callable[[int, list[Array]], list[Array]]
"""Runs the `HostFunction` of this number."""

Launch = Callable[[Any, Sequence[Array], Deadline, Host | None], list[Array]]
"""Runs a program on prepared weights and its other parameters. The results are new arrays."""


class Compiled(Protocol):
    def prepare(self, weights: Sequence[Array]) -> Any:
        """Do the work that depends on the weight parameters alone. The arrays never change."""

    def specialize(self, symbols: Mapping[str, int]) -> Launch | int:
        """Do the work that depends on the symbolic sizes alone, or say which guard they fail."""


@runtime_checkable
class OnDevice(Protocol):
    """Compiled code with memory of its own, where variables stay from call to call.

    It is given what `upload` made of a variable's content. For a state parameter it is given the
    variable itself, with the methods `on_device` and `assign_on_device`.
    """

    def upload(self, array: Array) -> Any: ...


class NotBytes(TypeError):
    """An element of a string tensor is of another type."""


class StringCodec(Protocol):
    """As the functions of `ir/spans.py`."""

    def encode(self, strings: Array) -> tuple[Array, Array]: ...

    def decode(self, spans: Array, data: Array) -> Array: ...


@runtime_checkable
class ConvertsStrings(Protocol):
    """Compiled code with a quicker codec, whose `encode` raises `NotBytes` for a wrong element."""

    def string_codec(self) -> StringCodec: ...


class Backend(Protocol):
    def compile(self, program: Program) -> Compiled: ...


@runtime_checkable
class Storable(Protocol):
    """Compiled code that the disk cache can keep."""

    binary: Any


@runtime_checkable
class Linker(Protocol):
    def link(self, binary: Any) -> Compiled:
        """The code that had this `Storable.binary`."""
