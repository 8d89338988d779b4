"""The kinds of table. Each copies what it keeps, and may be used from many threads."""

from __future__ import annotations

import copy
import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array, DType
from headrace.errors import FailedPreconditionError, InvalidArgumentError, UnimplementedError
from headrace.forking import new_lock
from headrace.ops.host_arrays import elements, vector
from headrace.ops.routines import Routines

_WORTH_A_SEARCH = 64


class Table(ABC):
    """A dict from each key to its row in an array of values. The last row stands for "absent"."""

    key_shape: tuple[int, ...] = ()

    def __init__(self, key_dtype: DType, value_dtype: DType, value_shape: tuple[int, ...]) -> None:
        self.key_dtype, self.value_dtype, self.value_shape = key_dtype, value_dtype, value_shape
        self._lock = new_lock()
        self._clear()

    def _clear(self) -> None:
        self._rows: dict[Any, int] = {}
        self._values = dtypes.zeros((1, *self.value_shape), self.value_dtype)

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            return {name: copy.copy(x) for name, x in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=new_lock())

    def size(self) -> int:
        with self._lock:
            return len(self._rows)

    def require_dtypes(self, key: DType, value: DType) -> None:
        if (key, value) != (self.key_dtype, self.value_dtype):
            have = f"{dtypes.name(self.key_dtype)} to {dtypes.name(self.value_dtype)}"
            got = f"{dtypes.name(key)} to {dtypes.name(value)}"
            raise InvalidArgumentError(f"the table maps {have}, not {got}")

    def _value_shape_for(self, keys: Array) -> tuple[int, ...]:
        batch_rank = keys.ndim - len(self.key_shape)
        if keys.shape[batch_rank:] != self.key_shape:
            shapes = f"{list(keys.shape)} must end with {list(self.key_shape)}"
            raise InvalidArgumentError(f"the keys' shape {shapes}")
        return (*keys.shape[:batch_rank], *self.value_shape)

    def _check_entries(self, keys: Array, values: Array) -> None:
        self.require_dtypes(keys.dtype, values.dtype)
        if values.shape != (wanted := self._value_shape_for(keys)):
            shapes = f"{list(wanted)}, not {list(values.shape)}"
            raise InvalidArgumentError(f"the values must have shape {shapes}")

    def _hashable(self, keys: Array) -> Sequence[Any]:
        return elements(keys)

    def _find_rows(self, keys: Array) -> Array:
        listed = self._hashable(keys)
        return np.fromiter(map(self._rows.get, listed, itertools.repeat(-1)), np.intp, len(listed))

    def find(self, keys: Array, default: Array) -> Array:
        self.require_dtypes(keys.dtype, default.dtype)
        shape = self._value_shape_for(keys)
        if default.shape not in (self.value_shape, shape):
            shapes = f"{list(self.value_shape)} or {list(shape)}, not {list(default.shape)}"
            raise InvalidArgumentError(f"the default value must have shape {shapes}")
        with self._lock:
            rows = self._find_rows(keys)
            found = self._values.take(rows, axis=0)
        if default.shape != self.value_shape:
            default = default.reshape(found.shape)
        np.copyto(found, default, where=(rows < 0).reshape(-1, *(1,) * len(self.value_shape)))
        return found.reshape(shape)

    def export(self) -> tuple[Array, Array]:
        with self._lock:
            keys = vector(self._rows, self.key_dtype)
            return keys, self._values[vector(self._rows.values(), dtypes.INT64)]

    @abstractmethod
    def load(self, keys: Array, values: Array) -> None:
        """Take these as all of the content."""

    def insert(self, keys: Array, values: Array) -> None:
        raise UnimplementedError("this kind of table cannot be changed")

    def remove(self, keys: Array) -> None:
        raise UnimplementedError("this kind of table cannot be changed")


