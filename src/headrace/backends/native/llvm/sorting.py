"""`argsort`, by a heap of indices that lives in the result: O(n log k) for the first k of n."""

from __future__ import annotations

from headrace.backends.native.llvm.assembler import Function, Module, Number, Reg
from headrace.backends.native.llvm.conversions import memory_kind
from headrace.backends.native.llvm.frame import Kernel, KernelFrame
from headrace.backends.native.plan.loops import Sort
from headrace.dtypes import DType


def sort_kernel(module: Module, sort: Sort) -> Kernel:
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
        with f.loop(count, length) as step:
            index = f.cast("trunc", step.index, "i32")
            with f.when(_comes_before(keys, dtype, index, f.load(heap, "i32"))):
                place(index, 0, count)
        with f.loop(1, count) as step:
            size = count - step.index
            last = f.load(f.at(heap, "i32", size), "i32")
            f.store(f.load(heap, "i32"), f.at(heap, "i32", size))
            place(last, 0, size)
    return frame.finish("sort", sort.rows, sort.rows * (3 * sort.length + 100 * sort.count))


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
