"""Lays out the features that `wire.locate` found, all in one vector of words.

A *plan* has a row for each feature, and so has `extents`, which says where the feature's values
start and how many there are. Its indices, splits or lengths follow its values.
"""

from __future__ import annotations

from headrace.dtypes import INT64
from headrace.errors import InvalidArgumentError, ResourceExhaustedError
from headrace.ir.core import SIZE_LIMIT
from headrace.ir.routine import Span, Vector, routine, uint8
from headrace.ir.strings import span_of, start_of
from headrace.ops.parsing.wire import ABSENT, FIRST, decode_list, end_of, message_at, require

FIXED, PADDED, SPARSE, RAGGED = range(4)
REQUIRED = -1


def _require_room(words: Vector[int], rows: int, width: int) -> None:
    if width >= SIZE_LIMIT or len(words) + rows * width >= SIZE_LIMIT:
        raise ResourceExhaustedError(f"out of memory for {rows} rows of {width} values")


def _longest(lengths: Vector[int]) -> int:
    longest = 0
    for length in lengths:
        longest = max(longest, length)
    return longest


def _pad(words: Vector[int], start: int, lengths: Vector[int], step: int, filler: int) -> None:
    """Spreads the rows at the end of `words` apart. Lengths count in `step` words."""
    width, source = _longest(lengths) * step, len(words)
    _require_room(words, len(lengths), width)
    words.resize(start + len(lengths) * width)
    for row in range(len(lengths) - 1, -1, -1):
        filled = lengths[row] * step
        source -= filled
        for column in range(width - 1, -1, -1):
            word = words[source + column] if column < filled else filler
            words[start + row * width + column] = word


def _append_splits(words: Vector[int], lengths: Vector[int]) -> None:
    words.append(0)
    for length in lengths:
        words.append(words[len(words) - 1] + length)


@routine
def read_features(
    found: Span[int],
    data: Span[uint8],
    batch: int,
    plan: Span[int],
    defaults: Span[int],
    is_sequence: bool,
    words: Vector[int],
    extents: Vector[int],
) -> None:
    """The plan gives the kind of list, the layout, the width and where the default starts.

    The extents also give the length of the longest row.
    """
    lengths: Vector[int] = Vector(INT64)
    lengths.resize(batch)
    for feature in range(len(plan) // 4):
        row, start = plan[4 * feature :], len(words)
        kind, layout, width, default = row[0], row[1], row[2], row[3]
        if layout == FIXED and default != REQUIRED:
            _require_room(words, batch, width)
        for record in range(batch):
            span, before = found[feature * batch + record], len(words)
            if span >> 32:
                decode_list(data, span, kind, is_sequence, feature, record, words)
            elif span == ABSENT and layout == FIXED:
                if default == REQUIRED:
                    raise InvalidArgumentError(
                        f"feature #{feature} is required, but record {record} lacks it"
                    )
                words.extend(defaults[default : default + width])
            count = len(words) - before
            if layout == FIXED and count != width:
                raise InvalidArgumentError(
                    f"feature #{feature} of record {record} has {count} values, not {width}"
                )
            if layout == PADDED and count > 0:
                if width == 0 or count % width != 0:
                    raise InvalidArgumentError(
                        f"feature #{feature} of record {record} has {count} values, "
                        f"which is not a multiple of {width}"
                    )
                count //= width
            lengths[record] = count
        extents.append(start)
        extents.append(len(words) - start)
        extents.append(_longest(lengths))
        if layout == PADDED:
            _pad(words, start, lengths, width, defaults[default])
        elif layout == RAGGED:
            _append_splits(words, lengths)
        elif layout == SPARSE:
            for record, length in enumerate(lengths):
                for column in range(length):
                    words.append(record)
                    words.append(column)


@routine
def read_feature_lists(
    found: Span[int],
    data: Span[uint8],
    batch: int,
    plan: Span[int],
    may_be_missing: Span[bool],
    words: Vector[int],
    extents: Vector[int],
) -> None:
    """The plan gives the kind of list, the layout and the width. The padded lists come first.

    The extents also give the most steps in a record, the longest step, and the number of steps.
    """
    steps: Vector[int] = Vector(INT64)
    lengths: Vector[int] = Vector(INT64)
    steps.resize(batch)
    for feature in range(len(plan) // 3):
        row, start = plan[3 * feature :], len(words)
        kind, layout, width = row[0], row[1], row[2]
        lengths.clear()
        for record in range(batch):
            span, steps[record] = found[feature * batch + record], 0
            if span == ABSENT and layout == PADDED and not may_be_missing[feature]:
                raise InvalidArgumentError(
                    f"feature list #{feature} is required, but record {record} lacks it"
                )
            at, end = start_of(span), end_of(span)
            while at < end:
                require(data[at] == FIRST, record)
                if at + 1 < end and data[at + 1] == 2:  # a step of two bytes must be an empty list
                    require(at + 3 < end and data[at + 3] == 0, record)
                (at, stop), before = message_at(data, at, end, record), len(words)
                if at < stop:
                    at = decode_list(data, span_of(at, stop), kind, True, feature, record, words)
                count = len(words) - before
                if layout == PADDED and count != width:
                    raise InvalidArgumentError(
                        f"step {steps[record]} of feature list #{feature} in record {record} "
                        f"has {count} values, not {width}"
                    )
                lengths.append(count)
                steps[record] += 1
        extents.append(start)
        extents.append(len(words) - start)
        extents.append(_longest(steps))
        extents.append(_longest(lengths))
        extents.append(len(lengths))
        if layout == PADDED:
            _pad(words, start, steps, width, 0)
            words.extend(steps)
        elif layout == RAGGED:
            _append_splits(words, steps)
            _append_splits(words, lengths)
        else:
            _append_step_indices(words, steps, lengths)


def _append_step_indices(words: Vector[int], steps: Vector[int], lengths: Vector[int]) -> None:
    first = 0
    for record, count in enumerate(steps):
        for step in range(count):
            for column in range(lengths[first + step]):
                words.append(record)
                words.append(step)
                words.append(column)
        first += count
