"""Joining strings: elementwise, along axes, by segment and into n-grams."""

from __future__ import annotations

from collections.abc import Sequence

from headrace import dtypes
from headrace.dtypes import INT64
from headrace.errors import InvalidArgumentError, OutOfRangeError, ResourceExhaustedError
from headrace.ir import sizes, strings
from headrace.ir.core import SIZE_LIMIT, Value
from headrace.ir.routine import Span, Vector, routine, uint8
from headrace.ir.strings import span_of, span_since, text_of
from headrace.ops.builder import OpBuilder
from headrace.ops.host_arrays import require_rank
from headrace.ops.registry import lowering
from headrace.ops.strings.operands import check_splits, integer, literal_bytes, new_strings, parts

_MOST_PADDING = 1 << 24


@routine
def _join_rows(
    spans: Span[int],
    data: Span[uint8],
    rows: int,
    separator: Span[uint8],
    out: Vector[int],
    text: Vector[uint8],
) -> None:
    width = len(spans) // max(rows, 1)
    for row in range(rows):
        start = len(text)
        for i, span in enumerate(spans[row * width : (row + 1) * width]):
            if i:
                text.extend(separator)
            text.extend(text_of(span, data))
        out.append(span_since(start, text))


def joined_rows(b: OpBuilder, x: Value, separator: Value) -> Value:
    """Along the last axis. The separator is a vector of bytes."""
    shape = x.shape[:-1]
    rows = integer(b, sizes.product(shape))
    return new_strings(b, _join_rows, shape, *parts(b, x), rows, separator)


@lowering("StringJoin")
def string_join(b: OpBuilder, inputs: list[Value], *, separator: bytes) -> Value:
    if not inputs:
        return b.zeros((), dtypes.STRING)
    shape = next((x.shape for x in inputs if x.rank), ())
    for x in inputs:
        if x.rank and x.shape != shape:
            shapes = f"{list(shape)} and {list(x.shape)}"
            raise InvalidArgumentError(f"inputs must be scalars or of one shape, not {shapes}")
    columns = b.stack([b.broadcast_to(x, shape) for x in inputs], -1)
    return joined_rows(b, columns, literal_bytes(b, separator))


@lowering("ReduceJoin")
def reduce_join(
    b: OpBuilder, x: Value, indices: Value, *, keep_dims: bool, separator: bytes
) -> Value:
    given = b.integers(indices)
    if any(not -x.rank <= axis < x.rank for axis in given):
        raise OutOfRangeError(f"the axes {given} do not suit rank {x.rank}")
    axes = [axis % x.rank for axis in given]
    if len(set(axes)) < len(axes):
        raise InvalidArgumentError(f"the axes {given} hold a duplicate")
    kept = [axis for axis in range(x.rank) if axis not in axes]
    shape = [
        1 if axis in axes else n for axis, n in enumerate(x.shape) if keep_dims or axis in kept
    ]
    # The axis that is listed first is joined first, so it varies fastest.
    width = sizes.product(x.shape[axis] for axis in axes)
    rows = b.reshape(b.transpose(x, kept + axes[::-1]), [*shape, width])
    return joined_rows(b, rows, literal_bytes(b, separator))


@routine
def _join_segments(
    spans: Span[int],
    data: Span[uint8],
    ids: Span[int],
    count: int,
    width: int,
    separator: Span[uint8],
    out: Vector[int],
    text: Vector[uint8],
) -> None:
    if float(count) * float(max(width, 1)) >= SIZE_LIMIT:
        raise ResourceExhaustedError(f"{count} segments are too many")
    firsts: Vector[int] = Vector(INT64)
    following: Vector[int] = Vector(INT64)
    firsts.resize(count, -1)
    following.resize(len(ids))
    for row in range(len(ids) - 1, -1, -1):
        if not 0 <= ids[row] < count:
            raise InvalidArgumentError(f"segment id {ids[row]} is not in [0, {count})")
        following[row] = firsts[ids[row]]
        firsts[ids[row]] = row
    for first in firsts:
        for column in range(width):
            start, row = len(text), first
            while row >= 0:
                if row != first:
                    text.extend(separator)
                text.extend(text_of(spans[row * width + column], data))
                row = following[row]
            out.append(span_since(start, text))


