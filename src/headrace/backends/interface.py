"""What the runtime needs of a back end."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

from headrace.dtypes import Array
from headrace.errors import DeadlineExceededError
from headrace.ir.core import Program


class Cancellation:
    """A flag that loops poll, in Python and in generated code."""

    def __init__(self) -> None:
        self._flag = ctypes.c_int32(0)
        self.address = ctypes.addressof(self._flag)

    def cancel(self) -> None:
        self._flag.value = 1

    def check(self) -> None:
        if self._flag.value:
            raise DeadlineExceededError("the call ran past its timeout")


Launch = Callable[[Any, Sequence[Array], Cancellation], list[Array]]
"""Runs a program on prepared weights and its other parameters. The results are new arrays."""


class Executable(Protocol):
    def prepare(self, weights: Sequence[Array]) -> Any:
        """Do the work that depends on the weight parameters alone. The arrays never change."""

    def specialize(self, symbols: Mapping[str, int]) -> Launch:
        """Do the work that depends on the symbolic sizes alone."""


@runtime_checkable
class OnDevice(Protocol):
    """An executable with memory of its own, where variables stay from call to call.

    It is given what `upload` made of a variable's content. For a state parameter it is given the
    variable itself, with the methods `on_device` and `assign_on_device`.
    """

    def upload(self, array: Array) -> Any: ...


class Backend(Protocol):
    def compile(self, program: Program) -> Executable: ...
