"""Lowers as many of a function's remaining nodes as will go into one program."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace.errors import MODEL_ERRORS, Error, InternalError, InvalidArgumentError
from headrace.graph.dead import DEAD
from headrace.graph.model import Port
from headrace.graph.traversal import predecessors
from headrace.ir import sizes
from headrace.ir.builder import Builder
from headrace.ir.core import NeedsValue, NotCompilable, Program, Role, Value
from headrace.ir.rewrite import Rewriter
from headrace.ir.verify import verify
from headrace.lower.builder import HostValue, ProgramBuilder
from headrace.lower.deadness import LIVENESS, is_dead
from headrace.lower.expectations import Expectations, History
from headrace.lower.weights import WeightNodes
from headrace.ops.host_arrays import frozen
from headrace.ops.resources import Bundle, Reference, Variable
from headrace.ops.schedule import Schedule, Step

FAILS = "it fails: "
"""How a reason in `Region.refused` starts, if the node raised an error."""


@dataclass
class Region:
    program: Program
    sources: list[Port | Variable]
    """Where each parameter comes from."""
    expects: Expectations
    computed: list[Port]
    """The tensors that the program's results are."""
    known: dict[Port, Any]
    """Outputs that were known while lowering: constants, resources, dead tensors."""
    forwarded: dict[Port, Port]
    """Outputs that are inputs."""
    lowered: list[Step]
    remaining: list[Step]
    refused: dict[str, str]
    """Why each of the remaining nodes that must run on the host does."""


def ports_read_by(
    steps: Sequence[Step], schedule: Schedule, weights: WeightNodes, afterwards: Sequence[Port]
) -> list[Port]:
    """What `steps` take from the nodes that ran before them, or must pass on for `afterwards`."""
    sources = (name for step in steps for name in predecessors(step.node))
    readers = [*steps, *weights.needed_by(sources, ())]
    later = {step.node.name for step in readers}
    ports = [port for step in readers for port in step.node.inputs]
    if schedule.has_dead_tensors:
        ports += (Port(name, LIVENESS) for step in readers for name in step.node.controls)
    ports += afterwards
    return [port for port in dict.fromkeys(ports) if port.node not in later]


def lower_region(
    schedule: Schedule,
    weights: WeightNodes,
    steps: Sequence[Step],
    values: Mapping[Port, Any],
    history: History,
    barred: Mapping[str, str],
    afterwards: Sequence[Port] | None = None,
) -> Region:
    """`barred` gives the nodes that must stay on the host, with the reasons.

    `afterwards` is what is needed once all of `steps` have run: by default, the function's results.
    """
    afterwards = schedule.function.results if afterwards is None else afterwards
    barred = dict(barred)
    while True:
        walk = _Walk(schedule, weights, ProgramBuilder(steps[0].context, values, history))
        with np.errstate(all="ignore"):
            walk.run(steps, barred)
        ports = ports_read_by(walk.remaining, schedule, weights, afterwards)
        outputs = {
            port: walk.values[port] for port in ports if port not in values and port in walk.values
        }
        escaping = {x.origin for x in outputs.values() if isinstance(x, Bundle)}
        if not escaping:
            return walk.finish(outputs)
        if escaping <= barred.keys():
            raise InternalError(f"a compiled list from {sorted(escaping)} cannot be placed")
        barred.update((origin, walk.why_it_escapes(origin)) for origin in escaping)


