"""Making, reading and assigning resource variables and TF1's reference variables."""

from __future__ import annotations

from typing import Any

from headrace import dtypes
from headrace.dtypes import DType
from headrace.errors import InvalidArgumentError, NotFoundError, OutOfRangeError, UnimplementedError
from headrace.formats.checkpoints.raw_tensor import RawTensor
from headrace.graph.model import PartialShape
from headrace.ir.core import NotCompilable, Value
from headrace.ops.builder import OpBuilder
from headrace.ops.context import Context
from headrace.ops.registry import host_kernel, lowering
from headrace.state.resources import Reference, Variable


def variable_of(handle: Any) -> Variable:
    """The variable behind either kind of handle."""
    variable = handle.variable if isinstance(handle, Reference) else handle
    if not isinstance(variable, Variable):
        raise InvalidArgumentError("its input is not a variable")
    return variable


@lowering("VarHandleOp")
def var_handle(b: OpBuilder, *, dtype: DType) -> Variable:
    if b.context.is_anonymous and not b.eager:
        raise NotCompilable("it makes a new variable each time")
    return b.context.shared_variable(dtype)


@lowering("Variable", "VariableV2")
def reference_variable(b: OpBuilder, *, dtype: DType, shape: PartialShape) -> Reference:
    # The first version of the op wrote an unknown shape as an empty one.
    declared = None if b.node_op == "Variable" and not shape else shape
    return Reference(b.context.shared_variable(dtype), declared)


def _holding(resource: Variable, dtype: DType) -> Variable:
    variable = variable_of(resource)
    if variable.dtype != dtype:
        types = f"{dtypes.name(variable.dtype)}, not {dtypes.name(dtype)}"
        raise InvalidArgumentError(f"variable {variable.name!r} holds {types}")
    return variable


@lowering("ReadVariableOp")
def read_variable(b: OpBuilder, resource: Variable, *, dtype: DType) -> Any:
    return b.read(_holding(resource, dtype))


@host_kernel("ReadVariableOp")
def read_variable_on_host(context: Context, resource: Variable, *, dtype: DType) -> Any:
    """A host node often waits for the reads of all weights, which a builder would make slow."""
    content = _holding(resource, dtype).read()
    if type(content) is RawTensor and not context.host.is_saving:
        kind = f"a stored {dtypes.name(dtype)} tensor, which headrace does not support"
        raise UnimplementedError(f"variable {resource.name!r} holds {kind}")
    return content


@lowering("VarIsInitializedOp", "IsVariableInitialized")
def is_initialized(b: OpBuilder, handle: Variable | Reference) -> Value:
    return b.const(b.is_initialized(variable_of(handle)))


@lowering("VariableShape")
def variable_shape(b: OpBuilder, resource: Variable, *, out_type: DType) -> Value:
    return b.from_sizes(b.read(variable_of(resource)).shape, out_type)


@lowering("DisableCopyOnRead")
def disable_copy_on_read(b: OpBuilder, resource: Variable) -> None:
    """A hint about TensorFlow's own memory."""


@lowering("AssignVariableOp", writes=True)
def assign_variable(b: OpBuilder, resource: Variable, value: Any, *, validate_shape: bool) -> None:
    variable = variable_of(resource)
    if isinstance(value, Variable) and variable.dtype != dtypes.RESOURCE:
        raise InvalidArgumentError(f"variable {variable.name!r} cannot hold a resource")
    if validate_shape and b.is_initialized(variable):
        _require_same_shape(b.read(variable), value)
    b.write(variable, value)


@lowering("Assign", writes=True)
def assign(b: OpBuilder, ref: Reference, value: Value, *, validate_shape: bool) -> Reference:
    variable = variable_of(ref)
    if validate_shape and b.is_initialized(variable):
        _require_same_shape(b.read(variable), value)
    elif validate_shape and ref.shape is not None and None not in ref.shape:
        _require_same_shape(b.zeros(ref.shape, value.dtype), value)  # type: ignore[arg-type]
    b.write(variable, value)
    return ref


@lowering("AssignAddVariableOp", "AssignAdd", writes=True)
def assign_add(b: OpBuilder, handle: Variable | Reference, value: Value) -> Variable | Reference:
    old = b.read(variable_of(handle))
    _require_same_shape(old, value)
    b.write(variable_of(handle), old + value)
    return handle


@lowering("AssignSubVariableOp", "AssignSub", writes=True)
def assign_sub(b: OpBuilder, handle: Variable | Reference, value: Value) -> Variable | Reference:
    old = b.read(variable_of(handle))
    _require_same_shape(old, value)
    b.write(variable_of(handle), old - value)
    return handle


def _require_same_shape(old: Value, new: Value) -> None:
    if old.rank != new.rank or old.shape != new.shape:
        shapes = f"{list(old.shape)}, but the value has {list(new.shape)}"
        raise InvalidArgumentError(f"the variable has shape {shapes}")


@lowering("CountUpTo", "ResourceCountUpTo", writes=True)
def count_up_to(b: OpBuilder, handle: Variable | Reference, *, limit: int) -> Value:
    count: Value = b.read(variable_of(handle))
    if count.shape:
        raise InvalidArgumentError(f"the counter must be a scalar, but is {count}")
    b.check(count < limit, f"reached the limit of {limit}", error=OutOfRangeError)
    b.write(variable_of(handle), count + 1)
    return count


@host_kernel("TemporaryVariable")
def temporary_variable(context: Context, *, shape: PartialShape, dtype: DType) -> Reference:
    variable = context.host.variable(None, context.node.name, dtype)
    variable.assign(dtypes.zeros(tuple(size or 0 for size in shape or ()), dtype))
    return Reference(variable)


@host_kernel("DestroyTemporaryVariable")
def destroy_temporary_variable(ref: Reference) -> Any:
    return variable_of(ref).read()


@host_kernel("DestroyResourceOp", writes=True)
def destroy_resource(resource: Any, *, ignore_lookup_error: bool) -> None:
    if isinstance(resource, Variable):
        if resource.content is None and not ignore_lookup_error:
            raise NotFoundError(f"variable {resource.name!r} does not exist")
        resource.restore(None)
