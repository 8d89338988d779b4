"""Joins concurrent requests along their first axis, and gives each its own rows back."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Coroutine, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array
from headrace.errors import InvalidArgumentError
from headrace.serving import metrics
from headrace.serving.config import Batching
from headrace.serving.runner import Runner
from headrace.serving.servable import Endpoint
from headrace.serving.status import UnavailableError, log

_CHECKED_BATCHES = 4
_MAX_PADDED_ELEMENTS = 1 << 24  # of a batch. One long request must not blow up all the others.
_ROWS, _POOL = ("batch_rows",), ("model_server_batch_threads",)


@dataclass(eq=False)
class _Part:
    """A request, or some of its rows."""

    arrays: Sequence[Array]
    answer: asyncio.Future[list[Array]] = field(default_factory=asyncio.Future)
    arrived: float = field(default_factory=time.monotonic)

    def __len__(self) -> int:
        return len(self.arrays[0])


@dataclass
class _Queue:
    """Of parts whose shapes can be joined."""

    parts: deque[_Part] = field(default_factory=deque)
    rows: int = 0
    is_full: asyncio.Event = field(default_factory=asyncio.Event)


class Batcher:
    """That of one endpoint. `slots` limits the batches that run at once, in the whole server."""

    def __init__(
        self, endpoint: Endpoint, parameters: Batching, runner: Runner, slots: asyncio.Semaphore
    ) -> None:
        self._endpoint, self._parameters = endpoint, parameters
        self._runner, self._slots = runner, slots
        self._queues: dict[Hashable, _Queue] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._checks_left = _CHECKED_BATCHES
        shapes = (x.shape for x in (*endpoint.inputs.values(), *endpoint.outputs.values()))
        self._has_rows = bool(endpoint.inputs) and all(
            x is None or x[:1] == (None,) for x in shapes
        )

    async def run(self, arrays: Sequence[Array]) -> list[Array]:
        endpoint, limits = self._endpoint, self._parameters
        lengths = {len(x) if x.ndim and x.size else 0 for x in arrays}
        # A batch that fails runs again in parts, which must not write state twice.
        is_safe = self._has_rows and endpoint.has_answered and not endpoint.servable.writes
        rows = lengths.pop() if len(lengths) == 1 else 0
        if self._has_rows and rows > limits.max_request_size:
            sizes = f"{rows} is larger than maximum input batch size {limits.max_request_size}"
            raise InvalidArgumentError(f"Task size {sizes}")
        if not (is_safe and rows):
            return await self._runner.run(endpoint, arrays)
        if sum(queue.rows for queue in self._queues.values()) + rows > limits.max_enqueued:
            raise UnavailableError("The batch scheduling queue to which this task was sent is full")
        if rows <= limits.max_size:
            return await self._enqueue(arrays)
        size = limits.max_size
        pieces = [[x[start : start + size] for x in arrays] for start in range(0, rows, size)]
        answers = await asyncio.gather(*map(self._enqueue, pieces))
        columns = list(zip(*answers))
        if self._has_rows and all(len({x.shape[1:] for x in xs}) == 1 for xs in columns):
            return [*map(np.concatenate, columns)]
        return await self._runner.run(endpoint, arrays)

    def _enqueue(self, arrays: Sequence[Array]) -> asyncio.Future[list[Array]]:
        key = tuple(x.ndim if self._parameters.pads else x.shape[1:] for x in arrays)
        if key not in self._queues:
            self._queues[key] = _Queue()
            self._spawn(self._drain(key))
        queue = self._queues[key]
        queue.parts.append(part := _Part(arrays))
        self._count(queue, len(part))
        return part.answer

    def _count(self, queue: _Queue, rows: int) -> None:
        queue.rows += rows
        metrics.queue_length[_ROWS] += rows
        (queue.is_full.set if queue.rows >= self._parameters.max_size else queue.is_full.clear)()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _drain(self, key: Hashable) -> None:
        queue = self._queues[key]
        while queue.parts:
            if (left := queue.parts[0].arrived + self._parameters.timeout - time.monotonic()) > 0:
                timer = asyncio.get_running_loop().call_later(left, queue.is_full.set)
                await queue.is_full.wait()
                timer.cancel()
            await self._slots.acquire()
            self._start(self._take(queue))
        del self._queues[key]

    def _take(self, queue: _Queue) -> list[_Part]:
        batch: list[_Part] = []
        rows = 0
        while queue.parts and rows + len(part := queue.parts[0]) <= self._parameters.max_size:
            if batch and self._parameters.pads and _is_mostly_padding([*batch, part]):
                break
            self._count(queue, -len(queue.parts.popleft()))
            if not part.answer.done():
                metrics.queuing_latency.observe(_POOL, (time.monotonic() - part.arrived) * 1e6)
                batch.append(part)
                rows += len(part)
        return batch

    def _start(self, batch: list[_Part]) -> None:
        if not batch:
            self._slots.release()
            return
        metrics.batches[()] += 1
        metrics.batch_size.observe((self._endpoint.servable.name,), sum(map(len, batch)))
        self._spawn(self._answer(batch)).add_done_callback(lambda _: self._slots.release())

    async def _answer(self, batch: list[_Part]) -> None:
        """If the batch fails, or loses a client, which may be what holds it up, it is halved."""
        if not (batch := [part for part in batch if not part.answer.done()]):
            return
        attempt = asyncio.create_task(self._try(batch))
        waited: list[asyncio.Future[Any]] = [attempt, *(part.answer for part in batch)]
        await asyncio.wait(waited, return_when=asyncio.FIRST_COMPLETED)
        attempt.cancel()
        await self._answer(batch[: len(batch) // 2])
        await self._answer(batch[len(batch) // 2 :])

    async def _try(self, batch: list[_Part]) -> None:
        try:
            answers = await self._together(batch) if self._has_rows else None
            if answers is None and len(batch) == 1:
                answers = [await self._runner.run(self._endpoint, batch[0].arrays)]
        except Exception as error:
            if len(batch) == 1 and not batch[0].answer.done():
                batch[0].answer.set_exception(error)
            return
        for part, answer in zip(batch, answers or ()):
            if not part.answer.done():
                part.answer.set_result(answer)

    async def _together(self, batch: list[_Part]) -> list[list[Array]] | None:
        """None if the outputs turn out not to go row by row."""
        ends = [*accumulate(map(len, batch))]
        size = next((n for n in self._parameters.allowed_sizes if n >= ends[-1]), ends[-1])
        joined = [_joined(column, size) for column in zip(*(part.arrays for part in batch))]
        results = await self._runner.run(self._endpoint, joined)
        spans = [slice(end - len(part), end) for part, end in zip(batch, ends)]
        if any(x.shape[:1] != (size,) for x in results):
            self._give_up("an output has no row for each row of the inputs")
        elif self._checks_left and len(batch) > 1 and await self._mixes(joined, results, spans):
            self._give_up("a row's outputs depend on the other rows, or on chance")
        return [[x[span] for x in results] for span in spans] if self._has_rows else None

    async def _mixes(self, joined: list[Array], results: list[Array], spans: list[slice]) -> bool:
        """Whether the first or the last request's answer changes if it has the batch to itself."""
        tested = False
        for span in spans[0], spans[-1]:
            rows = np.full(len(joined[0]), span.start)
            rows[span] = range(span.start, span.stop)
            if not all(map(np.array_equal, own := [x[rows] for x in joined], joined)):
                again, tested = await self._runner.run(self._endpoint, own), True
                if not all(x.ndim and _agree(x[span], y[span]) for x, y in zip(again, results)):
                    return True
        self._checks_left = max(self._checks_left - tested, 0)
        return False

    def _give_up(self, reason: str) -> None:
        if self._has_rows:
            names = self._endpoint.signature, self._endpoint.servable.name
            log.warning("Signature %r of %r is no longer batched: %s", *names, reason)
        self._has_rows = False


