"""The steps of a request that REST and gRPC share: admission, choice of version, run, metrics."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from time import perf_counter
from types import TracebackType
from typing import Self, TypeVar

from headrace.backends.cpu.cores import usable_cores
from headrace.dtypes import Array
from headrace.errors import StatusCode
from headrace.serving import metrics
from headrace.serving.batching import Batcher
from headrace.serving.config import Batching
from headrace.serving.manager import Choice, Manager
from headrace.serving.options import Options
from headrace.serving.runner import Runner
from headrace.serving.servable import Endpoint, Servable
from headrace.serving.status import Status, TooLargeError, UnavailableError, log

T = TypeVar("T")

SMALL_BYTES = 1 << 16
"""Up to this size, reading or writing a message in the event loop beats handing it to a thread."""

LARGEST_IN_HAND = 4
"""The requests in hand may together be as large as this many of the largest."""

_IN_HAND = ("requests",)


class Service:
    def __init__(self, options: Options, batching: Batching | None) -> None:
        self.options, self.manager = options, Manager(options, batching)
        batch_threads = batching.threads if batching else 0
        self.runner = Runner(max(options.concurrent_calls or 4 * usable_cores(), batch_threads))
        self.batch_slots = asyncio.Semaphore(batch_threads)
        self.room = LARGEST_IN_HAND * options.max_request_bytes
        metrics.queue_length[_IN_HAND] = 0

    async def by_size(self, size: int, function: Callable[..., T], *arguments: object) -> T:
        if size <= SMALL_BYTES:
            return function(*arguments)
        return await self.runner.in_thread(function, *arguments)


class Visit:
    """One request, while it is in hand. Its version stays loaded for that long."""

    __slots__ = ("_api", "_bytes", "_entrypoint", "_servable", "_service", "_start", "model_name")

    def __init__(self, service: Service, api: str, entrypoint: str, model_name: str = "") -> None:
        self._service, self._api, self._entrypoint = service, api, entrypoint
        self.model_name = model_name
        self._servable: Servable | None = None
        self._bytes, self._start = 0, perf_counter()

    def __enter__(self) -> Self:
        metrics.queue_length[_IN_HAND] += 1
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        service, name = self._service, self.model_name
        metrics.queue_length[_IN_HAND] -= 1
        service.room += self._bytes
        if self._servable:
            self._servable.users -= 1
        elif name not in service.manager.models:
            name = ""  # or clients could make labels without end
        if error is None:
            metrics.requests[name, "OK"] += 1
            microseconds = (perf_counter() - self._start) * 1e6
            metrics.request_latency.observe((name, self._api, self._entrypoint), microseconds)
        elif isinstance(error, asyncio.CancelledError):
            metrics.requests[name, StatusCode.CANCELLED.name] += 1
        else:
            metrics.requests[name, (status := Status(error)).code.name] += 1
            if status.code is StatusCode.INTERNAL:
                log.error("%s on %r failed: %s", self._api, name, status.message)

    def require_fits(self, size: int) -> None:
        if size > (limit := self._service.options.max_request_bytes):
            problem = f"The request, or what it unpacks to, is larger than {limit} bytes"
            raise TooLargeError(f"{problem} (--max_request_bytes)")

    def hold(self, size: int) -> None:
        """The request takes at least this many bytes, as it came or once it is unpacked."""
        service, options = self._service, self._service.options
        self.require_fits(size)
        more = max(size - self._bytes, 0)
        if more > service.room or metrics.queue_length[_IN_HAND] > options.max_queued_requests:
            raise UnavailableError("The server has too many requests in hand")
        service.room -= more
        self._bytes += more

    def open(self, name: str, choice: Choice) -> Servable:
        self.model_name = name
        self._servable = servable = self._service.manager.find(name, choice)
        servable.users += 1
        return servable

    async def run(self, endpoint: Endpoint, arrays: list[Array], api: str) -> list[Array]:
        service, servable, start = self._service, endpoint.servable, perf_counter()
        if servable.batching:
            if endpoint.batcher is None:
                slots = service.batch_slots
                endpoint.batcher = Batcher(endpoint, servable.batching, service.runner, slots)
            results = await endpoint.batcher.run(arrays)
        else:
            results = await service.runner.run(endpoint, arrays)
        # Dashboards select TensorFlow Serving's own name for its runtime.
        metrics.runtime_latency.observe((servable.name, api, "TF1"), (perf_counter() - start) * 1e6)
        return results

    def count_examples(self, count: int) -> None:
        metrics.example_counts.observe((self.model_name,), count)
        metrics.examples[self.model_name,] += count
