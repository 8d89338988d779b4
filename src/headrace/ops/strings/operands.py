"""Strings as the operands and the results of routines."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from headrace import dtypes
from headrace.errors import InvalidArgumentError
from headrace.ir import strings
from headrace.ir.core import Value
from headrace.ir.routine import Routine, Span, Vector, uint8
from headrace.ir.sizes import Size
from headrace.ops.builder import OpBuilder
from headrace.ops.host_arrays import require_rank


def parts(b: OpBuilder, x: Value) -> tuple[Value, Value]:
    """The spans and the bytes."""
    found = strings.unpacked(b, x)
    return found.spans, found.data


def literal_bytes(b: OpBuilder, text: bytes) -> Value:
    return b.constant(np.frombuffer(text, np.uint8))


def scalar_bytes(b: OpBuilder, x: Value, name: str) -> Value:
    """The bytes of one string, and no others."""
    require_rank(0, **{name: x})
    if x.constant is not None:
        return literal_bytes(b, x.constant.item())
    return b.routine(strings.copy_texts, *parts(b, x))[1]


def integer(b: OpBuilder, x: Size) -> Value:
    return b.const(x, dtypes.INT64)


def new_strings(b: OpBuilder, routine: Routine, shape: Sequence[Size], *operands: Value) -> Value:
    """From a routine whose outputs are spans and bytes."""
    return strings.packed(b, *b.routine(routine, *operands, shapes=[shape, None]))


def pieces_of(b: OpBuilder, x: Value, spans: Value) -> Value:
    """Strings that point into the bytes of `x`, and keep most of them."""
    whole = strings.unpacked(b, x)
    return strings.packed(b, spans, whole.data, is_compact=whole.is_compact)


def add_row(indices: Vector[int], longest: Vector[int], row: int, count: int) -> None:
    """For routines: a row of a sparse matrix, with its values at the left."""
    longest[0] = max(longest[0], count)
    for column in range(count):
        indices.append(row)
        indices.append(column)


def check_splits(splits: Span[int], count: int) -> None:
    """For routines: they must cut `count` values into rows."""
    if len(splits) == 0 or splits[0] != 0:
        raise InvalidArgumentError("row splits must start with 0")
    for i in range(1, len(splits)):
        if splits[i] < splits[i - 1]:
            raise InvalidArgumentError("row splits must not decrease")
    if splits[len(splits) - 1] != count:
        raise InvalidArgumentError(f"row splits end at {splits[len(splits) - 1]}, not at {count}")


def is_space(byte: int) -> bool:
    """For routines, as is the next."""
    return byte == 32 or 9 <= byte <= 13


def stripped(text: Span[uint8]) -> tuple[int, int]:
    """Where it starts and ends, without the space around it."""
    start, end = 0, len(text)
    while start < end and is_space(text[start]):
        start += 1
    while start < end and is_space(text[end - 1]):
        end -= 1
    return start, end


def count_up_to(ordered: Span[int], limit: int) -> int:
    """For routines: a binary search."""
    low, high = 0, len(ordered)
    while low < high:
        middle = low + high >> 1
        low, high = (middle + 1, high) if ordered[middle] <= limit else (low, middle)
    return low
