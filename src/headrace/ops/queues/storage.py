"""What a queue holds, the order in which it gives that back, and waiting for other threads."""

from __future__ import annotations

import copy
import heapq
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from headrace.errors import CancelledError, DeadlineExceededError, OutOfRangeError
from headrace.forking import in_each_child, new_lock
from headrace.ops.context import Host
from headrace.ops.random.philox import SingleWords

PATIENCE_SECONDS = 5.0
"""How long a call with no timeout waits on a queue that no other thread changes."""

_NAP_SECONDS = 0.05

Element = Sequence[Any]


class Fifo(deque[Element]):
    put, take, put_back = deque.append, deque.popleft, deque.appendleft


@dataclass(order=True)
class _Ranked:
    priority: int
    element: Element = field(compare=False)


class ByPriority(list[_Ranked]):
    """`heapq` breaks ties as the heap in TensorFlow's C++ library does."""

    def put(self, element: Element) -> None:
        heapq.heappush(self, _Ranked(int(element[0]), element))

    def take(self) -> Element:
        return heapq.heappop(self).element

    put_back = put


class Shuffled(list[Element]):
    words: SingleWords
    put = put_back = list.append

    def take(self) -> Element:
        index = next(self.words) % len(self)
        self[index], self[-1] = self[-1], self[index]
        return self.pop()


class Content:
    """Those who put take turns in the order of their coming, and so do those who take."""

    def __init__(self, items: Any, capacity: float, reserve: int, is_closed: bool = False) -> None:
        """While it is open, `reserve` elements stay in it."""
        self.items, self.capacity, self.reserve = items, capacity, reserve
        self.is_closed = is_closed
        self._changed, self._changed_at = threading.Condition(new_lock()), 0.0
        self._putting, self._taking = deque[object](), deque[object]()
        in_each_child(self._forget_other_threads)

    def __reduce__(self) -> tuple[Any, ...]:
        with self._changed:
            return Content, (copy.copy(self.items), self.capacity, self.reserve, self.is_closed)

    def _forget_other_threads(self) -> None:
        self._putting.clear()
        self._taking.clear()

    def _announce(self) -> None:
        self._changed_at = time.monotonic()
        self._changed.notify_all()

    def _wait(self, host: Host, is_ready: Callable[[], bool], state: str) -> None:
        """TensorFlow would wait for ever. Nobody can tell what another thread is going to do."""
        start = time.monotonic()
        while not is_ready():
            host.check_deadline()
            if threading.active_count() == 1:
                raise DeadlineExceededError(f"the queue {state}, and there is no other thread")
            idle = time.monotonic() - max(start, self._changed_at)
            if idle > PATIENCE_SECONDS and not host.has_timeout:
                problem = f"no other thread has changed it for {PATIENCE_SECONDS:g} seconds"
                advice = "To wait longer, load the model with a timeout"
                raise DeadlineExceededError(f"the queue {state}, and {problem}. {advice}")
            self._changed.wait(_NAP_SECONDS)

    @contextmanager
    def _in_line(self, line: deque[object]) -> Iterator[Callable[[], bool]]:
        """Gives a test of whether it is this thread's turn."""
        with self._changed:
            line.append(ticket := object())
            try:
                yield lambda: line[0] is ticket
            finally:
                line.remove(ticket)
                self._changed.notify_all()

    def put(self, host: Host, elements: Sequence[Element]) -> None:
        with self._in_line(self._putting) as is_first:

            def is_ready() -> bool:
                return self.is_closed or (is_first() and len(self.items) < self.capacity)

            for element in elements:
                self._wait(host, is_ready, "is full")
                if self.is_closed:
                    raise CancelledError("the queue is closed")
                self.items.put(element)
                self._announce()

    def take(self, host: Host, count: int, may_be_fewer: bool) -> list[Element]:
        """It takes elements as they come, so it may ask for more than fit. If it fails, they go
        back. A queue with priorities waits for all, to give them in order.
        """
        taken: list[Element] = []
        with self._in_line(self._taking) as is_first:

            def is_ready() -> bool:
                needed = count - len(taken) if isinstance(self.items, ByPriority) else 1
                return is_first() and (self.is_closed or len(self.items) >= self.reserve + needed)

            try:
                while len(taken) < count:
                    self._wait(host, is_ready, f"has too few elements to give {count}")
                    if (have := len(taken) + len(self.items)) < count and self.is_closed:
                        if not (may_be_fewer and have):
                            raise OutOfRangeError(
                                f"the queue is closed, with {have} of {count} elements"
                            )
                        count = have
                        continue
                    taken.append(self.items.take())
                    self._announce()
            except BaseException:
                for element in reversed(taken):
                    self.items.put_back(element)
                raise
        return taken

    def close(self, host: Host, cancels_waiting: bool) -> None:
        with self._in_line(self._putting) as is_first:
            if not cancels_waiting:
                self._wait(host, is_first, "is full, with elements still to come")
                if self.is_closed:
                    raise CancelledError("the queue is closed already")
            self.is_closed = True
            self._announce()
