"""Loops over the int64 indices of sparse and ragged tensors."""

from __future__ import annotations

from headrace.backends.native.llvm.assembler import Reg
from headrace.backends.native.llvm.python import Builtin, Cell


def total(f: Builtin) -> Reg:
    """The sum of some lengths. It is negative if one of them is, or if it overflows."""
    lengths, count = f.elements(0), Cell(f, 0)
    with f.loop(0, f.size(0)) as row:
        length = f.get(lengths, "i64", row.index)
        count.set(count.get() + length)
        f.require((length | count.get()) >= 0)
    return count.get()


def coordinates(f: Builtin) -> Reg:
    """Takes the lengths and the result. Returns the longest."""
    lengths, out, position, longest = f.elements(0), f.elements(1), Cell(f, 0), Cell(f, 0)
    with f.loop(0, f.size(0)) as row:
        length, start = f.get(lengths, "i64", row.index), position.get()
        with f.loop(0, length) as column:
            f.put(out, 2 * (start + column.index), row.index)
            f.put(out, 2 * (start + column.index) + 1, column.index)
        position.set(start + length)
        longest.set(f.intrinsic("smax", longest.get(), length))
    return longest.get()
