"""Lowers a function to one program, or as much of it as can be compiled before it has run.

A node that cannot be compiled becomes a call to the host. A node has to wait for another program
only if it needs a rank, an axis or the like that this one computes, or a variable that the host
changes.
"""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace.artifact.executable import Executable, Parameter, Part, Source
from headrace.artifact.input_guards import ShapeProfile
from headrace.errors import Error, InternalError, InvalidArgumentError
from headrace.graph.control_flow import FRAMES, SWITCH
from headrace.graph.dead import DEAD
from headrace.graph.model import Port
from headrace.graph.traversal import predecessors
from headrace.ir import sizes
from headrace.ir.core import HostFunction, NeedsValue, NotCompilable, Program, Role, Value
from headrace.ir.strings import Strings
from headrace.ir.verify import verify
from headrace.lower.announcing import Announcer
from headrace.lower.builder import FAILS, REFUSALS, Conflict, ProgramBuilder
from headrace.lower.deadness import LIVENESS, is_dead
from headrace.lower.host_calls import HostValue, array_source
from headrace.lower.weights import WeightNodes
from headrace.ops.context import Context
from headrace.ops.schedule import Schedule, Step
from headrace.state.resources import CompositeValue, Reference, Variable


@dataclass
class Region:
    executable: Executable
    program: Program
    host_steps: dict[int, Step]
    lowered: list[Step]
    remaining: list[Step]
    refused: dict[str, str]
    """Why remaining nodes could not be compiled, where it is not that they wait for others."""


def lower_region(
    context: Context,
    schedule: Schedule,
    weights: WeightNodes,
    nodes: Sequence[str] | None,
    arguments: Mapping[Port, Any],
    profile: ShapeProfile,
    barred: Mapping[str, str],
    *,
    owns_results: bool,
    has_threads: bool,
) -> Region:
    """`barred` gives the nodes that must run on the host, with the reasons.

    With `owns_results`, each tensor that the function returns is a new array.
    """
    steps = [x for x in schedule.steps if x.node.name not in weights.names]
    steps = steps if nodes is None else [schedule.by_name[name] for name in nodes]
    barred, changes_tables = dict(barred), False
    # Where the program ends early, a list may be made in the next one instead of on the host.
    postponed, ends, may_postpone = set[str](), set[str](), True
    while True:
        walk = _Walk(schedule, weights, ProgramBuilder(context, arguments, profile), barred)
        walk.b.changes_tables = changes_tables
        with np.errstate(all="ignore"):
            walk.run(steps, postponed)
            if not ends <= walk.refused.keys():  # what the next program waits for needs the list
                postponed, ends, may_postpone = set(), set(), False
                continue
            if walk.b.changes_tables and walk.b.borrowed:  # it was read before that showed
                changes_tables = True
                continue
            outputs = [walk.value(port) for port in walk.needed_afterwards()]
            waiting = (
                walk.values.get(port) for step in walk.remaining for port in step.node.inputs
            )
            escaping = {x.origin for x in (*outputs, *waiting) if isinstance(x, CompositeValue)}
            if not escaping or not profile.has_host:
                if profile.has_host and steps and len(walk.remaining) == len(steps):
                    raise InternalError(f"a bug in headrace: no node can run: {walk.refused}")
                if not has_threads:
                    walk.b.host_calls.heavy.clear()
                return walk.finish(outputs, profile, owns_results and not walk.remaining)
        makers = escaping & {step.node.name for step in steps} - postponed
        if may_postpone and walk.refused and makers:
            postponed, ends = postponed | makers, set(walk.refused)
            continue
        if escaping <= barred.keys():
            raise InternalError(f"a compiled list from {sorted(escaping)} cannot be placed")
        barred.update((origin, walk.why_it_escapes(origin)) for origin in escaping)


