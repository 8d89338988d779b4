"""A StableHLO module as it has been read, whichever version it was written in."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from headrace import dtypes
from headrace.dtypes import DType


class TensorType(NamedTuple):
    dtype: DType
    shape: tuple[int | None, ...] | None
    """None stands for a dynamic size, or an unknown rank."""

    def __str__(self) -> str:
        sizes = ["..."] if self.shape is None else ["?" if n is None else n for n in self.shape]
        return f"{dtypes.name(self.dtype)}[{', '.join(map(str, sizes))}]"


class Unsupported(NamedTuple):
    """A type or an attribute that matters only if the module gets to use it."""

    what: str


TOKEN, TUPLE, FOREIGN = "token", "tuple", "foreign"
"""The other types. A foreign one is from another dialect, as around Shardy's sharding marks."""

Type: TypeAlias = TensorType | Unsupported | str


@dataclass(eq=False, slots=True)
class Name:
    """An SSA value."""

    type: Type


@dataclass(eq=False, slots=True)
class Operation:
    name: str
    """Without its dialect and version if it is StableHLO's, such as "add"."""
    operands: list[Name]
    results: list[Name]
    attributes: dict[str, Any]
    regions: list[Region]


@dataclass(eq=False, slots=True)
class Region:
    """One block. It may use the values around it."""

    arguments: list[Name]
    operations: list[Operation]
    results: list[Name]


Module: TypeAlias = dict[str, Region]
"""The functions, by name."""
