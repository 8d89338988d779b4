"""Fuses the nodes of a sparse embedding lookup, in front of the compiler.

`tf.nn.safe_embedding_lookup_sparse` drops negative ids, gives each empty row an id, finds the
distinct ids, gathers them, combines each row's, and zeroes the rows that were empty. Any of the
steps may be missing. The result has ops of headrace's own, so it is never written out.
"""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from typing import Any

from headrace import dtypes
from headrace.errors import MODEL_ERRORS
from headrace.graph.model import Function, Node, Port
from headrace.graph.passes.editing import distinct, new_node, validate
from headrace.graph.traversal import pruned

_SEGMENTS = "SparseSegmentSum", "SparseSegmentMean", "SparseSegmentSqrtN"
_GATHERS = "ResourceGather", "GatherV2", "Gather"
_FILL = "SparseFillEmptyRows"


class _Mismatch(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _Mismatch


class _Match:
    """One walk upstream. It keeps the control inputs of the nodes that it passes."""

    def __init__(self, nodes: dict[str, Node]) -> None:
        self._nodes = nodes
        self.controls: list[str] = []

    def origin(self, port: Port) -> Port:
        while (node := self._nodes[port.node]).op == "Identity" and len(node.inputs) == 1:
            self.controls += node.controls
            port = node.inputs[0]
        return port

    def has(self, port: Port, op: str) -> bool:
        return self._nodes[self.origin(port).node].op == op

    def node(self, port: Port, *ops: str, output: int = 0) -> Node:
        port = self.origin(port)
        _require((node := self._nodes[port.node]).op in ops and port.output == output)
        try:
            validate(node)
        except MODEL_ERRORS:  # it is reported when the node is lowered
            raise _Mismatch from None
        self.controls += node.controls
        return node

    def constants(self, ports: tuple[Port, ...]) -> list[Any]:
        values = [self.node(port, "Const").attrs["value"] for port in ports]
        _require(all(x.size <= 2 for x in values))
        return [x.tolist() for x in values]

    def gather(self, port: Port) -> Node:
        """One that takes rows."""
        node = self.node(port, *_GATHERS)
        _require(not node.attrs.get("batch_dims") and self.constants(node.inputs[2:]) in ([], [0]))
        return node

    def sliced(self, port: Port, bounds: list[list[int]], **masks: int) -> Port:
        """The operand of a certain `StridedSlice`."""
        node = self.node(port, "StridedSlice")
        given = {name: x for name, x in node.attrs.items() if name.endswith("_mask") and x}
        _require(given == masks and self.constants(node.inputs[1:]) == bounds)
        return node.inputs[0]


def fuse_embeddings(function: Function) -> Function:
    function = pruned(function)
    fuser = _Fuser(function)
    for node in function.nodes.values():
        rule = _RULES.get(node.op)
        with suppress(_Mismatch):
            if rule:
                rule(fuser, _Match(fuser.nodes), Port(node.name))
    return pruned(replace(function, nodes=fuser.nodes))


class _Fuser:
    def __init__(self, function: Function) -> None:
        self.nodes = dict(function.nodes)
        self._uses = Counter(port for node in self.nodes.values() for port in node.inputs)
        self._uses.update(function.results)
        self._awaited = {name for node in self.nodes.values() for name in node.controls}
        self._awaited.update(function.control_results)
        self._fills: dict[str, Node] = {}

    def _is_private(self, port: Port) -> bool:
        """Whether it has one user, all the way up a chain of Identity nodes."""
        while self._uses[port] == 1 and (node := self.nodes[port.node]).op == "Identity":
            if node.name in self._awaited or len(node.inputs) != 1:
                return False
            port = node.inputs[0]
        return self._uses[port] == 1

    def drop_unique(self, match: _Match, user: Node) -> Node:
        """table[distinct][which] == table[ids]. Gives the `Unique`."""
        rows, which = user.inputs[:2]
        gather = match.gather(rows)
        unique = match.node(gather.inputs[1], "Unique")
        _require(match.node(which, "Unique", output=1) is unique)
        _require(all(map(self._is_private, (rows, which, gather.inputs[1]))))
        self.nodes[unique.name] = replace(unique, op="_WithRepeats")
        return unique

    def gathered_twice(self, match: _Match, port: Port) -> None:
        self.drop_unique(match, match.gather(port))

    def combined(self, match: _Match, port: Port) -> None:
        reader = segments = match.node(port, *_SEGMENTS)
        table, ids, rows = segments.inputs
        if match.has(ids, "Unique"):
            ids, reader = self.drop_unique(match, segments).inputs[0], match.gather(table)
            table = reader.inputs[0]
        fill = match.node(ids, _FILL, output=1)
        if match.has(rows, "Cast"):  # a tensor has too few rows for that to wrap
            cast = match.node(rows, "Cast")
            _require(cast.attrs["DstT"] in (dtypes.INT32, dtypes.INT64))
            rows = cast.inputs[0]
        first_column = [[0, 0], [0, 1], [1, 1]]
        rows = match.sliced(rows, first_column, begin_mask=1, end_mask=1, shrink_axis_mask=2)
        _require(match.node(rows, _FILL) is fill and segments.attrs["T"] == dtypes.FLOAT32)
        _require(fill.attrs["T"] in (dtypes.INT32, dtypes.INT64))
        entries, prunes = fill.inputs[:2], False
        with suppress(_Mismatch):
            entries, prunes = _before_pruning(match, *entries), True
        inputs = *entries, *fill.inputs[2:]
        if reader.op == "ResourceGather":  # other nodes may wait for it, so it keeps its name
            waits = *reader.controls, *(x.node for x in inputs)
            read = new_node(
                reader.name, "ReadVariableOp", [table], waits, dtype=reader.attrs["dtype"]
            )
            self.nodes[read.name], table = read, Port(read.name)
        self._fills[port.node] = fill
        self.nodes[port.node] = new_node(
            port.node,
            "_EmbeddingBags",
            (table, *inputs),
            match.controls,
            T=fill.attrs["T"],
            combiner=segments.op.removeprefix("SparseSegment"),
            prunes=prunes,
            nodes=[fill.name, reader.name],
            ops=[fill.op, reader.op],
        )

    def zeroed(self, match: _Match, port: Port) -> None:
        """where(tile(is_empty[:, None], [1, shape(bags)[1]]), zeros_like(bags), bags)"""
        mask, zeros, result = match.node(port, "Select", "SelectV2").inputs
        bags, tile = match.node(result, "_EmbeddingBags"), match.node(mask, "Tile")
        column, counts = match.node(tile.inputs[0], "Reshape"), match.node(tile.inputs[1], "Pack")
        _require(match.node(column.inputs[0], _FILL, output=2) is self._fills.get(bags.name))
        _require(len(counts.inputs) == 2)
        _require(match.constants((column.inputs[1], counts.inputs[0])) == [[-1, 1], 1])
        shape = match.sliced(counts.inputs[1], [[1], [2], [1]], shrink_axis_mask=1)
        for like in match.node(shape, "Shape"), match.node(zeros, "ZerosLike"):
            _require(match.origin(like.inputs[0]) == Port(bags.name))
        attrs = {**bags.attrs, "zeroes_empty": True}
        self.nodes[port.node] = Node(
            port.node, bags.op, bags.inputs, distinct(match.controls), attrs
        )


def _before_pruning(match: _Match, indices: Port, ids: Port) -> tuple[Port, Port]:
    """The operands of `tf.sparse.retain(x, x.values >= 0)`."""
    first, second = match.gather(indices), match.gather(ids)
    _require("ResourceGather" not in (first.op, second.op))
    kept = match.node(first.inputs[1], "Reshape")
    _require(match.node(second.inputs[1], "Reshape") is kept)
    test = match.node(match.node(kept.inputs[0], "Where").inputs[0], "GreaterEqual")
    _require(match.constants((kept.inputs[1], test.inputs[1])) == [[-1], 0])
    _require(match.origin(test.inputs[0]) == match.origin(second.inputs[0]))
    return first.inputs[0], second.inputs[0]


_RULES = {
    **dict.fromkeys(_SEGMENTS, _Fuser.combined),
    **dict.fromkeys(("Select", "SelectV2"), _Fuser.zeroed),
    **dict.fromkeys(("Gather", "GatherV2"), _Fuser.gathered_twice),
}
