"""TensorFlow's variables, tables and summary writers, as our ops see them."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context, execute

from headrace import dtypes
from headrace.dtypes import Array, DType
from headrace.errors import FailedPreconditionError
from headrace.forking import new_lock
from headrace.graph import op_table
from headrace.graph.model import Node
from headrace.ir import sizes
from headrace.ir.core import NotCompilable, Value
from headrace.ir.sizes import Shape
from headrace.ops.builder import OpBuilder
from headrace.ops.flow.summaries import Writer
from headrace.ops.tables.storage import Table
from headrace.state.resources import Store, Variable
from headrace.tf_jit.tensors import our_errors, tensor_of, view_of

_ADDING = frozenset({"AssignAddVariableOp", "AssignSubVariableOp", "ResourceScatterAdd"})
_LARGEST_TALLY = 4096  # elements

_locks: dict[int, threading.RLock] = {}
"""By the id of a variable's handle. All jitted functions share them."""


def _lock_of(handle: Any) -> threading.RLock:
    if (key := id(handle)) not in _locks:
        _locks.setdefault(key, new_lock())
        weakref.finalize(handle, _locks.pop, key, None)
    return _locks[key]


class Mirror:
    """Our copy of a variable, which shares its memory.

    TensorFlow does not write into a buffer that somebody else holds: it makes a new one. So while
    we hold the last value, a read that gives the same address shows that nothing has changed.
    """

    def __init__(self, name: str, dtype: Any, store: Store) -> None:
        self.dtype, self.dtype_number = dtype, dtype.as_datatype_enum
        self.variable = Variable(name, dtypes.from_number(self.dtype_number), store)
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

    @property
    def is_ahead(self) -> bool:
        """Whether it has a write that TensorFlow lacks."""
        return self.variable.content is not self._content and self.variable.content is not None

    def is_overtaken(self, tensor: Any) -> bool:
        """Whether the variable, just read, has been written since `follow`."""
        assert self._held is not None
        array = view_of(tensor)
        return _place_of(array) != self._place and not _have_same_bits(self._held, array)

    def undo(self) -> None:
        self.variable.restore(self._content)

    def update(self, handle: Any, may_add: bool) -> Callable[[], None]:
        """Makes the write ready. An addition overwrites nothing, whenever it arrives."""
        old, new = self._content, self.variable.read()
        step = _exact_step(old, new) if may_add and old is not None else None
        tensor = tensor_of(new if step is None else step, self.dtype)

        def write() -> None:
            if step is None:
                tf.raw_ops.AssignVariableOp(resource=handle, value=tensor)
                self._hold(view_of(tensor), new)
            else:
                tf.raw_ops.AssignAddVariableOp(resource=handle, value=tensor)
                self._content, self._place = new, None

        return write

    def _hold(self, theirs: Array, ours: Array) -> None:
        self._held, self._content = theirs, ours
        self._place = None if theirs.dtype.hasobject else _place_of(theirs)


def _place_of(array: Array) -> Any:
    """A scalar arrives as a copy, so its value stands for it."""
    return (array.ctypes.data, array.shape) if array.ndim else array.tobytes()


def _exact_step(old: Array, new: Array) -> Array | None:
    if new.size > _LARGEST_TALLY or new.shape != old.shape or new.dtype.kind not in "if":
        return None
    with np.errstate(all="ignore"):
        step = np.asarray(new - old)
        is_exact = _have_same_bits(np.asarray(old + step), new) and np.isfinite(step).all()
    if new.dtype.kind == "f":  # TensorFlow would flush a subnormal step
        is_exact &= not ((step != 0) & (abs(step) < np.finfo(new.dtype).tiny)).any()
    return step if is_exact else None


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
        self._handles = {x: handle for x, handle in zip(found, handles) if isinstance(x, Mirror)}
        self._locks = sorted(map(_lock_of, self._handles.values()), key=id)

    def read(self) -> None:
        with our_errors():
            for (mirror, handle), x in zip(self._handles.items(), _read_all(self._handles)):
                mirror.follow(handle, x)

    @contextmanager
    def updating(self, ops: Collection[str]) -> Iterator[None]:
        """Reads the variables, and afterwards writes what `ops` did. Our other updates wait."""
        taken = []
        try:
            for lock in self._locks:
                lock.acquire()
                taken.append(lock)
            self.read()
            try:
                yield
            finally:  # the writes before a failure last, as in TensorFlow
                with our_errors():
                    self._write_back(_ADDING.issuperset(ops) and threading.active_count() > 1)
        finally:
            for lock in taken:
                lock.release()

    def _write_back(self, may_add: bool) -> None:
        """TensorFlow has no compare-and-swap, so all that is slow comes before the comparison."""
        written = {mirror: x for mirror, x in self._handles.items() if mirror.is_ahead}
        writes = [mirror.update(handle, may_add) for mirror, handle in written.items()]
        now = zip(written, _read_all(written))
        if names := [repr(mirror.variable.name) for mirror, x in now if mirror.is_overtaken(x)]:
            for mirror in written:
                mirror.undo()
            raise FailedPreconditionError(
                f"TensorFlow wrote to {', '.join(names)} while headrace was updating it, so "
                "headrace has changed no variable. Let the two take turns, or jit both."
            )
        for write in writes:
            write()


