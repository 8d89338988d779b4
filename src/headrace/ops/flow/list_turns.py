"""What a loop on the host does to its lists in each turn, without the cost of a builder."""

from __future__ import annotations

from typing import Any

from numpy import ndarray

from headrace.dtypes import Array, DType
from headrace.ops.flow.element_shapes import compatible
from headrace.ops.flow.host_list import HostList
from headrace.ops.registry import host_kernel


def _holds(handle: Any, dtype: DType) -> bool:
    return type(handle) is HostList and handle.dtype == dtype


def _takes(handle: Any, item: Any, dtype: DType) -> bool:
    is_tensor = type(item) is ndarray
    return is_tensor and _holds(handle, dtype) and compatible(handle.declared, item.shape)


@host_kernel("TensorListGetItem")
def usual_get_item(handle: Any, index: Array, shape: Array, *, element_dtype: DType) -> Any:
    if not _holds(handle, element_dtype) or index.ndim or not 0 <= index.item() < handle.length:
        return NotImplemented
    item = handle.items.get(index.item())
    return item.view() if type(item) is ndarray else NotImplemented


@host_kernel("TensorListSetItem")
def usual_set_item(
    handle: Any,
    index: Array,
    item: Any,
    *,
    element_dtype: DType,
    resize_if_index_out_of_bounds: bool,
) -> Any:
    if not _takes(handle, item, element_dtype) or index.ndim:
        return NotImplemented
    if not 0 <= index.item() < handle.length + resize_if_index_out_of_bounds:
        return NotImplemented
    return handle.with_item(index.item(), item)


@host_kernel("TensorListPushBack")
def usual_push_back(handle: Any, item: Any, *, element_dtype: DType) -> Any:
    if not _takes(handle, item, element_dtype) or handle.is_full:
        return NotImplemented
    return handle.with_item(handle.length, item)


@host_kernel("TensorListPopBack")
def usual_pop_back(handle: Any, shape: Array, *, element_dtype: DType) -> Any:
    if not _holds(handle, element_dtype) or not handle.length:
        return NotImplemented
    item = handle.items.get(handle.length - 1)
    return (handle.without_last(), item.view()) if type(item) is ndarray else NotImplemented
