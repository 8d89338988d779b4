"""A line on the terminal that says what a command is doing, and how far it has got."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from headrace.errors import printable

if TYPE_CHECKING:
    from rich.live import Live

_BAR_WIDTH = 24


class StatusLine:
    """rich is imported only once there is something to show, which a warm start has not."""

    def __init__(self) -> None:
        self.is_shown = sys.stderr.isatty()
        self._live: Live | None = None

    def __call__(self, status: str, done: float | None = None) -> None:
        """`done`, from 0 to 1, adds a bar. An empty status clears the line."""
        if not (self.is_shown and status):
            if self._live:
                self._live.stop()
            return
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        line = Table.grid(padding=(0, 1))
        bar = [] if done is None else [ProgressBar(1, done, _BAR_WIDTH)]
        line.add_row(*bar, Text(printable(status), no_wrap=True, overflow="ellipsis"))
        self._started().update(line, refresh=True)

    def _started(self) -> Live:
        from rich.console import Console
        from rich.live import Live

        self._live = self._live or Live(
            console=Console(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        if not self._live.is_started:
            self._live.start()
            self._live.console.show_cursor()  # a second Ctrl-C leaves no time to restore it
        return self._live


@contextmanager
def progress() -> Iterator[StatusLine]:
    """On stderr, if that is a terminal. The line is gone when the block ends."""
    line = StatusLine()
    try:
        yield line
    finally:
        line("")
        line.is_shown = False
