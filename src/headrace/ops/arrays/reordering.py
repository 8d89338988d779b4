"""Reversals, rotations and permutations."""

from __future__ import annotations

from headrace import dtypes
from headrace.errors import InvalidArgumentError
from headrace.ir.core import Value
from headrace.ir.shaping import normalize_axis
from headrace.ops.arrays.checks import check_range, require_min_rank, require_rank, require_shape
from headrace.ops.builder import OpBuilder
from headrace.ops.registry import lowering


@lowering("ReverseV2")
def reverse_axes(b: OpBuilder, x: Value, axis: Value) -> Value:
    if not x.rank:
        return x
    axes = [normalize_axis(a, x.rank) for a in b.integers(require_rank(axis, 1, "axis"))]
    if len(set(axes)) < len(axes):
        raise InvalidArgumentError(f"an axis is given more than once in {axes}")
    return b.reverse(x, axes)


@lowering("Reverse")
def reverse_flagged(b: OpBuilder, x: Value, dims: Value) -> Value:
    if not x.rank:
        return x
    require_shape(dims.shape, [x.rank], "dims")
    return b.reverse(x, [axis for axis, flag in enumerate(b.array(dims)) if flag])


def _validate_sequence_axes(*, seq_dim: int, batch_dim: int) -> None:
    if min(seq_dim, batch_dim) < 0 or seq_dim == batch_dim:
        problem = f"seq_dim {seq_dim} and batch_dim {batch_dim} must differ and not be negative"
        raise InvalidArgumentError(problem)


@lowering("ReverseSequence", validate=_validate_sequence_axes)
def reverse_sequence(
    b: OpBuilder, x: Value, seq_lengths: Value, *, seq_dim: int, batch_dim: int
) -> Value:
    require_min_rank(x, max(seq_dim, batch_dim) + 1, "the input")
    require_shape(seq_lengths.shape, [x.shape[batch_dim]], "seq_lengths")
    check_range(b, seq_lengths, x.shape[seq_dim] + 1, "sequence length")
    order = [batch_dim, seq_dim, *(a for a in range(x.rank) if a not in (batch_dim, seq_dim))]
    rows = b.transpose(x, order)
    row, step = (b.positions(rows.shape[:2], axis) for axis in (0, 1))
    length = b.convert(seq_lengths, dtypes.INT32)[:, None]
    turned = b.gather(rows, row, b.select(step < length, length - 1 - step, step))
    return b.transpose(turned, map(order.index, range(x.rank)))


@lowering("Roll")
def roll(b: OpBuilder, x: Value, shift: Value, axis: Value) -> Value:
    require_min_rank(x, 1, "the input")
    require_shape(shift.shape, axis.shape, "shift")
    if shift.rank > 1:
        raise InvalidArgumentError(f"shift must be a scalar or a vector, but is {shift}")
    shifts = b.reshape(b.convert(shift, dtypes.INT64), [shift.size])
    for i, along in enumerate(normalize_axis(a, x.rank) for a in b.integers(axis)):
        size, amount = x.shape[along], shifts[i]
        if amount.constant is not None and isinstance(size, int):
            cut = -int(amount.constant) % max(size, 1)
            parts = b.slice_axis(x, along, cut, size - cut), b.slice_axis(x, along, 0, cut)
            x = b.concat(parts, along)
        else:
            source = b.iota(size, dtypes.INT64) - amount % size
            x = b.take(x, b.select(source < 0, source + size, source), along)
    return x


@lowering("InvertPermutation")
def invert_permutation(b: OpBuilder, x: Value) -> Value:
    (size,) = require_rank(x, 1, "the permutation").shape
    inverse = b.scatter("set", b.full([size], -1, x.dtype), b.iota(size, x.dtype), x)
    # An element that is repeated or out of range leaves a gap.
    b.check(b.all(inverse >= 0), "the input is not a permutation")
    return inverse


def _validate_formats(*, src_format: str, dst_format: str) -> None:
    if (
        len(src_format) not in (4, 5)
        or len(set(src_format)) != len(src_format)
        or sorted(src_format) != sorted(dst_format)
    ):
        formats = f"{src_format!r} and {dst_format!r}"
        raise InvalidArgumentError(f"formats {formats} must be orders of the same 4 or 5 axes")


@lowering("DataFormatDimMap", validate=_validate_formats)
def data_format_dim_map(b: OpBuilder, x: Value, *, src_format: str, dst_format: str) -> Value:
    table = b.from_sizes([dst_format.index(label) for label in src_format], x.dtype)
    return b.gather(table, x % len(src_format))


@lowering("DataFormatVecPermute", validate=_validate_formats)
def data_format_vec_permute(b: OpBuilder, x: Value, *, src_format: str, dst_format: str) -> Value:
    is_spatial = x.rank > 0 and x.shape[0] == len(src_format) - 2
    source, target = (
        [label for label in labels if not is_spatial or label in "DHW"]
        for labels in (src_format, dst_format)
    )
    require_shape(x.shape, [len(source), 2] if x.rank > 1 else [len(source)], "the input")
    return b.gather(x, b.from_sizes([source.index(label) for label in target], dtypes.INT32))
