"""TensorFlow's open-addressing table, whose checkpoints hold its buckets as they lie."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array, DType
from headrace.errors import InvalidArgumentError
from headrace.ir import spans
from headrace.ops.host_arrays import elements, vector
from headrace.ops.strings.hashing import murmur_hashes
from headrace.ops.tables.storage import MutableTable


class DenseTable(MutableTable):
    """A dict like the others. Buckets are laid out on export, so that TensorFlow can load them."""

    def __init__(
        self,
        reserved_keys: Sequence[Array],
        value_dtype: DType,
        value_shape: tuple[int, ...],
        bucket_count: int,
        max_load: float,
    ) -> None:
        """The reserved keys mark an empty bucket and a deleted one."""
        empty = reserved_keys[0]
        if not 0 < max_load < 1:
            raise InvalidArgumentError(f"max_load_factor must be between 0 and 1, not {max_load}")
        if bucket_count < 4 or bucket_count.bit_count() != 1:
            raise InvalidArgumentError(f"{bucket_count} buckets are not a power of 2, from 4 up")
        if max(empty.ndim, len(value_shape)) > 1:
            raise InvalidArgumentError("keys and values must be scalars or vectors")
        if any(key.shape != empty.shape for key in reserved_keys):
            raise InvalidArgumentError("the empty key and the deleted key must have one shape")
        super().__init__(empty.dtype, value_dtype, value_shape)
        self.key_shape = empty.shape
        self._empty_key = empty.flatten()
        self._reserved = {self._listed(key)[0] for key in reserved_keys}
        if len(self._reserved) < len(reserved_keys):
            raise InvalidArgumentError("the empty key and the deleted key must differ")
        self._bucket_count, self._max_load = bucket_count, np.float32(max_load)

    def _listed(self, keys: Array) -> list[Any]:
        if not self.key_shape:
            return elements(keys)
        return list(map(tuple, keys.reshape(-1, *self.key_shape).tolist()))

    def _hashable(self, keys: Array) -> Sequence[Any]:
        listed = self._listed(keys)
        if not self._reserved.isdisjoint(listed):
            raise InvalidArgumentError("the empty key and the deleted key cannot be used as keys")
        return listed

    def insert(self, keys: Array, values: Array) -> None:
        with self._lock:
            most = len(self._rows) + keys.size // self._empty_key.size
            super().insert(keys, values)
            while most > self._bucket_count * self._max_load:
                self._bucket_count *= 2

    def load(self, keys: Array, values: Array) -> None:
        count = len(np.atleast_1d(keys))
        wanted = count * self._empty_key.size, count * math.prod(self.value_shape)
        if not keys.ndim or (keys.size, values.size) != wanted:
            shapes = f"{list(keys.shape)} and values of shape {list(values.shape)}"
            raise InvalidArgumentError(f"keys of shape {shapes} do not fit the table's buckets")
        keys, values = (
            keys.reshape(count, *self.key_shape),
            values.reshape(count, *self.value_shape),
        )
        used = vector((key not in self._reserved for key in self._listed(keys)), dtypes.BOOL)
        with self._lock:
            super().load(keys[used], values[used])
            self._bucket_count = 1 << (max(count, 4) - 1).bit_length()

    def export(self) -> tuple[Array, Array]:
        with self._lock:
            count, width = self._bucket_count, self._empty_key.size
            keys = np.array(list(self._rows), self.key_dtype).reshape(-1, width)
            values = self._values[vector(self._rows.values(), dtypes.INT64)]
        buckets = _place(_hashes(keys).tolist(), count)
        key_buckets = np.tile(self._empty_key, (count, 1))
        value_buckets = dtypes.zeros((count, *self.value_shape), self.value_dtype)
        key_buckets[buckets], value_buckets[buckets] = keys, values
        return key_buckets, value_buckets.reshape(count, math.prod(self.value_shape))


def _hashes(keys: Array) -> Array:
    if keys.dtype == dtypes.STRING:
        (hashes,) = murmur_hashes.run([*spans.encode(keys), np.array(0)])
        parts = hashes.view(np.uint64).reshape(keys.shape)
    else:
        parts = keys.astype(dtypes.UINT64)
    if keys.shape[1] == 1:
        return parts[:, 0]
    return functools.reduce(
        lambda state, part: state ^ (part + 0x9E3779B97F4A7800 + (state << 10) + (state >> 4)),
        parts.T,
        np.zeros(len(keys), dtypes.UINT64),
    )


def _place(hashes: list[int], bucket_count: int) -> list[int]:
    """Each key's bucket, by quadratic probing."""
    taken: dict[int, None] = {}
    for position in hashes:
        step = 0
        while position % bucket_count in taken:
            step += 1
            position += step
        taken[position % bucket_count] = None
    return list(taken)
