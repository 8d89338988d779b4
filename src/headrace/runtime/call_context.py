"""Thread-local state of the current call: its deadline, its log and its depth."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

from headrace.backends.interface import Deadline
from headrace.runtime.log import Log

if TYPE_CHECKING:
    from headrace.formats.checkpoints.checkpoint import Entry

NO_DEADLINE = Deadline()


class CallContext(threading.local):
    deadline = NO_DEADLINE
    log = Log()
    depth = 0
    on_host = False
    """Compile nothing: the call runs once, as a restore does."""
    saved: list[Entry] | None = None
    """Where the save ops put their tensors, while the user is saving the model."""
