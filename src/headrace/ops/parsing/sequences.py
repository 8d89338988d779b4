"""Features of tf.SequenceExample records: a context, and lists with a feature for each step."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial

import numpy as np

from headrace import dtypes
from headrace.dtypes import INT64, Array, DType
from headrace.errors import InvalidArgumentError
from headrace.formats import example
from headrace.graph.model import PartialShape
from headrace.ops.host_arrays import (
    elements,
    lengths_of,
    ranges,
    require_rank,
    row_ids_of,
    splits_of,
)
from headrace.ops.parsing.examples import FeatureReader, feature_in, per_key, records_of, transposed
from headrace.ops.registry import host_kernel


class _ListReader:
    """Reads from a batch, or from one record and then gives no batch axis."""

    def __init__(self, records: Sequence[Mapping[str, Sequence[bytes]]], is_batch: bool) -> None:
        self._records, self._is_batch = records, is_batch

    def _steps(self, key: str, dtype: DType) -> tuple[Array, Array, Array]:
        """All values, how many each step has, and how many steps each record has."""
        lists = [record.get(key, ()) for record in self._records]
        features = list(itertools.chain.from_iterable(lists))
        values, counts = example.feature_values(features, dtype, key)
        return values, np.array(counts, INT64), lengths_of(lists)

    def sparse(
        self, keys: Iterable[bytes | Array], types: Sequence[DType]
    ) -> list[Sequence[Array]]:
        found, first = [], 0 if self._is_batch else 1
        for key, dtype in per_key(keys, types):
            values, counts, steps = self._steps(key, dtype)
            outer = [row_ids_of(steps).repeat(counts), ranges(0, steps).repeat(counts)]
            shape = [len(steps), steps.max(initial=0), counts.max(initial=0)]
            indices = np.stack([*outer, ranges(0, counts)][first:], axis=1)
            found.append((indices, values, np.array(shape[first:], INT64)))
        return transposed(found, 3)

    def ragged(
        self, keys: Iterable[bytes], value_types: Sequence[DType], split_types: Sequence[DType]
    ) -> list[Sequence[Array]]:
        found = []
        for key, dtype, split_type in per_key(keys, value_types, split_types):
            values, counts, steps = self._steps(key, dtype)
            found.append((values, splits_of(steps, split_type), splits_of(counts, split_type)))
        return transposed(found, 3)

    def dense(
        self,
        keys: Iterable[bytes | Array],
        types: Sequence[DType],
        shapes: Sequence[PartialShape],
        optional_keys: Collection[bytes],
    ) -> list[Sequence[Array]]:
        """Each list padded with zeros, and its lengths."""
        found = []
        for key, dtype, shape in per_key(keys, types, shapes):
            if shape is None or None in shape:
                raise InvalidArgumentError(f"the shape of feature list {key!r} must be known")
            is_required = key not in map(example.name_of, optional_keys)
            if is_required and any(key not in r for r in self._records):
                raise InvalidArgumentError(
                    f"feature list {key!r} is required, but a record lacks it"
                )
            values, counts, steps = self._steps(key, dtype)
            if (counts != math.prod(shape)).any():
                raise InvalidArgumentError(f"a step of {key!r} does not fill shape {list(shape)}")
            longest = steps.max(initial=0)
            batch = dtypes.zeros((len(steps), longest, *shape), dtype)
            batch[np.arange(longest) < steps[:, None]] = values.reshape(len(counts), *shape)
            found.append((batch, steps) if self._is_batch else (batch[0], steps[0, ...]))
        return transposed(found, 2)


def _readers(serialized: Array, names: Array) -> tuple[FeatureReader, _ListReader]:
    contexts, lists = example.parse_sequences(records_of(serialized, names))
    is_batch = serialized.ndim == 1
    return FeatureReader(partial(feature_in, contexts), is_batch), _ListReader(lists, is_batch)


@host_kernel("ParseSequenceExampleV2")
def parse_sequence_example_v2(
    serialized: Array,
    names: Array,
    sparse_keys: Array,
    dense_keys: Array,
    ragged_keys: Array,
    list_sparse_keys: Array,
    list_dense_keys: Array,
    list_ragged_keys: Array,
    may_be_missing: Array,
    defaults: list[Array],
    *,
    context_sparse_types: Sequence[DType],
    context_dense_shapes: Sequence[PartialShape],
    context_ragged_value_types: Sequence[DType],
    context_ragged_split_types: Sequence[DType],
    feature_list_sparse_types: Sequence[DType],
    feature_list_dense_types: Sequence[DType],
    feature_list_dense_shapes: Sequence[PartialShape],
    feature_list_ragged_value_types: Sequence[DType],
    feature_list_ragged_split_types: Sequence[DType],
) -> tuple[Sequence[Array], ...]:
    context, lists = _readers(serialized, names)
    if may_be_missing.size != list_dense_keys.size:
        raise InvalidArgumentError("each dense feature list must say whether it may be missing")
    optional = elements(list_dense_keys.ravel()[may_be_missing.ravel()])
    ragged_types = feature_list_ragged_value_types, feature_list_ragged_split_types
    dense_types = feature_list_dense_types, feature_list_dense_shapes
    return (
        *context.sparse(sparse_keys.flat, context_sparse_types),
        context.dense(dense_keys.flat, context_dense_shapes, defaults),
        *context.ragged(ragged_keys.flat, context_ragged_value_types, context_ragged_split_types),
        *lists.sparse(list_sparse_keys.flat, feature_list_sparse_types),
        *lists.dense(list_dense_keys.flat, *dense_types, optional),
        *lists.ragged(list_ragged_keys.flat, *ragged_types),
    )


@host_kernel("ParseSequenceExample")
def parse_sequence_example(
    serialized: Array,
    names: Array,
    defaults: list[Array],
    *,
    context_sparse_keys: Sequence[bytes],
    context_sparse_types: Sequence[DType],
    context_dense_keys: Sequence[bytes],
    context_dense_shapes: Sequence[PartialShape],
    feature_list_sparse_keys: Sequence[bytes],
    feature_list_sparse_types: Sequence[DType],
    feature_list_dense_keys: Sequence[bytes],
    feature_list_dense_types: Sequence[DType],
    feature_list_dense_shapes: Sequence[PartialShape],
    feature_list_dense_missing_assumed_empty: Sequence[bytes],
) -> tuple[Sequence[Array], ...]:
    context, lists = _readers(serialized, names)
    dense = feature_list_dense_keys, feature_list_dense_types, feature_list_dense_shapes
    return (
        *context.sparse(context_sparse_keys, context_sparse_types),
        context.dense(context_dense_keys, context_dense_shapes, defaults),
        *lists.sparse(feature_list_sparse_keys, feature_list_sparse_types),
        *lists.dense(*dense, feature_list_dense_missing_assumed_empty),
    )


@host_kernel("ParseSingleSequenceExample")
def parse_single_sequence_example(
    serialized: Array,
    optional_keys: Array,
    sparse_keys: list[Array],
    dense_keys: list[Array],
    list_sparse_keys: list[Array],
    list_dense_keys: list[Array],
    defaults: list[Array],
    name: Array,
    *,
    context_sparse_types: Sequence[DType],
    context_dense_shapes: Sequence[PartialShape],
    feature_list_sparse_types: Sequence[DType],
    feature_list_dense_types: Sequence[DType],
    feature_list_dense_shapes: Sequence[PartialShape],
) -> tuple[Sequence[Array], ...]:
    require_rank(0, serialized=serialized)
    context, lists = _readers(serialized, name)
    dense = list_dense_keys, feature_list_dense_types, feature_list_dense_shapes
    return (
        *context.sparse(sparse_keys, context_sparse_types),
        context.dense(dense_keys, context_dense_shapes, defaults),
        *lists.sparse(list_sparse_keys, feature_list_sparse_types),
        lists.dense(*dense, elements(optional_keys))[0],
    )
