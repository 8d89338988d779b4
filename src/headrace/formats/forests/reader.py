"""Reads a forest from the content of its files."""

from __future__ import annotations

import array
from collections.abc import Iterator, Mapping

import numpy as np

from headrace.errors import (
    DataLossError,
    NotFoundError,
    ResourceExhaustedError,
    UnimplementedError,
)
from headrace.formats.forests import blobs
from headrace.formats.forests.conditions import Features
from headrace.formats.forests.forest import MOST_WORDS, Condition, Forest
from headrace.formats.forests.messages import parse_each
from headrace.formats.forests.outputs import OUTPUTS, Output, labels_of
from headrace.formats.schema import Message

Files = Mapping[str, memoryview]
"""By their names without the prefix."""


def read_forest(files: Files) -> Forest:
    model = _message(files, "header.pb", "Model")
    if model.name not in OUTPUTS:
        raise UnimplementedError(f"headrace runs {', '.join(OUTPUTS)}, not {model.name!r:.80}")
    columns = _message(files, "data_spec.pb", "DataSpec").columns
    header = _message(files, f"{model.name.lower()}_header.pb", model.name)
    features, labels = Features(columns, model.input_features), labels_of(model, columns)
    output = OUTPUTS[model.name](header, model.task, len(labels))
    trees, nodes = _Trees(features, output), _nodes(files, header)
    for _ in range(header.trees):
        trees.read(nodes)
    if next(nodes, None) is not None:
        raise DataLossError(f"it has more than the {header.trees} trees that its header counts")
    return Forest(
        features.widths,
        trees.conditions,
        np.array(trees.children, np.int32).reshape(-1, 2),
        trees.roots,
        trees.first_leaves,
        np.array(trees.values, np.float32).reshape(-1, output.width),
        output.bias,
        output.link,
        labels,
    )


def _content(files: Files, name: str) -> memoryview:
    if name not in files:
        raise NotFoundError(f"its file {name} is missing")
    return files[name]


def _message(files: Files, name: str, kind: str) -> Message:
    return next(parse_each(kind, [bytes(_content(files, name))], name))


def _nodes(files: Files, header: Message) -> Iterator[Message]:
    if header.node_format not in ("BLOB_SEQUENCE", "BLOB_SEQUENCE_GZIP"):
        found = header.node_format or "TFE_RECORDIO"
        raise UnimplementedError(f"its nodes are stored as {found!r:.80}, not as 'BLOB_SEQUENCE'")
    for shard in range(header.shards):
        name = f"nodes-{shard:05}-of-{header.shards:05}"
        yield from parse_each("Node", blobs.records(_content(files, name), name), name)


class _Trees:
    """Gathers the fields of `Forest` with these names."""

    def __init__(self, features: Features, output: Output) -> None:
        self._features, self._output = features, output
        self.conditions: list[Condition] = []
        self.children, self.values = array.array("i"), array.array("f")
        self.roots: list[int] = []
        self.first_leaves: list[int] = []

    def read(self, nodes: Iterator[Message]) -> None:
        """One tree, whose nodes come depth first."""
        self.first_leaves.append(len(self.values) // self._output.width)
        waiting: list[tuple[int, int]] = []  # places in `children`, with their depths
        self.roots.append(self._node(nodes, 0, waiting))
        while waiting:
            place, depth = waiting.pop()
            self.children[place] = self._node(nodes, depth, waiting)

    def _node(self, nodes: Iterator[Message], depth: int, waiting: list[tuple[int, int]]) -> int:
        if (node := next(nodes, None)) is None:
            raise DataLossError("its nodes end before its last tree does")
        if node.HasField("split"):
            place = len(self.children)
            self.conditions.append(self._features.condition(node.split))
            self.children.extend((0, 0))
            waiting += (place + 1, depth + 1), (place, depth + 1)
            return place // 2
        kind, row_of, width = self._output[:3]
        if not node.HasField(kind) or len(row := row_of(getattr(node, kind), depth)) != width:
            raise DataLossError("a leaf does not hold what the model predicts")
        if (start := len(self.values)) + width > MOST_WORDS:
            raise ResourceExhaustedError(f"its leaves hold over {MOST_WORDS} numbers")
        self.values.extend(row)
        return ~(start // width)