class _Walk:
    def __init__(self, schedule: Schedule, weights: WeightNodes, b: ProgramBuilder) -> None:
        self._schedule, self._weights, self.b = schedule, weights, b
        self.values: dict[Port, Any] = {}
        self.lowered: list[Step] = []
        self.remaining: list[Step] = []
        self.refused: dict[str, str] = {}
        self._done: set[str] = set()
        self._waiting: set[str] = set()
        self._awaited: set[Variable] = set()  # the variables that remaining nodes take

    def run(self, steps: Sequence[Step], barred: Mapping[str, str]) -> None:
        for step in steps:
            name = step.node.name
            self.b.top_node = self.b.guards.node = name
            if not self._waiting.isdisjoint(predecessors(step.node)) or (
                step.writes
                and self._awaited
                and not self._awaited.isdisjoint(self._variables(step))
            ):
                self._defer(step)
            elif name in barred:
                self._defer(step, barred[name])
            else:
                self._attempt(step)

    def _attempt(self, step: Step) -> None:
        mark = self.b.mark()
        try:
            for weight in self._weights.needed_by(predecessors(step.node), self._done):
                self._lower(weight)
                mark = self.b.mark()
            self._lower(step)
            self.lowered.append(step)
        except (NotCompilable, *MODEL_ERRORS) as refusal:
            self.b.undo(mark)
            self.b.forget_callees()
            # What the node needs may be an input of the next program.
            can_wait = isinstance(refusal, NeedsValue) and any(
                port.node not in self._weights.names and _is_computed(self.values.get(port))
                for port in step.node.inputs
            )
            reason = f"{FAILS}{refusal}" if isinstance(refusal, Error) else str(refusal)
            self._defer(step, None if can_wait else reason)

    def _lower(self, step: Step) -> None:
        node = step.node
        if node.name in self._weights.constant and not step.has_lowering:
            outputs = [self.b.folded(x) for x in self._weights.fold(node.name)]
        else:
            inputs = [self._value(port) for port in node.inputs]
            if self._schedule.has_dead_tensors:
                controls = [self._value(Port(name, LIVENESS)) for name in node.controls]
                if is_dead(step, inputs, controls):
                    return self._record(step, [DEAD] * step.output_count, DEAD)
            outputs = self.b.lower(step, inputs)
        return self._record(step, outputs, None)

    def _record(self, step: Step, outputs: list[Any], liveness: Any) -> None:
        name = step.node.name
        self.values.update((Port(name, i), x) for i, x in enumerate(outputs))
        self.values[Port(name, LIVENESS)] = liveness
        self._done.add(name)

    def _value(self, port: Port) -> Any:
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
                self._lower(source)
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

    def why_it_escapes(self, origin: str) -> str:
        """The next walk will find the list on the host, and no longer meet the cause."""
        for name, reason in self.refused.items():
            inputs = map(self.values.get, self._schedule.by_name[name].node.inputs)
            if any(isinstance(x, Bundle) and x.origin == origin for x in inputs):
                return f"its list is needed on the host, by node {name!r}: {reason}"
        return "its list is needed on the host"

    def finish(self, outputs: Mapping[Port, Any]) -> Region:
        b = self.b
        computed: dict[Port, Value] = {}
        known: dict[Port, Any] = {}
        forwarded: dict[Port, Port] = {}
        for port, value in outputs.items():
            if isinstance(value, HostValue):
                forwarded[port] = value.port
            elif not isinstance(value, Value):
                known[port] = value
            elif value.constant is not None:
                known[port] = frozen(value.constant)
            elif isinstance(source := b.sources.get(value), Port):
                forwarded[port] = source
            else:
                computed[port] = value
        draft = b.finish(list(computed.values()), list(b.expects.places))
        _guard_against_negative_sizes(draft)
        b.facts.is_frozen = True
        b.expects.guards = list(b.guards.recorded.values())
        program = _Settle(draft, b).run(draft)
        program.name = self._schedule.function.name
        verify(program)
        sources = [b.sources[parameter] for parameter in draft.body.parameters]
        return Region(
            program,
            sources,
            b.expects,
            list(computed),
            known,
            forwarded,
            self.lowered,
            self.remaining,
            self.refused,
        )


class _Settle(Rewriter):
    """Puts in what only the end of lowering shows: equal sizes, and unwritten variables."""

    def __init__(self, draft: Program, source: ProgramBuilder) -> None:
        super().__init__(draft.body, Builder(), source.guards.freeze())
        self._sources = source.sources
        self._written = {i.operands[0] for i in draft.body.walk() if i.op == "write"}
        self._states: set[Value] = set()

    def parameter(self, value: Value, role: Role) -> Value:
        source = self._sources[value]
        if isinstance(source, Variable) and value not in self._written:
            role = Role.INPUT if source.is_written_often else Role.WEIGHT
        new = super().parameter(value, role)
        if role is Role.STATE:
            self._states.add(new)
        return new

    def read(self, state: Value) -> Value:
        return super().read(state) if state in self._states else state


def _guard_against_negative_sizes(draft: Program) -> None:
    """The verifier sees one call's sizes. Generated code relies on this for all the others."""
    for instruction in draft.body.walk():
        extents = (size for result in instruction.results for size in result.shape)
        if any(not sizes.computed(size) and size < 0 for size in extents):
            raise InternalError(f"node {instruction.node!r} makes a tensor of a negative size")


def _is_computed(value: Any) -> bool:
    return isinstance(value, Value) and value.constant is None and value.op != "parameter"
