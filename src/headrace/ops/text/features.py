"""Features of tokens: n-grams, and the bits of their characters."""

from __future__ import annotations

from headrace.dtypes import FLOAT32, INT32, INT64
from headrace.errors import InvalidArgumentError, OpInternalError
from headrace.ir import sizes
from headrace.ir.core import Value
from headrace.ir.routine import Span, Vector, int32, routine, uint8
from headrace.ir.strings import packed, span_since, text_of
from headrace.ops.builder import OpBuilder
from headrace.ops.host_arrays import require_rank
from headrace.ops.registry import lowering
from headrace.ops.strings.operands import check_splits, integer, literal_bytes, parts
from headrace.ops.strings.unicode import next_character

_MOST_BITS = 1 << 20


@routine
def _ngrams(
    spans: Span[int],
    data: Span[uint8],
    splits: Span[int],
    width: int,
    separator: Span[uint8],
    out: Vector[int],
    result: Vector[uint8],
    new_splits: Vector[int],
) -> None:
    check_splits(splits, len(spans))
    new_splits.append(0)
    for row in range(1, len(splits)):
        for at in range(splits[row - 1], splits[row] - width + 1):
            first = len(result)
            for i, span in enumerate(spans[at : at + width]):
                result.extend(separator[: len(separator) if i else 0])
                result.extend(text_of(span, data))
            out.append(span_since(first, result))
        new_splits.append(len(out))


@lowering("TFText>NgramsStringJoin")
def ngrams(
    b: OpBuilder, x: Value, splits: list[Value], *, width: int, axis: int, string_separator: bytes
) -> tuple[Value, list[Value]]:
    if axis != -1:
        raise OpInternalError(f"the axis must be -1, not {axis}")
    if width < 1 or x.rank == 0:
        raise InvalidArgumentError("it needs a width of at least 1, and an axis to go along")
    if splits:
        rows = splits[-1]
        require_rank(1, input_row_splits=rows)
        shape = None
    else:
        rows = b.iota(sizes.product(x.shape[:-1]) + 1, INT64) * integer(b, x.shape[-1])
        shape = [*x.shape[:-1], sizes.maximum(x.shape[-1] - width + 1, 0)]
    style = integer(b, width), literal_bytes(b, string_separator)
    spans, data, rows = b.routine(
        _ngrams, *parts(b, x), rows, *style, shapes=[shape, None, rows.shape]
    )
    return packed(b, spans, data), [*splits[:-1], rows] if splits else []


@routine
def _first_characters(
    spans: Span[int], data: Span[uint8], count: int, replacement: int, out: Vector[int32]
) -> None:
    for span in spans:
        text, at, limit = text_of(span, data), 0, len(out) + count
        while at < len(text) and len(out) < limit:
            code, at = next_character(text, at)
            out.append(replacement if code < 0 else code)
        out.resize(limit)


@lowering("TFText>Utf8Binarize")
def binarize(
    b: OpBuilder, x: Value, *, word_length: int, bits_per_char: int, replacement_char: int
) -> Value:
    require_rank(1, input_tokens=x)
    if not (
        0 <= word_length <= _MOST_BITS and 0 <= bits_per_char * max(word_length, 1) <= _MOST_BITS
    ):
        raise InvalidArgumentError(f"a token must have from 0 to {_MOST_BITS} bits")
    options = integer(b, word_length), integer(b, replacement_char)
    shape = [x.size, word_length, 1]
    (codes,) = b.routine(_first_characters, *parts(b, x), *options, shapes=[shape])
    bits = codes >> b.minimum(b.iota(bits_per_char, INT32), 31) & 1
    return b.reshape(b.convert(bits, FLOAT32), [x.size, word_length * bits_per_char])
