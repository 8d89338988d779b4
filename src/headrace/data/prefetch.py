"""Reads a dataset on a thread of its own, a little ahead of its consumer."""

from __future__ import annotations

import atexit
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from queue import SimpleQueue
from typing import Any

import numpy as np

from headrace.backends.interface import Deadline
from headrace.errors import DataLossError, FailedPreconditionError, translate_errors
from headrace.forking import in_each_child
from headrace.ops.datasets import chunks
from headrace.ops.datasets.chunks import Chunk
from headrace.ops.datasets.reader import MANY, Reader
from headrace.runtime.log import Log
from headrace.runtime.session import Session

Turn = Callable[[], AbstractContextManager[None]]

_DEPTH = 3
"""Parcels that may wait for the consumer."""

# Small elements travel together, since waking a thread costs more than making one.
_PARCEL_BYTES = 1 << 17
_PARCEL_SECONDS = 0.002


def prefetched(
    session: Session, reader: Reader, turn: Turn, nest: Callable[[Iterator[Any]], Any], width: int
) -> Iterator[Any]:
    """Each parcel is made inside a `turn()`. `nest` makes an element of `width` tensors."""
    producer = _Producer(session, reader, turn)
    atexit.register(producer.stop)  # or it might be in compiled code while that is freed
    try:
        producer.start()
        while (parcel := producer.parcels.get()) is not None:
            if isinstance(parcel, BaseException):
                raise parcel
            producer.room.put(True)
            for chunk in parcel:
                if len(chunk) != width:
                    raise DataLossError(f"an element has {len(chunk)} tensors, not {width}")
                for components in zip(*chunk):
                    yield nest(iter(components))
    finally:
        atexit.unregister(producer.stop)
        producer.stop()


class _Producer(threading.Thread):
    def __init__(self, session: Session, reader: Reader, turn: Turn) -> None:
        super().__init__(name="headrace-prefetch", daemon=True)
        self._session, self._reader, self._deadline = session, reader, Deadline()
        self._turn, self._wanted = turn, 1
        self.parcels: SimpleQueue[list[Chunk] | BaseException | None] = SimpleQueue()
        self.room: SimpleQueue[bool] = SimpleQueue()
        for _ in range(_DEPTH):
            self.room.put(True)
        in_each_child(self._abandon)

    def _abandon(self) -> None:
        """A child lacks the thread, and shares its open files with the parent."""
        self.parcels, self.room = SimpleQueue(), SimpleQueue()
        self.parcels.put(FailedPreconditionError("this pass began before a fork; start a new one"))

    def stop(self) -> None:
        self._deadline.cancel()
        self.room.put(False)
        if self.is_alive() and threading.current_thread() is not self:
            self.join()

    def run(self) -> None:
        self._session.state.deadline, self._session.state.log = self._deadline, Log()
        try:
            with translate_errors():
                while self.room.get() and self._send_parcel():
                    self._deadline.check()
        except BaseException as error:
            self.parcels.put(error)
        else:
            self.parcels.put(None)

    def _send_parcel(self) -> bool:
        """False at the end."""
        parcel: list[Chunk] = []
        size, deadline = 0, time.perf_counter() + _PARCEL_SECONDS
        try:
            with self._turn():
                while size < _PARCEL_BYTES and (not parcel or time.perf_counter() < deadline):
                    if (chunk := self._reader.read(self._wanted)) is None:
                        return False
                    parcel.append(_owned(chunk))
                    size += (more := chunks.size_in_bytes(chunk))
                    fitting = _PARCEL_BYTES * chunks.length(chunk) // more
                    self._wanted = max(1, min(MANY, fitting))
            return True
        finally:
            self.parcels.put(parcel)


def _owned(chunk: Chunk) -> Chunk:
    """Such that the consumer may change each component."""
    owned: Chunk = []
    for x in chunk:
        is_free = x.flags.writeable and x.flags.c_contiguous
        is_shared = not is_free or any(np.may_share_memory(x, other) for other in owned)
        owned.append(x.copy() if is_shared else x)
    return owned
