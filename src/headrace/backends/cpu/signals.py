"""Links the code by which programs call Python: for signal handlers, and for host functions."""

from __future__ import annotations

import ctypes
import functools
import threading
from typing import Any

from headrace.artifact.cache.folder import Folder
from headrace.backends.cpu.codegen.convention import (
    PYTHON_FUNCTIONS,
    TRAMPOLINE,
    WATCH,
    Context,
    Watch,
)
from headrace.backends.cpu.linker import Library, link
from headrace.backends.cpu.support_code import support_code
from headrace.platforms import system

_record = (ctypes.c_uint64 * (Watch.PYTHON + len(PYTHON_FUNCTIONS)))()
RECORD_ADDRESS = ctypes.addressof(_record)

_restore_exception = ctypes.PYFUNCTYPE(None, *[ctypes.c_void_p] * 3)(
    ("PyErr_Restore", ctypes.pythonapi)
)


def _emit(module: Any) -> None:
    from headrace.backends.cpu.codegen.polling import emit_support  # not on a warm start

    emit_support(module)


@functools.cache
def link_watch(folder: Folder | None) -> None:
    """Before a program polls or calls the host. Each folder gets the code, as with the pool's."""
    code = support_code("watch", _emit, folder)
    if not _record[Watch.FUNCTION]:
        _fill_record(link(code, [WATCH, TRAMPOLINE]))


def _fill_record(library: Library) -> None:
    # A daemon thread's loop may outlive the interpreter's clean-up.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((library, _record)))
    for position, name in enumerate(PYTHON_FUNCTIONS, Watch.PYTHON):
        _record[position] = ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0
    _note_main_thread()
    system.register_at_fork(after_in_child=_note_main_thread)
    _record[Watch.TRAMPOLINE] = library.address(TRAMPOLINE)
    _record[Watch.FUNCTION] = library.address(WATCH)


def _note_main_thread() -> None:
    _record[Watch.MAIN_THREAD] = threading.main_thread().ident or 0


def raise_what_python_raised(context: ctypes.Array[ctypes.c_int64]) -> None:
    """If it did. The context then serves no other call."""
    if context[Context.RAISED]:
        _restore_exception(*context[Context.RAISED : Context.DETAILS])
