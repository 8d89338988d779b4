"""Features of tf.Example records, as dense, sparse and ragged tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from headrace.dtypes import INT64, Array, DType
from headrace.errors import InvalidArgumentError
from headrace.formats import example
from headrace.graph.model import PartialShape
from headrace.ops.host_arrays import elements, map_elements, rows_as_sparse, scalar, splits_of
from headrace.ops.registry import host_kernel
from headrace.ops.routines import Routines


def transposed(rows: Iterable[Sequence[Array]], width: int) -> list[Sequence[Array]]:
    """From the parts of each feature to the op's outputs, each of which has one part of all."""
    return list(zip(*rows)) or [()] * width


def per_key(keys: Iterable[bytes | Array], *details: Sequence[Any]) -> Iterable[tuple[Any, ...]]:
    """Each feature's name with its details."""
    texts = [key if isinstance(key, bytes) else scalar(key, "a key") for key in keys]
    if any(len(column) != len(texts) for column in details):
        raise InvalidArgumentError(f"{len(texts)} keys do not match the op's types and shapes")
    return zip(map(example.name_of, texts), *details)


def records_of(serialized: Array, names: Array | None = None) -> list[bytes]:
    _check_records(serialized, names)
    return elements(serialized)


def _check_records(serialized: Array, names: Array | None) -> None:
    if serialized.ndim > 1:
        raise InvalidArgumentError(
            f"the records must be a scalar or a vector, not {serialized.shape}"
        )
    if names is not None and names.size not in (0, serialized.size):
        raise InvalidArgumentError(f"there are {names.size} names for {serialized.size} records")


Feature: TypeAlias = tuple[Array, Array, int, int]
"""Its values in all records, each record's count or -1 if it lacks it, and the least and most."""


def feature_in(records: Sequence[Mapping[str, bytes]], key: str, dtype: DType) -> Feature:
    features = [record.get(key) or b"" for record in records]
    values, counts = example.feature_values(features, dtype, key)
    if not all(features):
        counts = [count if feature else -1 for count, feature in zip(counts, features)]
    return values, np.array(counts, INT64), min(counts, default=0), max([0, *counts])


