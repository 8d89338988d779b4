"""The input files of a batch run, and the pieces that they are read in."""

from __future__ import annotations

import glob
import importlib.util
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from headrace.errors import InvalidArgumentError, NotFoundError, UnimplementedError
from headrace.formats.encoding import masked_crc
from headrace.formats.filesystem.streams import read_blocks
from headrace.invocation import json_tensors

JSON_LINES, RECORDS, ARRAYS, CSV, PARQUET = "JSON Lines", "TFRecord", "NumPy", "CSV", "Parquet"

_NPY, _ZIP, _GZIP = b"\x93NUMPY", (b"PK\x03\x04", b"PK\x05\x06"), b"\x1f\x8b"
_ZLIB = (b"x\x01", b"x^", b"x\x9c", b"x\xda")
_UNREADABLE = {
    rb"\xff\xfe\0\0|\0\0\xfe\xff": "UTF-32 text. Save it as UTF-8",
    rb"\xff\xfe|\xfe\xff|\0?([\t-~]\0){3}": "UTF-16 text. Save it as UTF-8",
    rb"(?s)PK\x03\x04.{26}(\[Content_Types]|_rels/|docProps/|xl/|mimetype)|\xd0\xcf\x11\xe0": (
        "a workbook or a document. Save its table as CSV"
    ),
    rb"ARROW1": "an Arrow (Feather) file. Write it as Parquet",
    rb"BZh[1-9]1AY|\xfd7zXZ\0|\x28\xb5\x2f\xfd": "compressed, but not with gzip. Unpack it first",
}


@dataclass(frozen=True)
class InputFile:
    name: str
    """As the user wrote it."""
    path: Path
    size: int
    form: str
    compression: str = ""

    def place(self, first: int, last: int | None = None) -> str:
        noun = {JSON_LINES: "line", RECORDS: "record"}.get(self.form, "row")
        where = f"{noun} {first}" if last in (None, first) else f"{noun}s {first} to {last}"
        return f"{self.name}, {where}"


@dataclass(frozen=True)
class Chunk:
    """Rows that follow each other in a file, enough for several calls."""

    file: InputFile
    numbers: Sequence[int]
    """Where each row is in the file, counting from 1."""
    rows: list[bytes] | Mapping[str, Any]
    """Lines or records, or else a column for each input: an array of NumPy or Arrow, or a list."""
    size: int
    """How many bytes of the file they were."""
    kept: Mapping[str, Any] = field(default_factory=dict)
    """Where there are columns, those to copy to the output."""
    has_features: bool = False
    """The columns are the features of tf.Examples."""

    @property
    def place(self) -> str:
        return self.file.place(self.numbers[0], self.numbers[-1])

    def parts(self, length: int) -> Iterator[Chunk]:
        for start in range(0, len(self.numbers), length):
            cut = slice(start, start + length)
            rows, numbers = self.rows, self.numbers[cut]
            yield replace(
                self,
                numbers=numbers,
                rows=rows[cut] if isinstance(rows, list) else {k: x[cut] for k, x in rows.items()},
                size=self.size * len(numbers) // len(self.numbers),
                kept={name: column[cut] for name, column in self.kept.items()},
            )


def require_pyarrow(what: str) -> None:
    if not importlib.util.find_spec("pyarrow"):
        raise UnimplementedError(f"{what} needs pyarrow: pip install 'headrace[tables]'")


def find_files(patterns: Sequence[str]) -> list[InputFile]:
    """A pattern that the shell left alone is expanded here, in the order of the names."""
    names: list[str] = []
    for pattern in patterns:
        found = [pattern] if Path(pattern).exists() else sorted(glob.glob(pattern))  # noqa: PTH207
        if not found:
            raise NotFoundError(f"the file {pattern} does not exist")
        names += found
    return list(map(_identified, names))


def _identified(name: str) -> InputFile:
    path = Path(name).absolute()
    if path.is_dir():
        raise InvalidArgumentError(f'{name} is a folder. Name its files, as in "{name}/*.parquet"')
    if not path.is_file():  # it is read more than once, and perhaps on another machine
        raise InvalidArgumentError(f"{name} is not a regular file")
    head, compression = next(read_blocks(path), b""), ""
    if not _is_record(head) and head.startswith((_GZIP, *_ZLIB)):
        compression = "GZIP" if head.startswith(_GZIP) else "ZLIB"
        head = next(read_blocks(path, compression), b"")
    form = _form_of(head, name)
    if compression and form in (ARRAYS, PARQUET):
        raise InvalidArgumentError(f"{name} is a compressed {form} file. Unpack it first")
    if form in (CSV, PARQUET):
        require_pyarrow(f"{name} is {form}, which")
    return InputFile(name, path, path.stat().st_size, form, compression)


def _form_of(head: bytes, name: str) -> str:
    if _is_record(head):
        return RECORDS
    for start, what in _UNREADABLE.items():
        if re.match(start, head):
            raise InvalidArgumentError(f"{name}, from row 1 on, is {what}")
    if head.startswith((_NPY, *_ZIP)):
        return ARRAYS
    if re.match(rb"PAR1[\x15\x19]", head):  # then comes Thrift, and no more of a column's name
        return PARQUET
    if b"\0" in head[:8]:  # a length, even if its checksum is damaged
        return RECORDS
    return JSON_LINES if _is_json(head, {x.lower() for x in Path(name).suffixes}) else CSV


def _is_json(head: bytes, suffixes: set[str]) -> bool:
    """A quoted header or a year for a title is JSON too, so there the name decides."""
    line = head.removeprefix(b"\xef\xbb\xbf").lstrip().partition(b"\n")[0]
    if not line or suffixes & {".jsonl", ".ndjson", ".json"}:
        return True
    is_named_csv = bool(suffixes & {".csv", ".tsv"})
    try:
        return isinstance(json_tensors.parse(line), dict | list) or not is_named_csv
    except ValueError:  # it may be damaged, or longer than the head
        return not is_named_csv and bool(re.match(rb'[{[]|"(?:[^"\\]|\\.?)*+$', line))


def _is_record(head: bytes) -> bool:
    return len(head) >= 12 and masked_crc(head[:8]) == int.from_bytes(head[8:12], "little")
