"""TensorFlow's variables and tables, as our ops see them."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context, execute

from headrace import dtypes
from headrace.dtypes import Array, DType
from headrace.live.tensors import our_errors, tensor_of, view_of
from headrace.ops.resources import Store, Variable
from headrace.ops.tables.storage import Table


class Mirror:
    """Our copy of a variable, which shares its memory.

    TensorFlow does not write into a buffer that somebody else holds: it makes a new one. So while
    we hold the last value, a read that gives the same address shows that nothing has changed.
    """

    def __init__(self, name: str, dtype: Any, store: Store) -> None:
        self.dtype = dtype
        self.variable = Variable(name, dtypes.from_number(dtype.as_datatype_enum), store)
        self._held: Array | None = None
        self._content: Array | None = None
        """What `variable` held when the two last agreed."""
        self._place: Any = None

    def follow(self, handle: Any, tensor: Any) -> None:
        """`tensor` has just been read from the variable."""
        if _place_of(array := view_of(tensor)) == self._place:
            return
        if not array.dtype.hasobject:
            # After a gather or a scatter, TensorFlow makes a copy for each read until told not to.
            tf.raw_ops.DisableCopyOnRead(resource=handle)
            array = view_of(tf.raw_ops.ReadVariableOp(resource=handle, dtype=self.dtype))
        content = self.variable.content
        if content is None or not _have_same_bits(content, array):
            self.variable.restore(content := array)
        self._hold(array, content)

    def write_back(self, handle: Any) -> None:
        if self.variable.content is not self._content and self.variable.content is not None:
            content = self.variable.read()
            tensor = tensor_of(content, self.dtype)
            tf.raw_ops.AssignVariableOp(resource=handle, value=tensor)
            self._hold(view_of(tensor), content)

    def _hold(self, theirs: Array, ours: Array) -> None:
        self._held, self._content = theirs, ours
        self._place = None if theirs.dtype.hasobject else _place_of(theirs)


def _place_of(array: Array) -> Any:
    """A scalar arrives as a copy, so its value stands for it."""
    return (array.ctypes.data, array.shape) if array.ndim else array.tobytes()


def _have_same_bits(a: Array, b: Array) -> bool:
    if a.shape != b.shape or a.dtype.hasobject:
        return np.array_equal(a, b)
    bits = f"u{min(a.itemsize, 8)}"
    return np.array_equal(a.reshape(-1).view(bits), b.reshape(-1).view(bits))


class Bound:
    """The resources that one call takes."""

    def __init__(self, state: State, handles: Sequence[Any], names: dict[int, str]) -> None:
        found = [state.resource(handle, names.get(id(handle), "captured")) for handle in handles]
        self.values = [x.variable if isinstance(x, Mirror) else x for x in found]
        mirrors = {x: handle for x, handle in zip(found, handles) if isinstance(x, Mirror)}
        self._mirrors, self._handles = list(mirrors), list(mirrors.values())
        self._attrs = "N", len(mirrors), "dtypes", [x.dtype.as_datatype_enum for x in mirrors]

    def read(self) -> None:
        if count := len(self._handles):
            # One op for all of them, as a model has hundreds and an op takes many microseconds.
            with our_errors():
                read = b"_ReadVariablesOp", count, self._handles, self._attrs, context.context()
                for mirror, handle, x in zip(self._mirrors, self._handles, execute.execute(*read)):
                    mirror.follow(handle, x)

    def write_back(self) -> None:
        with our_errors():
            for mirror, handle in zip(self._mirrors, self._handles):
                mirror.write_back(handle)


class State:
    """Shared by all the traces of a function, so that they share packed weights too."""

    def __init__(self) -> None:
        self.store = Store()
        self._mirrors: dict[int, Mirror] = {}

    def resource(self, handle: Any, name: str) -> Mirror | LiveTable:
        if (key := id(handle)) not in self._mirrors:
            if not tf.raw_ops.VarIsInitializedOp(resource=handle):
                return LiveTable(handle)  # an op that wants anything else will say so
            dtype = tf.as_dtype(handle._handle_data.shape_and_type[0].dtype)
            self._mirrors[key] = Mirror(name, dtype, self.store)
            weakref.finalize(handle, self._mirrors.pop, key)
        return self._mirrors[key]


class LiveTable(Table):
    """Nothing shows when a table has changed, so its entries stay where they are."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle

    def _ask(self, op: Any, **arguments: Any) -> Any:
        given = {k: tensor_of(x) if isinstance(x, np.ndarray) else x for k, x in arguments.items()}
        with our_errors():
            return op(table_handle=self._handle, **given)

    def size(self) -> int:
        return int(self._ask(tf.raw_ops.LookupTableSizeV2))

    def require_dtypes(self, key: DType, value: DType) -> None:
        self.key_dtype, self.value_dtype = key, value  # TensorFlow checks them, on export

    def find(self, keys: Array, default: Array) -> Array:
        return view_of(self._ask(tf.raw_ops.LookupTableFindV2, keys=keys, default_value=default))

    def export(self) -> tuple[Array, Array]:
        key, value = (dtypes.to_number(x) for x in (self.key_dtype, self.value_dtype))
        keys, values = self._ask(tf.raw_ops.LookupTableExportV2, Tkeys=key, Tvalues=value)
        return view_of(keys), view_of(values)

    def load(self, keys: Array, values: Array) -> None:
        self._ask(tf.raw_ops.LookupTableImportV2, keys=keys, values=values)

    def insert(self, keys: Array, values: Array) -> None:
        self._ask(tf.raw_ops.LookupTableInsertV2, keys=keys, values=values)

    def remove(self, keys: Array) -> None:
        self._ask(tf.raw_ops.LookupTableRemoveV2, keys=keys)
