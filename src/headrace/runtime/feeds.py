"""Converts and checks a caller's inputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from operator import countOf
from typing import Any

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array, DType
from headrace.errors import InvalidArgumentError, ResourceExhaustedError
from headrace.graph.model import Graph, PartialShape, Port

PLACEHOLDERS = frozenset({"Placeholder", "PlaceholderV2", "PlaceholderWithDefault"})

_NUMBERS = int, float, np.integer, np.floating, np.bool_


def describe(dtype: DType, shape: PartialShape) -> str:
    sizes = "..." if shape is None else ", ".join("?" if n is None else str(n) for n in shape)
    return f"{dtypes.name(dtype)}[{sizes}]"


def holds_bytes(array: Array) -> bool:
    return countOf(map(type, array.ravel().tolist()), bytes) == array.size


@dataclass
class Feed:
    """One input of a call. `label` names it in messages."""

    label: str
    port: Port
    dtype: DType
    shape: PartialShape
    _accepted: tuple[int, ...] | None = None

    @classmethod
    def of(cls, graph: Graph, port: Port, label: str) -> Feed:
        from headrace.graph.passes.editing import port_dtype  # a warm start has no graph

        node = graph.nodes[port.node]
        shape = node.attrs.get("shape") if node.op in PLACEHOLDERS else None
        return cls(label, port, port_dtype(graph.nodes, port), shape)

    def convert(self, value: Any) -> Array:
        dtype = self.dtype
        is_ready = type(value) is np.ndarray and value.dtype is dtype
        if not is_ready or (dtype.hasobject and not holds_bytes(value)):
            try:
                value = as_tensor(value, dtype)
            except (ValueError, TypeError, OverflowError) as problem:
                raise self.refusal(str(problem)) from None
            except MemoryError as problem:
                raise ResourceExhaustedError(f"input {self.label!r}: {problem}") from None
        if value.shape != self._accepted:
            if not fits(value.shape, self.shape):
                raise self.refusal(f"got shape {list(value.shape)}")
            self._accepted = value.shape
        return value  # type: ignore[no-any-return]

    def refusal(self, problem: str) -> InvalidArgumentError:
        expected = describe(self.dtype, self.shape)
        return InvalidArgumentError(f"input {self.label!r} must be {expected}: {problem}")


def fits(shape: tuple[int | None, ...], declared: PartialShape) -> bool:
    return declared is None or (
        len(shape) == len(declared) and all(n is None or n == m for m, n in zip(shape, declared))
    )


def as_tensor(value: Any, dtype: DType) -> Array:
    """Floats may round. Any other conversion must keep each value, or raises ValueError."""
    if dtype == dtypes.STRING:
        return _as_strings(value)
    given = _as_array(value)
    if dtype in (dtypes.VARIANT, dtypes.RESOURCE):  # the graph does not say what it takes
        return _as_strings(value) if given.dtype.kind in "OSU" else given
    if given.dtype == dtype:
        return given
    is_list_of_floats = given.dtype == np.float64 and isinstance(value, Sequence)
    if dtype.kind in "iu" and is_list_of_floats and (np.abs(given) >= 2**53).any():
        given = _as_array(value, object)  # NumPy has rounded its integers
    if given.dtype.kind == "O" and all(isinstance(item, _NUMBERS) for item in given.flat):
        given = _from_numbers(given, dtype)
    is_number = given.dtype.kind in "biufc" or dtypes.is_float(given.dtype)
    if not is_number or (dtypes.is_complex(given.dtype) and not dtypes.is_complex(dtype)):
        raise ValueError(f"got {'strings' if given.dtype.kind in 'SU' else given.dtype}")
    with np.errstate(all="ignore"):
        converted = given.astype(dtype)
        if dtype.kind in "biu" and not (
            np.array_equal(converted.astype(given.dtype), given)
            and np.array_equal(converted < 0, given < 0)
        ):
            raise ValueError(f"got {given.dtype} values that it cannot hold")
    return converted


def _as_array(value: Any, dtype: type | None = None) -> Array:
    try:
        if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
            value = np.from_dlpack(value)
        return np.asarray(value, dtype)
    except (BufferError, RuntimeError) as problem:  # a tensor on a GPU, or one with a gradient
        raise ValueError(f"the {type(value).__name__} gives no array: {problem}") from None


def _from_numbers(objects: Array, dtype: DType) -> Array:
    if dtype.kind not in "iu":
        return objects.astype(np.float64)
    limits, numbers = np.iinfo(dtype), [np.asarray(item).item() for item in objects.flat]
    if odd := [x for x in numbers if not limits.min <= x <= limits.max or x % 1]:
        raise ValueError(f"got {odd[0]}, which it cannot hold")
    return np.array(list(map(int, numbers)), dtype).reshape(objects.shape)


def _as_strings(value: Any) -> Array:
    given = _as_array(bytes(value) if isinstance(value, bytearray) else value, object)
    if holds_bytes(given):
        return given
    items = given.ravel().tolist()
    if odd := [item for item in items if not isinstance(item, str | bytes | bytearray)]:
        raise ValueError(f"got {type(odd[0]).__name__}")
    encoded = np.empty(len(items), object)
    encoded[:] = [item.encode() if isinstance(item, str) else bytes(item) for item in items]
    return encoded.reshape(given.shape)
