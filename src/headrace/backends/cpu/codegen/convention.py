"""The calling convention that all generated code follows.

    i32 entry(ptr context, ptr weights, ptr arguments, ptr sizes)

`weights` and `arguments` are tables of pointers; the arguments are the inputs and states, and then
the results. `sizes` is a table of int64: the symbolic sizes, the addresses of the routines,
and the offsets of the arena's slots. The status is 0, `CANCELLED`, `OUT_OF_MEMORY`, or the number
of the failure, from 1.

A result with run-time sizes stays in one of the context's blocks. Its argument is a table of int64,
which gets the address and then the shape.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from enum import IntEnum

from headrace.backends.cpu.codegen.assembler import Function

CANCELLED = -1
OUT_OF_MEMORY = -3


class Context(IntEnum):
    """The 8-byte fields of a call's context."""

    ARENA = 0
    DEADLINE = 1  # points to nanoseconds of the monotonic clock
    POOL = 2
    PARALLEL = 3  # the pool's function that runs a job
    THREADS = 4
    WATCH = 5  # points to a `polling.Watch`, or is null
    REALLOCATE = 6  # a function like libc's `realloc`
    BLOCKS = 7  # points to a `Block` record for each of the program's heap buffers
    HOST = 8  # the Python object that runs host functions
    HOST_ARGUMENTS = 9  # the function's number, each operand's address and shape, each block
    IS_LATE = 10
    RAISED = 11  # by a signal's handler or a host function: the type, the value and the traceback
    DETAILS = 14  # the values for a failed check's message follow, two fields for each


class Block(IntEnum):
    """The 8-byte fields of the record of memory that can grow. It keeps it between calls."""

    DATA = 0  # null while the capacity is 0
    CAPACITY = 1  # in bytes
    LENGTH = 2  # in elements


def flushing_subnormals(f: Function) -> AbstractContextManager[None]:
    """TensorFlow's floating-point mode: nearest, no traps, flush results and operands."""
    return _in_mode(f, x86=0x9FC0, arm=1 << 24)


def keeping_subnormals(f: Function) -> AbstractContextManager[None]:
    """The mode that a process starts in."""
    return _in_mode(f, x86=0x1F80, arm=0)


@contextmanager
def _in_mode(f: Function, *, x86: int, arm: int) -> Iterator[None]:
    """The caller's mode comes back afterwards."""
    if f.target.is_x86:
        saved, mode = f.alloca("i32", 1), f.alloca("i32", 1)
        f.call("llvm.x86.sse.stmxcsr", "void", [saved])
        f.store(f.const(x86, "i32"), mode)
        f.call("llvm.x86.sse.ldmxcsr", "void", [mode])
        yield
        f.call("llvm.x86.sse.ldmxcsr", "void", [saved])
    elif f.target.is_arm:
        saved = f.call("llvm.aarch64.get.fpcr", "i64", [])
        f.call("llvm.aarch64.set.fpcr", "void", [f.const(arm)])
        yield
        f.call("llvm.aarch64.set.fpcr", "void", [saved])
    else:
        yield
