"""The calling convention that all generated code follows.

    i32 entry(ptr context, ptr weights, ptr arguments, ptr sizes)

`weights` and `arguments` are tables of pointers; the arguments are the inputs and states, and then
the results. `sizes` is a table of int64: the symbolic sizes, and then the offsets of the arena's
slots. The status is 0, `CANCELLED`, or the number of the check that failed, from 1.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

from headrace.backends.native.llvm.assembler import Function

CANCELLED = -1


class Context(IntEnum):
    """The 8-byte fields of a call's context."""

    ARENA = 0
    CANCEL_FLAG = 1  # points to an int32
    POOL = 2
    PARALLEL = 3  # void(ptr pool, ptr kernel, ptr arguments, i64 tasks, i64 threads)
    THREADS = 4
    DETAILS = 6  # the values for a failed check's message follow, two fields for each


@contextmanager
def flushing_subnormals(f: Function) -> Iterator[None]:
    """TensorFlow's floating-point mode. The caller's comes back afterwards."""
    if f.target.is_x86:
        saved, mode = f.alloca("i32", 1), f.alloca("i32", 1)
        f.call("llvm.x86.sse.stmxcsr", "void", [saved])
        f.store(f.const(0x9FC0, "i32"), mode)  # nearest, no traps, flush results and operands
        f.call("llvm.x86.sse.ldmxcsr", "void", [mode])
        yield
        f.call("llvm.x86.sse.ldmxcsr", "void", [saved])
    elif f.target.is_arm:
        saved = f.call("llvm.aarch64.get.fpcr", "i64", [])
        f.call("llvm.aarch64.set.fpcr", "void", [f.const(1 << 24)])
        yield
        f.call("llvm.aarch64.set.fpcr", "void", [saved])
    else:
        yield
