"""Save and restore nodes for a graph that has a checkpoint but no saver, as TF1 Hub modules do."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from headrace import dtypes
from headrace.errors import InvalidArgumentError
from headrace.formats import schema
from headrace.formats.function_def import unused_name
from headrace.formats.graph_def import parse_port
from headrace.formats.messages import parse_binary
from headrace.formats.schema import Message
from headrace.formats.tensor_proto import read_only
from headrace.graph import op_table
from headrace.graph.model import Graph, Node, Port


def add_default_saver(graph: Graph, variables: Iterable[bytes]) -> Message:
    """Add nodes that store each serialized VariableDef under its own name. Returns the SaverDef."""
    filename = _add(graph, "Placeholder", "filename", dtype=dtypes.STRING, shape=())
    keys, specs, types, values, assignments = [], [], [], [], []
    for index, serialized in enumerate(variables):
        variable = parse_binary("Variable", serialized, "the list of variables")
        port = parse_port(variable.variable_name)
        if port.node not in graph.nodes or "dtype" not in graph.nodes[port.node].attrs:
            raise InvalidArgumentError(f"the graph has no variable {variable.variable_name!r}")
        dtype = graph.nodes[port.node].attrs["dtype"]
        key, spec = _key_and_slice(variable)
        inputs = filename, _strings(graph, f"{index}/key", [key])
        restored = _add(
            graph,
            "RestoreV2",
            f"{index}/restore",
            *inputs,
            _strings(graph, f"{index}/slice", [spec]),
            dtypes=[dtype],
        )
        if variable.is_resource:
            assign = _add(graph, "AssignVariableOp", f"{index}/assign", port, restored, dtype=dtype)
            values.append(_add(graph, "ReadVariableOp", f"{index}/read", port, dtype=dtype))
        else:
            assign = _add(graph, "Assign", f"{index}/assign", port, restored, T=dtype)
            values.append(port)
        assignments.append(assign.node)
        keys.append(key)
        specs.append(spec)
        types.append(dtype)
    listing = _strings(graph, "keys", keys), _strings(graph, "slices", specs)
    save = _add(graph, "SaveV2", "save", filename, *listing, *values, dtypes=types)
    saved = _add(graph, "Identity", "saved", filename, controls=[save.node], T=dtypes.STRING)
    restore = _add(graph, "NoOp", "restore", controls=assignments)
    return schema.new(
        "Saver",
        filename_tensor_name=str(filename),
        save_tensor_name=str(saved),
        restore_op_name=restore.node,
    )


def _key_and_slice(variable: Message) -> tuple[str, str]:
    if not variable.HasField("save_slice_info_def"):
        return parse_port(variable.variable_name).node, ""
    part = variable.save_slice_info_def
    extents = ":".join(f"{start},{size}" for start, size in zip(part.var_offset, part.var_shape))
    return part.full_name, " ".join([*map(str, part.full_shape), extents])


def _strings(graph: Graph, name: str, strings: list[str]) -> Port:
    value = read_only(np.array([string.encode() for string in strings], dtypes.STRING))
    return _add(graph, "Const", name, value=value, dtype=dtypes.STRING)


def _add(
    graph: Graph, op: str, name: str, *inputs: Port, controls: Iterable[str] = (), **attrs: Any
) -> Port:
    op_def = op_table.find(op)
    assert op_def is not None
    name = unused_name(f"default_saver/{name}", graph.nodes)
    graph.nodes[name] = Node(name, op, inputs, tuple(controls), {**op_def.defaults, **attrs})
    return Port(name)
