"""Reads a command's inputs from files."""

from __future__ import annotations

import io
import itertools
import json
import os
import sys
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array
from headrace.errors import InvalidArgumentError
from headrace.formats.filesystem.files import translate_os_errors
from headrace.formats.saved_model.header import TensorInfo
from headrace.graph.model import Port
from headrace.invocation import json_tensors
from headrace.invocation.json_tensors import UNNAMED
from headrace.runtime.feeds import Feed, describe
from headrace.signature import RaggedArray, SparseArray

_NUMPY_MAGIC = (b"\x93NUMPY", b"PK\x03\x04", b"PK\x05\x06")


@dataclass(frozen=True)
class Document:
    """What one `--input` holds."""

    origin: str
    name: str | None
    content: Any
    is_json: bool

    @property
    def signature(self) -> str | None:
        is_request = self.is_json and self.name is None and isinstance(self.content, dict)
        name = self.content.get("signature_name") if is_request else None
        return None if name is None else str(name)

    def named(self, inputs: Mapping[str, TensorInfo], *, is_loose: bool = False) -> dict[str, Any]:
        if self.name is not None:
            is_archive = not self.is_json and isinstance(self.content, dict)
            if is_archive and len(self.content) == 1:
                return {self.name: next(iter(self.content.values()))}
            return {self.name: self.content}
        if self.is_json:
            values = json_tensors.by_name(self.content, inputs, is_loose=is_loose)
        else:
            values = nested(self.content, inputs)
        if UNNAMED not in values or UNNAMED in inputs:
            return values
        if len(inputs) != 1:
            how = f"say which of {list(inputs)} it is for, as in --input NAME={self.origin}"
            raise InvalidArgumentError(f"{self.origin} holds one unnamed value; {how}")
        return {next(iter(inputs)): values.pop(UNNAMED), **values}


def _name_and_origin(argument: str) -> tuple[str | None, str]:
    name, equals, origin = argument.partition("=")
    if not equals or os.path.exists(argument):  # noqa: PTH110 - false for a name that is too long
        return None, argument
    return name, origin


def file_of(argument: str) -> Path | int:
    """The file that an `--input` reads, or the descriptor of standard input."""
    _, origin = _name_and_origin(argument)
    return 0 if origin == "-" else Path(origin).expanduser()


def read(argument: str) -> Document:
    name, origin = _name_and_origin(argument)
    path = Path(origin).expanduser()
    with translate_os_errors(path):
        data = sys.stdin.buffer.read() if origin == "-" else path.read_bytes()
    if not data.strip():
        raise InvalidArgumentError(f"{origin} is empty")
    is_json = not data.startswith(_NUMPY_MAGIC)
    try:
        content = json_tensors.parse(data) if is_json else _parse_numpy(data)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as problem:
        what = "is no .npy or .npz file, and not valid JSON" if is_json else "cannot be read"
        if "allow_pickle" in str(problem):
            problem = ValueError("it holds pickled objects. Save strings as dtype 'S' or 'U'")
        raise InvalidArgumentError(f"{origin} {what}: {problem}") from None
    return Document(origin, name, content, is_json)


def _parse_numpy(data: bytes) -> Array | dict[str, Array]:
    stored = np.load(io.BytesIO(data), allow_pickle=False)
    if isinstance(stored, np.ndarray):
        return stored
    arrays = dict(stored)
    if odd := [name for name, array in arrays.items() if not isinstance(array, np.ndarray)]:
        raise ValueError(f"its member {odd[0]!r} is no array")
    return arrays


def nested(content: Array | dict[str, Array], inputs: Mapping[str, TensorInfo]) -> dict[str, Any]:
    """Joins `x/indices`, `x/values` and so on. `np.savez` calls an unnamed array `arr_0`."""
    if not isinstance(content, dict):
        return {UNNAMED: content}
    if content.keys() == {"arr_0"} and "arr_0" not in inputs:
        return {UNNAMED: content["arr_0"]}
    values: dict[str, Any] = {}
    for name, array in content.items():
        owners = (k for k, info in inputs.items() if info.components and name.startswith(f"{k}/"))
        key = None if name in inputs else next(owners, None)
        *path, last = [name] if key is None else [key, *name[len(key) + 1 :].split("/")]
        place = values
        for step in path:
            place = place.setdefault(step, {})
        place[last] = array
    return values


