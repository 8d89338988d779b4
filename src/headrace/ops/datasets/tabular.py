"""Datasets of the rows of CSV files and of SQLite's queries."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array, DType
from headrace.errors import FailedPreconditionError, InvalidArgumentError
from headrace.formats.filesystem.snapshot import Readable
from headrace.formats.filesystem.streams import read_blocks, require_inflatable
from headrace.ir.routine import Span, Vector, routine, uint8
from headrace.ops.builder import OpBuilder
from headrace.ops.context import Context
from headrace.ops.datasets import chunks
from headrace.ops.datasets.chunks import Chunk
from headrace.ops.datasets.files import Items, compression_of, of_files
from headrace.ops.datasets.reader import MANY, Dataset
from headrace.ops.host_arrays import elements, scalar, vector
from headrace.ops.parsing.csv import check_dialect, decode_csv
from headrace.ops.registry import host_kernel

_QUOTE, _RETURN, _NEWLINE = b'"\r\n'


@routine
def _find_records(
    data: Span[uint8], delimiter: int, has_quotes: bool, ends: Vector[int], starts: Vector[int]
) -> None:
    """Where each whole record ends, and the next starts. A quote opens only a field."""
    is_quoted, may_open, at = False, True, 0
    while at < len(data):
        byte = data[at]
        at += 1
        if is_quoted:
            is_quoted = byte != _QUOTE  # a doubled one opens it again
        elif byte == _NEWLINE or (byte == _RETURN and at < len(data)):
            ends.append(at - 1)
            at += int(byte == _RETURN and data[at] == _NEWLINE)
            starts.append(at)
            may_open = True
        else:
            is_quoted = may_open and has_quotes and byte == _QUOTE
            may_open = is_quoted or byte == delimiter


def _records(
    context: Context, path: Readable, compression: str, delimiter: int, has_quotes: bool
) -> Iterator[list[bytes]]:
    held, wanted = bytearray(), 0

    def whole_records() -> list[bytes]:
        data = bytes(held)
        operands = np.frombuffer(data, np.uint8), np.array(delimiter), np.array(has_quotes)
        ends, starts = (x.tolist() for x in context.host.run_routine(_find_records, operands))
        del held[: starts[-1] if starts else 0]
        return [data[start:end] for start, end in zip([0, *starts], ends)]

    for block in read_blocks(path, compression):
        held += block
        if len(held) > wanted:
            yield whole_records()
            wanted = 2 * len(held)  # so that a long record is not searched again and again
            require_inflatable(len(held), f"{path}: a record")
    yield whole_records()
    if held:
        yield [bytes(held.removesuffix(b"\r"))]


def _parsed(parse: Callable[[list[bytes]], Chunk], records: list[bytes], first: int) -> Items:
    """Halves them until each one that fails is alone."""
    try:
        chunk = parse(records)
    except InvalidArgumentError as error:
        if len(records) == 1:
            yield InvalidArgumentError(str(error).replace("record 0", f"record {first}"))
            return
        middle = len(records) // 2
        yield from _parsed(parse, records[:middle], first)
        yield from _parsed(parse, records[middle:], first + middle)
    else:
        yield chunk


@host_kernel("CSVDataset", "CSVDatasetV2", harmless=True)
def csv(
    context: Context,
    filenames: Array,
    compression: Array,
    _: Array,
    header: Array,
    delimiter: Array,
    use_quotes: Array,
    na_value: Array,
    selected: Array,
    defaults: list[Array],
    excluded: Array | None = None,
) -> Dataset:
    kind, has_header = compression_of(compression), scalar(header, "header")
    separator, has_quotes = scalar(delimiter, "field_delim"), scalar(use_quotes, "use_quote_delim")
    check_dialect(field_delim=separator, select_cols=elements(selected), OUT_TYPE=defaults)
    left_out = set() if excluded is None else set(elements(excluded))
    if left_out and (selected.size or min(left_out) < 0):
        raise InvalidArgumentError("exclude_cols must not be negative, or go with select_cols")
    # Columns that are left out are read as text. So is an extra one after a single column, since
    # an empty record is then one empty field, and not none.
    count, ending = len(defaults) + len(left_out), b""
    if count == 1 and elements(selected) in ([], [0]):
        count, ending = 1 + (not selected.size), separator
    places = [i for i in range(count) if i not in left_out][: len(defaults)]
    given = dict(zip(places, chunks.kept(defaults)))
    dialect = {"field_delim": separator, "na_value": scalar(na_value, "na_value")}

    def parse(records: list[bytes]) -> Chunk:
        b = OpBuilder(context)
        columns = decode_csv(
            b,
            b.wrap(vector([x + ending for x in records] if ending else records)),
            [b.wrap(given.get(i, vector([b""]))) for i in range(count)],
            use_quote_delim=has_quotes,
            select_cols=elements(selected),
            **dialect,
        )
        return [b.unwrap(columns[i]) for i in places]

    def read(_: int, path: Readable) -> Items:
        done = 0
        for records in _records(context, path, kind, ord(separator), has_quotes):
            skipped = int(has_header and not done)
            for item in (
                _parsed(parse, records[skipped:], done + skipped + 1) if records[skipped:] else ()
            ):
                yield item if isinstance(item, list) else InvalidArgumentError(f"{path}: {item}")
            done += len(records)
        if has_header and not done:
            raise InvalidArgumentError(f"{path} is empty, so it has no header")

    return of_files(context, filenames, read)


@host_kernel("SqlDataset", harmless=True)
def sql(
    context: Context, driver: Array, database: Array, query: Array, *, output_types: list[DType]
) -> Dataset:
    if scalar(driver, "driver_name") != b"sqlite":
        raise InvalidArgumentError("the only driver is 'sqlite'")
    text = scalar(query, "query").decode(errors="replace")
    return of_files(context, database, lambda _, path: _rows(context, path, text, output_types))


def _rows(context: Context, path: Readable, query: str, types: list[DType]) -> Items:
    import sqlite3

    def only_reading(action: int, *_: Any) -> int:
        """So that a query reaches no other file."""
        reads = sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION
        is_allowed = action in (*reads, sqlite3.SQLITE_RECURSIVE)
        return sqlite3.SQLITE_OK if is_allowed else sqlite3.SQLITE_DENY

    # SQLite converts each value, as it does for TensorFlow.
    kinds = ["BLOB" if x.hasobject else "REAL" if x.kind == "f" else "INTEGER" for x in types]
    names = ", ".join(f"c{i}" for i in range(len(types)))
    casts = ", ".join(f"CAST(IFNULL(c{i}, '') AS {kind})" for i, kind in enumerate(kinds))
    typed = (
        f"WITH headrace({names}) AS ({query.strip().rstrip(';')}\n) SELECT {casts} FROM headrace"
    )
    address = f"{path.as_uri()}?mode=ro" if isinstance(path, Path) else "file::memory:"
    try:
        with contextlib.closing(
            sqlite3.connect(address, uri=True, check_same_thread=False)
        ) as link:
            if not isinstance(path, Path):
                link.deserialize(path.content())
            link.set_authorizer(only_reading)
            link.set_progress_handler(context.host.check_deadline, 100_000)
            cursor = link.execute(typed)
            while rows := cursor.fetchmany(MANY):
                yield [*map(_column, zip(*rows), types)]
    except sqlite3.Error as problem:
        context.host.check_deadline()
        is_users_fault = "values for" in str(problem)
        error = InvalidArgumentError if is_users_fault else FailedPreconditionError
        raise error(f"{path}: the query fails: {problem}") from None


def _column(values: tuple[Any, ...], dtype: DType) -> Array:
    return vector(values) if dtype == dtypes.STRING else np.array(values).astype(dtype)
