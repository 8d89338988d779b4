"""TF1's TensorArray ops, in their three versions. The handle of each is the array itself."""

from __future__ import annotations

from typing import Any

from headrace import dtypes
from headrace.dtypes import DType
from headrace.errors import InvalidArgumentError
from headrace.graph.model import PartialShape
from headrace.ir.core import NotCompilable, Value
from headrace.ops.arrays.checks import require_rank
from headrace.ops.builder import OpBuilder
from headrace.ops.flow.buffer_array import BufferArray
from headrace.ops.flow.buffer_list import BufferList
from headrace.ops.flow.filling import length_from, row_shape
from headrace.ops.flow.host_array import HostArray
from headrace.ops.flow.tensor_array import TensorArray
from headrace.ops.registry import lowering


def _versions(op: str) -> tuple[str, str, str]:
    return f"TensorArray{op}", f"TensorArray{op}V2", f"TensorArray{op}V3"


def _array(handle: Any, dtype: DType | None = None) -> TensorArray:
    if not isinstance(handle, TensorArray):
        raise InvalidArgumentError("its input is not a TensorArray")
    if dtype is not None and dtype != handle.dtype:
        types = f"{dtypes.name(handle.dtype)}, not {dtypes.name(dtype)}"
        raise InvalidArgumentError(f"the array holds {types}")
    return handle


def _on_host(handle: Any) -> HostArray:
    if not isinstance(array := _array(handle), HostArray):
        raise NotCompilable("it needs an array that is mutable")
    return array


@lowering(*_versions(""))
def tensor_array(
    b: OpBuilder,
    size: Value,
    *,
    dtype: DType,
    element_shape: PartialShape,
    dynamic_size: bool,
    clear_after_read: bool,
    identical_element_shapes: bool = False,
) -> Any:
    length, rules = length_from(b, size), (dynamic_size, clear_after_read, identical_element_shapes)
    array: TensorArray
    if b.eager:
        array = HostArray(dtype, element_shape, int(length), *rules)
    else:
        array = BufferArray.of(b, BufferList.reserved(b, dtype, element_shape, length), *rules)
    return (array, b.const(0, dtypes.FLOAT32)) if b.node_op == "TensorArrayV3" else array


@lowering(*_versions("Size"))
def size_of(b: OpBuilder, handle: Any, flow: Any) -> Value:
    return _array(handle).count(b, flow)


@lowering(*_versions("Read"))
def read(b: OpBuilder, handle: Any, index: Value, flow: Any, *, dtype: DType) -> Any:
    return _array(handle, dtype).read(b, flow, require_rank(index, 0, "the index"))


@lowering(*_versions("Write"))
def write(b: OpBuilder, handle: Any, index: Value, item: Any, flow: Any, *, T: DType) -> Any:
    return _array(handle, T).write(b, flow, require_rank(index, 0, "the index"), item)


@lowering(*_versions("Gather"))
def gather(
    b: OpBuilder,
    handle: Any,
    indices: Value,
    flow: Any,
    *,
    dtype: DType,
    element_shape: PartialShape,
) -> Any:
    if indices.rank != 1:
        raise InvalidArgumentError(f"the indices must be a vector, but are {indices}")
    return _array(handle, dtype).gather(b, flow, indices, element_shape)


@lowering(*_versions("Scatter"))
def scatter(b: OpBuilder, handle: Any, indices: Value, rows: Any, flow: Any, *, T: DType) -> Any:
    row_shape(rows, indices)
    return _array(handle, T).scatter(b, flow, indices, rows)


@lowering("TensorArrayPack")
def pack(b: OpBuilder, handle: Any, flow: Any, *, dtype: DType, element_shape: PartialShape) -> Any:
    indices = b.iota(_on_host(handle).count_to_join())
    return _array(handle, dtype).gather(b, flow, indices, element_shape)


@lowering("TensorArrayUnpack")
def unpack(b: OpBuilder, handle: Any, rows: Value, flow: Any, *, T: DType) -> Any:
    row_shape(rows)
    _on_host(handle).fill(int(rows.shape[0]))
    return _array(handle, T).scatter(b, flow, b.iota(rows.shape[0]), rows)


@lowering(*_versions("Concat"))
def concat(
    b: OpBuilder, handle: Any, flow: Any, *, dtype: DType, element_shape_except0: PartialShape
) -> tuple[Value, Value]:
    return _array(handle, dtype).concat(b, flow, element_shape_except0)


@lowering(*_versions("Split"))
def split(b: OpBuilder, handle: Any, tensor: Value, lengths: Value, flow: Any, *, T: DType) -> Any:
    row_shape(tensor)
    return _array(handle, T).split(b, flow, tensor, lengths)


@lowering(*_versions("Close"))
def close(b: OpBuilder, handle: Any) -> None:
    _array(handle).close(b)


@lowering(*_versions("Grad"), "TensorArrayGradWithShape")
def gradient(
    b: OpBuilder, handle: Any, flow: Any, prefix: Value | None = None, *, source: str
) -> Any:
    array = _array(handle).gradient(b, source, () if prefix is None else tuple(b.integers(prefix)))
    return array if b.node_op in _versions("Grad")[:2] else (array, flow)
