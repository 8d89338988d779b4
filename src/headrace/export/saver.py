"""Freeze a model's variables, and narrow its saver and checkpoint to the state that is left."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array
from headrace.errors import UnimplementedError
from headrace.export.freeze import VARIABLES, Freezer, variable_key
from headrace.formats.checkpoints.checkpoint import Entry, open_checkpoint
from headrace.formats.saved_model.model_file import ModelFile
from headrace.graph.model import Function, Node, Port
from headrace.graph.passes.bodies import origin
from headrace.graph.passes.editing import (
    UniqueNames,
    const,
    distinct,
    identity,
    new_node,
    no_op,
    port_dtype,
    rewired,
)
from headrace.graph.traversal import ancestors, parse_port, pruned, reachable_nodes
from headrace.optimize.scope import Scope

Key: TypeAlias = tuple[str, str]
"""A name in the checkpoint, and a slice of it or the empty string."""

_RESTORES = frozenset({"RestoreV2", "RestoreSlice", "Restore"})
_SAVES = frozenset({"SaveV2", "SaveSlices", "Save"})
_ASSIGNS = frozenset({"Assign", "AssignVariableOp"})


class _Unusual(Exception):
    """The saver does more than copy tensors between its file and the model."""


@dataclass
class Frozen:
    graph: Function
    entries: list[Entry]
    """The new checkpoint. If it is empty, the graph has lost its saver."""
    variables: int
    frozen_bytes: int


def freeze_variables(
    graph: Function, scope: Scope, model: ModelFile, ends: Sequence[str], room: int
) -> Frozen | None:
    """`ends` are the nodes that callers use, and `room` the bytes that constants may take.

    None if the saver is not understood, so that it and the checkpoint have to stay as they are.
    """
    try:
        return _Saver(graph, scope, model, ends).freeze(room)
    except (_Unusual, UnimplementedError):
        return None


class _Saver:
    def __init__(
        self, graph: Function, scope: Scope, model: ModelFile, ends: Sequence[str]
    ) -> None:
        restore = model.restore
        assert restore
        self._graph, self._scope, self._ends = graph, scope, tuple(ends)
        self._filename = parse_port(restore.filename_tensor)
        self._restore_op, self._save_op = restore.restore_op, parse_port(restore.save_tensor).node
        self._live = {node.name for node in ancestors(graph.nodes, ends)}
        if self._save_op not in graph.nodes or self._live & {self._restore_op, self._save_op}:
            raise _Unusual
        self._checkpoint = open_checkpoint(model.own(restore.prefix))
        self._restoring = ancestors(graph.nodes, [self._restore_op])
        self._restored: dict[Port, Key] = {}
        for node in self._restoring:
            reads_file = any(origin(graph.nodes, port) == self._filename for port in node.inputs)
            if node.op in _RESTORES and reads_file and node.name not in self._live:
                self._restored.update(
                    (Port(node.name, i), k) for i, k in enumerate(self._keys(node))
                )
            elif node.op in _RESTORES or (reads_file and node.op not in ("Identity", "IdentityN")):
                raise _Unusual

    def _keys(self, node: Node) -> list[Key]:
        if not self._scope.work.behaviours.of(node).is_valid:
            raise _Unusual
        names = self._strings(node.inputs[1])
        has_slices = node.op not in ("Save", "Restore")
        return list(zip(names, self._strings(node.inputs[2]) if has_slices else [""] * len(names)))

    def _strings(self, port: Port) -> list[str]:
        node = self._graph.nodes[origin(self._graph.nodes, port).node]
        if node.op != "Const" or node.name in self._scope.fed:
            raise _Unusual
        return [os.fsdecode(item) for item in node.attrs["value"].flat]

    def _candidates(self, freezer: Freezer) -> dict[Hashable, tuple[list[Node], Node]]:
        """The variables that only the restore op writes: their nodes, and the node that does."""
        graph, work = self._graph, self._scope.work
        variables: dict[Hashable, list[Node]] = defaultdict(list)
        changed: set[Hashable] = set()
        for function, node in reachable_nodes(graph, work.library):
            if node.op in VARIABLES and work.behaviours.of(node).is_valid:
                if function is graph:
                    variables[variable_key(node)].append(node)
                else:
                    changed.add(variable_key(node))
        handles = {Port(node.name): key for key, nodes in variables.items() for node in nodes}
        read = {port.node for node in graph.nodes.values() for port in node.inputs}
        assigns: dict[Hashable, Node] = {}
        for node in self._restoring:
            if node.op in _ASSIGNS and node.name not in self._live and node.name not in read:
                key = handles.get(origin(graph.nodes, node.inputs[0]))
                if key is not None and origin(graph.nodes, node.inputs[1]) in self._restored:
                    assigns.setdefault(key, node)
        restoring = {node.name for node in assigns.values()}
        changed |= freezer.changed(
            (n for n in graph.nodes.values() if n.name not in restoring), handles
        )
        ends = set(self._ends)
        changed.update(
            key
            for port, key in handles.items()
            if port.node in ends and port_dtype(graph.nodes, port) == dtypes.RESOURCE
        )
        return {key: (variables[key], node) for key, node in assigns.items() if key not in changed}

    def freeze(self, room: int) -> Frozen:
        freezer, nodes = Freezer(self._scope.work), dict(self._graph.nodes)
        values: dict[str, Array] = {}
        wanted: list[tuple[Array, list[Node], Node]] = []
        for handles, assign in self._candidates(freezer).values():
            if self._live.isdisjoint(node.name for node in handles):
                nodes[assign.name] = no_op(assign.name, assign.controls)
                continue
            value = self._checkpoint.restore(*self._restored[origin(nodes, assign.inputs[1])])
            if isinstance(value, np.ndarray) and value.dtype == handles[0].attrs["dtype"]:
                wanted.append((value, handles, assign))
        count = spent = 0
        for value, handles, assign in sorted(wanted, key=lambda each: _file_bytes(each[0])):
            if spent + _file_bytes(value) * len(handles) > room:
                break
            count, spent = count + 1, spent + _file_bytes(value) * len(handles)
            values.update((node.name, value) for node in handles)
            nodes[assign.name] = no_op(assign.name, assign.controls)
        graph, keys = self._narrowed(nodes)
        entries = [(*key, self._checkpoint.restore(*key)) for key in keys]
        values = {name: value for name, value in values.items() if name in graph.nodes}
        return Frozen(freezer.frozen(graph, values), entries, count, spent)

    def _narrowed(self, nodes: dict[str, Node]) -> tuple[Function, list[Key]]:
        """With one node that restores what is still needed, and one that saves it."""
        needed = ancestors(nodes, [self._restore_op])
        ports = dict.fromkeys(p for node in needed for p in node.inputs if p in self._restored)
        used = {origin(nodes, p) for n in needed if n.op != "Identity" for p in n.inputs}
        types = {self._restored[p]: port_dtype(nodes, p) for p in ports if p in used}
        if not types:
            return pruned(replace(self._graph, nodes=nodes, control_results=self._ends)), []
        names = UniqueNames(nodes)

        def add(label: str, op: str, keys: Iterable[Key], *data: Port) -> str:
            columns = []
            for column, strings in zip(("names", "slices"), zip(*keys)):
                array = np.array([os.fsencode(each) for each in strings], dtypes.STRING)
                name = names.claim(f"{label}/{column}")
                nodes[name] = const(name, array)
                columns.append(Port(name))
            inputs = self._filename, *columns, *data
            name = names.claim(label)
            nodes[name] = new_node(name, op, inputs, dtypes=[types[k] for k in keys])
            return name

        restore = add("saver/restore", "RestoreV2", types)
        position = {key: i for i, key in enumerate(types)}
        moved = {p: Port(restore, position[k]) for p, k in self._restored.items() if k in position}
        old = {port.node for port in self._restored}
        idle = {node.name for node in needed if node.op == "Identity"}
        for node in needed:
            controls = (restore if name in old else name for name in node.controls)
            nodes[node.name] = rewired(node, (moved.get(p, p) for p in node.inputs), controls)
            source = origin(self._graph.nodes, Port(node.name))
            if node.name in idle and source in self._restored and source not in moved:
                nodes[node.name] = no_op(node.name, nodes[node.name].controls)
        saved = {key: port for key, port in self._saved() if key in types}
        if saved.keys() != types.keys():
            raise _Unusual
        save = add("saver/save", "SaveV2", saved, *saved.values())
        nodes[self._save_op] = identity(self._save_op, self._filename, dtypes.STRING, [save])
        roots = distinct((*self._ends, self._filename.node, self._restore_op, self._save_op))
        return pruned(replace(self._graph, nodes=nodes, control_results=roots)), list(types)

    def _saved(self) -> Iterable[tuple[Key, Port]]:
        for node in ancestors(self._graph.nodes, [self._save_op]):
            if node.op in _SAVES:
                keys = self._keys(node)
                yield from zip(keys, node.inputs[len(node.inputs) - len(keys) :])


def _file_bytes(value: Array) -> int:
    return (
        sum(len(item) + 6 for item in value.flat) if value.dtype == dtypes.STRING else value.nbytes
    )
