"""Splitting at spaces, where the script changes, where a model says so, and into bytes."""

from __future__ import annotations

from headrace.dtypes import INT32, INT64
from headrace.errors import InvalidArgumentError
from headrace.ir.core import Value
from headrace.ir.routine import Span, Vector, int32, routine, uint8
from headrace.ir.strings import packed, span_of, span_since, start_of, text_of
from headrace.ops.builder import OpBuilder
from headrace.ops.host_arrays import require_rank
from headrace.ops.registry import lowering
from headrace.ops.strings.operands import check_splits, parts, pieces_of, scalar_bytes
from headrace.ops.strings.scripts import unicode_script
from headrace.ops.strings.unicode import next_character
from headrace.ops.text import characters
from headrace.ops.text.characters import SPACE, claimed_length, entry_of


@routine
def _split_at_spaces(
    spans: Span[int],
    data: Span[uint8],
    space_bits: Span[uint8],
    tokens: Vector[int],
    starts: Vector[int32],
    ends: Vector[int32],
    splits: Vector[int],
) -> None:
    splits.append(0)
    for span in spans:
        text, start, at = text_of(span, data), 0, 0
        while at < len(text):
            code, end = next_character(text, at)
            is_space = (
                0 <= code < 8 * len(space_bits) and space_bits[code >> 3] >> (code & 7) & 1 != 0
            )
            if start < at if is_space else end == len(text):
                # TensorFlow Text takes a space for one byte, and leaves its others in the token.
                last = end - 1 if is_space else end
                tokens.append(start_of(span) + span_of(start, last))
                starts.append(start)
                ends.append(last)
            start, at = end if is_space else start, end
        splits.append(len(tokens))


@lowering("TFText>WhitespaceTokenizeWithOffsetsV2")
def split_at_spaces(b: OpBuilder, x: Value, config: Value) -> tuple[Value, ...]:
    require_rank(1, input_values=x)
    operands = *parts(b, x), scalar_bytes(b, config, "input_config")
    tokens, *offsets, splits = b.routine(
        _split_at_spaces, *operands, shapes=[None, None, None, [x.size + 1]]
    )
    return pieces_of(b, x, tokens), splits, *(b.shaped(each, tokens.shape) for each in offsets)


@routine
def _split_into_runs(
    codes: Span[int32],
    splits: Span[int],
    scripts: Span[int32],
    kinds: Span[int32],
    splits_at_spaces: bool,
    keeps_spaces: bool,
    kept: Vector[int32],
    inner_splits: Vector[int],
    starts: Vector[int],
    ends: Vector[int],
    outer_splits: Vector[int],
) -> None:
    check_splits(splits, len(codes))
    outer_splits.append(0)
    for row in range(1, len(splits)):
        first, is_open, was_space = splits[row - 1], False, False
        for i in range(first, splits[row]):
            is_space = entry_of(kinds, codes[i]) == SPACE
            if is_open and (
                scripts[i] != scripts[i - 1] or (splits_at_spaces and is_space != was_space)
            ):
                is_open = False
            if keeps_spaces or not is_space:
                if not is_open:
                    inner_splits.append(len(kept))
                    starts.append(i - first)
                    ends.append(0)
                kept.append(codes[i])
                ends[len(ends) - 1], is_open = i + 1 - first, True
            was_space = is_space
        outer_splits.append(len(starts))
    inner_splits.append(len(kept))


def _runs(
    b: OpBuilder, codes: Value, splits: Value, scripts: Value, *options: bool
) -> tuple[Value, ...]:
    require_rank(1, input_splits=splits)
    kinds = b.constant(characters.load("kinds"))
    kept, inner, starts, ends, outer = b.routine(
        _split_into_runs, codes, splits, scripts, kinds, *map(b.const, options)
    )
    inner = b.convert(b.shaped(inner, [starts.size + 1]), splits.dtype)
    outer = b.convert(b.shaped(outer, splits.shape), splits.dtype)
    return kept, inner, starts, b.shaped(ends, starts.shape), outer


@lowering("WhitespaceTokenizeWithOffsets")
def split_code_points_at_spaces(b: OpBuilder, codes: Value, splits: Value) -> tuple[Value, ...]:
    return _runs(b, codes, splits, b.zeros(codes.shape, INT32), True, False)


@lowering("UnicodeScriptTokenizeWithOffsets")
def split_by_script(
    b: OpBuilder, codes: Value, splits: Value, *, keep_whitespace: bool
) -> tuple[Value, ...]:
    """Spaces that are dropped do not end a run of the common script, which is theirs."""
    return _runs(b, codes, splits, unicode_script(b, codes), keep_whitespace, keep_whitespace)


