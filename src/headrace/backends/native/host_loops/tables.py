"""Lookups. Each takes keys, a dict of rows, the values, their size, a default and the result."""

from __future__ import annotations

from headrace.backends.native.llvm.assembler import Reg
from headrace.backends.native.llvm.python import Builtin, Cell


def find_strings(f: Builtin) -> int:
    keys, width = f.elements(0), f.integer(3)
    with f.loop(0, f.size(0)) as each:
        f.content(key := f.get(keys, "ptr", each.index))  # so that hashing it runs no Python
        _find(f, key, width, each.index)
    return 0


def find_integers(f: Builtin) -> int:
    keys, width = f.elements(0), f.integer(3)
    with f.loop(0, f.size(0)) as each:
        key = f.new("PyLong_FromSsize_t", f.get(keys, "i64", each.index))
        _find(f, key, width, each.index)
        f.release(key)
    return 0


def _find(f: Builtin, key: Reg, width: Reg, position: Reg) -> None:
    source = Cell(f, f.elements(4))
    with f.number_in(f.argument(1), key) as row:
        source.set(f.at(f.elements(2), "i8", row * width))
    for size, kind in (4, "i32"), (8, "i64"):
        with f.when(f.compare("eq", width, size)):
            f.put(f.elements(5), position, f.load(source.get(), kind))