class StaticTable(Table):
    """Filled once."""

    def __init__(self, key_dtype: DType, value_dtype: DType) -> None:
        super().__init__(key_dtype, value_dtype, ())
        self.is_initialized = False
        self._sorted: tuple[Array, Array] | None = None
        """Integer keys in order, and their rows."""

    def _require_initialized(self) -> None:
        if not self.is_initialized:
            raise FailedPreconditionError("the table is not initialised")

    def load(self, keys: Array, values: Array) -> None:
        self._check_entries(keys, values)
        if not keys.size:
            raise InvalidArgumentError("the keys and values must not be empty")
        with self._lock:
            if not self.is_initialized:
                self._fill(keys.ravel(), values.ravel())
            elif keys.size != len(self._rows):  # all that TensorFlow compares
                raise FailedPreconditionError("the table is already initialised with other data")

    def _fill(self, keys: Array, values: Array) -> None:
        listed = keys.tolist()
        rows = dict(zip(listed, itertools.count()))
        if len(rows) < len(listed):
            for row, key in enumerate(listed):
                if rows[key] != row and values[rows[key]] != values[row]:
                    raise FailedPreconditionError(f"the key {key!r} has two different values")
        if dtypes.is_integer(keys.dtype):
            order = keys.argsort()
            self._sorted = keys[order], order
        self._rows, self._values = rows, np.concatenate([values, self._values])
        self.is_initialized = True

    def _find_rows(self, keys: Array) -> Array:
        self._require_initialized()
        if self._sorted is None or keys.size < _WORTH_A_SEARCH:
            return super()._find_rows(keys)
        (known, rows), keys = self._sorted, keys.ravel()
        at = known[:-1].searchsorted(keys)
        return np.where(known[at] == keys, rows[at], -1)

    def find(self, keys: Array, default: Array) -> Array:
        if default.size > 1 and default.shape == keys.shape:
            default = default.ravel()[:1].reshape(())  # TensorFlow reads no further
        return super().find(keys, default)

    def find_by(self, routines: Routines, keys: Array, default: Array) -> Array | None:
        """None leaves it to `find`. Once filled, the table needs no lock."""
        is_usual = keys.dtype == self.key_dtype and default.dtype == self.value_dtype
        if not (self.is_initialized and is_usual) or default.ndim:
            return None
        return routines.look_up(self._rows, self._values, keys, default)

    def export(self) -> tuple[Array, Array]:
        self._require_initialized()
        return super().export()


class MutableTable(Table):
    def _clear(self) -> None:
        super()._clear()
        self._free_rows: list[int] = []

    def load(self, keys: Array, values: Array) -> None:
        self._check_entries(keys, values)
        with self._lock:
            self._clear()
            self._store(keys, values)

    def insert(self, keys: Array, values: Array) -> None:
        self._check_entries(keys, values)
        with self._lock:
            self._store(keys, values)

    def _store(self, keys: Array, values: Array) -> None:
        listed = self._hashable(keys)
        last_mention = dict(zip(listed, itertools.count()))
        new = [key for key in last_mention if key not in self._rows]
        if len(new) > len(self._free_rows):
            capacity = len(self._values) - 1
            extra = max(len(new), capacity)
            more = dtypes.zeros((extra, *self.value_shape), self.value_dtype)
            self._values = np.concatenate([self._values, more])
            self._free_rows += range(capacity, capacity + extra)
        self._rows.update((key, self._free_rows.pop()) for key in new)
        rows = vector(map(self._rows.__getitem__, last_mention), dtypes.INT64)
        sources = vector(last_mention.values(), dtypes.INT64)
        self._values[rows] = values.reshape(len(listed), *self.value_shape)[sources]

    def remove(self, keys: Array) -> None:
        self.require_dtypes(keys.dtype, self.value_dtype)
        self._value_shape_for(keys)
        with self._lock:
            rows = (self._rows.pop(key, -1) for key in self._hashable(keys))
            self._free_rows += [row for row in rows if row >= 0]
