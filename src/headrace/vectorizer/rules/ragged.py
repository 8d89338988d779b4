"""Ops on rows that differ in their first size, such as the tokens of a line."""

from __future__ import annotations

from headrace import dtypes
from headrace.graph.model import Node
from headrace.vectorizer import families
from headrace.vectorizer.batch import Batch, shift
from headrace.vectorizer.registry import rule
from headrace.vectorizer.rules.slices import clamped, item
from headrace.vectorizer.values import Declined, Tensor, Value


def _lengths(x: Value) -> Tensor:
    if x.lengths is None:
        raise Declined("an input other than the first differs in length between elements")
    return x.lengths


def _starts(b: Batch, lengths: Tensor) -> Tensor:
    return b.op("Cumsum", lengths, 0, exclusive=True)


def _positions(b: Batch, starts: Tensor, lengths: Tensor) -> Tensor:
    """`range(start, start + length)` for each row, joined."""
    return b.ops("RaggedRange", starts, b.op("AddV2", starts, lengths), 1)[1]


def _row_ids(b: Batch, lengths: Tensor) -> Tensor:
    numbers = b.row_numbers(dtypes.INT64)
    width = b.op("Maximum", b.op("Max", lengths, 0), 1)
    return b.op("FloorDiv", _positions(b, b.op("Mul", numbers, width), lengths), width)


def _joined(b: Batch, x: Value) -> tuple[Tensor, Tensor]:
    """Any value in ragged form: the rows joined, and their lengths."""
    if x.lengths:
        return x.tensor, x.lengths
    rows, length = b.stacked(x), b.row_size(x, 0, dtypes.INT64)
    total = b.op("Pack", [b.op("Mul", length, b.count(dtypes.INT64))])
    flat = b.op("Reshape", rows, b.join(total, b.sizes_from(rows, 2, dtypes.INT64)))
    return flat, b.op("Fill", b.op("Pack", [b.count()]), length)


@rule(*families.UNARY, *families.UNARY_CHECKED, ragged=True)
def unary(b: Batch, node: Node, x: Value) -> Value:
    return Value(b.copy(node, x)[0], x.shape, True, x.lengths)


@rule(*families.BROADCASTING, "StringJoin", "RegexReplace", "RegexFullMatch", ragged=True)
def elementwise(b: Batch, node: Node, *inputs: Value) -> Value:
    like = next(x for x in inputs if x.lengths)
    if node.op.startswith("Regex"):
        like = inputs[0]
        for setting in inputs[1:]:
            b.shared(setting, "pattern or replacement")
    tensors = []
    for x in inputs:
        if (x.lengths, x.rank) == (like.lengths, like.rank) or not (x.is_stacked or x.rank):
            tensors.append(x.tensor)
        elif not x.rank and like.rank == 1:
            tensors.append(b.op("GatherV2", x, _row_ids(b, _lengths(like)), 0))
        else:
            raise Declined("its inputs may differ in length")
    return Value(b.copy(node, *tensors)[0], None, True, like.lengths)


@rule("LookupTableFindV2", ragged=True)
def lookup(b: Batch, node: Node, table: Value, keys: Value, default: Value) -> Value:
    if default.rank:
        raise Declined("its default may be one for each key")
    (found,) = b.copy(node, table, keys, b.shared(default, "default"))
    return Value(found, keys.shape, True, _lengths(keys))


@rule("GatherV2", "ResourceGather", ragged=True)
def gather(b: Batch, node: Node, table: Value, indices: Value, *axis: Value) -> Value:
    if node.attrs["batch_dims"] or any(b.known(given, "axis") for given in axis):
        raise Declined("it does not gather along the first axis")
    (found,) = b.copy(node, b.shared(table, "table"), indices, *axis)
    return Value(found, None, True, _lengths(indices))


@rule("Size", ragged=True)
def size(b: Batch, node: Node, x: Value) -> Tensor:
    dtype = node.attrs["out_type"]
    inner = b.op("Prod", b.sizes_from(x.tensor, 1, dtype), 0)
    return b.op("Mul", b.cast(_lengths(x), dtype), inner)


@rule("Shape", ragged=True)
def shape(b: Batch, node: Node, x: Value) -> Value:
    dtype = node.attrs["out_type"]
    parts = [Value(b.cast(_lengths(x), dtype), (), True)]
    parts += [Value(b.size(x.tensor, axis, dtype), (), False) for axis in range(1, x.rank)]
    packed = b.op("Pack", list(map(b.stacked, parts)), axis=1)
    return Value(packed, (x.rank,), True, parts=tuple(parts))


