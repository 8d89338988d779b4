"""Vocabulary files: an entry on each line."""

from __future__ import annotations

import numpy as np

from headrace import dtypes
from headrace.dtypes import INT64, STRING, Array, DType
from headrace.errors import InvalidArgumentError, OutOfRangeError, ResourceExhaustedError
from headrace.formats.filesystem.snapshot import digest_of_content
from headrace.ir.core import Value
from headrace.ir.strings import Strings
from headrace.ops.builder import OpBuilder
from headrace.ops.context import Context
from headrace.ops.parsing.files import content_of
from headrace.ops.registry import host_kernel
from headrace.ops.tables.building import Entries, Words
from headrace.ops.tables.lookup import static_table
from headrace.ops.tables.storage import StaticTable, Table

_WHOLE_LINE, _LINE_NUMBER = -2, -1
_MAX_BYTES = 1 << 32  # what a span can point into


class _Lines:
    """The first `count`, or all for -1. Only a carriage return that ends one is dropped."""

    def __init__(self, content: memoryview, filename: Array, count: int) -> None:
        name, data = repr(filename.item()), np.frombuffer(content, np.uint8)
        if len(data) >= _MAX_BYTES:
            raise ResourceExhaustedError(f"{name} is over the limit of {_MAX_BYTES} bytes")
        ends = np.append(np.flatnonzero(data == ord("\n")), len(data))
        starts = np.zeros_like(ends)
        np.add(ends[:-1], 1, out=starts[1:])
        if ord("\r") in data:
            ends -= (ends > starts) & (data[ends - 1] == ord("\r"))
        total = len(ends) - int(starts[-1] == ends[-1])
        if count > total:
            problem = f"has {total} lines, but the vocabulary's size is {count}"
            raise InvalidArgumentError(f"{name} {problem}")
        count = total if count < 0 else count
        self._data, self._starts, self._ends = data, starts[:count], ends[:count]
        if not count:
            raise OutOfRangeError(f"{name} gives no entries")
        if (are_empty := self._starts == self._ends).any():
            raise InvalidArgumentError(f"line {are_empty.argmax() + 1} of {name} is empty")

    def texts(self, index: int = _WHOLE_LINE, delimiter: bytes = b"\t") -> Words:
        starts, ends = self._starts, self._ends
        if index != _WHOLE_LINE:
            marks = np.append(np.flatnonzero(self._data == ord(delimiter)), len(self._data))
            first = marks.searchsorted(starts)
            if index > (marks.searchsorted(ends) - first).min():
                raise InvalidArgumentError(f"a line has fewer than {index + 1} columns")
            starts = marks[first + index - 1] + 1 if index else starts
            ends = np.minimum(marks[first + index], ends)
        found = ends - starts  # in place from here: fresh memory costs more than the arithmetic
        found <<= 32
        found += starts
        return Words(found, self._data)

    def column(
        self, b: OpBuilder, index: int, delimiter: bytes, offset: int, dtype: DType
    ) -> Words:
        if index == _LINE_NUMBER:
            if dtype != INT64:
                raise InvalidArgumentError(f"line numbers are int64, not {dtypes.name(dtype)}")
            return Words(np.arange(len(self._ends), dtype=INT64) + offset)
        if dtype == STRING:
            return self.texts(index, delimiter)
        if dtype == dtypes.BOOL or (index == _WHOLE_LINE and not dtypes.is_integer(dtype)):
            what = "whole lines" if index == _WHOLE_LINE else "a column"
            raise InvalidArgumentError(f"{what} cannot be read as {dtypes.name(dtype)}")
        from headrace.ops.strings.numbers import string_to_number

        texts = Strings(*map(b.constant, self.texts(index, delimiter)))
        numbers = b.unwrap(string_to_number(b, texts, out_type=dtype))
        return Words.of(b, numbers + np.int64(offset) if dtype == dtypes.INT32 else numbers)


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
    table, content, b = static_table(handle), content_of(context, filename), OpBuilder(context)

    def build() -> Array:
        lines = _Lines(content, filename, vocab_size)
        keys = lines.column(b, key_index, delimiter, offset, table.key_dtype)
        values = lines.column(b, value_index, delimiter, offset, table.value_dtype)
        return table.built(b, Entries(keys, values))

    if table.words.content is None:  # of several nodes that fill one shared table, the first wins
        types = dtypes.name(table.key_dtype), dtypes.name(table.value_dtype)
        options = key_index, value_index, vocab_size, delimiter, offset
        table.fill(context.host.cached((digest_of_content(content), types, options), build))


def _remapping_shapes(b: OpBuilder, *files: Value) -> tuple[tuple[None], tuple[()]]:
    return (None,), ()


@host_kernel("GenerateVocabRemapping", harmless=True, shapes=_remapping_shapes)
def vocabulary_remapping(
    context: Context,
    new_file: Array,
    old_file: Array,
    *,
    new_vocab_offset: int,
    num_new_vocab: int,
    old_vocab_size: int,
) -> tuple[Array, np.int32]:
    b, count = OpBuilder(context), new_vocab_offset + num_new_vocab
    new = _Lines(content_of(context, new_file), new_file, count).texts().to_array(b, STRING)
    old = _Lines(content_of(context, old_file), old_file, old_vocab_size).texts()
    table = StaticTable(context.host.variable(None, "", INT64), STRING, (), INT64, ())
    table.fill(table.built(b, Entries(old, Words(np.arange(len(old.words), dtype=INT64)))))
    remapping = b.unwrap(table.find(b, b.wrap(new[new_vocab_offset:]), b.const(-1, INT64)))
    return remapping, np.int32(np.count_nonzero(remapping >= 0))
