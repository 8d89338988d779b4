"""Writes answers to one file as they come."""

from __future__ import annotations

import json
import tempfile
import zipfile
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, BinaryIO

import numpy as np

from headrace.batch.job import Answer
from headrace.dtypes import Array
from headrace.errors import InvalidArgumentError
from headrace.formats.filesystem.drafts import replacing
from headrace.invocation import json_tensors, output_files

FORMS = (".jsonl", ".npz")


def write(answers: Iterable[Answer], path: Path) -> None:
    """`path` changes only once all are there."""
    with replacing(path) as file:
        if path.suffix.lower() == ".npz":
            _write_arrays(answers, file, path.resolve().parent)
        else:
            file.writelines(map(_lines, answers))


def _lines(answer: Answer) -> bytes:
    columns = {key: _json_rows(x) for key, x in answer.outputs.items()}
    rows = (dict(zip(columns, row)) for row in zip(*columns.values()))
    return "".join(f"{json.dumps(row)}\n" for row in rows).encode()


def _json_rows(array: Array) -> Any:
    encoded = json_tensors.encode(array)
    if isinstance(encoded, dict):  # complex
        return [dict(zip(encoded, parts)) for parts in zip(*encoded.values())]
    return encoded


def _write_arrays(answers: Iterable[Answer], file: BinaryIO, folder: Path) -> None:
    with ExitStack() as stack:
        spools: dict[str, _Spool] = {}
        for answer in answers:
            for key, array in answer.outputs.items():
                if key not in spools:
                    # Beside the output, because the usual temporary folder may be in memory.
                    spools[key] = _Spool(stack.enter_context(tempfile.TemporaryFile(dir=folder)))
                try:
                    spools[key].append(key, output_files.storable(key, array))
                except InvalidArgumentError as error:
                    place = answer.file.place(answer.numbers[0], answer.numbers[-1])
                    advice = str(error).partition(";")[0] + "; write .jsonl instead"
                    raise InvalidArgumentError(f"{place}: {advice}") from None
        with zipfile.ZipFile(file, "w") as archive:
            for key, spool in spools.items():
                with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                    spool.copy_to(member)


class _Spool:
    """One output on disk, until the end tells its length and the width of its strings."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._pieces, self._count = file, 0, 0
        self._row: tuple[int, ...] = ()
        self._dtype = np.dtype(bool)

    def append(self, key: str, rows: Array) -> None:
        if not self._pieces:
            self._row, self._dtype = rows.shape[1:], rows.dtype
        if rows.shape[1:] != self._row:
            shapes = f"{list(rows.shape[1:])} here, but {list(self._row)} before"
            raise InvalidArgumentError(f"a row of output {key!r} has shape {shapes}")
        self._dtype = np.result_type(self._dtype, rows.dtype)
        self._pieces, self._count = self._pieces + 1, self._count + len(rows)
        np.save(self._file, rows, allow_pickle=False)

    def copy_to(self, member: IO[bytes]) -> None:
        shape = self._count, *self._row
        header = {"descr": self._dtype.str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(member, header)
        self._file.seek(0)
        for _ in range(self._pieces):
            member.write(np.load(self._file).astype(self._dtype).tobytes())
