"""The `argsort` kernel: a radix sort, or a heap where only the first few are wanted."""

from __future__ import annotations

from headrace.backends.cpu.codegen.assembler import Function, Module, Number, Reg
from headrace.backends.cpu.codegen.conversions import memory_kind
from headrace.backends.cpu.codegen.frame import Kernel, KernelFrame
from headrace.backends.cpu.schedule.loops import Buffer, Sort
from headrace.dtypes import DType

_DIGITS = 256
_SCREENED = 16


def sort_kernel(module: Module, sort: Sort) -> Kernel:
    return _by_radix(module, sort, sort.scratch) if sort.scratch else _by_heap(module, sort)


def _by_radix(module: Module, sort: Sort, scratch: Buffer) -> Kernel:
    """A stable pass for each byte of the keys, from the lowest."""
    frame = KernelFrame(module)
    f, dtype, length = frame.f, sort.keys.dtype, frame.size(sort.length)
    kind, passes = memory_kind(dtype), dtype.itemsize
    starts = f.alloca("i32", passes * _DIGITS)
    with f.loop(frame.first_task, frame.end_task) as row:
        keys = f.at(frame.pointer(sort.keys), kind, row.index * length)
        orders = f.at(frame.pointer(scratch), "i32", row.index * 2 * length)

        def next_place(key: Reg, byte: int) -> Reg:
            digit = f.cast("zext", f.cast("trunc", key >> 8 * byte, "i8"), "i64")
            slot = f.at(starts, "i32", digit + byte * _DIGITS)
            f.store((place := f.load(slot, "i32")) + 1, slot)
            return place

        with f.loop(0, passes * _DIGITS) as each:
            f.store(f.const(0, "i32"), f.at(starts, "i32", each.index))
        with f.loop(0, length) as each:
            key = _as_unsigned(f.load(f.at(keys, kind, each.index), kind), dtype)
            for byte in range(passes):
                next_place(key, byte)
        order = None
        for byte in range(passes):
            with f.loop(byte * _DIGITS, (byte + 1) * _DIGITS, 1, [f.const(0, "i32")]) as each:
                count = f.load(slot := f.at(starts, "i32", each.index), "i32")
                f.store(each.values[0], slot)
                each.values = [each.values[0] + count]
            new_order = f.at(orders, "i32", length * (byte % 2))
            with f.loop(0, length) as each:
                index = f.cast("trunc", each.index, "i32")
                index = f.load(f.at(order, "i32", each.index), "i32") if order else index
                key = _as_unsigned(f.load(f.at(keys, kind, index), kind), dtype)
                f.store(index, f.at(new_order, "i32", next_place(key, byte)))
            order = new_order
        count = frame.size(sort.count)
        target = f.at(frame.pointer(sort.target), "i32", row.index * count)
        f.call("llvm.memcpy.p0.p0.i64", "void", [target, order, count * 4, "i1 0"])
    return frame.finish("sort", sort.rows, sort.rows * passes * (8 * sort.length + _DIGITS))


def _as_unsigned(key: Reg, dtype: DType) -> Reg:
    """Bits in the keys' order, with the two zeros equal and NaN last."""
    f, top = key.f, 8 * dtype.itemsize - 1
    if not key.is_float:
        return key ^ (1 << top) if dtype.kind == "i" else key
    bits = f.cast("bitcast", f.select(f.compare("eq", key, 0.0), 0.0, key), f"i{top + 1}")
    return f.select(f.compare("ne", key, key), -1, bits ^ ((bits >> top) | (1 << top)))


