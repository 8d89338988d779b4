"""Vocabulary files: an entry on each line."""

from __future__ import annotations

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array, DType
from headrace.errors import InvalidArgumentError, OutOfRangeError
from headrace.ops.context import Context
from headrace.ops.host_arrays import vector
from headrace.ops.parsing.files import read_file
from headrace.ops.registry import host_kernel
from headrace.ops.strings.numbers import parse_numbers
from headrace.ops.tables.lookup import static_table
from headrace.ops.tables.storage import StaticTable, Table

_WHOLE_LINE, _LINE_NUMBER = -2, -1


def _read_lines(context: Context, filename: Array, count: int) -> list[bytes]:
    """The first `count` lines, or all for -1. Only a carriage return that ends one is dropped."""
    lines = read_file(context, filename).replace(b"\r\n", b"\n").split(b"\n")
    lines[-1] = lines[-1].removesuffix(b"\r")
    if not lines[-1]:
        lines.pop()
    if count > len(lines):
        problem = f"has {len(lines)} lines, but the vocabulary's size is {count}"
        raise InvalidArgumentError(f"{filename.item()!r} {problem}")
    lines = lines if count < 0 else lines[:count]
    if not lines:
        raise OutOfRangeError(f"{filename.item()!r} gives no entries")
    if not all(lines):
        raise InvalidArgumentError(f"line {lines.index(b'') + 1} of {filename.item()!r} is empty")
    return lines


def _column(lines: list[bytes], index: int, delimiter: bytes, offset: int, dtype: DType) -> Array:
    if index == _LINE_NUMBER:
        if dtype != dtypes.INT64:
            raise InvalidArgumentError(f"line numbers are int64, not {dtypes.name(dtype)}")
        return np.arange(offset, offset + len(lines), dtype=dtype)
    if index != _WHOLE_LINE:
        try:
            lines = [line.split(delimiter)[index] for line in lines]
        except IndexError:
            raise InvalidArgumentError(f"a line has fewer than {index + 1} columns") from None
    elif dtype != dtypes.STRING and not dtypes.is_integer(dtype):
        raise InvalidArgumentError(f"whole lines cannot be read as {dtypes.name(dtype)}")
    if dtype == dtypes.STRING:
        return vector(lines)
    if dtype == dtypes.BOOL:
        raise InvalidArgumentError("a column cannot be read as bool")
    numbers = parse_numbers(lines, dtype)
    return numbers + offset if dtype == dtypes.INT32 else numbers


def _check_delimiter(*, delimiter: bytes) -> None:
    if len(delimiter) != 1:
        raise InvalidArgumentError(f"the delimiter must be one byte, not {delimiter!r}")


@host_kernel(
    "InitializeTableFromTextFile", "InitializeTableFromTextFileV2", validate=_check_delimiter
)
def initialize_from_file(
    context: Context,
    handle: Table,
    filename: Array,
    *,
    key_index: int,
    value_index: int,
    vocab_size: int,
    delimiter: bytes,
    offset: int,
) -> None:
    table = static_table(handle)
    lines = _read_lines(context, filename, vocab_size)
    keys = _column(lines, key_index, delimiter, offset, table.key_dtype)
    values = _column(lines, value_index, delimiter, offset, table.value_dtype)
    if not table.is_initialized:  # of several nodes that fill one shared table, the first wins
        table.load(keys, values)


@host_kernel("GenerateVocabRemapping", harmless=True)
def vocabulary_remapping(
    context: Context,
    new_file: Array,
    old_file: Array,
    *,
    new_vocab_offset: int,
    num_new_vocab: int,
    old_vocab_size: int,
) -> tuple[Array, np.int32]:
    new = _read_lines(context, new_file, new_vocab_offset + num_new_vocab)[new_vocab_offset:]
    old = _read_lines(context, old_file, old_vocab_size)
    table = StaticTable(dtypes.STRING, dtypes.INT64)
    table.load(vector(old), np.arange(len(old), dtype=dtypes.INT64))
    remapping = table.find(vector(new), np.array(-1, dtypes.INT64))
    return remapping, np.int32(np.count_nonzero(remapping >= 0))
