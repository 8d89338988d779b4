"""Ways to time calls, and to measure a process."""

from __future__ import annotations

import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

ROUND_SECONDS = 0.25


def timed_round(run: Callable[[], Any]) -> tuple[float, Any]:
    """The median seconds of a call, and the last call's result."""
    times, end = [], time.perf_counter() + ROUND_SECONDS
    while (start := time.perf_counter()) < end or len(times) < 2:
        result = run()
        times.append(time.perf_counter() - start)
    return statistics.median(times), result


def timed_pass(
    serve: Callable[[Any], Any], requests: Iterable[Any]
) -> tuple[np.ndarray, list[Any]]:
    """The seconds that each request took, and the answers."""
    times, answers = [], []
    for request in requests:
        start = time.perf_counter()
        answers.append(serve(request))
        times.append(time.perf_counter() - start)
    return np.array(times), answers


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peak_megabytes() -> float:
    """Linux only. Elsewhere it is NaN."""
    status = Path("/proc/self/status")
    if not status.exists():
        return float("nan")
    return int(status.read_text().split("VmHWM:")[1].split()[0]) / 1024
