"""A timeout for a model's restore and init ops."""

from __future__ import annotations

import time

from headrace.backends.interface import Deadline
from headrace.errors import DeadlineExceededError

DEFAULT_SECONDS = 60.0

_FREE_STEPS = 10_000


class LoadingClock(Deadline):
    """It starts only once the model is seen to loop, since reading weights may take any time."""

    def __init__(self, timeout: float | None) -> None:
        super().__init__()
        self._seconds, self._steps, self._start = timeout or DEFAULT_SECONDS, 0, 0.0

    def check(self) -> None:
        self._steps += 1
        if self._steps <= _FREE_STEPS:
            self._start = time.monotonic()
        elif time.monotonic() - self._start > self._seconds:
            raise DeadlineExceededError(
                f"loading has looped for {self._seconds:g} s; a longer timeout allows more"
            )
