"""A function of the graph, made ready to run: compiled, or interpreted if it runs only once."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from threading import RLock
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from headrace.artifact.executable import Executable, FunctionRecord, HostKernel, Part
from headrace.artifact.input_guards import InputDim, ShapeProfile, is_tensor
from headrace.backends.interface import Backend, Compiled, Linker, Storable
from headrace.errors import InvalidArgumentError
from headrace.graph.dead import DEAD
from headrace.graph.model import Node, Port
from headrace.ir.core import HostFunction, Program
from headrace.lower.deadness import LIVENESS, is_dead
from headrace.ops.context import Context, Host
from headrace.runtime.call_context import CallContext
from headrace.runtime.dispatcher import MAX_PROGRAMS, Dispatcher
from headrace.runtime.log import Compilation
from headrace.runtime.settings import Settings
from headrace.runtime.specialization import Specialization
from headrace.state.resources import Store

if TYPE_CHECKING:
    from headrace.lower.region import Region
    from headrace.lower.weights import WeightNodes
    from headrace.ops.schedule import Schedule, Step


class Owner(Host, Protocol):
    """What a function needs of its session."""

    settings: Settings
    store: Store
    state: CallContext
    compile_lock: RLock
    unsaved: dict[str, FunctionRecord]

    @property
    def backend(self) -> Backend: ...

    @property
    def thread_count(self) -> int: ...

    def find_record(
        self, label: Hashable | None, kind: Hashable, make_schedule: Callable[[], Schedule]
    ) -> tuple[str | None, FunctionRecord | None]: ...

    def step(self, node: Node, function: str, outputs: int = 0) -> Step: ...

    def runner(self, step: Step) -> HostKernel: ...


class PreparedFunction:
    """`label` tells it from the graph's other functions in every process. If the cache has one so
    labelled, `make_schedule` and `open_sizes` are not called until something is left to compile.
    """

    def __init__(
        self,
        session: Owner,
        label: Hashable | None,
        make_schedule: Callable[[], Schedule],
        *,
        is_whole_call: bool = False,
        open_sizes: Callable[[Schedule], Iterable[InputDim]] = lambda _: (),
    ) -> None:
        self._session, self._is_whole_call = session, is_whole_call
        self._make_schedule = make_schedule
        self._schedule: Schedule | None = None
        kind = type(self).__name__, is_whole_call
        self._entry, record = session.find_record(label, kind, lambda: self.schedule)
        self.record = record or self._outline(self.schedule, open_sizes(self.schedule))
        if record is None:
            self._keep()

    @property
    def schedule(self) -> Schedule:
        # Not a cached_property, whose own lock would be taken in the wrong order.
        if self._schedule is None:
            self._schedule = self._make_schedule()
        return self._schedule

    def _outline(self, schedule: Schedule, open_sizes: Iterable[InputDim]) -> FunctionRecord:
        function = schedule.function
        carried = range(min(len(function.arguments), len(function.results)))
        return FunctionRecord(
            function.name,
            tuple(map(Port, function.arguments)),
            tuple(function.results),
            [i for i in carried if not schedule.returns_unchanged(i)],
            schedule.writes,
            frozenset(open_sizes),
        )

    def _keep(self) -> None:
        """Have the cache take the record as it is when the current call ends."""
        if self._entry:
            self._session.unsaved[self._entry] = self.record

    def run(self, arguments: Sequence[Any]) -> list[Any]:
        raise NotImplementedError


class InterpretedFunction(PreparedFunction):
    """Runs node by node on the host, as restoring and initialising do."""

    _steps: list[tuple[Step, list[Port]]] | None = None

    def _outline(self, schedule: Schedule, open_sizes: Iterable[InputDim]) -> FunctionRecord:
        record = super()._outline(schedule, open_sizes)
        record.nodes = [step.node for step in schedule.steps]
        record.has_dead_tensors = schedule.has_dead_tensors
        return record

    def _with_last_uses(self) -> list[tuple[Step, list[Port]]]:
        record, schedule = self.record, self._schedule
        steps: list[tuple[Step, list[Port]]] = [
            (schedule.by_name[x.name] if schedule else self._session.step(x, record.name), [])
            for x in record.nodes
        ]
        last = {port: i for i, node in enumerate(record.nodes) for port in node.inputs}
        for port in last.keys() - set(record.results):
            steps[last[port]][1].append(port)
        return steps

    @np.errstate(all="ignore")
    def run(self, arguments: Sequence[Any]) -> list[Any]:
        record, values = self.record, dict(zip(self.record.arguments, arguments))
        self._steps = self._steps or self._with_last_uses()
        for step, last_uses in self._steps:
            node, inputs = step.node, _tensors(values, step.node.inputs)
            controls = [values.get(Port(name, LIVENESS)) for name in node.controls]
            if record.has_dead_tensors and is_dead(step, inputs, controls):
                values[Port(node.name, LIVENESS)], outputs = DEAD, [DEAD] * step.output_count
            else:
                outputs = step.run(inputs)
            values.update((Port(node.name, i), x) for i, x in enumerate(outputs))
            for port in last_uses:
                del values[port]
        return _tensors(values, record.results)


def _tensors(values: Mapping[Port, Any], ports: Iterable[Port]) -> list[Any]:
    try:
        return [values[port] for port in ports]
    except KeyError as missing:
        raise InvalidArgumentError(f"tensor {missing.args[0]} does not exist") from None


class CompiledFunction(PreparedFunction):
    """One program, unless some nodes cannot be lowered before others have run."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._weights: WeightNodes | None = None
        self._dispatchers: dict[Part, Dispatcher] = {}
        self.first = self._dispatcher(Part(None, self.record.arguments))

    @property
    def lock(self) -> RLock:
        return self._session.compile_lock

    @property
    def weights(self) -> WeightNodes:
        from headrace.lower.weights import WeightNodes

        if self._weights is None:
            self._weights = WeightNodes(self.schedule)
        return self._weights

    def _dispatcher(self, part: Part) -> Dispatcher:
        if (found := self._dispatchers.get(part)) is None:
            stored, declared = self.record.executables.get(part, ()), self.record.open_sizes
            found = self._dispatchers.setdefault(part, Dispatcher(self, part, stored, declared))
        return found

    def run(self, arguments: Sequence[Any], *, is_warm_up: bool = False) -> list[Any]:
        dispatcher, deadline = self.first, self._session.state.deadline
        while True:
            choice = dispatcher.find(arguments) or dispatcher.choose(arguments, deadline)
            results: list[Any] | None = choice.run(arguments, deadline)
            if results is None:
                dispatcher.forget_choices()
                continue
            if (rest := choice.specialization.executable.rest) is None:
                return results
            deadline.check()
            dispatcher, arguments = self._dispatcher(rest), results
            if is_warm_up:  # what the host makes of an open batch is likely to have one too
                pairs = zip(rest.arguments, arguments)
                leading = [InputDim(port, 0) for port, x in pairs if is_tensor(x) and x.ndim]
                dispatcher.compile_ahead(arguments, leading, deadline)

    def lower(
        self,
        part: Part,
        arguments: Mapping[Port, Any],
        profile: ShapeProfile,
        barred: Mapping[str, str],
    ) -> Region:
        from headrace.lower.region import lower_region

        context = Context(self._session, Node("", "NoOp"), self.record.name)
        given = context, self.schedule, self.weights, part.nodes, arguments, profile, barred
        has_threads = self._session.thread_count > 1
        return lower_region(*given, owns_results=self._is_whole_call, has_threads=has_threads)

    def compile(
        self,
        part: Part,
        arguments: Mapping[Port, Any],
        profile: ShapeProfile,
        barred: Mapping[str, str],
        reason: str,
    ) -> Specialization:
        session, name = self._session, self.record.name
        if session.settings.on_progress:
            count = len(part.nodes or self.schedule.steps)
            session.settings.on_progress(f"compiling {count} nodes of {name}")
        region = self.lower(part, arguments, profile, barred)
        executable, log = region.executable, session.state.log
        log.compiled.update(((name, step.node.name), step.node) for step in region.lowered)
        if _has_work(region.program):
            symbols = tuple(map(str, executable.guards.places.values()))
            log.compilations.append(Compilation(name, len(region.lowered), reason, symbols))
            if session.settings.keep_programs:
                log.programs.append(region.program)
        specialization = self._specialization(executable, region.host_steps)
        others = self.record.executables.get(part, [])[: MAX_PROGRAMS - 1]
        self.record.executables[part] = [executable, *others]
        self._keep()
        return specialization

    def link(self, executable: Executable) -> Specialization:
        steps = {
            number: self._session.step(call.node, call.function, len(call.outputs))
            for number, call in executable.host_calls.items()
        }
        return self._specialization(executable, steps)

    def _specialization(self, executable: Executable, steps: Mapping[int, Step]) -> Specialization:
        session = self._session
        for call in executable.host_calls.values():
            session.state.log.on_host[call.function, call.node.name] = call.node, call.reason
        kernels = {number: session.runner(step) for number, step in steps.items()}
        has_announcements = any(x.announces is not None for x in executable.host_calls.values())
        code, threads = self._code(executable), session.thread_count if has_announcements else 1
        return Specialization(executable, code, kernels, session.store, self.lock, threads)

    def _code(self, executable: Executable) -> Compiled:
        backend, program = self._session.backend, executable.code
        if not isinstance(program, Program):
            assert isinstance(backend, Linker)
            return backend.link(program)
        if not _has_work(program):
            from headrace.backends.reference import Interpreted

            return Interpreted(program)
        if isinstance(code := backend.compile(program), Storable):
            executable.code = code.binary
        return code


def _has_work(program: Program) -> bool:
    """Whether it does more than pass values to the host and on."""
    return any(
        x.op not in ("constant", "bind") and not isinstance(x.attrs.get("callee"), HostFunction)
        for x in program.body.instructions
    )
