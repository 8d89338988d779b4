"""Checks of arrays of strings."""

from __future__ import annotations

from headrace.backends.native.llvm.python import Builtin


def holds_bytes(f: Builtin) -> int:
    items = f.elements(0)
    with f.loop(0, f.size(0)) as each:
        f.content(f.get(items, "ptr", each.index))
    return 0
