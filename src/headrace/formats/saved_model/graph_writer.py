"""Turn nodes, and the functions that they reach, into a GraphDef."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from headrace import dtypes
from headrace.dtypes import DType
from headrace.errors import InternalError
from headrace.formats import schema
from headrace.formats.saved_model.attrs import NodeAttrs
from headrace.formats.saved_model.function_def import unused_name
from headrace.formats.saved_model.library import StoredLibrary, hashable
from headrace.formats.schema import Message
from headrace.formats.tensor_proto import encode_compact_tensor, encode_shape
from headrace.graph.model import ARGUMENT, Function, FunctionRef, Node, Port
from headrace.graph.traversal import is_stateful

# They name other nodes, positions or functions, or repeat what shape inference finds.
_STALE_HINTS = (
    "_class",
    "_output_shapes",
    "_read_only_resource_inputs",
    "_num_original_outputs",
    "_gradient_op_type",
)
_FIELDS = {str: "s", bool: "b", int: "i", float: "f"}
_LINKED_FUNCTIONS = "forward_function_name", "backward_function_name"


def encode_graph(
    nodes: Iterable[Node],
    library: StoredLibrary,
    versions: Message,
    finish: Callable[[Function], Function] = lambda function: function,
) -> Message:
    """Stored functions are copied as they are. Those that passes made go through `finish`."""
    graph = schema.new("GraphDef")
    graph.versions.CopyFrom(versions)
    writer = _Writer(library, graph.library.function, finish)
    for node in nodes:
        inputs = (str(port) if port.output else port.node for port in node.inputs)
        writer.add_node(graph.node.add(), node, inputs)
    writer.add_functions()
    if not graph.library.function:
        graph.ClearField("library")
    return graph


def used_ops(graph: Message) -> set[str]:
    bodies = (function.node_def for function in graph.library.function)
    return {node.op for nodes in (graph.node, *bodies) for node in nodes}


class _Writer:
    def __init__(
        self, library: StoredLibrary, functions: Message, finish: Callable[[Function], Function]
    ) -> None:
        self._library, self._functions, self._finish = library, functions, finish
        self._users: dict[str, Node | None] = {}
        """For each function, a node whose attrs give the types of its arguments and results."""
        self._pending: list[str] = []

    def add_node(self, message: Message, node: Node, inputs: Iterable[str]) -> None:
        definition = self._library.find_op(node.op)
        stored = node.attrs.stored if isinstance(node.attrs, NodeAttrs) else None
        if stored is not None and stored.op == node.op:
            message.CopyFrom(stored)
            del message.input[:]
            for name in [n for n, value in stored.attr.items() if _has_placeholder(value)]:
                del message.attr[name]
                if name in node.attrs:
                    _encode_attr(message.attr[name], node.attrs[name])
        else:
            defaults = definition.defaults if definition else {}
            for name, value in node.attrs.items():
                if name not in defaults or hashable(value) != hashable(defaults[name]):
                    _encode_attr(message.attr[name], value)
        for name in _STALE_HINTS if definition else _STALE_HINTS[:1]:
            if name in message.attr:
                del message.attr[name]
        message.name, message.op = node.name, node.op
        message.input.extend([*inputs, *(f"^{name}" for name in node.controls)])
        self._need(_named_functions(message), node)

    def _need(self, names: Iterable[str], user: Node | None) -> None:
        for name in names:
            if name in self._library and name not in self._users:
                self._users[name] = user
                self._pending.append(name)

    def add_functions(self) -> None:
        for name in self._pending:
            stored, user = self._library.stored(name), self._users[name]
            if stored is not None:
                self._functions.append(stored)
                self._need((f for node in stored.node_def for f in _named_functions(node)), None)
                self._need(self._alternatives(stored), None)
            else:
                assert user is not None  # no stored function refers to one that a pass made
                self._add_function(self._library.instantiate(FunctionRef(name)), user)

    def _alternatives(self, function: Message) -> Iterator[str]:
        """TensorFlow may swap a function for another of the same interface, such as cuDNN's."""
        if "api_implements" not in function.attr:
            return
        yield from (
            function.attr[key].s.decode() for key in _LINKED_FUNCTIONS if key in function.attr
        )
        for name in self._library.names():
            other = self._library.stored(name)
            if other and other.attr.get("api_implements") == function.attr["api_implements"]:
                yield name

    def _add_function(self, function: Function, user: Node) -> None:
        function = self._finish(function)
        message = self._functions.add()
        signature = message.signature
        signature.name = function.name
        argument_types, result_types = self._types(function, user)
        for name, dtype in zip(function.arguments, argument_types, strict=True):
            signature.input_arg.add(name=name, type=dtypes.to_number(dtype))
        for position, (port, dtype) in enumerate(zip(function.results, result_types, strict=True)):
            name = unused_name(f"result_{position}", function.nodes)
            signature.output_arg.add(name=name, type=dtypes.to_number(dtype))
            message.ret[name] = self._reference(function, port)
        for name in dict.fromkeys(function.control_results):
            if function.nodes[name].op != ARGUMENT:
                signature.control_output.append(name)
                message.control_ret[name] = name
        for node in function.nodes.values():
            if node.op != ARGUMENT:
                inputs = (self._reference(function, port) for port in node.inputs)
                self.add_node(message.node_def.add(), node, inputs)
                signature.is_stateful |= is_stateful(node, self._library)

    def _types(self, function: Function, user: Node) -> tuple[Sequence[DType], Sequence[DType]]:
        if "Tin" in user.attrs:
            return user.attrs["Tin"], user.attrs["Tout"]
        state = user.attrs["T"]
        if user.attrs["body"].name == function.name:
            return state, state
        (port,) = function.results
        node = function.nodes[port.node]
        definition = self._library.find_op(node.op)
        if node.op == ARGUMENT or definition is None:
            return state, [state[function.arguments.index(node.name)]]
        return state, [definition.output_dtypes(node.attrs)[port.output]]

    def _reference(self, function: Function, port: Port) -> str:
        node = function.nodes[port.node]
        if node.op == ARGUMENT:
            return node.name
        definition = self._library.find_op(node.op)
        for name, positions in definition.output_ranges(node.attrs).items() if definition else ():
            if port.output in positions:
                return f"{node.name}:{name}:{port.output - positions.start}"
        raise InternalError(f"function {function.name!r} has no name for tensor {port}")