def as_input(key: str, info: TensorInfo, value: Any) -> Any:
    """An array, sparse array or ragged array of the input's own types."""
    if info.kind == "sparse":
        if not isinstance(value, dict) or value.keys() != set(SparseArray._fields):
            raise InvalidArgumentError(
                f"input {key!r} is sparse: give indices, values, dense_shape"
            )
        indices, values, shape = (value[name] for name in SparseArray._fields)
        shape = _dense(f"{key}/dense_shape", info.components[2], shape)
        if isinstance(indices, list) and not indices:
            indices = np.zeros((0, shape.size), np.int64)
        indices = _dense(f"{key}/indices", info.components[0], indices)
        return SparseArray(indices, _dense(f"{key}/values", info.components[1], values), shape)
    if info.kind == "ragged":
        return _ragged(key, info.components[0], info.components[1:], value)
    if info.components:
        if not isinstance(value, list) or len(value) != len(info.components):
            raise InvalidArgumentError(f"input {key!r} is a list of {len(info.components)} tensors")
        return tuple(_dense(key, part, x) for part, x in zip(info.components, value))
    return _dense(key, info, value)


def _ragged(key: str, flat: TensorInfo, levels: tuple[TensorInfo, ...], value: Any) -> Any:
    if not levels:
        return _dense(key, flat, value)
    if isinstance(value, list) and all(isinstance(row, list) for row in value):
        splits = [0, *itertools.accumulate(map(len, value))]
        value = {"values": [item for row in value for item in row], "row_splits": splits}
    if not isinstance(value, dict) or value.keys() != set(RaggedArray._fields):
        raise InvalidArgumentError(f"input {key!r} is ragged: give rows, or values and row_splits")
    values = _ragged(key, flat, levels[1:], value["values"])
    return RaggedArray(values, _dense(f"{key}/row_splits", levels[0], value["row_splits"]))


def _dense(label: str, info: TensorInfo, value: Any) -> Array:
    has_parts = isinstance(value, dict) and value.keys() == {"real", "imag"}
    if has_parts and dtypes.is_complex(info.dtype):
        part = TensorInfo(info.name, dtypes.real_part(info.dtype), info.shape)
        real, imaginary = (_dense(label, part, value[name]) for name in ("real", "imag"))
        if real.shape != imaginary.shape:
            raise InvalidArgumentError(f"the two parts of input {label!r} differ in shape")
        value = real.astype(np.complex128)
        value.imag = imaginary
    if not isinstance(value, np.ndarray) and (problem := _json_problem(value, info, "")):
        expected = describe(info.dtype, info.shape)
        raise InvalidArgumentError(f"input {label!r} must be {expected}: {problem}")
    if dtypes.is_integer(info.dtype) and isinstance(value, list):
        value = _exact_integers(value)
    return Feed(label, Port(info.name), info.dtype, info.shape).convert(value)


def _json_problem(value: Any, info: TensorInfo, at: str) -> str | None:
    """The first place where nested lists do not make a tensor."""
    if isinstance(value, list):
        if set(map(type, value)) <= {int, float, bool} and info.dtype != dtypes.STRING:
            return None
        for i, item in enumerate(value):
            if problem := _json_problem(item, info, f"{at}[{i}]"):
                return problem
            if json_shape(item) != json_shape(value[0]):
                first = f"{at}[0] has {json_shape(value[0])}"
                return f"{at}[{i}] has shape {json_shape(item)}, but {first}"
        return None
    is_text, wants_text = isinstance(value, str | bytes), info.dtype == dtypes.STRING
    is_untyped = info.dtype == dtypes.VARIANT
    if value is None or isinstance(value, dict) or not (is_untyped or is_text == wants_text):
        shown = repr(value) if isinstance(value, bytes) else json.dumps(value, default=repr)
        return f"got {shown:.40}" + (f" at {at}" if at else "")
    return None


def json_shape(value: Any) -> list[int]:
    return [len(value), *(json_shape(value[0]) if value else ())] if type(value) is list else []


def _exact_integers(value: list[Any]) -> Any:
    """One `1.0` among large ids would make NumPy round them all."""
    items = np.array(value, object)
    if not all(isinstance(item, int) or float(item).is_integer() for item in items.flat):
        return value
    exact = [int(item) for item in items.flat]
    dtype = np.int64 if max(exact, default=0) < 1 << 63 else np.uint64
    try:
        return np.array(exact, dtype).reshape(items.shape)
    except OverflowError:
        return value
