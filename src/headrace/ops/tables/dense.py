"""TensorFlow's open-addressing table, whose checkpoints hold its buckets as they lie."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array
from headrace.errors import InvalidArgumentError
from headrace.graph.model import PartialShape
from headrace.ir import spans
from headrace.ir.core import Value
from headrace.ops.builder import OpBuilder
from headrace.ops.host_arrays import vector
from headrace.ops.strings.hashing import murmur_hashes
from headrace.ops.tables.layout import COUNT, DENSE_BUCKETS
from headrace.ops.tables.storage import MutableTable


@dataclass(frozen=True)
class DenseTable(MutableTable):
    """Stored like the others. Buckets are laid out on export, so that TensorFlow can load them."""

    reserved_keys: tuple[tuple[Any, ...], ...]
    """The elements of those that mark an empty bucket and a deleted one."""
    first_bucket_count: int
    max_load: float

    def __post_init__(self) -> None:
        count, load = self.first_bucket_count, self.max_load
        if not 0 < load < 1:
            raise InvalidArgumentError(f"max_load_factor must be between 0 and 1, not {load}")
        if count < 4 or count.bit_count() != 1:
            raise InvalidArgumentError(f"{count} buckets are not a power of 2, from 4 up")
        if max(len(self.key_shape), len(self.value_shape)) > 1:
            raise InvalidArgumentError("keys and values must be scalars or vectors")
        if len(set(self.reserved_keys)) < len(self.reserved_keys) or 0 in self.key_shape:
            raise InvalidArgumentError("the empty key and the deleted key must differ")

    @property
    def _bucket_count(self) -> int:
        """The caller holds the lock."""
        table = self.words.content
        return int((table is not None and table[DENSE_BUCKETS]) or self.first_bucket_count)

    def _are_reserved(self, b: OpBuilder, keys: Value) -> Value:
        self.require_dtypes(keys.dtype, self.value_dtype)
        self._shape_for(keys)
        axes = range(keys.rank - len(self.key_shape), keys.rank)
        reserved = (vector(x, self.key_dtype).reshape(self.key_shape) for x in self.reserved_keys)
        matches = (b.reduce("and", b.equal(keys, b.constant(x)), axes) for x in reserved)
        return functools.reduce(b.maximum, matches)

    def _check_keys(self, b: OpBuilder, keys: Value) -> None:
        problem = "the empty key and the deleted key cannot be used as keys"
        b.check(b.all(~self._are_reserved(b, keys)), problem)

    def find(self, b: OpBuilder, keys: Value, default: Value) -> Value:
        self._check_keys(b, keys)
        return super().find(b, keys, default)

    def remove(self, b: OpBuilder, keys: Array) -> None:
        self._check_keys(b, b.wrap(keys))
        super().remove(b, keys)

    def insert(self, b: OpBuilder, keys: Array, values: Array) -> None:
        self._check_keys(b, b.wrap(keys))
        with self.words.lock:
            count, most = self._bucket_count, keys.size // math.prod(self.key_shape)
            most += 0 if self.words.content is None else int(self.words.content[COUNT])
            super().insert(b, keys, values)
            while most > count * np.float32(self.max_load):
                count *= 2
            self.words.buffer()[DENSE_BUCKETS] = count

    def load(self, b: OpBuilder, keys: Array, values: Array) -> None:
        count = len(np.atleast_1d(keys))
        wanted = count * math.prod(self.key_shape), count * math.prod(self.value_shape)
        if not keys.ndim or (keys.size, values.size) != wanted:
            shapes = f"{list(keys.shape)} and values of shape {list(values.shape)}"
            raise InvalidArgumentError(f"keys of shape {shapes} do not fit the table's buckets")
        keys = keys.reshape(count, *self.key_shape)
        used = ~b.unwrap(self._are_reserved(b, b.wrap(keys)))
        with self.words.lock:
            super().load(b, keys[used], values.reshape(count, *self.value_shape)[used])
            self.words.buffer()[DENSE_BUCKETS] = 1 << (max(count, 4) - 1).bit_length()

    def exported_shapes(self) -> tuple[PartialShape, PartialShape]:
        return (None, math.prod(self.key_shape)), (None, math.prod(self.value_shape))

    def export(self, b: OpBuilder) -> tuple[Array, Array]:
        with self.words.lock:
            count, (keys, values) = self._bucket_count, super().export(b)
        keys = keys.reshape(-1, math.prod(self.key_shape))
        buckets = _place(_hashes(b, keys).tolist(), count)
        key_buckets = np.tile(vector(self.reserved_keys[0], self.key_dtype), (count, 1))
        value_buckets = dtypes.zeros((count, *self.value_shape), self.value_dtype)
        key_buckets[buckets], value_buckets[buckets] = keys, values
        return key_buckets, value_buckets.reshape(count, math.prod(self.value_shape))


def _hashes(b: OpBuilder, keys: Array) -> Array:
    if keys.dtype == dtypes.STRING:
        (hashes,) = b.context.host.run_routine(murmur_hashes, [*spans.encode(keys), np.array(0)])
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