def _references(value: Message) -> Sequence[Message]:
    kind = value.WhichOneof("kind")
    return [value.func] if kind == "func" else value.list.func if kind == "list" else ()


def _has_placeholder(value: Message) -> bool:
    inner = (each for function in _references(value) for each in function.attr.values())
    return bool(value.WhichOneof("kind") == "placeholder" or any(map(_has_placeholder, inner)))


def _named_functions(node: Message) -> Iterator[str]:
    """Its op too, which may be a function."""
    yield node.op
    values = [node.attr[name] for name in sorted(node.attr)]
    for value in values:
        for function in _references(value):
            yield function.name
            values += (function.attr[name] for name in sorted(function.attr))


def _encode_attr(message: Message, value: Any) -> None:
    if isinstance(value, list):
        message.list.SetInParent()
        for field, item in map(_encode_item, value):
            getattr(message.list, field).append(item)
        return
    field, item = _encode_item(value)
    if field in ("shape", "tensor", "func"):
        getattr(message, field).CopyFrom(item)
    else:
        setattr(message, field, item)


def _encode_item(value: Any) -> tuple[str, Any]:
    if isinstance(value, np.dtype):
        return "type", dtypes.to_number(value)
    if isinstance(value, np.ndarray):
        return "tensor", encode_compact_tensor(value)
    if value is None or isinstance(value, tuple):
        return "shape", encode_shape(value)
    if isinstance(value, FunctionRef):
        function = schema.new("FunctionRef", name=value.name)
        for name, attr in value.attrs.items():
            _encode_attr(function.attr[name], attr)
        return "func", function
    plain = value.item() if isinstance(value, np.generic) else value
    encoded = plain.encode("utf-8", "surrogateescape") if isinstance(plain, str) else plain
    return _FIELDS[type(plain)], encoded
