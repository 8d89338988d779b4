"""Runs calls for the event loop. Cancelling the task that waits for one stops the call."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from headrace.backends.cpu.cores import usable_cores
from headrace.backends.interface import Deadline
from headrace.dtypes import Array
from headrace.errors import DeadlineExceededError
from headrace.runtime.call import Call
from headrace.serving import metrics
from headrace.serving.servable import Endpoint, Form

T = TypeVar("T")

# A quick call runs in the event loop. The fewer the cores, the less a thread of its own gains.
_QUICK_SECONDS = max(200e-6, 4e-3 / usable_cores())
_LOOP_SECONDS = 5 * _QUICK_SECONDS  # how long one that was quick for other values may take there
_MAX_QUICK_SHAPES = 1024
_CALLS = ("calls",)


class Runner:
    def __init__(self, threads: int) -> None:
        self._pool = ThreadPoolExecutor(threads, "headrace-call")
        self._brief = Deadline()
        self._trial = asyncio.Lock()
        metrics.queue_length[_CALLS] = 0

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    async def in_thread(self, function: Callable[..., T], *arguments: object) -> T:
        metrics.queue_length[_CALLS] += 1
        try:
            return await asyncio.wrap_future(self._pool.submit(function, *arguments))
        finally:
            metrics.queue_length[_CALLS] -= 1

    async def run(self, endpoint: Endpoint, arrays: Sequence[Array]) -> list[Array]:
        shapes = tuple([x.shape for x in arrays])
        if (call := endpoint.quick.get(shapes)) and not endpoint.servable.writes:
            start = time.perf_counter()
            self._brief.restart(_LOOP_SECONDS)
            try:
                results = call.if_ready(self._brief, arrays)
            except DeadlineExceededError:
                results = None  # it has changed nothing, so it can start again in a thread
            seconds = time.perf_counter() - start
            if results is None or seconds > _LOOP_SECONDS:
                del endpoint.quick[shapes]
            if results is not None:
                _count(seconds)
                return results
        form = endpoint.form_of(arrays)
        if form is None or endpoint.is_proven(form):
            return await self._run_in_thread(endpoint, form, arrays)
        endpoint.admit(form)
        async with self._trial:  # or calls that wait for the compiler could take every thread
            return await self._run_in_thread(endpoint, form, arrays)

    async def _run_in_thread(
        self, endpoint: Endpoint, form: Form | None, arrays: Sequence[Array]
    ) -> list[Array]:
        deadline = Deadline()

        def timed() -> tuple[Call, list[Array], float, float]:
            call = endpoint.call(as_declared=form is None)
            # Under load, time on the clock is mostly spent waiting for the GIL.
            start, worked = time.perf_counter(), time.thread_time()
            results = call.until(deadline, arrays)
            return call, results, time.perf_counter() - start, time.thread_time() - worked

        try:
            call, results, seconds, work = await self.in_thread(timed)
        finally:
            deadline.cancel()
        endpoint.note_answer(form)
        if work < _QUICK_SECONDS:
            if len(endpoint.quick) >= _MAX_QUICK_SHAPES:
                endpoint.quick.clear()
            endpoint.quick[tuple([x.shape for x in arrays])] = call
        _count(seconds)
        return results


def _count(seconds: float) -> None:
    metrics.graph_runs[()] += 1
    metrics.graph_run_time[()] += int(seconds * 1e6)