@rule("StridedSlice", ragged=True)
def strided_slice(
    b: Batch, node: Node, x: Value, begin: Value, end: Value, strides: Value
) -> Value | Tensor:
    steps, lengths = b.known(strides, "stride"), _lengths(x)
    if not steps:
        return x
    at = int(x.rank == 1 and node.attrs["ellipsis_mask"] == 1)  # it stands for no axis
    attrs = {name: node.attrs[name] >> at for name in families.SLICE_MASKS}
    has_more_axes = attrs["ellipsis_mask"] or node.attrs["new_axis_mask"]
    if steps[at:] != [1] or has_more_axes or begin.lengths or end.lengths:
        raise Declined("it is no plain slice of rows that differ in length")
    first, last = (b.cast(item(b, bound, at).tensor, dtypes.INT64) for bound in (begin, end))
    if attrs["shrink_axis_mask"]:
        index = b.op("SelectV2", b.op("Less", first, 0), b.op("AddV2", first, lengths), first)
        fits = b.op("LogicalAnd", b.op("GreaterEqual", index, 0), b.op("Less", index, lengths))
        b.check(fits, "a slice index is out of bounds")
        return b.op("GatherV2", x, b.op("AddV2", _starts(b, lengths), index), 0)
    first = b.op("ZerosLike", lengths) if attrs["begin_mask"] else clamped(b, first, lengths)
    last = lengths if attrs["end_mask"] else clamped(b, last, lengths)
    kept = b.op("Maximum", b.op("Sub", last, first), 0)
    positions = _positions(b, b.op("AddV2", _starts(b, lengths), first), kept)
    return Value(b.op("GatherV2", x, positions, 0), x.shape, True, kept)


def _placed(b: Batch, x: Tensor, starts: Tensor, lengths: Tensor, into: Tensor) -> Tensor:
    return b.op("TensorScatterUpdate", into, b.widened(_positions(b, starts, lengths), 1), x)


def _filled(b: Batch, lengths: Tensor, like: Tensor, filler: Tensor | None = None) -> Tensor:
    total = b.op("Sum", lengths, 0, keep_dims=True)
    shape = b.join(total, b.sizes_from(like, 1, dtypes.INT64))
    return b.op("Fill", shape, filler or b.const(dtypes.zeros((), like.dtype)))


@rule("Pad", "PadV2", ragged=True)
def pad(b: Batch, node: Node, x: Value, paddings: Value, *filler: Value) -> Value:
    if x.rank != 1 or paddings.shape != (1, 2) or paddings.lengths:
        raise Declined("it pads more than vectors, and they differ in length")
    widths = b.cast(b.op("Reshape", b.stacked(paddings), [-1, 2]), dtypes.INT64)
    b.check(b.op("GreaterEqual", widths, 0), "paddings must not be negative")
    before, after = b.ops("Unpack", widths, num=2, axis=1)
    lengths = b.op("AddV2", b.op("AddV2", before, after), _lengths(x))
    blank = _filled(b, lengths, x.tensor, *(b.shared(v, "padding value") for v in filler))
    starts = b.op("AddV2", _starts(b, lengths), before)
    return Value(_placed(b, x.tensor, starts, _lengths(x), blank), x.shape, True, lengths)


@rule("ConcatV2", ragged=True)
def concat(b: Batch, node: Node, *inputs: Value) -> Value:
    if shift(b.known(inputs[-1], "axis"), inputs[0].rank) != 1:
        raise Declined("it does not join along the axis that differs between elements")
    pieces = [_joined(b, x) for x in inputs[:-1]]
    total = b.op("AddN", [lengths for _, lengths in pieces])
    result, starts = _filled(b, total, pieces[0][0]), _starts(b, total)
    for piece, lengths in pieces:
        result = _placed(b, piece, starts, lengths, result)
        starts = b.op("AddV2", starts, lengths)
    return Value(result, None, True, total)


@rule("Sum", "Prod", ragged=True)
def reduce(b: Batch, node: Node, x: Value, axes: Value) -> Tensor:
    if b.known(axes, "axis") not in (0, [0], -x.rank, [-x.rank]) or dtypes.is_half(x.dtype):
        raise Declined("it does not reduce just the axis that differs between elements")
    reduced = b.op(f"UnsortedSegment{node.op}", x, _row_ids(b, _lengths(x)), b.count())
    return b.widened(reduced, int(node.attrs["keep_dims"]))
