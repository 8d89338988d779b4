"""Making, filling and reading tables. A handle of either version of an op is the table itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from headrace.dtypes import Array, DType
from headrace.errors import InvalidArgumentError
from headrace.graph.model import PartialShape
from headrace.ops.context import Context
from headrace.ops.host_arrays import require_rank
from headrace.ops.registry import host_kernel
from headrace.ops.routines import Routines
from headrace.ops.tables.dense import DenseTable
from headrace.ops.tables.storage import MutableTable, StaticTable, Table


def _table(handle: Any) -> Table:
    if not isinstance(handle, Table):
        raise InvalidArgumentError("its input is not a table")
    return handle


def static_table(handle: Any) -> StaticTable:
    if not isinstance(handle, StaticTable):
        raise InvalidArgumentError("its input is not a table that can be initialised")
    return handle


def _handle(context: Context, make: Callable[[], Table]) -> Table:
    if context.node.op.startswith("Anonymous"):
        return make()
    table = context.shared("table", make)
    table.require_dtypes(context.node.attrs["key_dtype"], context.node.attrs["value_dtype"])
    return table


def _full_shape(shape: PartialShape) -> tuple[int, ...]:
    if shape is None or None in shape:
        raise InvalidArgumentError("value_shape must be fully known")
    return tuple(size or 0 for size in shape)


@host_kernel("HashTable", "HashTableV2", "AnonymousHashTable", harmless=True)
def hash_table(context: Context, *, key_dtype: DType, value_dtype: DType) -> Table:
    return _handle(context, lambda: StaticTable(key_dtype, value_dtype))


@host_kernel("MutableHashTable", "MutableHashTableV2", "AnonymousMutableHashTable", harmless=True)
def mutable_table(context: Context, *, key_dtype: DType, value_dtype: DType) -> Table:
    return _handle(context, lambda: MutableTable(key_dtype, value_dtype, ()))


@host_kernel(
    "MutableHashTableOfTensors",
    "MutableHashTableOfTensorsV2",
    "AnonymousMutableHashTableOfTensors",
    harmless=True,
)
def table_of_vectors(
    context: Context, *, key_dtype: DType, value_dtype: DType, value_shape: PartialShape
) -> Table:
    shape = _full_shape(value_shape)
    if len(shape) != 1:
        raise InvalidArgumentError(f"the values must be vectors, not of shape {list(shape)}")
    return _handle(context, lambda: MutableTable(key_dtype, value_dtype, shape))


@host_kernel(
    "MutableDenseHashTable",
    "MutableDenseHashTableV2",
    "AnonymousMutableDenseHashTable",
    harmless=True,
)
def dense_table(
    context: Context,
    *reserved_keys: Array,
    value_dtype: DType,
    value_shape: PartialShape,
    initial_num_buckets: int,
    max_load_factor: float,
) -> Table:
    shape = _full_shape(value_shape)
    return _handle(
        context,
        lambda: DenseTable(reserved_keys, value_dtype, shape, initial_num_buckets, max_load_factor),
    )


@host_kernel("LookupTableFind", "LookupTableFindV2", harmless=True)
def find(table: Table, keys: Array, default: Array, *, routines: Routines | None) -> Array:
    if routines and type(table) is StaticTable:
        found = table.find_by(routines, keys, default)
        if found is not None:
            return found
    return _table(table).find(keys, default)


@host_kernel("LookupTableSize", "LookupTableSizeV2", harmless=True)
def size(table: Table) -> np.int64:
    return np.int64(_table(table).size())


@host_kernel("LookupTableExport", "LookupTableExportV2", harmless=True)
def export(table: Table, *, Tkeys: DType, Tvalues: DType) -> tuple[Array, Array]:
    _table(table).require_dtypes(Tkeys, Tvalues)
    return table.export()


@host_kernel("LookupTableImport", "LookupTableImportV2")
def load(table: Table, keys: Array, values: Array) -> None:
    _table(table).load(keys, values)


@host_kernel("LookupTableInsert", "LookupTableInsertV2")
def insert(table: Table, keys: Array, values: Array) -> None:
    _table(table).insert(keys, values)


@host_kernel("LookupTableRemoveV2")
def remove(table: Table, keys: Array) -> None:
    _table(table).remove(keys)


@host_kernel("InitializeTable", "InitializeTableV2")
def initialize(table: Table, keys: Array, values: Array) -> None:
    require_rank(1, keys=keys, values=values)
    static_table(table).load(keys, values)
