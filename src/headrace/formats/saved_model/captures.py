"""Puts a call to a trace into the model's graph, with the objects that it has captured."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from headrace import dtypes
from headrace.errors import MODEL_ERRORS, DataLossError, UnimplementedError
from headrace.formats.checkpoints.checkpoint import Checkpoint
from headrace.formats.saved_model import object_graph, saved_functions
from headrace.formats.saved_model.traces import Trace
from headrace.formats.schema import Message
from headrace.formats.tensor_proto import decode_dtype, decode_shape, read_only
from headrace.graph.model import FunctionRef, Graph, Node, Port, parse_port
from headrace.graph.passes.bodies import origin
from headrace.graph.passes.calls import CALL
from headrace.graph.passes.editing import const, new_node, port_dtype
from headrace.graph.passes.inline import inline_calls
from headrace.graph.passes.prune import extract

_MAX_DEPTH = 32


class Captures:
    """The graph does not say which node is which object: its signatures and its saver tell.

    The names of new nodes do not depend on the order of asking, as the disk cache goes by them.
    """

    def __init__(self, graph: Graph, meta_graph: Message) -> None:
        self._graph, self._objects = graph, meta_graph.object_graph_def
        self._assets = meta_graph.asset_file_def
        self._handles = object_graph.bound_handles(graph, self._objects)

    def port_if_used(self, number: int) -> Port | None:
        """What is wrong with an object matters only once a function is called with it."""
        with contextlib.suppress(*MODEL_ERRORS):
            return self.port(number) if number in self._used else None
        return None

    def lacks_handles(self, trace: Trace) -> bool:
        objects = self._objects.nodes
        captured = self._objects.concrete_functions[trace.function].bound_inputs
        unknown = (objects[x] for x in captured if x not in self._handles and 0 <= x < len(objects))
        return any(x.HasField("variable") or x.HasField("resource") for x in unknown)

    @functools.cached_property
    def _used(self) -> set[int]:
        """The objects that the model's functions capture."""
        objects, (functions, _) = self._objects, saved_functions.walk(self._objects)
        names = (saved_functions.trace_names(objects.nodes[x]) for x in {*functions.values()})
        traces = {name for each in names for name in each if name in objects.concrete_functions}
        return {x for name in traces for x in objects.concrete_functions[name].bound_inputs}

    def follow_saver(self, restore_op: str, checkpoint: Checkpoint) -> None:
        """Learn the variables and tables that no signature uses from what is restored to them."""
        by_key = _restored_handles(self._graph, restore_op)
        for number, saved in object_graph.counterparts(self._objects, checkpoint):
            for key in (attribute.checkpoint_key for attribute in saved.attributes):
                if handle := by_key.get(key) or by_key.get(f"{key}-keys"):
                    self._handles.setdefault(number, handle)

    def connect(self, trace: Trace) -> None:
        if trace.node in self._graph.nodes:
            return
        inputs = []
        for info in trace.signature.inputs.values():
            for part in info.components or (info,):
                name = parse_port(part.name).node
                inputs.append(self._add(name, "Placeholder", dtype=part.dtype, shape=part.shape))
        call = self._call(trace.node, trace.function, inputs, 0)
        done = f"{trace.node}/{saved_functions.DONE}"
        self._graph.nodes[done] = const(done, read_only(np.array(True)), [call.name])
        self._graph.nodes[call.name] = call

    def port(self, number: int, depth: int = 0) -> Port:
        if not 0 <= number < len(self._objects.nodes) or depth > _MAX_DEPTH:
            raise DataLossError(f"a function captures object {number}, which cannot be made")
        saved, name = self._objects.nodes[number], f"captured_object_{number}"
        if saved.HasField("constant") and saved.constant.operation in self._graph.nodes:
            return Port(saved.constant.operation)
        is_state = saved.HasField("variable") or saved.HasField("resource")
        if is_state and number in self._handles:
            return self._handles[number]
        if name in self._graph.nodes:
            return Port(name)
        if saved.HasField("asset"):
            handle = self._variable_of_asset(saved.asset.asset_file_def_index)
            return self._add(name, "ReadVariableOp", handle, dtype=dtypes.STRING)
        if saved.HasField("variable"):
            variable = saved.variable
            attrs = {"dtype": decode_dtype(variable.dtype), "shape": decode_shape(variable.shape)}
            label = f"{variable.name}_{number}"
            return self._add(name, "VarHandleOp", container=name, shared_name=label, **attrs)
        # A resource that the graph has made too is found by its shared name.
        call = self._call(name, self._creator(saved), (), depth + 1)
        self._graph.nodes[name] = object_graph.made_once(call, name, self._graph.library)
        return Port(name)

    def _creator(self, saved: Message) -> str:
        for child in saved.children if saved.HasField("resource") else ():
            is_there = 0 <= child.node_id < len(self._objects.nodes)
            if child.local_name == "_create_resource" and is_there:
                for name in saved_functions.trace_names(self._objects.nodes[child.node_id]):
                    return name
        raise UnimplementedError("a function captures an object of an unknown kind")

    def _variable_of_asset(self, index: int) -> Port:
        """Loading assigns the asset's path to it."""
        if 0 <= index < len(self._assets):
            path = parse_port(self._assets[index].tensor_info.name)
            for node in self._graph.nodes.values():
                if node.op == "AssignVariableOp" and node.inputs[1:] == (path,):
                    return node.inputs[0]
        raise DataLossError(f"a function captures asset {index}, which the graph does not have")

    def _call(self, name: str, function: str, inputs: Sequence[Port], depth: int) -> Node:
        library, traces = self._graph.library, self._objects.concrete_functions
        definition = library.find_op(function) if function in library else None
        if definition is None or function not in traces:
            raise DataLossError(f"the graph has no function named {function!r}")
        captured = [self.port(number, depth) for number in traces[function].bound_inputs]
        types: Any = {"Tin": definition.input_dtypes({}), "Tout": definition.output_dtypes({})}
        return new_node(name, CALL, [*inputs, *captured], f=FunctionRef(function), **types)

    def _add(self, name: str, op: str, *inputs: Port, **attrs: Any) -> Port:
        self._graph.nodes[name] = new_node(name, op, inputs, **attrs)
        return Port(name)


def _restored_handles(graph: Graph, restore_op: str) -> dict[str, Port]:
    """By each key of the checkpoint, the variable or table that gets its value."""
    ports = [x for x in map(Port, graph.nodes) if port_dtype(graph.nodes, x) == dtypes.RESOURCE]
    function = extract(graph, ports, [], [restore_op])
    handles = dict(zip(map(Port, function.arguments), ports))
    nodes = inline_calls(function, graph.library, lambda _, sites: sites > 1).nodes
    found: dict[str, Port] = {}
    for node in nodes.values():
        if len(node.inputs) < 2 or (target := origin(nodes, node.inputs[0])) not in handles:
            continue
        value = origin(nodes, node.inputs[1])
        if (read := nodes[value.node]).op == "RestoreV2" and len(read.inputs) == 3:
            keys = nodes[origin(nodes, read.inputs[1]).node].attrs.get("value")
            if isinstance(keys, np.ndarray) and keys.dtype.hasobject and value.output < keys.size:
                found[os.fsdecode(keys.flat[value.output])] = handles[target]
    return found
