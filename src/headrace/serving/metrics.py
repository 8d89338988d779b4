"""Prometheus metrics, under TensorFlow Serving's names and with its buckets.

They are plain lists and numbers until they are scraped: the client library's own take a lock and
search their buckets one by one, which lasts longer than a small model's call.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.registry import Collector

Labels = tuple[str, ...]

_REGISTRY = CollectorRegistry()
ProcessCollector(registry=_REGISTRY)


class Numbers(defaultdict[Labels, int], Collector):
    """A count or a level for each set of labels."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__

    def __init__(self, name: str, text: str, *labels: str, kind: str = "unknown") -> None:
        """The library would rename a counter whose name does not end in `_total`."""
        super().__init__(int)
        self._name, self._text, self._labels = name, text, labels
        self._kind = "counter" if name.endswith("_total") else kind
        _REGISTRY.register(self)

    def collect(self) -> Iterator[Metric]:
        metric = Metric(self._name.removesuffix("_total"), self._text, self._kind)
        for values, number in list(self.items()):
            metric.add_sample(self._name, dict(zip(self._labels, values)), number)
        yield metric


class Histogram(Collector):
    def __init__(self, name: str, text: str, bounds: list[float], *labels: str) -> None:
        self._name, self._text, self._bounds, self._labels = name, text, bounds, labels
        self._cells = defaultdict[Labels, list[float]](lambda: [0] * (len(bounds) + 2))
        """A count for each bucket, and then the sum."""
        _REGISTRY.register(self)

    def observe(self, labels: Labels, value: float) -> None:
        cell = self._cells[labels]
        cell[bisect_left(self._bounds, value)] += 1
        cell[-1] += value

    def collect(self) -> Iterator[Metric]:
        metric = Metric(self._name, self._text, "histogram")
        limits = [*(f"{bound:g}" for bound in self._bounds), "+Inf"]
        for values, (*counts, total) in list(self._cells.items()):
            labels = dict(zip(self._labels, values))
            for limit, count in zip(limits, accumulate(counts)):
                metric.add_sample(f"{self._name}_bucket", labels | {"le": limit}, count)
            metric.add_sample(f"{self._name}_sum", labels, total)
            metric.add_sample(f"{self._name}_count", labels, sum(counts))
        yield metric


def page() -> bytes:
    return generate_latest(_REGISTRY)


def _powers(first: float, factor: float, count: int) -> list[float]:
    return [first * factor**i for i in range(count)]


_MICROSECONDS = _powers(10, 1.8, 33)
_SERVING, _BATCHING = ":tensorflow:serving:", ":tensorflow:serving:batching_session:"
_LOADER = ":tensorflow:cc:saved_model:"

requests = Numbers(f"{_SERVING}request_count", "Requests.", "model_name", "status")
request_latency = Histogram(
    f"{_SERVING}request_latency",
    "Microseconds for a request that succeeded.",
    _MICROSECONDS,
    *("model_name", "API", "entrypoint"),
)
runtime_latency = Histogram(
    f"{_SERVING}runtime_latency",
    "Microseconds from a request's inputs to its outputs.",
    _MICROSECONDS,
    *("model_name", "API", "runtime"),
)
example_counts = Histogram(
    f"{_SERVING}request_example_counts", "Examples in a request.", _powers(1, 2, 15), "model"
)
examples = Numbers(f"{_SERVING}request_example_count_total", "Examples.", "model")
warm_up_latency = Histogram(
    f"{_SERVING}model_warmup_latency",
    "Microseconds for a version's warm-up requests.",
    _MICROSECONDS,
    *("model_path", "status"),
)
load_attempts = Numbers(f"{_LOADER}load_attempt_count", "Loads.", "model_path", "status")
load_latency = Numbers(f"{_LOADER}load_latency", "Microseconds spent on loading.", "model_path")
graph_runs = Numbers(":tensorflow:core:graph_runs", "Calls of a model.")
graph_run_time = Numbers(":tensorflow:core:graph_run_time_usecs", "Microseconds in those calls.")
queuing_latency = Histogram(
    f"{_BATCHING}queuing_latency",
    "Microseconds that a request waited for its batch.",
    _powers(100, 1.2, 52),
    "thread_pool_name",
)
batches = Numbers(f"{_BATCHING}wrapped_run_count", "Batches.")

compiles = Numbers(
    "headrace_compiles_total",
    "Programs built, before a version took traffic or while it was serving.",
    *("model_name", "when"),
)
queue_length = Numbers(
    "headrace_queue_length",
    "Requests in hand, calls that run or wait for a thread, and rows that wait for a batch.",
    "queue",
    kind="gauge",
)
batch_size = Histogram("headrace_batch_size", "Rows in a batch.", _powers(1, 2, 15), "model_name")
