"""A compiled function, or a part of one: what the disk cache keeps and `headrace compile` ships."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

from headrace.artifact.input_guards import InputDim, InputGuards
from headrace.graph.model import Node, PartialShape, Port
from headrace.ir.core import Role
from headrace.state.resources import Variable

MAX_AHEAD = 32
"""How many iterations of a loop, or calls of a block, a program announces ahead."""

HostKernel = Callable[[Sequence[Any]], list[Any]]


class Kind(Enum):
    ARRAY = "array"
    STRINGS = "strings"  # two arrays: the spans, and then the bytes
    SLOT = "slot"  # a call's own Python object. Its arguments are in the first slots
    FIXED = "fixed"  # known while compiling: a constant, a variable, a dead tensor


class Source(NamedTuple):
    """Where a value is that leaves a program, as its result or as a host kernel's input."""

    kind: Kind
    what: Any
    """A position among the arrays, the number of a slot, or the value itself."""


class Parameter(NamedTuple):
    source: int | Variable
    """An argument is given by its position."""
    role: Role
    is_strings: bool = False
    """Then the program has three for it: the spans, the number of bytes, and the bytes."""


class Output(NamedTuple):
    """Where a host kernel's output goes: into a slot, or back into the program."""

    kind: Kind
    slot: int = 0
    shape: PartialShape = None
    """The program gets the sizes that are None here, for all outputs, in one last vector."""


class HostCall(NamedTuple):
    node: Node
    function: str
    reason: str
    inputs: tuple[Source, ...]
    outputs: tuple[Output, ...]
    announces: int | None = None
    """Then it runs nothing. It only tells the likely inputs of the call with this number."""


class Part(NamedTuple):
    """The nodes of a function that are yet to run, and the tensors that they are given."""

    nodes: tuple[str, ...] | None
    """None for all."""
    arguments: tuple[Port, ...]


@dataclass(eq=False)
class Executable:
    """Code, with where its parameters come from and where its results go."""

    code: Any
    """The `Program`, until a back end has made something of it that can be stored."""
    guards: InputGuards
    parameters: list[Parameter]
    results: list[Source]
    host_calls: dict[int, HostCall]
    slots: int
    rest: Part | None
    """What needs to see this program's results before it can be compiled, as it takes them."""
    open: frozenset[InputDim]
    """The sizes that were known to vary."""
    is_generic: bool

    @property
    def has_strings(self) -> bool:
        """Whether any enter or leave the program."""
        edges: list[Source | Output] = [*self.results]
        for call in self.host_calls.values():
            edges += *call.inputs, *call.outputs
        return any(x.is_strings for x in self.parameters) or any(
            x.kind is Kind.STRINGS for x in edges
        )


@dataclass(eq=False)
class FunctionRecord:
    """All that running a function has produced. It can run again without the graph."""

    name: str
    arguments: tuple[Port, ...]
    results: tuple[Port, ...]
    varying: list[int]
    """The arguments that it does not return unchanged."""
    writes: bool
    open_sizes: frozenset[InputDim]
    """Those that the model declares open."""
    nodes: list[Node] = field(default_factory=list)
    """In order, for a function that is interpreted."""
    has_dead_tensors: bool = False
    executables: dict[Part, list[Executable]] = field(default_factory=dict)
