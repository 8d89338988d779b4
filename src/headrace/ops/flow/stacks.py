"""The stacks on which a TF1 loop leaves values for its gradient."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from headrace import dtypes
from headrace.dtypes import Array, DType
from headrace.errors import InvalidArgumentError
from headrace.ir import sizes
from headrace.ir.core import NotCompilable, Value
from headrace.ops.arrays.checks import require_rank
from headrace.ops.builder import OpBuilder
from headrace.ops.context import Context
from headrace.ops.flow.buffer_list import BufferList
from headrace.ops.flow.cells import Cell, Handle
from headrace.ops.registry import host_kernel, lowering

# Each kernel takes a context, which marks it as one with effects: the first versions do not say so.


@dataclass(eq=False)
class Stack:
    dtype: DType
    limit: int
    """Negative for none."""
    items: list[Any] = field(default_factory=list)
    is_closed: bool = False


def _open(handle: Any) -> Stack:
    if not isinstance(handle, Stack) or handle.is_closed:
        raise InvalidArgumentError("its input is not an open stack")
    return handle


@host_kernel("Stack", "StackV2")
def stack(context: Context, max_size: Array | None = None, *, elem_type: DType) -> Stack:
    if max_size is not None and max_size.ndim:
        raise InvalidArgumentError("the stack's size must be a scalar")
    return Stack(elem_type, -1 if max_size is None else int(max_size))


@host_kernel("StackPush", "StackPushV2")
def push(context: Context, handle: Any, item: Any, *, T: DType) -> Any:
    stack = _open(handle)
    if stack.dtype != T:
        types = f"{dtypes.name(stack.dtype)}, not {dtypes.name(T)}"
        raise InvalidArgumentError(f"the stack holds {types}")
    if len(stack.items) == stack.limit:
        raise InvalidArgumentError(f"the stack is full at {stack.limit} elements")
    stack.items.append(item)
    return item


@host_kernel("StackPop", "StackPopV2")
def pop(context: Context, handle: Any) -> Any:
    if not (items := _open(handle).items):
        raise InvalidArgumentError("cannot pop from an empty stack")
    return items.pop()


@host_kernel("StackClose", "StackCloseV2")
def close(context: Context, handle: Stack) -> None:
    handle.items, handle.is_closed = [], True


@dataclass(eq=False)
class BufferStack(Handle):
    """A stack in a compiled program. Only the second versions of the ops make and take one."""

    origin: str
    items: Cell


def _items(handle: Any) -> Cell:
    if not isinstance(handle, BufferStack):
        raise NotCompilable("its stack is on the host")
    handle.require_open()
    return handle.items


@lowering("StackV2")
def stack_in_program(b: OpBuilder, max_size: Value, *, elem_type: DType) -> BufferStack:
    bound = b.size(require_rank(max_size, 0, "the stack's size"))
    items = BufferList.empty(b, elem_type, None, None if bound < 0 else sizes.maximum(bound, 0))
    return BufferStack(b.top_node, Cell.holding(b, items))


@lowering("StackPushV2")
def push_in_program(b: OpBuilder, handle: Any, item: Any, *, T: DType) -> Any:
    cell = _items(handle)
    cell.set(b, cell.get(b).require_dtype(T).push(b, item))
    return item


@lowering("StackPopV2")
def pop_in_program(b: OpBuilder, handle: Any) -> Any:
    cell = _items(handle)
    rest, item = cell.get(b).pop(b, None)
    cell.set(b, rest)
    return item


@lowering("StackCloseV2")
def close_in_program(b: OpBuilder, handle: Any) -> None:
    _items(handle)
    handle.close(b)