class _Walk:
    def __init__(
        self, schedule: Schedule, weights: WeightNodes, b: ProgramBuilder, barred: Mapping[str, str]
    ) -> None:
        self._schedule, self._weights, self.b, self._barred = schedule, weights, b, barred
        self.values: dict[Port, Any] = {}
        self.lowered: list[Step] = []
        self.remaining: list[Step] = []
        self.refused: dict[str, str] = {}
        self._done: set[str] = set()
        self._ran: set[str] = set()  # the nodes that a later program will not lower again
        self._waiting: set[str] = set()
        self._awaited: set[Variable] = set()  # the variables that remaining nodes take

    def run(self, steps: Sequence[Step], postponed: Container[str]) -> None:
        for step in steps:
            name = step.node.name
            if name in postponed or self._has_to_wait(step):
                self._defer(step)
                continue
            try:
                for weight in self._weights.needed_by(predecessors(step.node), self._done):
                    self._add(weight)
                self._add(step)
                self._ran.add(name)
            except REFUSALS as refusal:
                if isinstance(refusal, Error) and self.b.has_host:
                    raise
                self._defer(step, f"{FAILS if isinstance(refusal, Error) else ''}{refusal}")

    def _has_to_wait(self, step: Step) -> bool:
        if not self._waiting.isdisjoint(predecessors(step.node)):
            return True
        may_conflict = bool(step.writes and self._awaited)
        return may_conflict and not self._awaited.isdisjoint(self._variables(step))

    def _add(self, step: Step) -> None:
        """Compile the node, or call the host for it. Raises if it has to wait."""
        b, node = self.b, step.node
        b.top_node = b.guards.node = node.name
        inputs = [self.value(port) for port in node.inputs]
        if self._schedule.has_dead_tensors:
            controls = [self.value(Port(name, LIVENESS)) for name in node.controls]
            if is_dead(step, inputs, controls):
                return self._record(step, [DEAD] * step.output_count, DEAD)
        try:
            with b.attempt():
                outputs = self._compile(step, inputs)
            self.lowered += [step] * (node.name not in self._weights.names)
        except REFUSALS as refusal:
            if self._gains_by_waiting(step, inputs, refusal):
                raise NotCompilable(str(refusal)) from None
            with b.attempt():
                outputs = b.call_host(step, inputs, refusal)
            if node.op in SWITCH or node.op == FRAMES:  # its outputs may be dead
                self._waiting.add(node.name)
        return self._record(step, outputs, None)

    def _compile(self, step: Step, inputs: list[Any]) -> list[Any]:
        name = step.node.name
        if name in self._barred:
            raise NotCompilable(self._barred[name])
        if name in self._weights.constant and not step.has_lowering:
            return [self.b.folded(x) for x in self._weights.fold(name)]
        return self.b.lower(step, inputs)

    def _gains_by_waiting(self, step: Step, inputs: list[Any], refusal: Exception) -> bool:
        """Whether the next program, which sees this one's results, may compile the node."""
        if isinstance(refusal, Conflict):
            return bool(self._ran)
        fresh = [x for port, x in zip(step.node.inputs, inputs) if port.node in self._ran]
        if step.has_lowering and any(isinstance(x, HostValue) and x.may_be_tensor for x in fresh):
            return True
        is_computed = any(isinstance(x, Value) and x.constant is None for x in fresh)
        return isinstance(refusal, NeedsValue) and is_computed

    def _record(self, step: Step, outputs: list[Any], liveness: Any) -> None:
        name = step.node.name
        self.values.update((Port(name, i), x) for i, x in enumerate(outputs))
        self.values[Port(name, LIVENESS)] = liveness
        self._done.add(name)

    def value(self, port: Port) -> Any:
        if port not in self.values:
            if port.node in self._done:
                raise InvalidArgumentError(f"tensor {port} does not exist")
            self.values[port] = self.b.input(port)
        return self.values[port]

    def _variables(self, step: Step) -> set[Variable]:
        found = set()
        for port in step.node.inputs:
            source = self._schedule.by_name.get(port.node)
            if source and port.node in self._weights.handles and port.node not in self._done:
                self._add(source)
            value = self.values.get(port) if port in self.values else self.b.peek_input(port)
            if isinstance(value, Variable | Reference):
                found.add(value.variable if isinstance(value, Reference) else value)
        return found

    def _defer(self, step: Step, reason: str | None = None) -> None:
        self.remaining.append(step)
        self._waiting.add(step.node.name)
        if self._schedule.writes:
            self._awaited |= self._variables(step)
        if reason is not None:
            self.refused[step.node.name] = reason

    def needed_afterwards(self) -> Sequence[Port]:
        """The function's results, or else what the remaining nodes and the results take."""
        results, steps = self._schedule.function.results, self.remaining
        if not steps:
            return results
        sources = (name for step in steps for name in predecessors(step.node))
        readers = [*steps, *self._weights.needed_by(sources, ())]
        later = {step.node.name for step in readers}
        ports = [port for step in readers for port in step.node.inputs]
        if self._schedule.has_dead_tensors:
            ports += (Port(name, LIVENESS) for step in readers for name in step.node.controls)
        return [port for port in dict.fromkeys([*ports, *results]) if port.node not in later]

    def why_it_escapes(self, origin: str) -> str:
        """The next walk will find the list on the host, and no longer meet the cause."""
        for name, reason in self.refused.items():
            inputs = map(self.values.get, self._schedule.by_name[name].node.inputs)
            if any(isinstance(x, CompositeValue) and x.origin == origin for x in inputs):
                return f"its list is needed on the host, by node {name!r}: {reason}"
        return "its list is needed on the host"

    def _result(self, item: Any, arrays: list[Value], is_owned: bool) -> Source:
        b = self.b
        if is_owned and isinstance(item, Reference):
            with suppress(*REFUSALS), b.attempt():  # or the caller reads it
                item = b.dereference(item)
        is_stuck = isinstance(item, CompositeValue) or (
            isinstance(item, Value) and item.dtype.hasobject and not b.computes_sizes
        )
        if is_stuck:  # without a host, the caller refuses the region
            return b.source_of(None, arrays)
        if is_owned and isinstance(item, Value):
            return array_source(b, item, arrays)
        return b.source_of(item, arrays)

    def finish(self, outputs: Sequence[Any], profile: ShapeProfile, is_owned: bool) -> Region:
        b, arrays = self.b, list[Value]()
        b.node = b.node_op = ""
        results = [self._result(x, arrays, is_owned) for x in outputs]
        draft = b.finish(arrays, list(b.input_guards.places))
        _guard_against_negative_sizes(draft)
        b.facts.is_frozen = True
        b.input_guards.guards = list(b.guards.recorded.values())
        program = (settle := _Settle(draft, b)).run(draft)
        program.name, program.guards = self._schedule.function.name, b.input_guards.guards
        verify(program)
        callees = (x.attrs["callee"] for x in program.body.walk() if x.op == "call")
        hosted = {
            x.number: b.host_calls.calls[x.number] for x in callees if isinstance(x, HostFunction)
        }
        rest = tuple(step.node.name for step in self.remaining)
        executable = Executable(
            program,
            b.input_guards,
            [settle.described(x) for x in b.parameters],
            results,
            {number: call for number, (call, _) in hosted.items()},
            b.host_calls.slots,
            Part(rest, tuple(self.needed_afterwards())) if rest else None,
            frozenset(profile.open),
            profile.is_generic,
        )
        steps = {number: step for number, (_, step) in hosted.items()}
        return Region(executable, program, steps, self.lowered, self.remaining, self.refused)