@lowering("UnsortedSegmentJoin")
def unsorted_segment_join(
    b: OpBuilder, x: Value, ids: Value, segments: Value, *, separator: bytes
) -> Value:
    require_rank(0, num_segments=segments)
    if (count := b.size(segments)) < 0:
        raise InvalidArgumentError(f"num_segments is {count}, but must not be negative")
    if x.shape[: ids.rank] != ids.shape:
        raise InvalidArgumentError(f"shape {list(x.shape)} must start with {list(ids.shape)}")
    inner = x.shape[ids.rank :]
    layout = b.convert(ids, INT64), integer(b, count), integer(b, sizes.product(inner))
    operands = *parts(b, x), *layout, literal_bytes(b, separator)
    return new_strings(b, _join_segments, [count, *inner], *operands)


def _padding(width: int, pad_width: int) -> int:
    return width - 1 if pad_width < 0 else min(pad_width, width - 1)


@routine
def _ngrams(
    spans: Span[int],
    data: Span[uint8],
    splits: Span[int],
    widths: Span[int],
    pad_width: int,
    keeps_short: bool,
    separator: Span[uint8],
    left: Span[uint8],
    right: Span[uint8],
    out: Vector[int],
    text: Vector[uint8],
    ends: Vector[int],
) -> None:
    """Each row is padded and joined once, and its n-grams point into that."""
    if len(splits):
        check_splits(splits, len(spans))
    ends.resize(len(splits))
    starts: Vector[int] = Vector(INT64)
    for row in range(1, len(splits) if len(spans) else 0):
        tokens, most = spans[splits[row - 1] : splits[row]], -1
        for width in widths:
            if len(tokens) + 2 * _padding(width, pad_width) >= width:
                most = max(most, _padding(width, pad_width))
        is_short = most < 0 and keeps_short and len(tokens) > 0
        if is_short and pad_width < 0:
            raise InvalidArgumentError("a short sequence needs a pad_width of 0 or more")
        most, first = pad_width if is_short else max(most, 0), len(text)
        if most > _MOST_PADDING:
            raise ResourceExhaustedError(f"{most} tokens of padding are too many")
        starts.clear()
        for i in range(-most, len(tokens) + most):
            starts.append(len(text))
            is_token = 0 <= i < len(tokens)
            text.extend(text_of(tokens[i], data) if is_token else left if i < 0 else right)
            for byte in separator:  # faster than a call of memcpy
                text.append(byte)
        starts.append(len(text))
        whole = span_since(first, text)
        if is_short:
            out.append(whole - span_of(0, len(separator)))
        for width in widths:
            unused = most - _padding(width, pad_width)
            for i in range(unused, len(starts) - unused - width):
                out.append(span_of(starts[i], starts[i + width] - len(separator)))
        ends[row] = len(out)


def _check_widths(*, ngram_widths: Sequence[int], pad_width: int) -> None:
    if not all(0 < width < SIZE_LIMIT for width in ngram_widths):
        raise InvalidArgumentError(f"widths must be positive int32s, not {list(ngram_widths)}")
    if pad_width >= SIZE_LIMIT:
        raise InvalidArgumentError(f"pad_width must be an int32, not {pad_width}")


@lowering("StringNGrams", validate=_check_widths)
def string_ngrams(
    b: OpBuilder,
    data: Value,
    splits: Value,
    *,
    separator: bytes,
    ngram_widths: Sequence[int],
    left_pad: bytes,
    right_pad: bytes,
    pad_width: int,
    preserve_short_sequences: bool,
) -> tuple[Value, Value]:
    require_rank(1, data=data, data_splits=splits)
    spans, text, ends = b.routine(
        _ngrams,
        *parts(b, data),
        b.convert(splits, INT64),
        b.const(ngram_widths, INT64),
        integer(b, pad_width),
        b.const(preserve_short_sequences),
        *(literal_bytes(b, each) for each in (separator, left_pad, right_pad)),
        shapes=[None, None, splits.shape],
    )
    return strings.packed(b, spans, text), b.convert(ends, splits.dtype)
