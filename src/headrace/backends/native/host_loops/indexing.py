"""Loops over the int64 indices of sparse and ragged tensors."""

from __future__ import annotations

from headrace.backends.native.host_loops import WEIGHTINGS
from headrace.backends.native.llvm.assembler import Reg
from headrace.backends.native.llvm.python import Builtin, Cell

_LANES = 8
_LONGEST_SEGMENT = 1024  # a longer chain of additions would drift, where NumPy sums in pairs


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


def sum_segments(f: Builtin) -> int:
    """Takes float32 rows, indices, sorted ids, a zeroed result, a row's size and the weighting."""
    data, indices, ids, out = map(f.elements, range(4))
    width, weighting, count = f.integer(4), f.integer(5), f.size(1)
    start, whole = Cell(f, 0), width & -_LANES
    with f.loop(0, count) as each:
        index, segment = f.get(indices, "i64", each.index), f.get(ids, "i64", each.index)
        following = f.get(ids, "i64", f.intrinsic("smin", each.index + 1, count - 1))
        f.require(f.compare("lt", index, f.size(0), signed=False))
        f.require(f.compare("lt", segment, f.size(3), signed=False) & (segment <= following))
        earlier = f.get(ids, "i64", f.intrinsic("smax", each.index - _LONGEST_SEGMENT, 0))
        f.require((each.index < _LONGEST_SEGMENT) | (earlier < segment))
        row, sums = f.at(data, "float", index * width), f.at(out, "float", segment * width)
        for first, last, lanes in (0, whole, _LANES), (whole, width, 1):
            with f.loop(first, last, lanes) as column:
                source, target = (f.at(x, "float", column.index) for x in (row, sums))
                f.store(f.load(target, "float", lanes) + f.load(source, "float", lanes), target)
        with f.when((weighting > 0) & ((segment < following) | (each.index + 1 >= count))):
            length = f.cast("sitofp", each.index + 1 - start.get(), "float")
            is_root = f.compare("eq", weighting, WEIGHTINGS.index("SqrtN"))
            divisor = f.select(is_root, f.intrinsic("sqrt", length), length)
            with f.loop(0, width) as column:
                f.put(sums, column.index, f.get(sums, "float", column.index) / divisor)
            start.set(each.index + 1)
    return 0