@routine
def _split_by_labels(
    spans: Span[int],
    data: Span[uint8],
    are_starts: Span[bool],
    label_splits: Span[int],
    kinds: Span[int32],
    splits_at_spaces: bool,
    tokens: Vector[int],
    result: Vector[uint8],
    starts: Vector[int],
    ends: Vector[int],
    splits: Vector[int],
) -> None:
    check_splits(label_splits, len(are_starts))
    splits.append(0)
    for row, span in enumerate(spans):
        text, label, at, must_start = text_of(span, data), label_splits[row], 0, True
        while at < len(text):
            if label == label_splits[row + 1]:
                raise InvalidArgumentError(f"string {row} has more characters than labels")
            end = min(at + claimed_length(text[at]), len(text))
            if entry_of(kinds, next_character(text, at)[0]) == SPACE:
                must_start = must_start or splits_at_spaces
            else:
                if must_start or are_starts[label]:
                    tokens.append(span_since(len(result), result))
                    starts.append(at)
                    ends.append(0)
                result.extend(text[at:end])
                last, must_start = len(tokens) - 1, False
                tokens[last], ends[last] = span_since(start_of(tokens[last]), result), end
            label, at = label + 1, end
        splits.append(len(tokens))


def _by_labels(
    b: OpBuilder, x: Value, are_starts: Value, label_splits: Value, splits_at_spaces: Value
) -> tuple[Value, ...]:
    require_rank(1, strings=x, row_splits=label_splits)
    if label_splits.size != x.size + 1:
        raise InvalidArgumentError(f"{x.size} strings have labels in {label_splits.size - 1} rows")
    labels = are_starts, label_splits, b.constant(characters.load("kinds")), splits_at_spaces
    tokens, data, *offsets, splits = b.routine(_split_by_labels, *parts(b, x), *labels)
    offsets = [b.shaped(each, tokens.shape) for each in offsets]
    return packed(b, tokens, data), b.shaped(splits, [x.size + 1]), *offsets


@lowering("SplitMergeTokenizeWithOffsets")
def split_by_labels(
    b: OpBuilder, x: Value, labels: Value, splits: Value, *, force_split_at_break_character: bool
) -> tuple[Value, ...]:
    return _by_labels(b, x, b.equal(labels, 0), splits, b.const(force_split_at_break_character))


@lowering("TokenizerFromLogits")
def split_by_logits(
    b: OpBuilder, x: Value, logits: Value, splits_at_spaces: Value
) -> tuple[Value, ...]:
    require_rank(0, force_split_at_break_character=splits_at_spaces)
    if logits.rank != 3 or logits.shape[2] != 2:
        shape = list(logits.shape)
        raise InvalidArgumentError(f"the logits have shape {shape}, not [strings, characters, 2]")
    splits = b.iota(logits.shape[0] + 1, INT64) * b.const(logits.shape[1], INT64)
    return _by_labels(b, x, logits[:, :, 0] > logits[:, :, 1], splits, splits_at_spaces)


@routine
def _split_into_bytes(
    spans: Span[int],
    data: Span[uint8],
    result: Vector[uint8],
    starts: Vector[int32],
    splits: Vector[int],
) -> None:
    splits.append(0)
    for span in spans:
        for at, byte in enumerate(text_of(span, data)):
            result.append(byte)
            starts.append(at)
        splits.append(len(result))


@lowering("TFText>ByteSplitWithOffsets")
def split_into_bytes(b: OpBuilder, x: Value) -> tuple[Value, ...]:
    require_rank(1, input_values=x)
    result, starts, splits = b.routine(_split_into_bytes, *parts(b, x))
    starts = b.shaped(starts, result.shape)
    return result, b.shaped(splits, [x.size + 1]), starts, starts + 1


@routine
def _slices(
    spans: Span[int], starts: Span[int32], ends: Span[int32], splits: Span[int], out: Vector[int]
) -> None:
    check_splits(splits, len(starts))
    for row, span in enumerate(spans):
        for i in range(splits[row], splits[row + 1]):
            if not 0 <= starts[i] <= ends[i] <= span >> 32:
                raise InvalidArgumentError(
                    f"string {row} has no bytes from {starts[i]} to {ends[i]}"
                )
            out.append(start_of(span) + span_of(starts[i], ends[i]))


@lowering("TFText>ByteSplitByOffsets")
def split_by_offsets(
    b: OpBuilder, x: Value, starts: Value, ends: Value, splits: Value
) -> tuple[Value, Value]:
    require_rank(1, input_values=x, start_offsets=starts, end_offsets=ends, row_splits=splits)
    if starts.size != ends.size or splits.size != x.size + 1:
        raise InvalidArgumentError("the strings, their offsets and the row splits do not match")
    spans, data = parts(b, x)
    (found,) = b.routine(_slices, spans, starts, ends, splits, shapes=[starts.shape])
    return packed(b, found, data, is_compact=False), splits
