"""Keeps a graph's functions, with their executables, in the disk cache."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from headrace.artifact.cache.entry import content_digest
from headrace.artifact.cache.keys import digest
from headrace.artifact.cache.packs import Packs
from headrace.artifact.executable import FunctionRecord
from headrace.dtypes import DType
from headrace.errors import MODEL_ERRORS
from headrace.graph.model import Function, FunctionRef, Library, Node, PartialShape, Port
from headrace.ir.guards import Guards
from headrace.state.resources import Variable

if TYPE_CHECKING:
    from headrace.ops.schedule import Schedule
    from headrace.runtime.scheduler import Scheduler

MakeVariable = Callable[[Hashable, str, DType], Variable]


class _CannotBeKept(Exception):
    pass


_NOT_KEPT: tuple[type[Exception], ...] = (_CannotBeKept, RecursionError, *MODEL_ERRORS)


@dataclass
class FunctionCache:
    """The entries of one graph."""

    packs: Packs
    key: str
    """Stands for the graph and the options. Code does not depend on the values of variables."""
    producer: int
    functions: Collection[str]
    """Those in the model's file, as against those that a pass defines."""
    feeds: Mapping[Port, tuple[DType, PartialShape]]
    _refused: set[str] = field(default_factory=set)

    def label_of(self, function: FunctionRef) -> str | None:
        """None unless its name means the same in every process."""
        is_plain = function.name in self.functions and not (function.attrs and _bindings(function))
        return function.name if is_plain else None

    def find(
        self,
        label: Hashable | None,
        kind: Hashable,
        variable: MakeVariable,
        make_schedule: Callable[[], Schedule],
        get_scheduler: Callable[[], Scheduler],
    ) -> tuple[str | None, FunctionRecord | None]:
        """The name of the function's entry, if it can have one, and what is in it."""
        get = partial(self.packs.folder.get, substitute=partial(_revive, variable))
        name = f"plan-{digest(self.key, label, kind)}"
        if label and (record := get(name)):
            return name, record
        schedule, scheduler = make_schedule(), get_scheduler()
        library = scheduler.graph.library
        # No key could tell whether a user's function still does the same.
        if library.registered_ops and not library.registered_ops.keys().isdisjoint(
            scheduler.ops_reached_by(schedule.function)
        ):
            return None, None
        if label and self._stands_alone(schedule, library):
            return name, None
        try:
            name = f"plan-{digest(self.key, label, kind, self._content(schedule, library))}"
        except MODEL_ERRORS:  # a bad attr, in a node that may never run
            return None, None
        return name, get(name)

    def save(
        self, name: str, record: FunctionRecord, variables: Mapping[Hashable, Variable]
    ) -> None:
        from headrace.ir.emitter import Emitter

        calls = (
            x for each in record.executables.values() for e in each for x in e.host_calls.values()
        )
        # A function that a pass made, deep inside a program, is unknown to another process.
        if any(x.function != record.name and not self._names_only_stored(x.node) for x in calls):
            return
        if name not in self._refused:
            keys = {variable: key for key, variable in list(variables.items())}
            try:
                is_kept = self.packs.folder.put(name, record, partial(_stand_in, keys, Emitter))
            except _NOT_KEPT:
                is_kept = False
            if not is_kept:
                self._refused.add(name)

    def _names_only_stored(self, node: Node) -> bool:
        attrs = (
            x for a in node.attrs.values() for x in (a if isinstance(a, list | tuple) else [a])
        )
        return all(self.label_of(x) for x in attrs if isinstance(x, FunctionRef))

    def _stands_alone(self, schedule: Schedule, library: Library) -> bool:
        """Whether another process can run its nodes without making the schedule again."""
        from headrace.graph.traversal import called_functions
        from headrace.ops.kernel import Kernel

        impure = (step.node for step in schedule.steps if not step.is_pure)
        return (
            not schedule.is_restructured
            and all(isinstance(step, Kernel) for step in schedule.steps)
            and all(self.label_of(f) for node in impure for f in called_functions(node, library))
        )

    def _content(self, schedule: Schedule, library: Library) -> str:
        """A digest of its nodes, and of those in the functions that passes have made for it."""
        functions = [schedule.function]
        seen = set(functions)

        def described(value: Any) -> Any:
            if isinstance(value, FunctionRef):
                is_made = value.name not in self.functions and value.name in library
                if is_made and (body := library.instantiate(value)) not in seen:
                    seen.add(body)
                    functions.append(body)
                return value.name, described(value.attrs)
            if isinstance(value, Mapping):
                return [(key, described(value[key])) for key in sorted(value)]
            if isinstance(value, list | tuple):
                return [*map(described, value)]
            return content_digest(value) if isinstance(value, np.ndarray) else value

        def parts(function: Function) -> Iterator[Any]:
            yield function.name, function.arguments, function.results, function.control_results
            for _, node in sorted(function.nodes.items()):
                is_call = node.op in library
                op = described(FunctionRef(node.op)) if is_call else node.op
                yield node.name, op, node.inputs, node.controls, described(node.attrs)

        return digest(*(part for function in functions for part in parts(function)))


def _bindings(function: FunctionRef) -> list[str]:
    """An attr with an underscore is a hint, which the body cannot name."""
    return [name for name in function.attrs if name[:1] != "_"]


def _stand_in(
    keys: Mapping[Variable, Hashable], builder: type, value: Any
) -> tuple[Any, ...] | None:
    """For what belongs to this session, or leads to the graph or to a builder."""
    if isinstance(value, Variable):
        if value not in keys:
            raise _CannotBeKept  # an anonymous variable
        return "variable", keys[value], value.name, value.dtype, value.initial
    if isinstance(value, Node):
        return "node", value.name, value.op, value.inputs, value.controls, dict(value.attrs)
    if isinstance(value, FunctionRef):
        return "function", value.name, dict(value.attrs)
    if isinstance(value, Guards):
        return ("guards",)
    return ("builder",) if isinstance(value, builder) else None


def _revive(make_variable: MakeVariable, stand_in: tuple[Any, ...]) -> Any:
    match stand_in:
        case ("variable", key, name, dtype, initial):
            variable = make_variable(key, name, dtype)
            if initial:
                variable.start_as(initial)
            return variable
        case ("node", *fields):
            return Node(*fields)
        case ("function", *fields):
            return FunctionRef(*fields)
        case ("guards",):
            guards = Guards()
            guards.freeze()
            return guards
    return None  # a finished program has no use for its builder
