"""The calling convention that all generated code follows.

    i64 admit(ptr sizes)
    i32 entry(ptr context, ptr weights, ptr arguments, ptr sizes)

`sizes` is a table of int64. The caller puts in the symbolic sizes and the addresses of the
routines. `admit` adds the offsets of the arena's slots, its capacity, and the results' shapes. It
returns 0, the number of the guard that fails, from 1, or `OUT_OF_MEMORY`, with about how many bytes
the call needs as a double in the first field.

`weights` and `arguments` are tables of pointers; the arguments are the inputs and states, and then
the results. The status is 0, `CANCELLED`, `OUT_OF_MEMORY`, or the number of the failure, from 1.

A result with run-time sizes stays in one of the context's blocks. Its argument is a table of int64,
which gets the address and then the shape.
"""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from headrace.dtypes import DType

CANCELLED = -1
REFUSED = -2
"""From an entry for Python, which has met input that Python must convert first."""
OUT_OF_MEMORY = -3

MAX_BYTES = 2.0**47
MAX_THREADS = 256

PYTHON_ADMISSION, PYTHON_ENTRY = "headrace_admit", "headrace_call"
WATCH, TRAMPOLINE = "headrace_watch", "headrace_host"
PYTHON_FUNCTIONS = (
    *("PyGILState_Ensure", "PyGILState_Release", "PyErr_CheckSignals", "PyErr_Fetch"),
    *("PyObject_CallNoArgs", "Py_DecRef"),
)


class Watch(IntEnum):
    """The 8-byte fields of the process's one record."""

    FUNCTION = 0  # void(ptr context)
    TRAMPOLINE = 1  # i32(ptr context, ptr arguments), as a routine is
    MAIN_THREAD = 2
    NEXT_LOOK = 3
    PYTHON = 4  # the addresses of `PYTHON_FUNCTIONS` follow


class Context(IntEnum):
    """The 8-byte fields of a call's context."""

    ARENA = 0
    DEADLINE = 1  # points to nanoseconds of the monotonic clock
    POOL = 2
    PARALLEL = 3  # the pool's function that runs a job
    THREADS = 4
    WATCH = 5  # points to a `Watch`, or is null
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


class Result(NamedTuple):
    dtype: DType
    rank: int
    shape_at: int | None
    """Where its shape starts in the table of sizes. None if the program computes it."""


class SizeTable(NamedTuple):
    """The layout of one program's `sizes`."""

    length: int
    capacity_at: int
    results: list[Result]
