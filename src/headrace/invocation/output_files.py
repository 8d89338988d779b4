"""Writes a call's outputs to a file."""

from __future__ import annotations

import json
import os
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array
from headrace.errors import InvalidArgumentError, NotFoundError, PermissionDeniedError
from headrace.invocation import json_tensors

SAVED_FORMS = (".npz", ".json")


def leaves(values: Mapping[str, Any]) -> Iterator[tuple[str, Array]]:
    """Each array, with the parts of a sparse or ragged one as `name/part`."""
    for name, value in values.items():
        if isinstance(value, tuple):
            labels = getattr(value, "_fields", range(len(value)))
            yield from leaves({f"{name}/{label}": part for label, part in zip(labels, value)})
        else:
            yield name, value


def save(outputs: Mapping[str, Any], file: BinaryIO, suffix: str) -> None:
    if suffix.lower() == ".json":
        encoded = {name: json_tensors.encode(value) for name, value in outputs.items()}
        file.write(json.dumps(encoded).encode() + b"\n")
        return
    # np.savez takes names as keywords, so it cannot write one called "file".
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in leaves(outputs):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, storable(name, array), allow_pickle=False)


def storable(name: str, array: Array) -> Array:
    if array.dtype == dtypes.STRING:
        if any(item.endswith(b"\0") for item in array.flat):
            problem = "has a string that ends in a zero byte, which .npz would drop"
            raise InvalidArgumentError(f"output {name!r} {problem}; save it as .json")
        return array.astype(bytes)
    # NumPy's format knows neither bfloat16 nor the marks on quantised types.
    return array.astype(np.float32) if array.dtype.kind == "V" else array.view(array.dtype.str)


def check_destination(path: Path) -> None:
    folder = path.resolve().parent
    if not folder.is_dir():
        raise NotFoundError(f"cannot write {path}: its folder does not exist")
    if not os.access(folder, os.W_OK):
        raise PermissionDeniedError(f"cannot write {path}: its folder is read-only")
    if path.exists() and not path.is_file():
        raise InvalidArgumentError(f"cannot write {path}: it is not a regular file")
