"""Makes Ctrl-C end a command that is inside TensorFlow or XLA, which cannot be stopped."""

from __future__ import annotations

import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

STATUS = 128 + signal.SIGINT
MESSAGE = "Interrupted."

_GRACE_SECONDS = 1.0  # for KeyboardInterrupt to arrive and clean up


@contextmanager
def interruptible() -> Iterator[None]:
    """Python's handler waits for the main thread, but the wake-up byte is written at once."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    ended = threading.Event()
    receiver, sender = socket.socketpair()
    sender.setblocking(False)
    threading.Thread(target=_watch, args=(receiver, ended), daemon=True).start()
    previous = signal.set_wakeup_fd(sender.fileno())
    try:
        yield
    finally:
        ended.set()
        signal.set_wakeup_fd(previous)
        sender.close()


def _watch(receiver: socket.socket, ended: threading.Event) -> None:
    with receiver:
        while numbers := receiver.recv(64):
            if signal.SIGINT in numbers and not ended.wait(_GRACE_SECONDS):
                os.write(2, f"\n{MESSAGE}\n".encode())
                os._exit(STATUS)
