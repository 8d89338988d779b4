"""Features of tf.Example records, as dense, sparse and ragged tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence

from headrace.dtypes import INT64, STRING, Array, DType
from headrace.errors import InvalidArgumentError
from headrace.graph.model import PartialShape
from headrace.ir import sizes
from headrace.ir.core import Value
from headrace.ir.sizes import Size
from headrace.ops.arrays.checks import require_rank
from headrace.ops.builder import OpBuilder
from headrace.ops.host_arrays import map_elements
from headrace.ops.parsing import wire
from headrace.ops.parsing.columns import FIXED, PADDED, RAGGED, REQUIRED, SPARSE, read_features
from headrace.ops.parsing.records import (
    LIST_KINDS,
    Columns,
    Wanted,
    check_records,
    known_sizes,
    transposed,
)
from headrace.ops.registry import host_kernel, lowering
from headrace.ops.words import to_words

Outputs = tuple[Sequence[Value], ...]


def parse_features(
    b: OpBuilder,
    serialized: Value,
    defaults: Sequence[Value],
    dense: Wanted,
    sparse: Wanted,
    ragged: Wanted,
    *,
    is_sequence: bool = False,
) -> Outputs:
    """The sparse indices, values and shapes; the dense values; the ragged values and splits."""
    if len(dense.shapes) != len(defaults) or len(ragged.split_types) != len(ragged.types):
        raise InvalidArgumentError("the op's types, shapes and defaults differ in number")
    columns = Columns(b, serialized, dense, sparse, ragged)
    forms = [*map(_dense_form, dense.shapes, defaults, columns.names)]
    starts, default_words = _default_words(b, columns, defaults, forms)
    plan = [
        (LIST_KINDS[dtype], layout, math.prod(shape), start)
        for dtype, (layout, shape), start in zip(dense.types, forms, starts)
    ]
    plan += [(LIST_KINDS[dtype], SPARSE, 0, 0) for dtype in sparse.types]
    plan += [(LIST_KINDS[dtype], RAGGED, 0, 0) for dtype in ragged.types]
    # In TensorFlow, a later feature of no kind hides only a batch's sparse and ragged ones.
    blank_from = 0 if is_sequence else len(forms) if serialized.rank else len(plan)
    given = read_features, plan, default_words, b.const(is_sequence)
    columns.read(
        *given, field=wire.FIRST, is_sequence=is_sequence, blank_from=blank_from, extents=3
    )

    found_sparse = [columns.sparse(i, x, 1) for i, x in enumerate(sparse.types, len(forms))]
    found_ragged = []
    split_count = columns.batch + 1 if serialized.rank or is_sequence else 0
    for i, types in enumerate(zip(ragged.types, ragged.split_types), len(plan) - len(ragged.types)):
        start, count = (columns.extent(i, position, columns.batch) for position in range(2))
        splits = b.convert(columns.words(start + count, split_count), types[1])
        found_ragged.append((columns.values(types[0], start, count), splits))
    found_dense = _dense_values(columns, dense.types, forms)
    return *transposed(found_sparse, 3), found_dense, *transposed(found_ragged, 2)


_Form = tuple[int, tuple[int, ...]]
"""A dense feature's layout, and the sizes that its attr gives."""


def _dense_form(shape: PartialShape, default: Value, name: str) -> _Form:
    if shape and shape[0] is None:
        if default.size != 1:
            raise InvalidArgumentError(f"feature {name} needs one value to be padded with")
        return PADDED, known_sizes(shape[1:], name)
    known = known_sizes(shape, name)
    if default.size != 0 and (default.rank != len(known) or default.shape != known):
        shapes = f"{list(default.shape)}, not {list(known)}"
        raise InvalidArgumentError(f"the default value of {name} has shape {shapes}")
    return FIXED, known


