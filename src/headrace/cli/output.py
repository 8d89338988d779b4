"""Everything that the commands print. A model's names never reach the terminal as they are."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import click

from headrace.errors import printable

_NEVER_WRAPS = 1 << 30


def say(line: str = "") -> None:
    encoding = sys.stdout.encoding or "utf-8"
    click.echo(printable(line).encode(encoding, "backslashreplace").decode(encoding))


def say_table(rows: Iterable[Sequence[object]], indent: str = "  ") -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table.grid(padding=(0, 2))
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    for line in Console(width=_NEVER_WRAPS).render_lines(table, pad=False):
        say((indent + "".join(piece.text for piece in line)).rstrip())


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


def short_name(node: str) -> str:
    """Without the calls that saving a model wraps around every node."""
    return re.sub(r"^((Stateful)?PartitionedCall(_\d+)?/)+", "", node)
