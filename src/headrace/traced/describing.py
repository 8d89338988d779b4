"""Traces and arguments as text, for messages and for `show`."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from headrace import dtypes
from headrace.formats.saved_model.header import TensorInfo
from headrace.formats.saved_model.traces import Leaf, SavedFunction, Trace, branches
from headrace.runtime.feeds import describe

_MAX_ITEMS, _MAX_DEPTH = 64, 8


def describe_trace(trace: Trace) -> str:
    signature = trace.signature
    result = _described(trace.result, signature.outputs)
    return f"{describe_arguments(trace.arguments, signature.inputs)} -> {result}"


def list_traces(function: SavedFunction) -> str:
    return "".join(f"\n  {i}. {describe_trace(x)}" for i, x in enumerate(function.traces, 1))


def describe_arguments(arguments: Mapping[str, Any], infos: Mapping[str, TensorInfo]) -> str:
    return f"({', '.join(f'{name}={_described(x, infos)}' for name, x in arguments.items())})"


def _described(value: Any, infos: Mapping[str, TensorInfo], depth: int = 0) -> str:
    if isinstance(value, Leaf):
        info = infos[value.key]
        if info.kind == "composite":
            return f"({', '.join(describe(x.dtype, x.shape) for x in info.components)})"
        return f"{info.kind} " * bool(info.components) + describe(info.dtype, info.shape)
    if isinstance(value, np.ndarray):
        return describe(dtypes.STRING if value.dtype.kind in "SU" else value.dtype, value.shape)
    if isinstance(value, np.dtype):
        return dtypes.name(value)
    is_data = isinstance(value, list) and not infos
    if is_data and value and not isinstance(value[0], np.ndarray | Mapping):
        return reprlib.repr(value)
    if depth > _MAX_DEPTH or (parts := branches(value)) is None:
        return reprlib.repr(value)
    texts = {k: _described(x, infos, depth + 1) for k, x in list(parts.items())[:_MAX_ITEMS]}
    more = ", ..." * (len(parts) > _MAX_ITEMS)
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {text}" for key, text in texts.items()) + more + "}"
    if hasattr(value, "_fields"):
        return f"{type(value).__name__}({', '.join(f'{k}={x}' for k, x in texts.items())}{more})"
    listed = ", ".join(texts.values()) + more
    return f"[{listed}]" if isinstance(value, list) else f"({listed}{',' * (len(parts) == 1)})"
