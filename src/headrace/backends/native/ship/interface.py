"""What a C library is made from, and the numbers that its header and its code agree on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from headrace.dtypes import Array, DType
from headrace.ir.core import Program
from headrace.ir.guards import Guard

MESSAGE_BYTES = 512


class Status(IntEnum):
    """TensorFlow's numbers."""

    OK = 0
    CANCELLED = 1
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    ALREADY_EXISTS = 6
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    OUT_OF_RANGE = 11
    UNIMPLEMENTED = 12
    INTERNAL = 13
    DATA_LOSS = 15


class Tensor(NamedTuple):
    """In C, a pointer to its elements and then an int64 for each axis."""

    name: str
    dtype: DType
    shape: tuple[int | None, ...]


@dataclass(frozen=True)
class Input:
    position: int


@dataclass(frozen=True)
class Result:
    position: int


@dataclass(frozen=True, eq=False)
class State:
    """A variable that some program writes. Each handle has its own copy."""

    name: str
    initial: Array
    is_seed: bool = False
    """Each handle draws it from the operating system instead."""


class Origin(NamedTuple):
    """Where a symbol gets its value: from an axis of an input, or from an element."""

    input: int
    position: int
    is_element: bool


@dataclass
class Case:
    """A program, for the sizes that pass its guards."""

    program: Program
    weights: Sequence[Array]
    arguments: Sequence[Input | State]
    """For the parameters that are not weights."""
    origins: Mapping[str, Origin]
    guards: Sequence[Guard]
    outputs: Sequence[Result | Input | State | Array]
    """A state gives its value at the end of the run."""


@dataclass
class Method:
    """One signature. Its C names start with `prefix`."""

    name: str
    prefix: str
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    cases: Sequence[Case]


def states_of(methods: Sequence[Method]) -> list[State]:
    cases = (case for method in methods for case in method.cases)
    used = (x for case in cases for x in (*case.arguments, *case.outputs))
    return list(dict.fromkeys(x for x in used if isinstance(x, State)))
