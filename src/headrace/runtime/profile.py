"""Where a call's time goes, kernel by kernel."""

from __future__ import annotations

import dataclasses
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from headrace.backends.native.profiling import KernelTime, ProfilingBackend
from headrace.dtypes import Array
from headrace.graph.model import Function, Node
from headrace.graph.traversal import called_functions
from headrace.ops.schedule import Step
from headrace.runtime.call import Call
from headrace.runtime.scheduler import Scheduler
from headrace.runtime.session import Session

__all__ = ["KernelTime", "profile"]


def profile(call: Call, arguments: Sequence[Array], seconds: float = 0.5) -> list[KernelTime]:
    """Compile the call anew with timers, and give each kernel's median over several real runs."""
    session = _TimedSession(call.session)
    timed = call.in_session(session)
    for _ in range(2):  # the second run may meet sizes that the first has made symbolic
        timed(arguments)
    session.take_times()
    runs: list[list[KernelTime]] = []
    end = time.perf_counter() + seconds
    while len(runs) < 3 or (time.perf_counter() < end and len(runs) < 1000):
        timed(arguments)
        runs.append(session.take_times())
    alike = [run for run in runs if [k.nodes for k in run] == [k.nodes for k in runs[-1]]]
    return [
        dataclasses.replace(kernels[-1], seconds=statistics.median(k.seconds for k in kernels))
        for kernels in zip(*alike)
    ]


class _TimedScheduler(Scheduler):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.seconds: dict[tuple[str, str, str], float] = defaultdict(float)

    def step(self, function: Function, node: Node) -> Step:
        step = super().step(function, node)
        run, key = step.run, (function.name, node.name, node.op)

        def timed(inputs: Sequence[Any]) -> list[Any]:
            start = time.perf_counter()
            outputs = run(inputs)
            self.seconds[key] += time.perf_counter() - start
            return outputs

        if not called_functions(node, self._graph.library):  # their nodes are timed themselves
            step.run = timed  # type: ignore[method-assign]
        return step


class _TimedSession(Session):
    """Shares a session's state, and none of its programs."""

    def __init__(self, original: Session) -> None:
        settings = dataclasses.replace(original.settings, backend="native", always_compile=True)
        super().__init__(original.graph, settings)
        self.store, self.variables = original.store, original.variables
        self.resources = original.resources
        self.backend = self._profiler = ProfilingBackend(settings.threads, exact=settings.exact)
        self.scheduler = self._host = _TimedScheduler(self)

    def take_times(self) -> list[KernelTime]:
        host, self._host.seconds = self._host.seconds, defaultdict(float)
        times = [
            KernelTime(f, (name,), f"host {op}", spent) for (f, name, op), spent in host.items()
        ]
        return times + [
            kernel for program in self._profiler.programs for kernel in program.take_times()
        ]
