"""Finds a CSV file's header, and reads the cells below it as bytes."""

from __future__ import annotations

import contextlib
import csv
import functools
import io
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from headrace.batch.columns import Columns, Layout, has, listed
from headrace.batch.files import InputFile
from headrace.dtypes import Array
from headrace.errors import InvalidArgumentError
from headrace.formats.filesystem.streams import read_blocks

MAX_HEADER_ROW = 200
MAX_ROW_BYTES = 1 << 21

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # for a file of one column, in which any of those is text


class _Header(NamedTuple):
    number: int
    end: int
    """In bytes."""
    delimiter: str
    names: list[str]


class CsvFile:
    """Rows are counted as a spreadsheet shows them, with titles, header and empty ones."""

    def __init__(self, file: InputFile, columns: Columns) -> None:
        self._file, head = file, b""
        for block in read_blocks(file.path, file.compression):
            if len(head := head + block) >= MAX_ROW_BYTES:
                break
        self._header, self.layout = self._find_header(head, columns)
        with self._at(self._header.number):
            self.kept = columns.kept_among(self._header.names)
        self.row_bytes = self.stored_row_bytes = len(head) / max(head.count(b"\n"), 1)
        self._bad_rows: list[Any] = []

    @contextlib.contextmanager
    def _at(self, number: int) -> Iterator[None]:
        try:
            yield
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{self._file.place(number)}: {error}") from None

    def _find_header(self, head: bytes, columns: Columns) -> tuple[_Header, Layout]:
        text = head.decode(errors="surrogateescape")
        lines = list(itertools.islice(io.StringIO(text, newline=""), 10 * MAX_HEADER_ROW))
        candidates = (x for delimiter in _DELIMITERS for x in _candidates(lines, delimiter))
        closest: tuple[_Header, Layout] | None = None
        for header in sorted(candidates, key=lambda x: (x.end, -len(x.names))):
            with self._at(header.number):
                layout = columns.layout(header.names)
            if not layout.missing:
                is_single = len(header.names) == 1
                return header._replace(delimiter=_NO_DELIMITER) if is_single else header, layout
            if closest is None or _closeness(header, layout) > _closeness(*closest):
                closest = header, layout
        if closest is None:
            raise InvalidArgumentError(f"{self._file.name} cannot be read as CSV: it has no header")
        header, layout = closest
        lacks = f"this one has no column for {listed(layout.missing)}{has(header.names)}"
        problem = f"no row of the CSV file names the model's inputs, and {lacks}"
        raise InvalidArgumentError(f"{self._file.place(header.number)}: {problem}")

    def blocks(self, length: int) -> Iterator[tuple[Array, Mapping[int, Any]]]:
        header, last = self._header, 0
        wanted = {*self.layout.read.values(), *self.kept.values()}
        try:
            for batch in self._batches():
                # Rows with the wrong number of cells are not in the batch, but they count.
                blank = [row.number for row in self._bad_rows]
                numbers = np.arange(last + 1, last + 1 + len(batch) + len(blank))
                numbers = numbers[~np.isin(numbers, blank)][: len(batch)]
                last = int(numbers[-1]) if len(batch) else last
                self._bad_rows[:] = [row for row in self._bad_rows if row.number > last]
                sizes = (pc.fill_null(pc.binary_length(x), 0).to_numpy() for x in batch.columns)
                if not (is_filled := functools.reduce(np.add, sizes) > 0).all():
                    numbers, batch = numbers[is_filled], batch.filter(is_filled)
                yield numbers + header.number, {i: batch.column(i) for i in wanted}
        except pa.ArrowInvalid as problem:
            raise self._refusal(str(problem), last) from None

    def _batches(self) -> Iterator[Any]:
        header, file = self._header, self._file
        names = [str(i) for i in range(len(header.names))]
        with io.BufferedReader(_Stream(read_blocks(file.path, file.compression))) as stream:
            stream.read(header.end)
            if not stream.peek(1):
                return
            yield from pyarrow.csv.open_csv(
                stream,
                pyarrow.csv.ReadOptions(
                    column_names=names, use_threads=False, block_size=MAX_ROW_BYTES
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=header.delimiter,
                    newlines_in_values=True,
                    ignore_empty_lines=False,
                    invalid_row_handler=self._on_bad_row,
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(names, pa.binary()),
                    null_values=[""],
                    strings_can_be_null=True,
                    quoted_strings_can_be_null=False,
                ),
            )

    def _on_bad_row(self, row: Any) -> str:
        self._bad_rows.append(row)
        return "error" if row.text.strip(f' \t"{self._header.delimiter}') else "skip"

    def _refusal(self, problem: str, last: int) -> InvalidArgumentError:
        header = self._header
        if self._bad_rows and "columns, got" in problem:
            row = self._bad_rows[-1]
            found = f"it has {row.actual_columns} cells, but the header has {row.expected_columns}"
            is_split = header.delimiter == "," and row.actual_columns > row.expected_columns
            cause = ". A decimal comma, or a comma in text without quotes, would do that" * is_split
            place = self._file.place(header.number + row.number)
            return InvalidArgumentError(f"{place}: {found}: {row.text[:60]!r}{cause}")
        if "straddl" in problem:
            problem = f"a row is over {MAX_ROW_BYTES:,} bytes long, or a quote is not closed"
        place = self._file.place(header.number + last + 1)
        return InvalidArgumentError(f"{place} or later: {problem}")


def _closeness(header: _Header, layout: Layout) -> tuple[int, int]:
    return len(layout.read), len(header.names)


def _candidates(lines: list[str], delimiter: str) -> Iterator[_Header]:
    ends = list(itertools.accumulate(len(x.encode(errors="surrogateescape")) for x in lines))
    unmarked = [lines[0].removeprefix("\ufeff"), *lines[1:]]
    reader = csv.reader(unmarked, delimiter=delimiter, skipinitialspace=True)
    with contextlib.suppress(csv.Error):  # a cell that is too long to be a name
        for number, names in enumerate(itertools.islice(reader, MAX_HEADER_ROW), 1):
            yield _Header(number, ends[reader.line_num - 1], delimiter, names)


class _Stream(io.RawIOBase):
    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._rest = blocks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._blocks, b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count
