"""Sparse tensors as three strings or variants each, or as handles, so that they can be batched."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from headrace import dtypes
from headrace.dtypes import INT64, Array, DType
from headrace.errors import InvalidArgumentError
from headrace.forking import new_lock
from headrace.formats.tensor_proto import serialize_as_content
from headrace.ir.core import Value
from headrace.ops.builder import OpBuilder
from headrace.ops.context import Context
from headrace.ops.flow import variants
from headrace.ops.host_arrays import elements, require_rank, vector
from headrace.ops.parsing.binary import parse_tensor_of
from headrace.ops.registry import host_kernel
from headrace.ops.sparse.coordinates import Sparse, checked


def rows_of_sparse(
    indices: Array, values: Array, shape: Array, least_rank: int = 2
) -> list[Sparse]:
    checked(indices, values, shape).require_inside().require_ordered()
    if shape.size < least_rank:
        raise InvalidArgumentError(f"a batch needs {least_rank} axes or more, but has {shape.size}")
    bounds = itertools.pairwise(indices[:, 0].searchsorted(np.arange(shape[0] + 1)).tolist())
    return [Sparse(indices[start:end, 1:], values[start:end], shape[1:]) for start, end in bounds]


def _stacked(parts: Sequence[Sparse], batch_shape: tuple[int, ...]) -> Sparse:
    if len({part.shape.size for part in parts}) != 1:
        raise InvalidArgumentError("there must be sparse tensors, all of one rank")
    indices, values, shapes = zip(*parts)
    outer = np.indices(batch_shape, INT64).reshape(len(batch_shape), math.prod(batch_shape)).T
    return Sparse(
        np.hstack([outer.repeat(list(map(len, values)), axis=0), np.concatenate(indices)]),
        np.concatenate(values),
        np.concatenate([np.array(batch_shape, INT64), np.max(shapes, axis=0)]),
    )


def _packed(parts: Sequence[Sparse], shape: tuple[int, ...], dtype: DType) -> Any:
    arrays = itertools.chain.from_iterable(parts)
    if dtype == dtypes.STRING:
        return vector(map(serialize_as_content, arrays)).reshape(shape)
    return variants.tensor_of((Packed(array.copy()) for array in arrays), shape)


class Packed:
    """A tensor inside a variant."""

    def __init__(self, array: Array) -> None:
        self.array = array


def _unpacked(item: Any, dtype: DType) -> Array:
    if isinstance(item, bytes):
        return parse_tensor_of(dtype, item)
    if not isinstance(item, Packed) or item.array.dtype != dtype:
        raise InvalidArgumentError(f"a variant does not hold a tensor of {dtypes.name(dtype)}")
    return item.array


def _one_packed(b: OpBuilder, *_: Value, out_type: DType) -> tuple[int] | None:
    return (3,) if out_type == dtypes.STRING else None


def _many_packed(b: OpBuilder, *_: Value, out_type: DType) -> tuple[None, int] | None:
    return (None, 3) if out_type == dtypes.STRING else None


def _any_sparse(b: OpBuilder, packed: Any) -> list[tuple[None, ...]]:
    return [(None, None), (None,), (None,)]


@host_kernel("SerializeSparse", shapes=_one_packed)
def serialize(indices: Array, values: Array, shape: Array, *, out_type: DType) -> Any:
    return _packed([checked(indices, values, shape)], (3,), out_type)


@host_kernel("SerializeManySparse", shapes=_many_packed)
def serialize_many(indices: Array, values: Array, shape: Array, *, out_type: DType) -> Any:
    rows = rows_of_sparse(indices, values, shape)
    return _packed(rows, (len(rows), 3), out_type)


@host_kernel("DeserializeSparse", "DeserializeManySparse", shapes=_any_sparse)
def deserialize(packed: Any, *, dtype: DType) -> Sparse:
    shape = tuple(map(int, variants.shape_of(packed)))
    if shape[-1:] != (3,):
        raise InvalidArgumentError(f"the last size of shape {list(shape)} must be 3")
    items = elements(packed) if isinstance(packed, np.ndarray) else variants.elements_of(packed)
    parts = [
        checked(*map(_unpacked, items[start : start + 3], (INT64, dtype, INT64)))
        for start in range(0, len(items), 3)
    ]
    return _stacked(parts, shape[:-1])


class _Shelf:
    """Sparse tensors that wait under a handle until they are taken."""

    def __init__(self) -> None:
        self._lock, self._handles = new_lock(), itertools.count()
        self._held: dict[int, Sparse] = {}

    def add(self, tensors: Sequence[Sparse]) -> Array:
        copies = [Sparse(*(part.copy() for part in tensor)) for tensor in tensors]
        with self._lock:
            added = {next(self._handles): copy for copy in copies}
            self._held |= added
        return vector(added, INT64)

    def take(self, handles: Sequence[int]) -> list[Sparse]:
        try:
            with self._lock:
                return [self._held.pop(handle) for handle in handles]
        except KeyError as error:
            raise InvalidArgumentError(f"no sparse tensor has the handle {error}") from None


@host_kernel("AddSparseToTensorsMap", shapes=lambda b, *_: ())
def add_to_map(context: Context, indices: Array, values: Array, shape: Array) -> Array:
    return context.shared("sparse", _Shelf).add([checked(indices, values, shape)]).reshape(())


@host_kernel("AddManySparseToTensorsMap", shapes=lambda b, *_: (None,))
def add_many_to_map(context: Context, indices: Array, values: Array, shape: Array) -> Array:
    return context.shared("sparse", _Shelf).add(rows_of_sparse(indices, values, shape))


@host_kernel("TakeManySparseFromTensorsMap", shapes=_any_sparse)
def take_many_from_map(context: Context, handles: Array, *, dtype: DType) -> Sparse:
    require_rank(1, sparse_handles=handles)
    parts = context.shared("sparse", _Shelf).take(handles.tolist())
    if any(part.values.dtype != dtype for part in parts):
        raise InvalidArgumentError(f"a sparse tensor is not of {dtypes.name(dtype)}")
    return _stacked(parts, handles.shape)