def _default_words(
    b: OpBuilder, columns: Columns, defaults: Sequence[Value], forms: Sequence[_Form]
) -> tuple[list[int], Value]:
    """Where each default starts among the words of all. Those of strings come last."""
    flat = {
        i: b.reshape(x, [1 if layout == PADDED else math.prod(shape)])
        for i, (x, (layout, shape)) in enumerate(zip(defaults, forms))
        if x.size != 0
    }
    starts, end = [REQUIRED] * len(defaults), 0
    for i in sorted(flat, key=lambda i: flat[i].dtype == STRING):
        starts[i], end = end, end + int(flat[i].size)
    parts = [to_words(b, x) for x in flat.values() if x.dtype != STRING]
    if texts := [x for x in flat.values() if x.dtype == STRING]:
        parts.append(columns.adopt(b.concat(texts)))
    return starts, b.concat(parts) if parts else b.zeros([0], INT64)


def _dense_values(columns: Columns, types: Sequence[DType], forms: Sequence[_Form]) -> list[Value]:
    """Up to the first padded one, they are at places that follow from the size of the batch."""
    found: list[Value] = []
    start: Size = 0
    for i, (dtype, (layout, known)) in enumerate(zip(types, forms)):
        if i and forms[i - 1][0] == PADDED:
            start = columns.extent(i, 0, columns.batch)
        rows = [columns.extent(i, 2, 4)] if layout == PADDED else []
        shape = (*columns.batch_shape, *rows, *known)
        found.append(columns.values(dtype, start, *shape))
        start += sizes.product(shape)
    return found


@lowering("ParseExample")
def parse_example(
    b: OpBuilder,
    serialized: Value,
    names: Value,
    sparse_keys: list[Value],
    dense_keys: list[Value],
    defaults: list[Value],
    *,
    sparse_types: Sequence[DType],
    dense_shapes: Sequence[PartialShape],
    Tdense: Sequence[DType],
) -> Outputs:
    check_records(b, require_rank(serialized, 1, "serialized"), names)
    dense, sparse = Wanted(dense_keys, Tdense, dense_shapes), Wanted(sparse_keys, sparse_types)
    return parse_features(b, serialized, defaults, dense, sparse, Wanted())[:4]


@lowering("ParseExampleV2")
def parse_example_v2(
    b: OpBuilder,
    serialized: Value,
    names: Value,
    sparse_keys: Value,
    dense_keys: Value,
    ragged_keys: Value,
    defaults: list[Value],
    *,
    sparse_types: Sequence[DType],
    ragged_value_types: Sequence[DType],
    ragged_split_types: Sequence[DType],
    dense_shapes: Sequence[PartialShape],
    Tdense: Sequence[DType],
) -> Outputs:
    check_records(b, serialized, names)
    dense, sparse = Wanted(dense_keys, Tdense, dense_shapes), Wanted(sparse_keys, sparse_types)
    ragged = Wanted(ragged_keys, ragged_value_types, split_types=ragged_split_types)
    return parse_features(b, serialized, defaults, dense, sparse, ragged)


@lowering("ParseSingleExample")
def parse_single_example(
    b: OpBuilder,
    serialized: Value,
    defaults: list[Value],
    *,
    sparse_keys: Sequence[bytes],
    dense_keys: Sequence[bytes],
    sparse_types: Sequence[DType],
    dense_shapes: Sequence[PartialShape],
    Tdense: Sequence[DType],
) -> Outputs:
    require_rank(serialized, 0, "serialized")
    dense, sparse = Wanted(dense_keys, Tdense, dense_shapes), Wanted(sparse_keys, sparse_types)
    return parse_features(b, serialized, defaults, dense, sparse, Wanted())[:4]


@host_kernel("DecodeJSONExample", shapes=lambda b, texts: texts.shape)
def decode_json_example(texts: Array) -> Array:
    from headrace.formats.records.example import example_from_json  # it needs protobuf

    return map_elements(example_from_json, texts)
