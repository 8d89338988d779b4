"""Making, filling and reading tables. A handle of either version of an op is the table itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from headrace import dtypes
from headrace.dtypes import INT64, Array, DType
from headrace.errors import InvalidArgumentError, UnimplementedError
from headrace.graph.model import PartialShape
from headrace.ir.core import NotCompilable, Value
from headrace.ir.sizes import Shape
from headrace.ops.builder import OpBuilder
from headrace.ops.context import Context
from headrace.ops.host_arrays import elements, require_rank
from headrace.ops.registry import host_kernel, lowering
from headrace.ops.tables.storage import MutableTable, NativeTable, StaticTable, Table
from headrace.state.resources import Variable


def table_of(handle: Any) -> Table:
    if not isinstance(handle, Table):
        raise InvalidArgumentError("its input is not a table")
    return handle


def static_table(handle: Any) -> StaticTable:
    if not isinstance(handle, StaticTable):
        raise InvalidArgumentError("its input is not a table that can be initialised")
    return handle


def _handle(b: OpBuilder, kind: Callable[..., Table], *form: Any, options: Any = ()) -> Table:
    """`form` is the dtype and the shape of a key, and those of a value."""
    context = b.context
    types = context.node.attrs["key_dtype"], context.node.attrs["value_dtype"]
    for dtype in types:
        if dtype in (dtypes.VARIANT, dtypes.RESOURCE) or dtypes.is_complex(dtype):
            raise UnimplementedError(f"a table cannot hold {dtypes.name(dtype)}")
    key = None if context.node.op.startswith("Anonymous") else context.shared_key("table")
    if key is None and not b.eager:
        raise NotCompilable("it makes a new table each time")

    def variable(part: str) -> Variable:
        return context.host.variable(key and (*key, part), "", INT64)

    def make() -> Table:
        length = [] if kind is StaticTable else [variable("length")]
        return kind(variable("words"), *form, *length, *options)

    table = context.host.resource(key, make)
    table.require_dtypes(*types)
    return table


def _full_shape(shape: PartialShape) -> tuple[int, ...]:
    if shape is None or None in shape:
        raise InvalidArgumentError("value_shape must be fully known")
    return tuple(size or 0 for size in shape)


@lowering("HashTable", "HashTableV2", "AnonymousHashTable", harmless=True)
def hash_table(b: OpBuilder, *, key_dtype: DType, value_dtype: DType) -> Table:
    return _handle(b, StaticTable, key_dtype, (), value_dtype, ())


@lowering("MutableHashTable", "MutableHashTableV2", "AnonymousMutableHashTable", harmless=True)
def mutable_table(b: OpBuilder, *, key_dtype: DType, value_dtype: DType) -> Table:
    return _handle(b, MutableTable, key_dtype, (), value_dtype, ())


@lowering(
    "MutableHashTableOfTensors",
    "MutableHashTableOfTensorsV2",
    "AnonymousMutableHashTableOfTensors",
    harmless=True,
)
def table_of_vectors(
    b: OpBuilder, *, key_dtype: DType, value_dtype: DType, value_shape: PartialShape
) -> Table:
    shape = _full_shape(value_shape)
    if len(shape) != 1:
        raise InvalidArgumentError(f"the values must be vectors, not of shape {list(shape)}")
    return _handle(b, MutableTable, key_dtype, (), value_dtype, shape)


@lowering(
    "MutableDenseHashTable",
    "MutableDenseHashTableV2",
    "AnonymousMutableDenseHashTable",
    harmless=True,
)
def dense_table(
    b: OpBuilder,
    *reserved_keys: Value,
    value_dtype: DType,
    value_shape: PartialShape,
    initial_num_buckets: int,
    max_load_factor: float,
) -> Table:
    from headrace.ops.tables.dense import DenseTable

    empty, *others = reserved = [*map(b.array, reserved_keys)]
    if any(key.shape != empty.shape for key in others):
        raise InvalidArgumentError("the empty key and the deleted key must have one shape")
    form = empty.dtype, empty.shape, value_dtype, _full_shape(value_shape)
    options = tuple(tuple(elements(x)) for x in reserved), initial_num_buckets, max_load_factor
    return _handle(b, DenseTable, *form, options=options)


def _found_shape(b: OpBuilder, table: Any, keys: Value, default: Value) -> Shape | None:
    return table.found_shape(keys, default) if isinstance(table, Table) else None


@lowering("LookupTableFind", "LookupTableFindV2", harmless=True, shapes=_found_shape)
def find(b: OpBuilder, table: Table, keys: Value, default: Value) -> Value:
    return table_of(table).find(b, keys, default)


@lowering("LookupTableSize", "LookupTableSizeV2", harmless=True, shapes=lambda b, table: ())
def size(b: OpBuilder, table: Table) -> Value:
    return table_of(table).size(b)


def _exported_shapes(b: OpBuilder, table: Any) -> tuple[Any, Any]:
    return table.exported_shapes() if isinstance(table, NativeTable) else (None, None)


@host_kernel("LookupTableExport", "LookupTableExportV2", harmless=True, shapes=_exported_shapes)
def export(context: Context, table: Table, *, Tkeys: DType, Tvalues: DType) -> tuple[Array, Array]:
    table_of(table).require_dtypes(Tkeys, Tvalues)
    return table.export(OpBuilder(context))


@host_kernel("LookupTableImport", "LookupTableImportV2")
def load(context: Context, table: Table, keys: Array, values: Array) -> None:
    table_of(table).load(OpBuilder(context), keys, values)


@host_kernel("LookupTableInsert", "LookupTableInsertV2")
def insert(context: Context, table: Table, keys: Array, values: Array) -> None:
    table_of(table).insert(OpBuilder(context), keys, values)


@host_kernel("LookupTableRemoveV2")
def remove(context: Context, table: Table, keys: Array) -> None:
    table_of(table).remove(OpBuilder(context), keys)


@host_kernel("InitializeTable", "InitializeTableV2")
def initialize(context: Context, table: Table, keys: Array, values: Array) -> None:
    require_rank(1, keys=keys, values=values)
    static_table(table).load(OpBuilder(context), keys, values)
