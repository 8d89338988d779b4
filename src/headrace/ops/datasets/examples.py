"""The stage that parses batches of tf.Examples."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from headrace import dtypes
from headrace.dtypes import Array, DType
from headrace.errors import InvalidArgumentError
from headrace.graph.model import PartialShape
from headrace.ops.builder import OpBuilder
from headrace.ops.context import Context
from headrace.ops.datasets import chunks
from headrace.ops.datasets.reader import Converted, Dataset, dataset_of
from headrace.ops.parsing.examples import parse_features
from headrace.ops.parsing.records import Wanted
from headrace.ops.ragged.packing import Ragged
from headrace.ops.registry import host_kernel
from headrace.ops.sparse.packing import serialize


@host_kernel("ParseExampleDataset", "ParseExampleDatasetV2")
def parse_examples(
    context: Context,
    source: Any,
    _: Array,
    defaults: list[Array],
    *,
    sparse_keys: Sequence[bytes],
    dense_keys: Sequence[bytes],
    ragged_keys: Sequence[bytes],
    sparse_types: Sequence[DType],
    Tdense: Sequence[DType],
    dense_shapes: Sequence[PartialShape],
    ragged_value_types: Sequence[DType],
    ragged_split_types: Sequence[DType],
) -> Dataset:
    inner, fillers = dataset_of(source), chunks.kept(defaults)
    wanted = (
        Wanted(dense_keys, Tdense, dense_shapes),
        Wanted(sparse_keys, sparse_types),
        Wanted(ragged_keys, ragged_value_types, split_types=ragged_split_types),
    )

    def parse(element: list[Any]) -> list[Any]:
        if getattr(element[0], "dtype", None) != dtypes.STRING:
            raise InvalidArgumentError("each element must be a vector of strings")
        b = OpBuilder(context)
        found = parse_features(b, b.wrap(element[0].reshape(-1)), [*map(b.wrap, fillers)], *wanted)
        *sparse, dense, values, splits = ([*map(b.unwrap, each)] for each in found)
        features: dict[bytes, Any] = dict(zip(dense_keys, dense))
        for key, *parts in zip(sparse_keys, *sparse):
            features[key] = serialize(*parts, out_type=dtypes.VARIANT)
        features |= {key: Ragged([x], y) for key, x, y in zip(ragged_keys, splits, values)}
        return [features[key] for key in sorted(features)]

    return Dataset(lambda: Converted(inner.open(), parse), inner.cardinality)
