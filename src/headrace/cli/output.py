"""Everything that the commands print. A model's names never reach the terminal as they are."""

from __future__ import annotations

import json
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click

from headrace.errors import printable

_CLEAR_LINE = "\r\x1b[K"


def say(line: str = "") -> None:
    encoding = sys.stdout.encoding or "utf-8"
    click.echo(printable(line).encode(encoding, "backslashreplace").decode(encoding))


def say_table(rows: Iterable[Sequence[object]], indent: str = "  ") -> None:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    for row in cells:
        say((indent + "  ".join(map(str.ljust, row, widths))).rstrip())


def say_json(report: Any) -> None:
    click.echo(json.dumps(report, indent=2))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def byte_size(count: float) -> str:
    return _scaled(count, (("GB", 1e9), ("MB", 1e6), ("KB", 1e3), ("bytes", 1)))


def duration(seconds: float) -> str:
    return _scaled(seconds, (("s", 1), ("ms", 1e-3), ("us", 1e-6)))


def _scaled(amount: float, units: Sequence[tuple[str, float]]) -> str:
    rounded = float(f"{amount:.3g}")
    unit, scale = next((each for each in units if rounded >= each[1]), units[-1])
    return f"{rounded / scale:g} {unit}"


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """A status line on stderr, if that is a terminal. It is gone when the block ends."""
    is_shown = sys.stderr.isatty()

    def show(status: str) -> None:
        if is_shown:
            width = shutil.get_terminal_size().columns - 1  # a wrapped line cannot be cleared
            sys.stderr.write(_CLEAR_LINE + printable(status)[:width])
            sys.stderr.flush()

    try:
        yield show
    finally:
        show("")
        is_shown = False


def short_name(node: str) -> str:
    """Without the calls that saving a model wraps around every node."""
    return re.sub(r"^((Stateful)?PartitionedCall(_\d+)?/)+", "", node)
