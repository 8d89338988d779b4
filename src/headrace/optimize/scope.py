"""The context that passes share: the function library, and limits on their work."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

from headrace.graph.model import Function, FunctionRef, Library
from headrace.optimize.behaviour import Behaviours
from headrace.optimize.inference import Fact, Inference


class Workspace:
    """What the passes over one model share."""

    def __init__(self, library: Library, producer: int, fold_seconds: float = math.inf) -> None:
        self.library = library
        self.behaviours = Behaviours(library, producer)
        self.inference = Inference()
        self.fold_seconds = fold_seconds
        """What is left of the time for evaluating nodes."""
        self.is_sealed: Callable[[str], bool] = lambda name: False
        """Whether a function must be neither inlined nor rewritten."""
        self.optimize: Pass = lambda function, scope: function
        """The passes, for the bodies of calls, loops and branches."""
        self.specialised: dict[Hashable, tuple[FunctionRef, Any]] = {}
        self._ops: WeakKeyDictionary[Function, set[str]] = WeakKeyDictionary()
        self._origins: dict[str, str] = {}

    def has(self, function: Function, ops: Iterable[str]) -> bool:
        """Whether it holds one of `ops`. A pass with nothing to do need not walk a large graph."""
        if function not in self._ops:
            self._ops[function] = {node.op for node in function.nodes.values()}
        return not self._ops[function].isdisjoint(ops)

    def define(self, function: Function) -> FunctionRef:
        """Under a name close to that of the stored function which it comes from."""
        origin = self._origins.get(function.name, function.name)
        reference = self.library.define(replace(function, name=f"{origin}_{len(self._origins)}"))
        self._origins[reference.name] = origin
        return reference

    def timed(self, work: Callable[[], Any]) -> Any:
        start = time.perf_counter()
        try:
            return work()
        finally:
            self.fold_seconds -= time.perf_counter() - start


@dataclass(frozen=True)
class Scope:
    """One function, or the graph itself, which is a function with its ends as control results."""

    work: Workspace
    fed: frozenset[str] = frozenset()
    """The nodes whose outputs a caller may replace, so that nothing is known of them."""
    arguments: Mapping[str, Fact] = field(default_factory=dict)
    depth: int = 0
    """How many functions enclose it."""

    def pinned(self, function: Function) -> frozenset[str]:
        """The nodes that must keep their names and all their outputs."""
        return frozenset(() if self.depth else function.control_results)


Pass: TypeAlias = Callable[[Function, Scope], Function]
"""Gives back the function itself if it has nothing to do."""