class _Settle(Announcer):
    """Puts in what only the end of lowering shows: equal sizes, and unwritten variables."""

    def __init__(self, draft: Program, source: ProgramBuilder) -> None:
        super().__init__(draft.body, source.host_calls, source.guards.freeze())
        self._source = source
        self._written = {i.operands[0] for i in draft.body.walk() if i.op == "write"}
        self._roles: dict[Value, Role] = {}

    def parameter(self, value: Value, role: Role) -> Value:
        source = self._source.sources.get(value)
        if isinstance(source, Variable) and value not in self._written:
            role = Role.INPUT if source.is_written_often else Role.WEIGHT
        new = super().parameter(value, role)
        self._roles[new] = role
        return new

    def read(self, state: Value) -> Value:
        return super().read(state) if self._roles[state] is Role.STATE else state

    def described(self, value: Value) -> Parameter:
        source, first = self._source.sources[value], getattr(value, "spans", value)
        origin = source if isinstance(source, Variable) else self._source.slots[source]
        return Parameter(origin, self._roles[self.new[first]], isinstance(value, Strings))


def _guard_against_negative_sizes(draft: Program) -> None:
    """The verifier sees one call's sizes. Generated code relies on this for all the others."""
    for instruction in draft.body.walk():
        extents = (size for result in instruction.results for size in result.shape)
        if any(not sizes.computed(size) and size < 0 for size in extents):
            raise InternalError(f"node {instruction.node!r} makes a tensor of a negative size")