class FeatureReader:
    """Reads from a batch, or from one record and then gives no batch axis."""

    def __init__(
        self,
        find: Callable[[str, DType], Feature],
        is_batch: bool,
        routines: Routines | None = None,
        find_dense: Callable[[str, DType], Feature] | None = None,
    ) -> None:
        self._find, self._is_batch, self._routines = find, is_batch, routines
        self._find_dense = find_dense or find

    def _rows(self, key: str, dtype: DType, *, is_dense: bool = False) -> tuple[Array, Array]:
        values, counts, least, _ = (self._find_dense if is_dense else self._find)(key, dtype)
        return values, np.maximum(counts, 0) if least < 0 else counts

    def sparse(
        self, keys: Iterable[bytes | Array], types: Sequence[DType]
    ) -> list[Sequence[Array]]:
        found = (
            rows_as_sparse(*self._rows(key, dtype), self._routines)
            for key, dtype in per_key(keys, types)
        )
        if not self._is_batch:
            found = ((indices[:, 1:], values, shape[1:]) for indices, values, shape in found)
        return transposed(found, 3)

    def ragged(
        self, keys: Iterable[bytes], value_types: Sequence[DType], split_types: Sequence[DType]
    ) -> list[Sequence[Array]]:
        found = []
        for key, dtype, split_type in per_key(keys, value_types, split_types):
            values, counts = self._rows(key, dtype)
            found.append((values, splits_of(counts, split_type)[: None if self._is_batch else 0]))
        return transposed(found, 2)

    def dense(
        self, keys: Iterable[bytes | Array], shapes: Sequence[PartialShape], defaults: list[Array]
    ) -> list[Array]:
        found = []
        for key, shape, default in per_key(keys, shapes, defaults):
            if shape is None or None in shape[1:]:
                raise InvalidArgumentError(f"only the first size of {key!r} may be unknown")
            read = self._padded if None in shape else self._fixed
            batch = read(key, tuple(shape), default)
            found.append(batch if self._is_batch else batch[0, ...])
        return found

    def _fixed(self, key: str, shape: tuple[int, ...], default: Array) -> Array:
        if default.size and default.shape != shape:
            shapes = f"{list(default.shape)}, not {list(shape)}"
            raise InvalidArgumentError(f"the default value of {key!r} has shape {shapes}")
        values, counts, least, most = self._find_dense(key, default.dtype)
        size = math.prod(shape)
        if least == most == size:
            return values.reshape(len(counts), *shape)
        if wrong := set(counts.tolist()) - {size, -1}:
            raise InvalidArgumentError(f"feature {key!r} has {wrong.pop()} values, not {size}")
        (present,) = (counts >= 0).nonzero()
        values = values.reshape(len(present), *shape)
        if len(present) == len(counts):
            return values
        if not default.size:
            raise InvalidArgumentError(f"feature {key!r} is required, but a record lacks it")
        batch = default[None].repeat(len(counts), axis=0)
        batch[present] = values
        return batch

    def _padded(self, key: str, shape: tuple[int, ...], padding: Array) -> Array:
        if padding.size != 1:
            raise InvalidArgumentError(f"feature {key!r} needs one value to be padded with")
        values, counts = self._rows(key, padding.dtype, is_dense=True)
        step = math.prod(shape[1:])
        if (counts % step if step else counts).any():
            raise InvalidArgumentError(f"the values of {key!r} are not a multiple of {step}")
        longest = counts.max(initial=0)
        batch = np.full((len(counts), longest), padding.reshape(()), padding.dtype)
        batch[np.arange(longest) < counts[:, None]] = values
        return batch.reshape(len(counts), longest // max(step, 1), *shape[1:])


def _reader(
    serialized: Array,
    names: Array | None,
    routines: Routines | None,
    keys: Sequence[bytes],
    types: Sequence[DType],
) -> FeatureReader:
    """`keys` and `types` are all that it will be asked for."""
    _check_records(serialized, names)
    wanted = dict(zip(keys, types))
    is_regular = len(wanted) == len(keys) == len(types)
    if routines and is_regular and (features := routines.example_features(serialized, wanted)):
        by_key = dict(zip(map(example.name_of, keys), features))
        return FeatureReader(lambda key, _: by_key[key], serialized.ndim == 1, routines)
    texts, is_batch = elements(serialized), serialized.ndim == 1
    records = example.parse_examples(texts, keys)

    def find_filled(key: str, dtype: DType) -> Feature:
        filled = [
            example.parse_without_blanks(text) if record.get(key) == b"" else record
            for text, record in zip(texts, records)
        ]
        return feature_in(filled, key, dtype)

    # In TensorFlow, a later feature of no kind hides only a batch's sparse and ragged ones.
    find = partial(feature_in, records) if is_batch else find_filled
    return FeatureReader(find, is_batch, find_dense=find_filled)


@host_kernel("ParseExample")
def parse_example(
    serialized: Array,
    names: Array,
    sparse_keys: list[Array],
    dense_keys: list[Array],
    defaults: list[Array],
    *,
    sparse_types: Sequence[DType],
    dense_shapes: Sequence[PartialShape],
    Tdense: Sequence[DType],
    routines: Routines | None,
) -> tuple[Sequence[Array], ...]:
    if serialized.ndim != 1:
        raise InvalidArgumentError(f"the records must be a vector, not {list(serialized.shape)}")
    keys = [scalar(key, "a key") for key in (*sparse_keys, *dense_keys)]
    read = _reader(serialized, names, routines, keys, [*sparse_types, *Tdense])
    return *read.sparse(sparse_keys, sparse_types), read.dense(dense_keys, dense_shapes, defaults)


@host_kernel("ParseExampleV2")
def parse_example_v2(
    serialized: Array,
    names: Array,
    sparse_keys: Array,
    dense_keys: Array,
    ragged_keys: Array,
    defaults: list[Array],
    *,
    sparse_types: Sequence[DType],
    ragged_value_types: Sequence[DType],
    ragged_split_types: Sequence[DType],
    dense_shapes: Sequence[PartialShape],
    Tdense: Sequence[DType],
    routines: Routines | None,
) -> tuple[Sequence[Array], ...]:
    keys = [*sparse_keys.flat, *dense_keys.flat, *ragged_keys.flat]
    read = _reader(serialized, names, routines, keys, [*sparse_types, *Tdense, *ragged_value_types])
    return (
        *read.sparse(sparse_keys.flat, sparse_types),
        read.dense(dense_keys.flat, dense_shapes, defaults),
        *read.ragged(ragged_keys.flat, ragged_value_types, ragged_split_types),
    )


@host_kernel("ParseSingleExample")
def parse_single_example(
    serialized: Array,
    defaults: list[Array],
    *,
    sparse_keys: Sequence[bytes],
    dense_keys: Sequence[bytes],
    sparse_types: Sequence[DType],
    dense_shapes: Sequence[PartialShape],
    Tdense: Sequence[DType],
    routines: Routines | None,
) -> tuple[Sequence[Array], ...]:
    scalar(serialized, "serialized")
    read = _reader(
        serialized, None, routines, [*sparse_keys, *dense_keys], [*sparse_types, *Tdense]
    )
    return *read.sparse(sparse_keys, sparse_types), read.dense(dense_keys, dense_shapes, defaults)


@host_kernel("DecodeJSONExample")
def decode_json_example(texts: Array) -> Array:
    return map_elements(example.example_from_json, texts)