def _read_all(handles: dict[Mirror, Any]) -> Sequence[Any]:
    """In one op, as a model has hundreds and an op takes many microseconds."""
    if not (count := len(handles)):
        return ()
    attrs = "N", count, "dtypes", [mirror.dtype_number for mirror in handles]
    read = b"_ReadVariablesOp", count, list(handles.values()), attrs, context.context()
    tensors: Sequence[Any] = execute.execute(*read)
    return tensors


class State:
    """Shared by all the traces of a function, so that they share packed weights too."""

    def __init__(self) -> None:
        self.store = Store()
        self._mirrors: dict[int, Mirror] = {}

    def resource(self, handle: Any, name: str) -> Mirror | LiveResource:
        if (key := id(handle)) not in self._mirrors:
            if not tf.raw_ops.VarIsInitializedOp(resource=handle):
                return LiveResource(handle)  # an op that wants anything else will say so
            dtype = tf.as_dtype(handle._handle_data.shape_and_type[0].dtype)
            self._mirrors[key] = Mirror(name, dtype, self.store)
            weakref.finalize(handle, self._mirrors.pop, key)
        return self._mirrors[key]


class LiveResource(Table, Writer):
    """It stays in TensorFlow: nothing shows when a table has changed, and a writer has a file."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LiveResource) and other._handle is self._handle

    def __hash__(self) -> int:
        return id(self._handle)

    def _ask(self, op: Any, **arguments: Any) -> Any:
        given = {k: tensor_of(x) if isinstance(x, np.ndarray) else x for k, x in arguments.items()}
        with our_errors():
            return op(table_handle=self._handle, **given)

    def run(self, node: Node, inputs: Sequence[Array]) -> None:
        opdef = op_table.find(node.op)
        assert opdef
        given = zip((arg.name for arg in opdef.inputs), [self._handle, *map(tensor_of, inputs)])
        limits = {name: node.attrs[name] for name in opdef.attrs if name != "T"}
        with our_errors():
            getattr(tf.raw_ops, node.op)(**dict(given), **limits)

    def require_dtypes(self, key: DType, value: DType) -> None:
        self.key_dtype, self.value_dtype = key, value  # TensorFlow checks them, on export

    def _find(self, keys: Array, default: Array) -> Array:
        return view_of(self._ask(tf.raw_ops.LookupTableFindV2, keys=keys, default_value=default))

    def found_shape(self, keys: Value, default: Value) -> Shape | None:
        """Looking up no keys shows a value's shape. It fails where keys are vectors."""
        if not sizes.is_static(default.shape):
            return None
        none = dtypes.zeros((0,), keys.dtype)
        found = self._find(none, dtypes.zeros(tuple(map(int, default.shape)), default.dtype))
        return (*keys.shape, *found.shape[1:])

    def find(self, b: OpBuilder, keys: Value, default: Value) -> Value:
        _require_host(b)
        return b.constant(self._find(b.unwrap(keys), b.unwrap(default)))

    def size(self, b: OpBuilder) -> Value:
        _require_host(b)
        return b.constant(view_of(self._ask(tf.raw_ops.LookupTableSizeV2)))

    def export(self, b: OpBuilder | None = None) -> tuple[Array, Array]:
        key, value = (dtypes.to_number(x) for x in (self.key_dtype, self.value_dtype))
        keys, values = self._ask(tf.raw_ops.LookupTableExportV2, Tkeys=key, Tvalues=value)
        return view_of(keys), view_of(values)

    def load(self, b: OpBuilder, keys: Array, values: Array) -> None:
        self._ask(tf.raw_ops.LookupTableImportV2, keys=keys, values=values)

    def insert(self, b: OpBuilder, keys: Array, values: Array) -> None:
        self._ask(tf.raw_ops.LookupTableInsertV2, keys=keys, values=values)

    def remove(self, b: OpBuilder, keys: Array) -> None:
        self._ask(tf.raw_ops.LookupTableRemoveV2, keys=keys)


def _require_host(b: OpBuilder) -> None:
    if not b.eager:
        raise NotCompilable("its table stays in TensorFlow")
