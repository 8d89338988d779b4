"""Encodes rows of features, and walks them down trees. `layout` describes the operands."""

from __future__ import annotations

from typing import Any

from headrace.dtypes import INT64
from headrace.errors import InvalidArgumentError
from headrace.formats.forests.forest import Bank
from headrace.ir.routine import Span, Vector, bits, float32, float32_from_bits, int32, routine
from headrace.ops.forests.layout import (
    COLUMN,
    IF_FALSE,
    LOOKUP,
    MASK,
    SPLIT,
    TERM,
    THRESHOLD,
)

_NUMERICAL, _BOOLEAN, _CATEGORICAL, _SETS = map(int, Bank)
_LEAST_NORMAL, _INFINITY = 0x00800000, 0x7F800000
_SIDE_BY_SIDE = 256


def key_of(x: float32, if_missing: int) -> int:
    """A subnormal counts as zero, as it does in TensorFlow's kernels."""
    size = bits(x) & 0x7FFFFFFF
    size = 0 if size < _LEAST_NORMAL else size
    key = -size if bits(x) >> 31 != 0 else size
    return if_missing if size > _INFINITY else key


def _table_row(category: int, lookup: Span[int32], tables: Span[int32]) -> Span[int32]:
    """-1 is missing, and 0 is out of the vocabulary."""
    row = category + 1 if -1 <= category < lookup[2] else 1
    start = lookup[3] + row * lookup[4]
    return tables[start : start + lookup[4]]


def _add_set(
    members: Span[int32],
    lookup: Span[int32],
    tables: Span[int32],
    union: Vector[int32],
) -> None:
    union.clear()
    union.resize(lookup[4], 0)
    is_missing = len(members) > 0 and members[0] == -1
    for member in members[: 1 if is_missing else len(members)]:
        row = _table_row(member, lookup, tables)
        for i in range(min(len(union), len(row))):  # no check is left, so it is vectorised
            union[i] |= row[i]


@routine
def encode(
    first_row: int,
    rows: int,
    widths: Span[int],
    numerical: Span[float32],
    boolean: Span[float32],
    categorical: Span[int32],
    members: Span[int32],
    set_starts: Span[int],
    row_starts: Span[int],
    numbers: Span[int32],
    lookups: Span[int32],
    tables: Span[int32],
    words: Vector[int32],
) -> None:
    union: Vector[Any] = Vector(words.dtype)
    for row in range(first_row, first_row + rows):
        x = numerical[row * widths[_NUMERICAL] : (row + 1) * widths[_NUMERICAL]]
        for i in range(0, len(numbers), 2):
            words.append(key_of(x[numbers[i]], numbers[i + 1]))
        for i in range(0, len(lookups), LOOKUP):
            lookup = lookups[i : i + LOOKUP]
            bank = lookup[0]
            at = row * widths[bank] + lookup[1]
            if bank == _CATEGORICAL:
                words.extend(_table_row(categorical[at], lookup, tables))
            elif bank == _BOOLEAN:
                truth = -1 if boolean[at] != boolean[at] else int(boolean[at] != 0)
                words.extend(_table_row(truth, lookup, tables))
            else:
                if row_starts[row] != row * widths[_SETS] or at + 1 >= len(set_starts):
                    raise InvalidArgumentError(f"row {row} does not have {widths[_SETS]} sets")
                start, end = set_starts[at], set_starts[at + 1]
                if not 0 <= start <= end <= len(members):
                    raise InvalidArgumentError(f"the splits of the sets in row {row} are not valid")
                _add_set(members[start:end], lookup, tables, union)
                words.extend(union)


def _oblique_holds(split: Span[int32], terms: Span[int32], x: Span[float32], row: int) -> bool:
    """It rounds after each step, in YDF's order, since the last bit can decide."""
    total = float32(0)
    for i in range(split[MASK], split[MASK] + ~split[COLUMN]):
        term = terms[i * TERM : i * TERM + TERM]
        number, stand_in = x[row + term[0]], float32_from_bits(term[2])
        total += float32_from_bits(term[1]) * (number if number == number else stand_in)
    return bool(total >= float32_from_bits(split[THRESHOLD]))


@routine
def walk(
    first_row: int,
    rows: int,
    words: Span[int32],
    word_count: int,
    numerical: Span[float32],
    number_count: int,
    roots: Span[int32],
    splits: Span[int32],
    terms: Span[int32],
    nodes: Vector[int32],
) -> None:
    """Gives the node that each tree leads each row to, which is a leaf.

    Many walks take a step in turn, with no branch on a condition, so that their loads overlap.
    """
    walks: Vector[int] = Vector(INT64)  # each is a row, and below that the place of its node
    for tree, root in enumerate(roots):
        nodes.resize(len(nodes) + rows, root)
        if root >= 0:
            for row in range(rows):
                walks.append(row << 32 | tree * rows + row)
        while len(walks) >= (_SIDE_BY_SIDE if tree + 1 < len(roots) else 1):
            unfinished = 0
            for i in range(len(walks)):
                each = walks[i]
                row, place = each >> 32, each & 0xFFFFFFFF
                split = splits[nodes[place] : nodes[place] + SPLIT]
                if split[COLUMN] >= 0:
                    word = words[row * word_count + split[COLUMN]]
                    holds = word & split[MASK] > split[THRESHOLD]
                else:
                    holds = _oblique_holds(
                        split, terms, numerical, (first_row + row) * number_count
                    )
                child = split[IF_FALSE + int(holds)]
                nodes[place], walks[unfinished] = child, each
                unfinished += int(child >= 0)
            walks.resize(unfinished, 0)
