"""The inner loops of host kernels, in generated code. `ops/routines.py` says what each does."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import empty

from headrace.backends.native.builtins import builtin
from headrace.backends.native.linker import link
from headrace.backends.native.llvm.assembler import Module
from headrace.backends.native.llvm.python import REFUSED, Builtin
from headrace.backends.native.support_code import support_code
from headrace.cache.folder import Folder
from headrace.dtypes import INT32, INT64, STRING, Array


class _Functions(dict[str, Callable[..., int]]):
    """By `module.function`, which writes it. Each is compiled or read when it is first needed."""

    def __init__(self, folder: Folder | None) -> None:
        self._folder = folder

    def __missing__(self, name: str) -> Callable[..., int]:
        return self.setdefault(name, _load(name, self._folder))


@functools.cache
def _load(name: str, folder: Folder | None) -> Callable[..., int]:
    source, function = name.split(".")

    def emit(module: Module) -> None:
        write = getattr(importlib.import_module(f"{__name__}.{source}"), function)
        f = Builtin(module)
        f.export(function, write(f))

    return builtin(link(support_code(f"{source}-{function}", emit, folder), [function]), function)


class NativeRoutines:
    def __init__(self, folder: Folder | None) -> None:
        self._code = _Functions(folder)

    def look_up(
        self, rows: dict[Any, int], values: Array, keys: Array, default: Array
    ) -> Array | None:
        if values.dtype.hasobject or values.itemsize not in (4, 8):
            return None
        if keys.dtype is STRING:
            look_up = self._code["tables.find_strings"]
        elif keys.dtype is INT64 or keys.dtype is INT32:
            look_up, keys = self._code["tables.find_integers"], keys.astype(INT64, copy=False)
        else:
            return None
        out = empty(keys.shape, values.dtype)
        status = look_up(keys.ravel(), rows, values, values.itemsize, default, out)
        return None if status == REFUSED else out

    def coordinates(self, lengths: Array) -> tuple[Array, int]:
        lengths = np.ascontiguousarray(lengths, INT64)
        out = empty((self._code["indexing.total"](lengths), 2), INT64)
        return out, self._code["indexing.coordinates"](lengths, out)
