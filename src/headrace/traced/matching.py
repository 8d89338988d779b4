"""Chooses the trace for a call's arguments, as a function that TensorFlow has loaded does."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array, DType
from headrace.errors import InvalidArgumentError
from headrace.formats.saved_model.header import SignatureDef, TensorInfo
from headrace.formats.saved_model.traces import Leaf, SavedFunction, Trace, branches, leaves
from headrace.runtime.feeds import as_tensor, fits
from headrace.signature import assemble, split


class Leeway(enum.IntEnum):
    """Each is tried on all traces before the next. TensorFlow stops after the second."""

    NONE = 0
    """A tensor is an array of its very dtype, so a trace for a constant goes first."""
    PYTHON_VALUES = 1
    """Lists and scalars become tensors of their own kind of dtype, or of a wider kind."""
    AS_A_SIGNATURE = 2
    """Arrays are converted too, and a list and a tuple stand for each other."""


_LEEWAYS = tuple(Leeway)
_CONSTANTS = bool, int, float, complex, str, bytes, type(None)


def choose(
    traces: Iterable[Trace], arguments: Mapping[str, Any]
) -> tuple[Trace, dict[str, Any]] | None:
    """The first trace that takes them, and the inputs of its signature."""
    for leeway in _LEEWAYS:
        for trace in traces:
            inputs: dict[str, Any] = {}
            infos = trace.signature.inputs
            for name, expected in trace.arguments.items():
                if not _matches(expected, arguments[name], leeway, infos, inputs):
                    break
            else:
                return trace, inputs
    return None


def choose_by_inputs(given: Mapping[Trace, Mapping[str, Any]]) -> Trace | None:
    """The first trace that takes the values that are given for some inputs of its signature."""
    for leeway in _LEEWAYS:
        for trace, values in given.items():
            infos = trace.signature.inputs
            dense = (k for k in values if k in infos and not infos[k].components)
            fit = (_tensor(infos[key], values[key], leeway) is not None for key in dense)
            if values.keys() <= {*infos, *trace.signature.constants} and all(fit):
                return trace
    return None


def usual_traces(function: SavedFunction, given: Mapping[Trace, Mapping[str, Any]]) -> list[Trace]:
    """Those of `given` whose constants are as it says, or else as they are by default.

    Any other constant must be the same in all of them, or there is no telling.
    """
    traces = [
        trace
        for trace, values in given.items()
        if all(_agrees(trace.arguments[k], values[k]) for k in values if k in trace.arguments)
    ]
    for name, parameter in function.parameters.parameters.items():
        if (default := parameter.default) is not parameter.empty:
            traces = [x for x in traces if _is_usual(x, name, default, given[x])] or traces
    constants = {repr([x for x in leaves(t.arguments) if type(x[1]) is not Leaf]) for t in traces}
    return traces if len(constants) == 1 else []


def _is_usual(trace: Trace, name: str, default: Any, given: Mapping[str, Any]) -> bool:
    """A tensor is as good as the default if it is given, or if the default makes one."""
    keys = {x.key for _, x in leaves(trace.arguments[name]) if type(x) is Leaf}
    if name in given or not keys.isdisjoint(given):
        return True
    infos = trace.signature.inputs
    return _matches(trace.arguments[name], default, Leeway.AS_A_SIGNATURE, infos, {})


def _agrees(expected: Any, given: Any) -> bool:
    has_tensors = any(type(x) is Leaf for _, x in leaves(expected))
    return has_tensors or _matches(expected, given, Leeway.AS_A_SIGNATURE, {}, {})


def signature_of(function: SavedFunction, trace: Trace) -> SignatureDef:
    """With the defaults of those parameters that the trace takes as tensors."""
    defaults: dict[str, Any] = {}
    for name, parameter in function.parameters.parameters.items():
        found: dict[str, Any] = {}
        pair, infos = (trace.arguments[name], parameter.default), trace.signature.inputs
        is_optional = parameter.default is not parameter.empty
        if is_optional and _matches(*pair, Leeway.AS_A_SIGNATURE, infos, found):
            defaults |= found
    return replace(trace.signature, defaults=defaults)


def _matches(
    expected: Any,
    given: Any,
    leeway: Leeway,
    infos: Mapping[str, TensorInfo],
    inputs: dict[str, Any],
) -> bool:
    """It puts the tensors into `inputs`."""
    if type(expected) is Leaf:
        info = infos[expected.key]
        convert = _composite if info.components else _tensor
        inputs[expected.key] = found = convert(info, given, leeway)
        return found is not None
    if type(expected) in _CONSTANTS or (wanted := branches(expected)) is None:
        return _is_constant(expected, given, leeway)
    if isinstance(expected, dict) != isinstance(given, Mapping):
        return False
    if leeway < Leeway.AS_A_SIGNATURE and _kind(expected) != _kind(given):
        return False
    if (parts := branches(given)) is None or len(parts) != len(wanted):
        return False
    is_by_name = isinstance(given, Mapping) or (_kind(expected) == _kind(given) == "namedtuple")
    if is_by_name and parts.keys() != wanted.keys():
        return False
    values = map(parts.get, wanted) if is_by_name else parts.values()
    return all(_matches(*pair, leeway, infos, inputs) for pair in zip(wanted.values(), values))


def _kind(nest: Any) -> str:
    if isinstance(nest, tuple):
        return "namedtuple" if hasattr(nest, "_fields") else "tuple"
    return "list" if isinstance(nest, list) else "mapping"


def _is_constant(expected: Any, given: Any, leeway: Leeway) -> bool:
    if isinstance(expected, np.ndarray):  # a default that the trace took as it was
        return given is expected
    if isinstance(expected, np.dtype):
        name = getattr(given, "name", getattr(given, "__name__", given))
        return isinstance(name, str) and name == dtypes.name(expected)
    if leeway == Leeway.AS_A_SIGNATURE and isinstance(given, np.generic):
        given = given.item()
    return isinstance(given, _CONSTANTS) and not _is_array(given) and bool(given == expected)


def _is_array(value: Any) -> bool:
    return hasattr(value, "__array__") or hasattr(value, "__dlpack__")


def _tensor(info: TensorInfo, value: Any, leeway: Leeway) -> Array | None:
    if type(value) is np.ndarray and value.dtype is info.dtype and not value.dtype.hasobject:
        return value if fits(value.shape, info.shape) else None
    if leeway == Leeway.NONE and not _is_array(value):
        return None
    try:
        if leeway < Leeway.AS_A_SIGNATURE and not _is_of_kind(value, info.dtype):
            return None
        array = as_tensor(value, info.dtype)
    except (ValueError, TypeError, OverflowError):
        return None
    return array if fits(array.shape, info.shape) else None


def _is_of_kind(value: Any, dtype: DType) -> bool:
    """Whether TensorFlow would make a tensor of this dtype of it, if its values fit."""
    if dtype == dtypes.STRING:
        return True  # nothing else converts to it
    first = value
    for _ in range(64):  # a list may hold itself
        if isinstance(first, list | tuple) and first:
            first = first[0]
    if _is_array(first):
        return bool(as_tensor(first, dtypes.VARIANT).dtype == dtype)
    array = np.asarray(value)
    if not array.size or array.dtype.kind == "b":
        return True
    return dtype.kind != "b" and (array.dtype.kind in "iu" or not dtypes.is_integer(dtype))


def _composite(info: TensorInfo, value: Any, leeway: Leeway) -> Any:
    if info.kind != "composite" and not hasattr(value, "values"):
        return None
    try:
        given = split("", info, value)
    except InvalidArgumentError:
        return None
    parts = [_tensor(*pair, leeway) for pair in zip(info.components, given)]
    arrays = [x for x in parts if x is not None]
    if len(arrays) < len(parts):
        return None
    if info.kind == "sparse" and not fits(tuple(arrays[2].tolist()), info.shape):
        return None
    if info.kind == "ragged" and info.shape and info.shape[0] not in (None, len(arrays[1]) - 1):
        return None
    return assemble(info, iter(arrays))
