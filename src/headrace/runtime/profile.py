"""Where a call's time goes, kernel by kernel."""

from __future__ import annotations

import dataclasses
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from headrace.artifact.executable import HostKernel
from headrace.backends.cpu.profiling import KernelTime, ProfilingBackend
from headrace.dtypes import Array
from headrace.graph.traversal import called_functions
from headrace.ops.schedule import Step
from headrace.runtime.call import Call
from headrace.runtime.session import Session

__all__ = ["KernelTime", "profile"]


def profile(
    call: Call, arguments: Sequence[Array], seconds: float = 0.5, planned_threads: int | None = None
) -> list[KernelTime]:
    """Compile the call anew with timers, and give each kernel's median over several real runs.

    `planned_threads` gives the code of a machine with so many cores, on the threads at hand.
    """
    session = _TimedSession(call.session, planned_threads)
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


class _TimedSession(Session):
    """Shares a session's state, and none of its programs."""

    def __init__(self, original: Session, planned_threads: int | None) -> None:
        settings = dataclasses.replace(original.settings, backend="native")
        super().__init__(original.graph, settings)
        self.store, self.variables = original.store, original.variables
        self.resources, self.snapshot = original.resources, original.snapshot
        self.backend = self._profiler = ProfilingBackend(settings.threads, settings.numerics)
        self._profiler.planned_threads = planned_threads or self._profiler.threads
        self._seconds: dict[tuple[str, str, str], float] = defaultdict(float)

    def runner(self, step: Step) -> HostKernel:
        key = step.context.scope, step.node.name, step.node.op

        def timed(inputs: Sequence[Any]) -> list[Any]:
            start = time.perf_counter()
            outputs = step.run(inputs)
            self._seconds[key] += time.perf_counter() - start
            return outputs

        # The nodes of a function are timed themselves.
        return step.run if called_functions(step.node, self.graph.library) else timed

    def take_times(self) -> list[KernelTime]:
        host, self._seconds = self._seconds, defaultdict(float)
        times = [
            KernelTime(f, (name,), f"host {op}", spent) for (f, name, op), spent in host.items()
        ]
        return times + [
            kernel for program in self._profiler.programs for kernel in program.take_times()
        ]
