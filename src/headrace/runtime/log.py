"""A record of what was compiled and what runs on the host, for `explain` and for users."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field

from headrace.graph.model import Node
from headrace.ir.core import Program

_KEPT = 256


@dataclass(frozen=True)
class Compilation:
    """One program that was built."""

    function: str
    """`main`, or the loop body, branch or callee that the program is part of."""
    nodes: int
    reason: str
    """`first call`, or the size or guard that the programs before it did not cover."""
    symbols: tuple[str, ...]
    """The sizes that it leaves open."""


@dataclass
class Log:
    """What became of the nodes of one call or signature."""

    compilations: deque[Compilation] = field(default_factory=lambda: deque(maxlen=_KEPT))
    compiled: dict[tuple[str, str], Node] = field(default_factory=dict)
    """By function and node name."""
    on_host: dict[tuple[str, str], tuple[Node, str]] = field(default_factory=dict)
    """By function and node name, with the reason."""
    programs: list[Program] = field(default_factory=list)
    """Filled only under `Settings.keep_programs`."""
