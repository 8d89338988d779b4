"""Save and restore nodes for a graph that has no saver of its own."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from headrace import dtypes
from headrace.dtypes import DType
from headrace.errors import InvalidArgumentError
from headrace.formats import schema
from headrace.formats.messages import parse_binary
from headrace.formats.saved_model.function_def import unused_name
from headrace.formats.saved_model.graph_def import parse_port
from headrace.formats.schema import Message
from headrace.formats.tensor_proto import read_only
from headrace.graph import op_table
from headrace.graph.model import Graph, Node, Port


class SavedTensor(NamedTuple):
    key: str
    dtype: DType
    slice_spec: str = ""


class Saveable(NamedTuple):
    """A variable and its value, or a table and its keys and values."""

    handle: Port
    tensors: tuple[SavedTensor, ...]


def listed_variables(graph: Graph, variables: Iterable[bytes]) -> Iterator[Saveable]:
    """Each serialized VariableDef is stored under its own name, as in a TF1 Hub module."""
    for serialized in variables:
        variable = parse_binary("Variable", serialized, "the list of variables")
        port = parse_port(variable.variable_name)
        if port.node not in graph.nodes or "dtype" not in graph.nodes[port.node].attrs:
            raise InvalidArgumentError(f"the graph has no variable {variable.variable_name!r}")
        key, spec = _key_and_slice(variable)
        yield Saveable(port, (SavedTensor(key, graph.nodes[port.node].attrs["dtype"], spec),))


def add_saver(graph: Graph, saveables: Iterable[Saveable]) -> Message:
    """Returns the SaverDef, which is empty if there is nothing to save."""
    if not (saveables := list(saveables)):
        return schema.new("Saver")
    keys, types, specs = map(list, zip(*(x for each in saveables for x in each.tensors)))
    filename = _add(graph, "Placeholder", "filename", dtype=dtypes.STRING, shape=())
    listing = filename, _strings(graph, "keys", keys), _strings(graph, "slices", specs)
    read = _add(graph, "RestoreV2", "read", *listing, dtypes=types)
    values: list[Port] = []
    assignments = []
    for saveable in saveables:
        restored = [Port(read.node, len(values) + i) for i in range(len(saveable.tensors))]
        assignment, current = _add_accessors(graph, saveable, restored, str(len(values)))
        assignments.append(assignment.node)
        values += current
    save = _add(graph, "SaveV2", "save", *listing, *values, dtypes=types)
    saved = _add(graph, "Identity", "saved", filename, controls=[save.node], T=dtypes.STRING)
    restore = _add(graph, "NoOp", "restore", controls=assignments)
    return schema.new(
        "Saver",
        filename_tensor_name=str(filename),
        save_tensor_name=str(saved),
        restore_op_name=restore.node,
    )


def _add_accessors(
    graph: Graph, saveable: Saveable, restored: list[Port], label: str
) -> tuple[Port, list[Port]]:
    """A node that assigns the `restored` tensors, and the tensors to save."""
    handle, (first, *rest) = saveable.handle, (each.dtype for each in saveable.tensors)
    assign, read, inputs = f"{label}/assign", f"{label}/read", (handle, *restored)
    if rest:
        exported = _add(graph, "LookupTableExportV2", read, handle, Tkeys=first, Tvalues=rest[0])
        imported = _add(graph, "LookupTableImportV2", assign, *inputs, Tin=first, Tout=rest[0])
        return imported, [exported, Port(exported.node, 1)]
    if graph.nodes[handle.node].op in ("Variable", "VariableV2"):
        return _add(graph, "Assign", assign, *inputs, T=first), [handle]
    value = _add(graph, "ReadVariableOp", read, handle, dtype=first)
    return _add(graph, "AssignVariableOp", assign, *inputs, dtype=first), [value]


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
