"""One round of timed calls."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any

ROUND_SECONDS = 0.25


def timed_round(run: Callable[[], Any]) -> tuple[float, Any]:
    """The median seconds of a call, and the last call's result."""
    times, end = [], time.perf_counter() + ROUND_SECONDS
    while (start := time.perf_counter()) < end or len(times) < 2:
        result = run()
        times.append(time.perf_counter() - start)
    return statistics.median(times), result
