"""Ops on strings, and parsing."""

from __future__ import annotations

from headrace import dtypes
from headrace.graph.model import Node
from headrace.vectorizer.batch import Batch
from headrace.vectorizer.registry import rule
from headrace.vectorizer.values import Declined, Tensor, Value, is_complete


@rule("StringJoin")
def join(b: Batch, node: Node, *inputs: Value) -> list[Tensor]:
    """The op broadcasts only scalars, and a stacked scalar is none."""
    like = max(inputs, key=lambda x: x.rank)

    def full(x: Value) -> Tensor:
        if x.rank or (x.is_stacked and not like.rank):
            return b.stacked(x)
        if not x.is_stacked:
            return x.tensor
        return b.op("BroadcastTo", b.widened(x.tensor, like.rank), b.batch_shape(b.row_shape(like)))

    return b.copy(node, *map(full, inputs))


@rule("RegexReplace", "RegexFullMatch", "Substr", "DecodePaddedRaw")
def with_settings(b: Batch, node: Node, x: Value, *settings: Value) -> list[Tensor]:
    if any(setting.rank for setting in settings):
        raise Declined("its other inputs are not scalars")
    return b.copy(node, x, *(b.shared(setting, "other inputs") for setting in settings))


@rule("DecodeRaw")
def decode_raw(b: Batch, node: Node, x: Value) -> list[Tensor]:
    if not b.uniform_outputs:
        raise Declined("the strings may differ in length")
    return b.copy(node, x)


@rule("DecodeCSV")
def decode_csv(b: Batch, node: Node, lines: Value, *defaults: Value) -> list[Tensor]:
    return b.copy(node, lines, *(b.shared(default, "defaults") for default in defaults))


@rule("ParseExampleV2")
def parse_example(b: Batch, node: Node, record: Value, *settings: Value) -> list[Tensor | Value]:
    if record.rank:
        raise Declined("each element is several records")
    if not all(map(is_complete, node.attrs["dense_shapes"])):
        raise Declined("a batch would pad a feature to its longest row")
    if b.known(settings[0], "list of names"):
        raise Declined("the record has a name")
    outputs = b.copy(node, record, *(b.shared(x, "keys or defaults") for x in settings))
    sparse, dense = node.attrs["num_sparse"], len(node.attrs["dense_shapes"])
    first_ragged, ragged = 3 * sparse + dense, len(node.attrs["ragged_value_types"])
    if max(b.used_outputs, default=0) >= first_ragged + ragged:
        raise Declined("the row splits of a single record are used")
    results: list[Tensor | Value] = list(outputs)
    for i in range(sparse):
        indices, values, _ = outputs[i : 3 * sparse : sparse]
        lengths = _row_lengths(b, indices)
        columns = b.op("StridedSlice", indices, [0, 1], [0, 2], [1, 1], begin_mask=1, end_mask=1)
        results[i] = Value(columns, (None, 1), True, lengths)
        results[sparse + i] = Value(values, (None,), True, lengths)
        results[2 * sparse + i] = b.widened(lengths, 1)
    for i in range(first_ragged, first_ragged + ragged):
        results[i] = Value(outputs[i], (None,), True, _differences(b, outputs[i + ragged]))
    return results


def _row_lengths(b: Batch, indices: Tensor) -> Tensor:
    """Of a sparse matrix with a row for each element."""
    rows = b.op("GatherV2", indices, 0, 1)
    return b.op("UnsortedSegmentSum", b.op("OnesLike", rows), rows, b.count())


def _differences(b: Batch, splits: Tensor) -> Tensor:
    ends = b.op("StridedSlice", splits, [1], [0], [1], end_mask=1)
    return b.cast(b.op("Sub", ends, b.op("StridedSlice", splits, [0], [-1], [1])), dtypes.INT64)


@rule("StringSplit", "StringSplitV2")
def split(b: Batch, node: Node, text: Value, separator: Value) -> list[Tensor | Value]:
    if text.shape != (1,):
        raise Declined("each element is several strings")
    flat = b.op("Reshape", text, [-1])
    indices, tokens, _ = b.copy(node, flat, b.shared(separator, "separator"))
    lengths = _row_lengths(b, indices)
    return [
        Value(b.op("Mul", indices, [0, 1]), (None, 2), True, lengths),
        Value(tokens, (None,), True, lengths),
        b.op("Pack", [b.op("OnesLike", lengths), lengths], axis=1),
    ]
