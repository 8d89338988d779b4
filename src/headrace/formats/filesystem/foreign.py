"""Recognises files in other formats, such as ONNX or Keras, and refuses them by name."""

from __future__ import annotations

import re
from pathlib import Path

from headrace.errors import InvalidArgumentError
from headrace.formats.filesystem.files import LFS_POINTER
from headrace.formats.filesystem.locate import EXPECTED, no_graph

HEAD_BYTES = 1 << 16

_MAX_MESSAGE_BYTES = (1 << 31) - 1  # protobuf's own limit

_EXPORT_FROM_KERAS = "Load it in Keras and call model.export(folder) to write a SavedModel."
_USE_THE_SOURCE = "Use the SavedModel that it was converted from."
_KERAS_HDF5 = f"a Keras HDF5 file. {_EXPORT_FROM_KERAS}"
_TFLITE = f"a TensorFlow Lite model. {_USE_THE_SOURCE}"
_FOREIGN_BY_MAGIC = {
    LFS_POINTER: "a Git LFS pointer. Run `git lfs pull` to get the real file.",
    rb"\x89HDF\r\n": _KERAS_HDF5,
    rb"(?s).{4}TFL3": _TFLITE,
    rb"PK\x03\x04|\x1f\x8b": "an archive. Unpack it and pass the folder.",
    rb"(?i)\s*<(!doctype html|html)": "a web page. Download the model's raw file instead.",
}
_FOREIGN_BY_SUFFIX = {
    ".keras": f"a Keras model. {_EXPORT_FROM_KERAS}",
    ".h5": _KERAS_HDF5,
    ".hdf5": _KERAS_HDF5,
    ".tflite": _TFLITE,
    ".onnx": f"an ONNX model. {_USE_THE_SOURCE}",
}


def refuse_foreign(file: Path) -> None:
    with file.open("rb") as stream:
        head = stream.read(HEAD_BYTES)
    by_magic = next((what for m, what in _FOREIGN_BY_MAGIC.items() if re.match(m, head)), None)
    by_suffix = _FOREIGN_BY_SUFFIX.get(file.suffix.lower())
    if file.suffix.startswith((".data-", ".index", ".ckpt")):
        by_suffix = f"part of {no_graph(file if file.suffix == '.ckpt' else file.with_suffix(''))}"
    # A .keras file is also a zip archive, but a pointer to one is just a pointer.
    what = by_magic if head.startswith(LFS_POINTER) else by_suffix or by_magic
    if what:
        raise InvalidArgumentError(f"{file} is {what}")
    if not head:
        raise InvalidArgumentError(f"{file} is empty. {EXPECTED}")
    if file.stat().st_size > _MAX_MESSAGE_BYTES:
        raise InvalidArgumentError(f"{file} is over 2 GiB, which no graph can be. {EXPECTED}")
