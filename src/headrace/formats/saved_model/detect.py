"""Tell what kind of model a file holds, from its content rather than its name."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from headrace.errors import DataLossError, InvalidArgumentError
from headrace.formats.filesystem.foreign import HEAD_BYTES
from headrace.formats.filesystem.locate import EXPECTED
from headrace.formats.messages import parse_binary, parse_text
from headrace.formats.schema import Message
from headrace.mapping import release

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


@dataclass(frozen=True)
class StoredModel:
    path: Path
    kind: str
    message: Message
    content: memoryview | None
    """The file's bytes, unless `message` has been rewritten."""
    is_text: bool = False


def parse_stored_model(file: Path, content: memoryview) -> StoredModel:
    first_field = _FIRST_TEXT_FIELD.match(bytes(content[:HEAD_BYTES]))
    if first_field and (kind := _KIND_BY_FIRST_FIELD.get(first_field[1])):
        message = parse_text(kind, bytes(content), str(file))
        if _holds_nodes(kind, message):
            return StoredModel(file, kind, message, content, is_text=True)
        raise InvalidArgumentError(f"{file} holds a graph with no nodes")
    stored = StoredModel(file, *_parse_any_binary(file, content), content)
    release(np.frombuffer(content, np.uint8))
    return stored


def _parse_any_binary(file: Path, data: memoryview) -> tuple[str, Message]:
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
            return kind, message
    if file.suffix in (".pb", ".meta"):
        raise DataLossError(f"{file} is cut short, damaged or no TensorFlow model. {EXPECTED}")
    raise InvalidArgumentError(f"{file} is not a TensorFlow model. {EXPECTED}")


def _holds_nodes(kind: str, message: Message) -> bool:
    """Protobuf accepts many a wrong message, so look for something that only a graph has."""
    if kind == "SavedModel":
        return any(_holds_nodes("MetaGraph", meta_graph) for meta_graph in message.meta_graphs)
    nodes = message.graph_def.node if kind == "MetaGraph" else message.node
    return bool(nodes and nodes[0].name and re.fullmatch(r"[\w>.\-/]+", nodes[0].op))
