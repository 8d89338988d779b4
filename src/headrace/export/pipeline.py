"""The passes by name, and the rounds in which they run."""

from __future__ import annotations

import time
from collections.abc import Collection
from dataclasses import dataclass

from headrace.errors import MODEL_ERRORS, InvalidArgumentError
from headrace.export.passes.algebra import simplify_algebra
from headrace.export.passes.control_edges import remove_control_edges
from headrace.export.passes.dead_branches import remove_dead_branches
from headrace.export.passes.duplicates import merge_duplicates
from headrace.export.passes.flatten import inline_functions
from headrace.export.passes.fold import fold_constants
from headrace.export.passes.guarded_constants import move_constants_in
from headrace.export.passes.hoist import hoist_invariants
from headrace.export.passes.identities import remove_identities
from headrace.export.passes.layout import cancel_moves
from headrace.export.passes.scales import fold_scales
from headrace.export.passes.specialize import specialize_bodies
from headrace.export.passes.unused import remove_unused_state
from headrace.graph.model import ARGUMENT, Function, Library
from headrace.graph.traversal import called_functions
from headrace.optimize.dilation import use_dilation
from headrace.optimize.scope import Pass, Scope

PASSES: dict[str, Pass] = {
    "inline": inline_functions,
    "identities": remove_identities,
    "fold": fold_constants,
    "branches": remove_dead_branches,
    "constants": move_constants_in,
    "dilation": use_dilation,
    "algebra": simplify_algebra,
    "layout": cancel_moves,
    "controls": remove_control_edges,
    "scales": fold_scales,
    "duplicates": merge_duplicates,
    "bodies": specialize_bodies,
    "hoist": hoist_invariants,
    "unused": remove_unused_state,
}
FREEZE = "freeze"
NAMES = (FREEZE, *PASSES)

_MAX_ROUNDS = 12
# They write into their input, which folding or sharing would turn into another node's too.
_IN_PLACE = frozenset({"InplaceUpdate", "InplaceAdd", "InplaceSub", "_ParallelConcatUpdate"})


@dataclass(frozen=True)
class Change:
    """One run of a pass that did something. The counts include constants and functions."""

    name: str
    before: int
    after: int
    seconds: float


def chosen_passes(only: Collection[str] | None, skip: Collection[str] = ()) -> list[str]:
    if unknown := [name for name in (*(only or ()), *skip) if name not in NAMES]:
        raise InvalidArgumentError(f"there is no pass {unknown[0]!r}; there are {', '.join(NAMES)}")
    return [name for name in NAMES if (only is None or name in only) and name not in skip]


def count_nodes(function: Function, scope: Scope) -> int:
    library: Library = scope.work.library
    functions, seen, count = [function], {function}, 0
    for current in functions:
        for node in current.nodes.values():
            count += node.op != ARGUMENT
            if node.op != ARGUMENT and scope.work.behaviours.of(node).calls:
                try:
                    callees = set(map(library.instantiate, called_functions(node, library)))
                except MODEL_ERRORS:
                    continue
                functions += callees - seen
                seen |= callees
    return count


class Pipeline:
    def __init__(self, names: Collection[str]) -> None:
        self._names = names
        self.changes: list[Change] = []

    def __call__(self, function: Function, scope: Scope) -> Function:
        """Run the passes in turn, until none has anything left to do."""
        passes = [name for name in PASSES if name in self._names]
        idle = 0
        for name in passes * _MAX_ROUNDS:
            result = self.run(name, function, scope)
            idle = idle + 1 if result is function else 0
            function = result
            if idle == len(passes):
                break
        return function

    def run(self, name: str, function: Function, scope: Scope) -> Function:
        if name not in self._names or scope.work.has(function, _IN_PLACE):
            return function
        start = time.perf_counter()
        result = PASSES[name](function, scope)
        if result is not function and not scope.depth:
            self.record(name, result, scope, start)
        return result

    def record(self, name: str, result: Function, scope: Scope, start: float) -> None:
        seconds = time.perf_counter() - start
        before = self.changes[-1].after if self.changes else 0
        self.changes.append(Change(name, before, count_nodes(result, scope), seconds))
