"""Maps from tensors to tensors, held in a variant. Each change gives a new map."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array, DType
from headrace.errors import InvalidArgumentError
from headrace.ops import host_shapes
from headrace.ops.builder import OpBuilder
from headrace.ops.flow import variants
from headrace.ops.host_arrays import elements
from headrace.ops.registry import host_kernel


@dataclass(frozen=True, eq=False)
class TensorMap(variants.Summable):
    """It lives on the host."""

    entries: Mapping[Hashable, tuple[Array, Any]]
    """Each key and its value, under the key's `_identity`."""

    def zeros_like(self, b: OpBuilder) -> TensorMap:
        return TensorMap(
            {
                name: (key, _on_host(b, variants.zeros_like, value))
                for name, (key, value) in self.entries.items()
            }
        )

    def plus(self, b: OpBuilder, other: TensorMap) -> TensorMap:
        entries = {**self.entries, **other.entries}
        for name in self.entries.keys() & other.entries.keys():
            key, value = self.entries[name]
            entries[name] = key, _on_host(b, variants.add, value, other.entries[name][1])
        return TensorMap(entries)


def _on_host(b: OpBuilder, function: Any, *values: Any) -> Any:
    """A map must hold arrays, even if `b` is building a program."""
    eager = OpBuilder(b.context)
    return eager.unwrap(function(eager, *map(eager.wrap, values)))


def _identity(key: Array) -> Hashable:
    return key.dtype, key.shape, tuple(elements(key))


def _entries(handle: Any) -> Mapping[Hashable, tuple[Array, Any]]:
    if not isinstance(handle, TensorMap):
        raise InvalidArgumentError("its input is not a map")
    return handle.entries


def _find(handle: Any, key: Array) -> Hashable:
    if (name := _identity(key)) not in _entries(handle):
        raise InvalidArgumentError(f"the map has no key {key.tolist()}")
    return name


def _require_dtype(tensor: Any, dtype: DType) -> None:
    held = tensor.dtype if isinstance(tensor, np.ndarray) else dtypes.VARIANT
    if held != dtype:
        raise InvalidArgumentError(f"the map holds {dtypes.name(held)}, not {dtypes.name(dtype)}")


@host_kernel("EmptyTensorMap")
def empty_map() -> TensorMap:
    return TensorMap({})


@host_kernel("TensorMapSize", shapes=host_shapes.scalar)
def size(handle: Any) -> Array:
    return np.array(len(_entries(handle)), dtypes.INT32)


@host_kernel("TensorMapHasKey", shapes=host_shapes.scalar)
def has_key(handle: Any, key: Array) -> Array:
    return np.array(_identity(key) in _entries(handle))


@host_kernel("TensorMapInsert")
def insert(handle: Any, key: Array, value: Any) -> TensorMap:
    kept = value.copy() if isinstance(value, np.ndarray) else value
    return TensorMap({**_entries(handle), _identity(key): (key.copy(), kept)})


@host_kernel("TensorMapLookup")
def lookup(handle: Any, key: Array, *, value_dtype: DType) -> Any:
    _, value = _entries(handle)[_find(handle, key)]
    _require_dtype(value, value_dtype)
    return value.copy() if isinstance(value, np.ndarray) else value


@host_kernel("TensorMapErase")
def erase(handle: Any, key: Array) -> TensorMap:
    entries = dict(_entries(handle))
    del entries[_find(handle, key)]
    return TensorMap(entries)


@host_kernel("TensorMapStackKeys")
def stack_keys(handle: Any, *, key_dtype: DType) -> Array:
    keys = [key for key, _ in _entries(handle).values()]
    if len({key.shape for key in keys}) != 1:
        raise InvalidArgumentError("the map must have keys, and all of one shape")
    for key in keys:
        _require_dtype(key, key_dtype)
    return np.stack(keys)
