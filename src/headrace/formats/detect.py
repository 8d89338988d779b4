"""Tell what kind of model a file holds, from its content rather than its name."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from headrace.errors import DataLossError, InvalidArgumentError
from headrace.formats.files import LFS_POINTER, translate_os_errors
from headrace.formats.locate import EXPECTED, find_model_file
from headrace.formats.messages import parse_binary, parse_text
from headrace.formats.schema import Message

_MAX_MESSAGE_BYTES = (1 << 31) - 1  # protobuf's own limit
_HEAD_BYTES = 1 << 16

_FIRST_TEXT_FIELD = re.compile(rb"(?:\xef\xbb\xbf)?(?:\s|#[^\n]*+)*+(\w+)\s*[:{<]")
_KIND_BY_FIRST_FIELD = {
    b"saved_model_schema_version": "SavedModel",
    b"meta_graphs": "SavedModel",
    b"meta_info_def": "MetaGraph",
    b"graph_def": "MetaGraph",
    b"node": "GraphDef",
    b"library": "GraphDef",
    b"versions": "GraphDef",
    b"version": "GraphDef",
}

_EXPORT_FROM_KERAS = "Load it in Keras and call model.export(folder) to write a SavedModel."
_USE_THE_SOURCE = "Use the SavedModel that it was converted from."
_KERAS_HDF5 = f"a Keras HDF5 file. {_EXPORT_FROM_KERAS}"
_TFLITE = f"a TensorFlow Lite model. {_USE_THE_SOURCE}"
_CHECKPOINT = (
    "part of a checkpoint, which holds weights but no graph. "
    "Pass the .meta file beside it, or the SavedModel folder."
)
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
    ".index": _CHECKPOINT,
    ".ckpt": _CHECKPOINT,
}


@dataclass(frozen=True)
class StoredModel:
    path: Path
    kind: str
    message: Message
    size: int
    text: bytes | None = None
    """The content of a text file, since parsing text drops the fields that we do not model."""


def read_stored_model(path: Path) -> StoredModel:
    with translate_os_errors(path):
        file = find_model_file(path)
        with file.open("rb") as stream:
            head = stream.read(_HEAD_BYTES)
        _refuse_foreign(file, head)
        if file.stat().st_size > _MAX_MESSAGE_BYTES:
            raise InvalidArgumentError(f"{file} is over 2 GiB, which no graph can be. {EXPECTED}")
        data = file.read_bytes()
    return parse_stored_model(file, data)


def parse_stored_model(file: Path, data: bytes) -> StoredModel:
    first_field = _FIRST_TEXT_FIELD.match(data[:_HEAD_BYTES])
    if first_field and (kind := _KIND_BY_FIRST_FIELD.get(first_field[1])):
        message = parse_text(kind, data, str(file))
        if _holds_nodes(kind, message):
            return StoredModel(file, kind, message, len(data), text=data)
        raise InvalidArgumentError(f"{file} holds a graph with no nodes")
    return _parse_any_binary(file, data)


def _refuse_foreign(file: Path, head: bytes) -> None:
    by_magic = next((what for m, what in _FOREIGN_BY_MAGIC.items() if re.match(m, head)), None)
    by_suffix = _FOREIGN_BY_SUFFIX.get(file.suffix.lower())
    if file.suffix.startswith(".data-"):
        by_suffix = _CHECKPOINT
    # A .keras file is also a zip archive, but a pointer to one is just a pointer.
    what = by_magic if head.startswith(LFS_POINTER) else by_suffix or by_magic
    if what:
        raise InvalidArgumentError(f"{file} is {what}")
    if not head:
        raise InvalidArgumentError(f"{file} is empty. {EXPECTED}")


def _parse_any_binary(file: Path, data: bytes) -> StoredModel:
    # The name only says what to try first: frozen graphs are often called saved_model.pb.
    likely = {"saved_model.pb": "SavedModel"}.get(file.name, "GraphDef")
    if file.suffix == ".meta":
        likely = "MetaGraph"
    for kind in dict.fromkeys([likely, "SavedModel", "MetaGraph", "GraphDef"]):
        try:
            message = parse_binary(kind, data, str(file))
        except DataLossError:
            continue
        if _holds_nodes(kind, message):
            return StoredModel(file, kind, message, len(data))
    if file.suffix in (".pb", ".meta"):
        raise DataLossError(f"{file} is cut short, damaged or no TensorFlow model. {EXPECTED}")
    raise InvalidArgumentError(f"{file} is not a TensorFlow model. {EXPECTED}")


def _holds_nodes(kind: str, message: Message) -> bool:
    """Protobuf accepts many a wrong message, so look for something that only a graph has."""
    if kind == "SavedModel":
        return any(_holds_nodes("MetaGraph", meta_graph) for meta_graph in message.meta_graphs)
    nodes = message.graph_def.node if kind == "MetaGraph" else message.node
    return bool(nodes and nodes[0].name and re.fullmatch(r"[\w>.\-/]+", nodes[0].op))
