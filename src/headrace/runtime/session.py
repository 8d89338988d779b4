"""One loaded graph: its resources, and its functions made ready to run."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from headrace.artifact.cache.packs import cached_array
from headrace.artifact.executable import FunctionRecord, HostKernel
from headrace.backends.cpu.cores import usable_cores
from headrace.backends.interface import Backend
from headrace.dtypes import Array, DType
from headrace.errors import (
    Error,
    InvalidArgumentError,
    PermissionDeniedError,
    ResourceExhaustedError,
)
from headrace.forking import new_lock
from headrace.formats.filesystem.file_access import path_of, require_file, require_readable
from headrace.formats.filesystem.snapshot import Readable, Snapshot
from headrace.graph.model import Function, FunctionRef, Graph, Node, Port
from headrace.ops.context import Context
from headrace.runtime.call_context import CallContext
from headrace.runtime.feeds import Feed
from headrace.runtime.function import CompiledFunction, InterpretedFunction, PreparedFunction
from headrace.runtime.settings import Settings
from headrace.state.resources import Store, Variable

if TYPE_CHECKING:  # a call that the cache serves needs none of these
    from headrace.formats.checkpoints.checkpoint import Entry
    from headrace.ir.routine import Routine
    from headrace.ops.schedule import Schedule, Step
    from headrace.runtime.function_cache import FunctionCache
    from headrace.runtime.scheduler import Scheduler

T = TypeVar("T")

MAX_CALL_DEPTH = 2000
"""Nested host calls. A recursion takes two for each level: its branch and its call."""

_FRAMES_PER_CALL = 24


class Session:
    def __init__(
        self,
        graph: Graph | Callable[[], Graph],
        settings: Settings,
        cache: FunctionCache | None = None,
    ) -> None:
        """A function that gives the graph is called when the graph is first needed."""
        self._graph, self.settings, self.cache = graph, settings, cache
        self.unsaved: dict[str, FunctionRecord] = {}
        self.files_read: set[Path] | None = None
        """Filled while it is a set."""
        self.snapshot: Snapshot | None = None
        """The model's own files, which are never read from the disk again."""
        self.maps_side_by_side = False
        self.store = Store()
        self.variables: dict[Hashable, Variable] = {}
        self.state = CallContext()
        self.compile_lock = new_lock()
        self.resources: dict[Hashable, Any] = {}
        self._schedules: dict[Function, Schedule] = {}
        self._functions: dict[tuple[Function | str, type], PreparedFunction] = {}

    @property
    def graph(self) -> Graph:
        return self._graph if isinstance(self._graph, Graph) else self._graph()

    @functools.cached_property
    def scheduler(self) -> Scheduler:
        from headrace.runtime.scheduler import Scheduler

        return Scheduler(self, self.graph)

    @functools.cached_property
    def thread_count(self) -> int:
        return self.settings.threads or usable_cores()

    @functools.cached_property
    def backend(self) -> Backend:
        return self.settings.make_backend(self.cache.packs if self.cache else None)

    def run_routine(self, routine: Routine, arrays: Sequence[Array]) -> list[Array]:
        if self.settings.backend == "reference":
            return routine.run(arrays)
        from headrace.backends.cpu.routines.direct import run_compiled

        return run_compiled(routine, arrays, self.cache.packs.folder if self.cache else None)

    def resource(self, key: Hashable | None, make: Callable[[], T]) -> T:
        if key is None:
            return make()
        found: T = (
            self.resources[key] if key in self.resources else self.resources.setdefault(key, make())
        )
        return found

    def variable(self, key: Hashable | None, name: str, dtype: DType) -> Variable:
        fresh = Variable(name, dtype, self.store)
        fresh.is_anonymous = key is None
        return fresh if key is None else self.variables.setdefault(key, fresh)

    def cached(self, key: Hashable, make: Callable[[], Array]) -> Array:
        return cached_array(self.cache.packs.folder, key, make) if self.cache else make()

    def readable(self, path: bytes, is_checkpoint: bool) -> Readable:
        # A caller who runs the restore op asks for the checkpoint as it is now.
        own = self.snapshot and self.snapshot.find(
            path_of(path), with_checkpoint=self.state.on_host
        )
        require = require_readable if is_checkpoint else require_file
        wanted = own or require(path, self.settings.readable)
        if self.settings.destination:
            from headrace.formats.filesystem.drafts import input_among

            if output := input_among([self.settings.destination], [Path(str(wanted))]):
                raise InvalidArgumentError(f"{output} is also an input: the model reads it")
        if self.files_read is not None:
            self.files_read.add(Path(str(wanted)))
        return wanted

    @property
    def is_saving(self) -> bool:
        return self.state.saved is not None

    def saved_tensors(self) -> list[Entry]:
        if self.state.saved is None:
            raise PermissionDeniedError("a model may not write files; use model.save")
        return self.state.saved

    def check_deadline(self) -> None:
        self.state.deadline.check()

    @property
    def has_timeout(self) -> bool:
        return bool(self.settings.timeout)

    def function(self, function: FunctionRef) -> Function:
        return self.graph.library.instantiate(function)

    def ops_in(self, function: FunctionRef) -> set[str]:
        from headrace.graph.traversal import reachable_nodes

        return {node.op for _, node in reachable_nodes(self.function(function), self.graph.library)}

    def schedule(self, function: FunctionRef) -> Schedule:
        body = self.function(function)
        if body not in self._schedules:
            self._schedules.setdefault(body, self.prepare(body))
        return self._schedules[body]

    def prepare(self, function: Function) -> Schedule:
        with self.compile_lock:
            return self.scheduler.schedule(function)

    def step(self, node: Node, function: str, outputs: int = 0) -> Step:
        """For a node of a function from the cache. Most need no graph."""
        from headrace.ops.kernel import Kernel, unsupported

        context = Context(self, node, function)
        if self.cache and not unsupported(node.op, node.attrs):
            return Kernel(context, self.cache.producer)
        return self.scheduler.build(context, outputs)

    def runner(self, step: Step) -> HostKernel:
        return step.run

    def find_record(
        self, label: Hashable | None, kind: Hashable, make_schedule: Callable[[], Schedule]
    ) -> tuple[str | None, FunctionRecord | None]:
        if self.cache is None:
            return None, None
        return self.cache.find(label, kind, self.variable, make_schedule, lambda: self.scheduler)

    def feed(self, port: Port, label: str) -> Feed:
        if self.cache and port in self.cache.feeds:
            return Feed(label, port, *self.cache.feeds[port])
        return Feed.of(self.graph, port, label)

    def varying(self, body: FunctionRef) -> list[int]:
        return self._prepared(body).record.varying

    def _prepared(self, function: FunctionRef) -> PreparedFunction:
        kind = InterpretedFunction if self.state.on_host else CompiledFunction
        label = self.cache.label_of(function) if self.cache else None
        key = label or self.function(function), kind
        if (found := self._functions.get(key)) is None:
            with self.state.deadline.paused():
                fresh = kind(self, label, lambda: self.schedule(function))
            found = self._functions.setdefault(key, fresh)
        return found

    def save_records(self) -> None:
        """Unless another thread is compiling. That one will."""
        if self.compile_lock.acquire(blocking=False):
            try:
                while self.cache and self.unsaved:
                    self.cache.save(*self.unsaved.popitem(), self.variables)
            finally:
                self.compile_lock.release()

    def call(self, function: FunctionRef, arguments: Sequence[Any]) -> list[Any]:
        return self._call(function.name, self._prepared(function), arguments)

    def callee(self, function: FunctionRef) -> Callable[[Sequence[Any]], list[Any]]:
        return functools.partial(self._call, function.name, self._prepared(function))

    def _call(self, name: str, function: PreparedFunction, arguments: Sequence[Any]) -> list[Any]:
        state = self.state
        state.deadline.check()
        if len(arguments) != len(function.record.arguments):
            counts = f"{len(function.record.arguments)} arguments, not {len(arguments)}"
            raise InvalidArgumentError(f"function {name!r} takes {counts}")
        state.depth = depth = state.depth + 1
        try:
            return self._run_deep(function, arguments) if depth > 32 else function.run(arguments)
        finally:
            state.depth = depth - 1

    def vectorized(
        self, function: FunctionRef, columns: Sequence[Array], captured: Sequence[Any]
    ) -> tuple[FunctionRef, Sequence[bool]] | None:
        """A form of it that takes many rows like these at once, and which results are ragged."""
        from headrace.vectorizer.vectorize import for_arrays  # only datasets need it

        with self.compile_lock:
            return for_arrays(self.function(function), self.graph.library, columns, captured)

    def call_each(
        self, function: FunctionRef, calls: Sequence[Sequence[Any]]
    ) -> Iterator[list[Any] | Error]:
        from headrace.runtime.overlap import outcomes

        callee, caller = self.callee(function), (self.state.deadline, self.state.log)

        def call(arguments: Sequence[Any]) -> list[Any]:
            state = self.state
            own, (state.deadline, state.log) = (state.deadline, state.log), caller
            try:
                return callee(arguments)
            finally:
                state.deadline, state.log = own

        threads = self.thread_count if self.runs_side_by_side(function) else 1
        return outcomes(call, calls, threads, caller[0])

    def runs_side_by_side(self, function: FunctionRef) -> bool:
        from headrace.vectorizer.effects import is_pure

        return self.maps_side_by_side and self.resource(
            ("is pure", function.name), lambda: is_pure(self.function(function), self.graph.library)
        )

    def _run_deep(self, function: PreparedFunction, arguments: Sequence[Any]) -> list[Any]:
        too_deep = ResourceExhaustedError(f"calls nest more than {MAX_CALL_DEPTH} deep")
        if self.state.depth > MAX_CALL_DEPTH:
            raise too_deep
        sys.setrecursionlimit(sys.getrecursionlimit() + _FRAMES_PER_CALL)
        try:
            return function.run(arguments)
        except RecursionError:
            raise too_deep from None
        finally:
            sys.setrecursionlimit(sys.getrecursionlimit() - _FRAMES_PER_CALL)
