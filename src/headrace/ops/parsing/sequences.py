"""Features of tf.SequenceExample records: a context, and lists with a feature for each step."""

from __future__ import annotations

import math
from collections.abc import Sequence

from headrace.dtypes import BOOL, DType
from headrace.errors import InvalidArgumentError
from headrace.graph.model import PartialShape
from headrace.ir.core import Value
from headrace.ops.arrays.checks import require_rank
from headrace.ops.builder import OpBuilder
from headrace.ops.parsing import wire
from headrace.ops.parsing.columns import PADDED, RAGGED, SPARSE, read_feature_lists
from headrace.ops.parsing.examples import Outputs, parse_features
from headrace.ops.parsing.records import (
    LIST_KINDS,
    Columns,
    Wanted,
    check_records,
    key_vector,
    known_sizes,
    transposed,
)
from headrace.ops.registry import lowering


def _parse_lists(
    b: OpBuilder,
    serialized: Value,
    may_be_missing: Value,
    dense: Wanted,
    sparse: Wanted,
    ragged: Wanted,
) -> Outputs:
    """The sparse indices, values and shapes; the dense values and lengths; the ragged values,
    outer splits and inner splits.
    """
    if len(dense.shapes) != len(dense.types) or len(ragged.split_types) != len(ragged.types):
        raise InvalidArgumentError("the op's types and shapes differ in number")
    if may_be_missing.size != len(dense.types):
        raise InvalidArgumentError("each dense feature list must say whether it may be missing")
    columns = Columns(b, serialized, dense, sparse, ragged)
    shapes, batch = [*map(known_sizes, dense.shapes, columns.names)], columns.batch
    plan = [(LIST_KINDS[x], PADDED, math.prod(shape)) for x, shape in zip(dense.types, shapes)]
    plan += [(LIST_KINDS[dtype], SPARSE, 0) for dtype in sparse.types]
    plan += [(LIST_KINDS[dtype], RAGGED, 0) for dtype in ragged.types]
    given = read_feature_lists, plan, may_be_missing
    columns.read(*given, field=wire.SECOND, is_sequence=True, blank_from=0, extents=5)

    found_dense, found_ragged = [], []
    for i, (dtype, shape) in enumerate(zip(dense.types, shapes)):
        start, steps = columns.extent(i, 0, batch), columns.extent(i, 2, 16)
        values = columns.values(dtype, start, *columns.batch_shape, steps, *shape)
        found_dense.append((values, columns.words(start + values.size, *columns.batch_shape)))
    for i, types in enumerate(zip(ragged.types, ragged.split_types), len(plan) - len(ragged.types)):
        start, count, steps = (columns.extent(i, position, 16 * batch) for position in (0, 1, 4))
        outer = columns.words(start + count, batch + 1)
        inner = columns.words(start + count + batch + 1, steps + 1)
        splits = (b.convert(x, types[1]) for x in (outer, inner))
        found_ragged.append((columns.values(types[0], start, count), *splits))
    found_sparse = [columns.sparse(i, x, 2) for i, x in enumerate(sparse.types, len(shapes))]
    return *transposed(found_sparse, 3), *transposed(found_dense, 2), *transposed(found_ragged, 3)


@lowering("ParseSequenceExampleV2")
def parse_sequence_example_v2(
    b: OpBuilder,
    serialized: Value,
    names: Value,
    sparse_keys: Value,
    dense_keys: Value,
    ragged_keys: Value,
    list_sparse_keys: Value,
    list_dense_keys: Value,
    list_ragged_keys: Value,
    may_be_missing: Value,
    defaults: list[Value],
    *,
    Tcontext_dense: Sequence[DType],
    context_sparse_types: Sequence[DType],
    context_dense_shapes: Sequence[PartialShape],
    context_ragged_value_types: Sequence[DType],
    context_ragged_split_types: Sequence[DType],
    feature_list_sparse_types: Sequence[DType],
    feature_list_dense_types: Sequence[DType],
    feature_list_dense_shapes: Sequence[PartialShape],
    feature_list_ragged_value_types: Sequence[DType],
    feature_list_ragged_split_types: Sequence[DType],
) -> Outputs:
    check_records(b, serialized, names)
    context = (
        Wanted(dense_keys, Tcontext_dense, context_dense_shapes),
        Wanted(sparse_keys, context_sparse_types),
        Wanted(ragged_keys, context_ragged_value_types, (), context_ragged_split_types),
    )
    ragged_types = feature_list_ragged_value_types, (), feature_list_ragged_split_types
    lists = (
        Wanted(list_dense_keys, feature_list_dense_types, feature_list_dense_shapes),
        Wanted(list_sparse_keys, feature_list_sparse_types),
        Wanted(list_ragged_keys, *ragged_types),
    )
    return (
        *parse_features(b, serialized, defaults, *context, is_sequence=True),
        *_parse_lists(b, serialized, may_be_missing, *lists),
    )


@lowering("ParseSequenceExample")
def parse_sequence_example(
    b: OpBuilder,
    serialized: Value,
    names: Value,
    defaults: list[Value],
    *,
    Tcontext_dense: Sequence[DType],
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
) -> Outputs:
    check_records(b, serialized, names)
    dense = Wanted(context_dense_keys, Tcontext_dense, context_dense_shapes)
    context = dense, Wanted(context_sparse_keys, context_sparse_types), Wanted()
    dense = Wanted(feature_list_dense_keys, feature_list_dense_types, feature_list_dense_shapes)
    lists = dense, Wanted(feature_list_sparse_keys, feature_list_sparse_types), Wanted()
    optional = [key in feature_list_dense_missing_assumed_empty for key in feature_list_dense_keys]
    return (
        *parse_features(b, serialized, defaults, *context, is_sequence=True)[:4],
        *_parse_lists(b, serialized, b.const(optional, BOOL), *lists)[:5],
    )


@lowering("ParseSingleSequenceExample")
def parse_single_sequence_example(
    b: OpBuilder,
    serialized: Value,
    optional_keys: Value,
    sparse_keys: list[Value],
    dense_keys: list[Value],
    list_sparse_keys: list[Value],
    list_dense_keys: list[Value],
    defaults: list[Value],
    name: Value,
    *,
    Tcontext_dense: Sequence[DType],
    context_sparse_types: Sequence[DType],
    context_dense_shapes: Sequence[PartialShape],
    feature_list_sparse_types: Sequence[DType],
    feature_list_dense_types: Sequence[DType],
    feature_list_dense_shapes: Sequence[PartialShape],
) -> Outputs:
    check_records(b, require_rank(serialized, 0, "serialized"), name)
    dense = Wanted(dense_keys, Tcontext_dense, context_dense_shapes)
    context = dense, Wanted(sparse_keys, context_sparse_types), Wanted()
    keys = key_vector(b, list_dense_keys, len(feature_list_dense_types))
    dense = Wanted(keys, feature_list_dense_types, feature_list_dense_shapes)
    lists = dense, Wanted(list_sparse_keys, feature_list_sparse_types), Wanted()
    matches = b.equal(b.expand_dims(keys, 1), b.reshape(optional_keys, [optional_keys.size]))
    return (
        *parse_features(b, serialized, defaults, *context, is_sequence=True)[:4],
        *_parse_lists(b, serialized, b.reduce("or", matches, [1]), *lists)[:4],
    )
