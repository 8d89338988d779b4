"""The TensorList ops. A list is a `BufferList` in a program, and a `HostList` when run at once."""

from __future__ import annotations

from typing import Any

from headrace.dtypes import DType
from headrace.errors import InvalidArgumentError
from headrace.graph.model import PartialShape
from headrace.ir import sizes
from headrace.ir.core import NotCompilable, Value
from headrace.ir.sizes import Size
from headrace.ops.arrays.checks import require_rank
from headrace.ops.builder import OpBuilder
from headrace.ops.flow import variants
from headrace.ops.flow.buffer_list import BufferList
from headrace.ops.flow.columns import Dense
from headrace.ops.flow.element_shapes import (
    Declared,
    declared_by,
    identical,
    merged,
    without_first,
)
from headrace.ops.flow.filling import column_of_pieces, length_from, pieces, reach, row_shape
from headrace.ops.flow.host_list import HostList
from headrace.ops.flow.tensor_list import TensorList
from headrace.ops.registry import lowering


def _list(handle: Any, dtype: DType | None = None) -> TensorList:
    if not isinstance(handle, TensorList):
        raise InvalidArgumentError("its input is not a list")
    return handle if dtype is None else handle.require_dtype(dtype)


def _bound_from(b: OpBuilder, x: Value) -> Size | None:
    return None if b.size(require_rank(x, 0, "the bound")) == -1 else length_from(b, x)


def _reserved(b: OpBuilder, dtype: DType, declared: Declared, length: Size) -> TensorList:
    if b.eager:
        return HostList(dtype, declared, None, int(length))
    return BufferList.reserved(b, dtype, declared, length)


@lowering("EmptyTensorList")
def empty(b: OpBuilder, shape: Value, bound: Value, *, element_dtype: DType) -> TensorList:
    limit = (
        None
        if b.size(require_rank(bound, 0, "the bound")) == -1
        else sizes.maximum(b.size(bound), 0)
    )
    if b.eager:
        return HostList(element_dtype, declared_by(b, shape), limit, 0)
    return BufferList.empty(b, element_dtype, declared_by(b, shape), limit)


@lowering("TensorListReserve")
def reserve(b: OpBuilder, shape: Value, length: Value, *, element_dtype: DType) -> TensorList:
    return _reserved(b, element_dtype, declared_by(b, shape), length_from(b, length))


@lowering("TensorListFromTensor")
def from_tensor(b: OpBuilder, tensor: Any, shape: Value, *, element_dtype: DType) -> TensorList:
    declared = declared_by(b, shape)
    merged(declared, row_shape(tensor))
    if b.eager:
        return HostList.of(element_dtype, declared, variants.rows_of(b.unwrap(tensor)))
    return BufferList.of(b, declared, Dense(tensor))


@lowering("TensorListScatter", "TensorListScatterV2")
def scatter(
    b: OpBuilder,
    tensor: Any,
    indices: Value,
    shape: Value,
    length: Value | None = None,
    *,
    element_dtype: DType,
) -> TensorList:
    declared = declared_by(b, shape)
    merged(declared, row_shape(tensor, indices))
    count = None if length is None else _bound_from(b, length)
    count = reach(b, indices) if count is None else count
    return _reserved(b, element_dtype, declared, count).scatter(b, indices, tensor)


@lowering("TensorListScatterIntoExistingList")
def scatter_into(
    b: OpBuilder, handle: Any, tensor: Any, indices: Value, *, element_dtype: DType
) -> TensorList:
    row_shape(tensor, indices)
    return _list(handle, element_dtype).grown(b, reach(b, indices)).scatter(b, indices, tensor)


@lowering("TensorListSplit")
def split(b: OpBuilder, tensor: Value, shape: Value, lengths: Value) -> TensorList:
    declared = declared_by(b, shape)
    merged(without_first(declared), row_shape(tensor))
    if b.eager:
        return HostList.of(tensor.dtype, declared, pieces(b, tensor, lengths))
    column = column_of_pieces(b, tensor, lengths)
    if declared and declared[0] is not None and str(declared[0]) != str(column.shape[0]):
        raise NotCompilable("its pieces are not of the declared size")
    return BufferList.of(b, declared, column)


@lowering("TensorListLength")
def length_of(b: OpBuilder, handle: Any) -> Value:
    return _list(handle).count(b)


