"""Runs the host calls that a program announces on other threads, while the program goes on."""

from __future__ import annotations

import contextlib
import functools
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from queue import SimpleQueue
from threading import Thread
from typing import Any

import numpy as np

from headrace.artifact.executable import MAX_AHEAD, HostKernel
from headrace.backends.interface import Deadline
from headrace.errors import Error
from headrace.forking import new_lock
from headrace.platforms import system

_Outcome = list[Any] | Error

_LONG_SECONDS = 150e-6  # a shorter call mostly holds the GIL


class _Workers:
    """Daemons, since a `ThreadPoolExecutor` that Ctrl-C meets as it starts one blocks the exit."""

    def __init__(self, count: int) -> None:
        self._queue: SimpleQueue[tuple[Future[_Outcome], Callable[[], _Outcome]]] = SimpleQueue()
        for _ in range(count):
            Thread(target=self._serve, name="headrace-host", daemon=True).start()

    def submit(self, work: Callable[[], _Outcome]) -> Future[_Outcome]:
        self._queue.put((future := Future[_Outcome](), work))
        return future

    def _serve(self) -> None:
        while True:
            self._run(*self._queue.get())

    def _run(self, future: Future[_Outcome], work: Callable[[], _Outcome]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)


@functools.cache
def _pool(threads: int) -> _Workers:
    """All calls with this setting share it. The caller is one of the threads."""
    return _Workers(threads - 1)


system.register_at_fork(after_in_child=_pool.cache_clear)


@dataclass(eq=False)
class _Job:
    number: int
    inputs: Sequence[Any]
    future: Future[_Outcome] | None = None
    outcome: _Outcome | None = None
    """If the calling thread has run it early."""

    def withdraw(self) -> bool:
        """Whether no thread has begun it. Then none of the pool's will."""
        return self.outcome is None and (self.future is None or self.future.cancel())


class Overlap:
    """The announced work of one run of a program. Only that run's thread uses it."""

    def __init__(self, kernels: Mapping[int, HostKernel], threads: int, deadline: Deadline) -> None:
        self._kernels, self._threads, self._deadline = kernels, threads, deadline
        self._jobs: list[_Job] = []
        self._window = 2 * threads
        """So many results at most are made before the program asks for them."""

    def announce(self, number: int, inputs: Sequence[Any]) -> None:
        if sum(job.number == number for job in self._jobs) <= MAX_AHEAD:
            self._jobs.append(_Job(number, inputs))
            self._submit()

    def run(self, number: int, inputs: Sequence[Any]) -> list[Any]:
        """What the kernel gives or raises, whichever thread ran it."""
        job = self._claim(number, inputs)
        if job is None or job.withdraw():
            return self._kernels[number](inputs)
        if job.outcome is None:
            assert job.future
            while not job.future.done() and self._run_another():
                self._deadline.check()
            job.outcome = job.future.result()
        if isinstance(job.outcome, Error):
            raise job.outcome
        return job.outcome

    def run_each(
        self, number: int, calls: Iterable[Sequence[Any]], ahead: int
    ) -> Iterator[_Outcome]:
        """In order, with so many announced `ahead` of the one that runs."""
        waiting: deque[Sequence[Any]] = deque()
        run = functools.partial(self.run, number)
        for inputs in calls:
            self.announce(number, inputs)
            waiting.append(inputs)
            if len(waiting) > ahead:
                yield _outcome(run, waiting.popleft())
        while waiting:
            yield _outcome(run, waiting.popleft())

    def close(self) -> None:
        """Work that has begun runs to its end, but nobody waits for it."""
        while self._jobs:
            self._jobs.pop().withdraw()

    def finish(self) -> None:
        """As `close`, but it waits for the work that has begun."""
        wait([job.future for job in self._jobs if job.future and not job.future.cancel()])
        self._jobs.clear()

    def _claim(self, number: int, inputs: Sequence[Any]) -> _Job | None:
        """Takes it out of the queue, with those of the iterations that the program skipped."""
        own = [job for job in self._jobs if job.number == number]
        found = next((job for job in own if all(map(_are_same, job.inputs, inputs))), None)
        if found:
            for job in own[: own.index(found)]:
                job.withdraw()
                self._jobs.remove(job)
            self._jobs.remove(found)
            self._submit()
        return found

    def _submit(self) -> None:
        for job in self._jobs[: self._window]:
            if job.future is None:
                with contextlib.suppress(RuntimeError):  # no thread is to be had, as during exit
                    work = functools.partial(self._work, job.number, job.inputs)
                    job.future = _pool(self._threads).submit(work)

    def _run_another(self) -> bool:
        job = next((job for job in self._jobs[: self._window] if job.withdraw()), None)
        if job:
            job.outcome = _outcome(self._kernels[job.number], job.inputs)
        return job is not None

    def _work(self, number: int, inputs: Sequence[Any]) -> _Outcome:
        # A child that was forked now would find the locks of a library, or an import's, taken.
        with new_lock(), np.errstate(all="ignore"):
            return _outcome(self._kernels[number], inputs)


def _outcome(kernel: HostKernel, inputs: Sequence[Any]) -> _Outcome:
    try:
        return kernel(inputs)
    except Error as error:
        return error


def outcomes(
    kernel: HostKernel, calls: Sequence[Sequence[Any]], threads: int, deadline: Deadline
) -> Iterator[_Outcome]:
    """Of each call in turn. Once one has taken long, those after it are announced."""
    remaining = iter(calls)
    for number, inputs in enumerate(remaining):
        start = time.perf_counter()
        outcome = _outcome(kernel, inputs)
        is_long = number > 0 and time.perf_counter() - start > _LONG_SECONDS
        yield outcome
        if is_long and threads > 1:
            with contextlib.closing(Overlap({0: kernel}, threads, deadline)) as overlap:
                yield from overlap.run_each(0, remaining, min(2 * threads, MAX_AHEAD) - 1)


def _are_same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not np.ndarray or a.shape != b.shape:
        return a is b
    return bool(a.tolist() == b.tolist() if a.dtype.hasobject else a.tobytes() == b.tobytes())
