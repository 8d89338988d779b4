"""Converts strings at the edge of a call, in generated code."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from headrace.artifact.cache.folder import Folder
from headrace.backends.cpu.builtins import builtin
from headrace.backends.cpu.codegen.string_edge import DECODE, ENCODE, emit_string_edge
from headrace.backends.cpu.linker import link
from headrace.backends.cpu.support_code import support_code
from headrace.backends.interface import NotBytes
from headrace.dtypes import Array
from headrace.ir.spans import too_long


class NativeStrings:
    def __init__(self, folder: Folder | None) -> None:
        library = link(support_code("strings", emit_string_edge, folder), [ENCODE, DECODE])
        self._encode: Callable[..., Any] = builtin(library, ENCODE)
        self._decode = builtin(library, DECODE)

    def encode(self, strings: Array) -> tuple[Array, Array]:
        spans = np.empty(strings.shape, np.int64)
        if not strings.dtype.hasobject:
            raise NotBytes
        try:
            data = self._encode(strings.ravel(), spans, spans.size)
        except TypeError:
            raise NotBytes from None
        if type(data) is int:
            raise too_long()
        return spans, np.frombuffer(data, np.uint8)

    def decode(self, spans: Array, data: Array) -> Array:
        strings = np.empty(spans.shape, object)
        self._decode(strings, spans.ravel(), spans.size, data.ravel(), data.size)
        return strings


native_strings = functools.cache(NativeStrings)
