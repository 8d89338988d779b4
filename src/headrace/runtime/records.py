"""What running a function has taught us, as plain data. It can be run again without the graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from headrace.graph.model import Node, Port
from headrace.ir.core import Program, Role
from headrace.lower.expectations import Expectations, Place
from headrace.ops.resources import Variable

if TYPE_CHECKING:
    from headrace.backends.native.backend import Binary


class StageKey(NamedTuple):
    nodes: tuple[str, ...]
    refused: tuple[str, ...]


@dataclass(eq=False)
class VariantRecord:
    """The fields that it shares with `lower.region.Region` mean the same."""

    code: Binary | Program
    """The IR, for as long as it is interpreted."""
    sources: list[tuple[Port | Variable, Role]]
    expects: Expectations
    computed: list[Port]
    known: dict[Port, Any]
    forwarded: dict[Port, Port]
    following: StageKey | None
    open: frozenset[Place]
    """The sizes that were known to vary."""


@dataclass(eq=False)
class StageRecord:
    host_nodes: list[Node]
    constant: set[str]
    """The host nodes that need to run only once."""
    reasons: dict[str, str]
    """Why they are on the host."""
    releases: list[list[Port]]
    """For each host node, the values that nothing needs after it."""
    later: list[str]
    """The nodes that are left for the program, and for the stages after it."""
    ports: list[Port]
    """What those read."""
    section: int
    following: StageKey | None = None
    """Where no program decides that."""
    variants: list[VariantRecord] = field(default_factory=list)
    """The newest first."""


@dataclass(eq=False)
class PlanRecord:
    name: str
    arguments: list[Port]
    results: Sequence[Port]
    varying: list[int]
    """The arguments that it does not return unchanged."""
    writes: bool
    has_dead_tensors: bool
    open_sizes: frozenset[Place]
    first: StageKey | None = None
    stages: dict[StageKey, StageRecord] = field(default_factory=dict)

    def reachable_stages(self) -> dict[StageKey, StageRecord]:
        found, pending = {}, [self.first]
        while pending:
            if (key := pending.pop()) and key not in found:
                found[key] = stage = self.stages[key]
                pending += [stage.following, *(variant.following for variant in stage.variants)]
        return found
