"""Makes a Python function of code that `codegen/python.py` wrote."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable

from headrace.backends.cpu.linker import Library

_FAST_CALL = 0x80

_new_function = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_char_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


def builtin(library: Library, name: str) -> Callable[..., int]:
    """The function keeps the library loaded."""
    text = name.encode()
    # A PyMethodDef. As bytes, the garbage collector cannot clear it before the function has gone.
    text_address = ctypes.cast(ctypes.c_char_p(text), ctypes.c_void_p).value
    definition = struct.pack("PPiP", text_address, library.address(name), _FAST_CALL, 0)
    function: Callable[..., int] = _new_function(definition, (definition, text, library), None)
    return function
