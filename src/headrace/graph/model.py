"""Nodes, graphs and functions, free of protobuf."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

if TYPE_CHECKING:
    from headrace.graph.custom import CustomOp
    from headrace.graph.opdef import OpDef

PartialShape: TypeAlias = tuple[int | None, ...] | None
"""None for an unknown rank, or for an unknown size."""

ARGUMENT = "_Arg"
"""The op of the nodes that stand for a function's arguments. It has no inputs and no attrs."""

ANONYMOUS_NAME = "cd2c89b7-88b7-44c8-ad83-06c2a9158347"
"""TensorFlow's `shared_name` for a resource that is shared with nobody."""

PLACEHOLDERS = frozenset({"Placeholder", "PlaceholderV2"})
"""The ops that have no value unless they are fed."""


class Port(NamedTuple):
    """One output of a node, by flat position."""

    node: str
    output: int = 0

    def __str__(self) -> str:
        return f"{self.node}:{self.output}"


def parse_port(text: str) -> Port:
    """Read `node:output`, or `node` for its first output."""
    name, colon, output = text.rpartition(":")
    return Port(name, int(output)) if colon and output.isdecimal() else Port(text)


@dataclass(frozen=True, eq=False)
class FunctionRef:
    """The value of a `func` attr: a library function, with values for its attr placeholders."""

    name: str
    attrs: Mapping[str, Any] = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class Node:
    """Nodes are shared between graphs, so a pass replaces one and never changes it.

    `attrs` has the op's defaults filled in. By attr type, a value is: `str` (bytes that are not
    UTF-8 are surrogate escapes), `int`, `float`, `bool`, a NumPy dtype, a `PartialShape`, a
    read-only array, a `FunctionRef`, or a list of one of these.
    """

    name: str
    op: str
    inputs: tuple[Port, ...] = ()
    controls: tuple[str, ...] = ()
    attrs: Mapping[str, Any] = field(default_factory=dict)


@dataclass(eq=False)
class Function:
    """A body with no attr placeholders left: a library function, or what one call of a graph needs.

    `nodes` is in no particular order. It holds one `ARGUMENT` node for each of `arguments`.
    """

    name: str
    nodes: dict[str, Node]
    arguments: tuple[str, ...]
    results: tuple[Port, ...]
    control_results: tuple[str, ...] = ()


class Library(Protocol):
    """The functions that a graph's nodes may call."""

    registered_ops: Mapping[str, CustomOp]
    """What `register_op` had added when the graph was read."""
    gradients: Mapping[str, str]
    """By their names: TF1's functions that were given another as their gradient, and that one."""

    def __contains__(self, name: str, /) -> bool: ...

    def instantiate(self, function: FunctionRef) -> Function:
        """The same object for equal names and attrs. Raises NotFoundError for an unknown name."""

    def define(self, function: Function) -> FunctionRef:
        """Add a function that a pass made, under an unused name close to its own."""

    def find_op(self, op: str) -> OpDef | None: ...


@dataclass(eq=False)
class Graph:
    """A GraphDef: its nodes by name, and the functions that they may call."""

    nodes: dict[str, Node]
    library: Library
    producer: int
    """The GraphDef version of the writer, which decides deprecation."""