def _longest(arrays: Sequence[Array]) -> tuple[int, ...]:
    return tuple(map(max, zip(*(x.shape[1:] for x in arrays))))


def _is_mostly_padding(batch: list[_Part]) -> bool:
    columns = list(zip(*(part.arrays for part in batch)))
    padded = sum(map(len, batch)) * sum(np.prod(_longest(xs), dtype=float) for xs in columns)
    return bool(padded - sum(x.size for xs in columns for x in xs) > _MAX_PADDED_ELEMENTS)


def _joined(arrays: Sequence[Array], size: int) -> Array:
    """As in TensorFlow Serving, each is padded with its first element, and the batch with a row."""
    if len(arrays) == 1 and len(arrays[0]) == size:
        return arrays[0]
    joined, start = np.empty((size, *_longest(arrays)), arrays[0].dtype), 0
    for x in arrays:
        rows = joined[start : start + len(x)]
        if rows.shape != x.shape:
            rows[...] = x.flat[:1]
        rows[tuple(map(slice, x.shape))] = x
        start += len(x)
    joined[start:] = joined[:1]
    return joined


def _agree(a: Array, b: Array) -> bool:
    if a.shape != b.shape or not (dtypes.is_float(a.dtype) or dtypes.is_complex(a.dtype)):
        return np.array_equal(a, b)
    a, b = a.astype(np.complex128), b.astype(np.complex128)
    scale = np.abs(b[np.isfinite(b)]).max(initial=0)
    return np.allclose(a, b, rtol=0, atol=1e-4 * scale, equal_nan=True)
