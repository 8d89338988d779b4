"""Ties a pipeline to the variables, tables and Python of the dataset that it was taken from."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from headrace.data.python_calls import PythonCalls
from headrace.dtypes import Array
from headrace.ops.builder import OpBuilder
from headrace.ops.datasets.generators import LIVE_PYTHON
from headrace.runtime.session import Session
from headrace.state.resources import Variable
from headrace.tf_jit.state import Bound, LiveResource, State

# In the order in which a stage takes what they capture.
_FUNCTIONS = """f predicate key_func init_func reduce_func window_size_func finalize_func
    reader_func shard_func"""


class Link:
    def __init__(self, dataset: Any, graph: Any, captured: dict[str, list[Any]]) -> None:
        """The graph has a nameless copy of a resource for each use. The copies of one get a name.

        `captured` has each function's captured tensors.
        """
        self.python = PythonCalls(dataset, graph)
        self._state, self._handles = State(), dict[str, Any]()
        self._tables: dict[str, _Table] = {}
        names: dict[int, str] = {}
        for node, handle in _resources(graph, captured):
            if node.op == "VarHandleOp":
                name = names.setdefault(id(handle), f"variable_{len(names)}")
                self._handles[name] = handle
            elif node.op.startswith("MutableHashTable"):
                name = names.setdefault(id(handle), f"table_{len(names)}")
                self._tables[name] = _Table(handle)
            else:
                continue
            node.attr["shared_name"].s = name.encode()
        labels = {id(handle): name for name, handle in self._handles.items()}
        self.variables = Bound(self._state, list(self._handles.values()), labels)

    @contextmanager
    def building(self, session: Session) -> Iterator[None]:
        """The graph fills its copies as it makes the stages, and that must not reach TensorFlow."""
        session.store, session.resources[LIVE_PYTHON] = self._state.store, self.python
        variables = (x for x in self.variables.values if isinstance(x, Variable))
        session.variables.update((("variable", "", x.name), x) for x in variables)
        session.resources.update((("table", "", name), x) for name, x in self._tables.items())
        yield
        for table in self._tables.values():
            table.is_in_use = True
        self.variables.read()

    def with_current_tables(self, graph: bytes) -> bytes:
        if not self._tables:
            return graph
        parsed = tf.compat.v1.GraphDef.FromString(graph)
        nodes = {node.name: node for node in parsed.node}
        for node in parsed.node:
            if node.op == "LookupTableImportV2":
                table, *constants = (nodes[name] for name in node.input)
                if live := self._tables.get(table.attr["shared_name"].s.decode()):
                    for constant, value in zip(constants, live.export()):
                        tensor = constant.attr["value"].tensor
                        tensor.CopyFrom(tf.make_tensor_proto(value, tensor.dtype))
        return bytes(parsed.SerializeToString())


class _Table(LiveResource):
    is_in_use = False

    def load(self, b: OpBuilder, keys: Array, values: Array) -> None:
        if self.is_in_use:
            super().load(b, keys, values)


def _resources(graph: Any, captured: dict[str, list[Any]]) -> Iterator[tuple[Any, Any]]:
    """Each node that a stage's function captures, with the tensor that it was made from."""
    nodes = {node.name: node for node in graph.node}
    for node in graph.node:
        functions = [node.attr[name].func.name for name in _FUNCTIONS.split() if name in node.attr]
        if not all(name in captured for name in functions):
            continue
        first = 1 + len(node.attr["Tstate"].list.type if "Tstate" in node.attr else ())
        first += node.op == "SnapshotDatasetV2"  # its path
        handles = (handle for name in functions for handle in captured[name])
        for reference, handle in zip(node.input[first:], handles):
            source = nodes[reference.partition(":")[0]]
            while source.op == "Identity":
                source = nodes[source.input[0].partition(":")[0]]
            yield source, handle