@lowering("TensorListElementShape")
def element_shape(b: OpBuilder, handle: Any, *, shape_type: DType) -> Value:
    if (declared := _list(handle).declared) is None:
        return b.const(-1, shape_type)
    return b.from_sizes([-1 if size is None else size for size in declared], shape_type)


@lowering("TensorListGetItem")
def get_item(b: OpBuilder, handle: Any, index: Value, shape: Value, *, element_dtype: DType) -> Any:
    return _list(handle, element_dtype).get(b, require_rank(index, 0, "the index"), shape)


@lowering("TensorListSetItem")
def set_item(
    b: OpBuilder,
    handle: Any,
    index: Value,
    item: Any,
    *,
    element_dtype: DType,
    resize_if_index_out_of_bounds: bool,
) -> TensorList:
    tensors, index = _list(handle, element_dtype), require_rank(index, 0, "the index")
    merged(tensors.declared, variants.shape_of(item))
    if resize_if_index_out_of_bounds:
        tensors = tensors.grown(b, reach(b, index))
    return tensors.set(b, index, item)


@lowering("TensorListPushBack")
def push_back(b: OpBuilder, handle: Any, item: Any, *, element_dtype: DType) -> TensorList:
    tensors = _list(handle, element_dtype)
    merged(tensors.declared, variants.shape_of(item))
    return tensors.push(b, item)


@lowering("TensorListPushBackBatch")
def push_back_batch(b: OpBuilder, handles: Any, items: Any, *, element_dtype: DType) -> Any:
    row_shape(items)
    shape = variants.shape_of(handles)
    if shape != variants.shape_of(items)[:1]:
        raise InvalidArgumentError("there must be a vector of lists, with one for each row")
    pairs = zip(variants.elements_of(handles), variants.rows_of(b.unwrap(items)))
    pushed = (push_back(b, x, b.wrap(row), element_dtype=element_dtype) for x, row in pairs)
    return variants.tensor_of(pushed, shape)


@lowering("TensorListPopBack")
def pop_back(
    b: OpBuilder, handle: Any, shape: Value, *, element_dtype: DType
) -> tuple[TensorList, Any]:
    return _list(handle, element_dtype).pop(b, shape)


@lowering("TensorListStack")
def stack(
    b: OpBuilder, handle: Any, shape: Value, *, element_dtype: DType, num_elements: int
) -> Any:
    tensors = _list(handle, element_dtype)
    expected = None if num_elements == -1 else num_elements
    return tensors.stack(b, tensors.narrowed(b, shape), expected)


@lowering("TensorListGather")
def gather(b: OpBuilder, handle: Any, indices: Value, shape: Value, *, element_dtype: DType) -> Any:
    tensors = _list(handle, element_dtype)
    return tensors.gather(b, b.reshape(indices, [indices.size]), tensors.narrowed(b, shape))


@lowering("TensorListConcat")
def concat(
    b: OpBuilder, handle: Any, *, element_dtype: DType, element_shape: PartialShape
) -> tuple[Value, Value]:
    rest = without_first(element_shape)
    return _list(handle, element_dtype).concat(b, None if rest is None else (None, *rest))


@lowering("TensorListConcatV2")
def concat_v2(
    b: OpBuilder, handle: Any, shape: Value, leading: Value, *, element_dtype: DType
) -> tuple[Value, Value]:
    tensors = _list(handle, element_dtype)
    return tensors.concat(b, tensors.narrowed(b, shape), leading)


@lowering("TensorListResize")
def resize(b: OpBuilder, handle: Any, length: Value) -> TensorList:
    return _list(handle).resized(b, length_from(b, length))


@lowering("TensorListConcatLists")
def concat_lists(b: OpBuilder, first: Any, second: Any, *, element_dtype: DType) -> Any:
    if (shape := variants.shape_of(first)) != variants.shape_of(second):
        raise InvalidArgumentError("the two tensors of lists differ in shape")
    if not b.eager:
        raise NotCompilable("it joins lists")
    joined = []
    for x, y in zip(variants.elements_of(first), variants.elements_of(second)):
        if not identical(_list(x, element_dtype).declared, _list(y, element_dtype).declared):
            raise InvalidArgumentError("the lists differ in their element shapes")
        joined.append(x.joined(y))
    return variants.tensor_of(joined, shape)