def _by_heap(module: Module, sort: Sort) -> Kernel:
    """O(n log k) for the first k of n."""
    frame = KernelFrame(module)
    f, dtype = frame.f, sort.keys.dtype
    sift = _sift_down(module, dtype)
    length, count = frame.size(sort.length), frame.size(sort.count)
    with f.when(count > 0), f.loop(frame.first_task, frame.end_task) as row:
        keys = f.at(frame.pointer(sort.keys), memory_kind(dtype), row.index * length)
        heap = f.at(frame.pointer(sort.target), "i32", row.index * count)

        def place(index: Reg, hole: Number, size: Reg) -> None:
            f.do(f"call void {sift}({keys}, {heap}, {index}, {f.alike(hole)[0]}, {size})")

        with f.loop(0, count) as step:
            hole = count - 1 - step.index
            place(f.cast("trunc", hole, "i32"), hole, count)
        with f.loop(count, length, _SCREENED) as group:
            end = f.intrinsic("smin", group.index + _SCREENED, length)
            is_whole = f.cast("zext", f.compare("eq", end - group.index, _SCREENED), "i64")
            with f.loop(0, is_whole, 1, [f.const(1, "i1")]) as screen:
                screen.values = [_may_enter(keys, dtype, group.index, f.load(heap, "i32"))]
            with f.when(screen.values[0]), f.loop(group.index, end) as step:
                index = f.cast("trunc", step.index, "i32")
                with f.when(_comes_before(keys, dtype, index, f.load(heap, "i32"))):
                    place(index, 0, count)
        with f.loop(1, count) as step:
            size = count - step.index
            last = f.load(f.at(heap, "i32", size), "i32")
            f.store(f.load(heap, "i32"), f.at(heap, "i32", size))
            place(last, 0, size)
    return frame.finish("sort", sort.rows, sort.rows * (sort.length + 100 * sort.count))


def _may_enter(keys: Reg, dtype: DType, first: Reg, root: Reg) -> Reg:
    """Whether any of a group of later keys may come before the root's. Most groups have none."""
    f, kind = keys.f, memory_kind(dtype)
    group, last = (
        f.load(f.at(keys, kind, first), kind, _SCREENED),
        f.load(f.at(keys, kind, root), kind),
    )
    is_less = f.compare("lt", group, last, signed=dtype.kind == "i")
    bits = f.value(f"bitcast {is_less} to i{_SCREENED}", f"i{_SCREENED}")
    return f.compare("ne", bits, 0) | f.compare("ne", last, last)


def _comes_before(keys: Reg, dtype: DType, i: Reg, j: Reg) -> Reg:
    """A total order: by key, with NaN last, and then by index."""
    f, kind = keys.f, memory_kind(dtype)
    a, b = (f.load(f.at(keys, kind, index), kind) for index in (i, j))

    def is_less(x: Reg, y: Reg) -> Reg:
        less = f.compare("lt", x, y, signed=dtype.kind == "i")
        return less | (f.compare("eq", x, x) & f.compare("ne", y, y)) if x.is_float else less

    return is_less(a, b) | (~is_less(b, a) & (i < j))


def _sift_down(module: Module, dtype: DType) -> str:
    """Puts an index into a hole of a heap, whose root is the index that comes last."""
    f = Function(module, ["ptr", "ptr", "i32", "i64", "i64"])
    keys, heap, index, start, size = f.parameters
    cursor = f.alloca("i64", 1)
    f.store(start, cursor)
    f.jump("descend")
    f.start("descend")
    hole = f.load(cursor, "i64")
    left = hole * 2 + 1
    f.branch(left < size, "compare", "settle")
    f.start("compare")
    with f.scope():
        right = f.intrinsic("smin", left + 1, size - 1)
        first, second = (f.load(f.at(heap, "i32", child), "i32") for child in (left, right))
        takes_right = _comes_before(keys, dtype, first, second)
        later = f.select(takes_right, second, first)
        f.branch(_comes_before(keys, dtype, index, later), "lift", "settle")
        f.start("lift")
        f.store(later, f.at(heap, "i32", hole))
        f.store(f.select(takes_right, right, left), cursor)
        f.jump("descend")
    f.start("settle")
    f.store(index, f.at(heap, "i32", hole))
    f.do("ret void")
    return module.add("sift", f)
