"""The functions of a GraphDef, each decoded when it is first called."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from headrace import dtypes
from headrace.errors import InvalidArgumentError, NotFoundError, ResourceExhaustedError
from headrace.forking import new_lock
from headrace.formats.saved_model.function_def import decode_function, unused_name
from headrace.formats.saved_model.op_list import decode_op_def
from headrace.formats.schema import Message
from headrace.graph import custom, op_table
from headrace.graph.model import Function, FunctionRef, Node
from headrace.graph.opdef import OpDef

# A function that passes its attrs on to itself, wrapped or shuffled, stands for endless others.
MAX_INSTANCES = 1024
MAX_FUNCTIONS_IN_ATTRS = 64


class StoredLibrary:
    """Implements `Library`. `custom_ops` are the op definitions that came with the file."""

    def __init__(self, functions: Iterable[Message] = (), custom_ops: Iterable[Message] = ()):
        self._stored: dict[str, Message] = {}
        for function in functions:
            name = function.signature.name
            if name in self._stored and self._stored[name] != function:
                raise InvalidArgumentError(f"two different functions are named {name!r}")
            self._stored[name] = function
        self._custom_ops = {op.name: op for op in custom_ops}
        self.registered_ops: Mapping[str, custom.CustomOp] = dict(custom.REGISTERED)
        self.gradients: Mapping[str, str] = {}
        self._op_defs: dict[str, OpDef | None] = {}
        self._instances: dict[Hashable, Function] = {}
        self._instance_counts: Counter[str] = Counter()
        self._defined: dict[str, Function] = {}
        self._naming = new_lock()

    def __contains__(self, name: object, /) -> bool:
        return name in self._stored or name in self._defined

    def names(self) -> list[str]:
        return [*self._stored, *self._defined]

    def stored(self, name: str) -> Message | None:
        """The FunctionDef, unless a pass made the function."""
        return self._stored.get(name)

    def instantiate(self, function: FunctionRef) -> Function:
        if function.name in self._defined:
            return self._defined[function.name]
        if function.name not in self._stored:
            raise NotFoundError(f"the graph has no function named {function.name!r}")
        # Attrs with an underscore are hints to TensorFlow's runtime, which bodies cannot name.
        attrs = {name: function.attrs[name] for name in function.attrs if name[:1] != "_"}
        _require_few_functions(function.name, attrs)
        key = (function.name, hashable(attrs))
        if key not in self._instances:
            if self._instance_counts[function.name] >= MAX_INSTANCES:
                many = f"more than {MAX_INSTANCES} sets of attrs"
                raise ResourceExhaustedError(f"function {function.name!r} is called with {many}")
            instance = decode_function(self._stored[function.name], attrs, self.find_op)
            if self.gradients:
                nodes = instance.nodes.items()
                instance.nodes = {name: self.with_gradient_called(node) for name, node in nodes}
            self._instances.setdefault(key, instance)
            self._instance_counts[function.name] += 1
        return self._instances[key]

    def with_gradient_called(self, node: Node) -> Node:
        """A `SymbolicGradient` of a function that was given its gradient is a call of that."""
        function = node.attrs.get("f") if node.op == "SymbolicGradient" else None
        if not isinstance(function, FunctionRef) or function.name not in self.gradients:
            return node
        gradient = FunctionRef(self.gradients[function.name], function.attrs)
        attrs = {**node.attrs, "f": gradient, "config": "", "config_proto": "", "executor_type": ""}
        return dataclasses.replace(node, op="StatefulPartitionedCall", attrs=attrs)

    def define(self, function: Function) -> FunctionRef:
        with self._naming:
            # A function hides the op of the same name.
            is_op = function.name in op_table.names()
            name = unused_name(f"{function.name}_function" if is_op else function.name, self)
            if name != function.name:
                function = dataclasses.replace(function, name=name)
            self._defined[name] = function
        return FunctionRef(name)

    def find_op(self, op: str) -> OpDef | None:
        """What a node's op means here: a stored function, a built-in op, or a custom op."""
        if op not in self._op_defs:
            if not op.isprintable():  # messages show op names as they are
                raise InvalidArgumentError(f"{op!r} is not the name of an op")
            if op in self._stored:
                self._op_defs[op] = decode_op_def(self._stored[op].signature)
            elif op in self._custom_ops and op not in op_table.names():
                self._op_defs[op] = decode_op_def(self._custom_ops[op])
            elif op in self.registered_ops and op not in op_table.names():
                self._op_defs[op] = self.registered_ops[op].definition
            else:
                self._op_defs[op] = op_table.find(op)
        return self._op_defs[op]


def _require_few_functions(name: str, attrs: Mapping[str, Any]) -> None:
    values, count = list(attrs.values()), 0
    for value in values:
        if isinstance(value, list):
            values += value
        elif isinstance(value, FunctionRef):
            values += value.attrs.values()
            if (count := count + 1) > MAX_FUNCTIONS_IN_ATTRS:
                many = f"more than {MAX_FUNCTIONS_IN_ATTRS} functions"
                raise ResourceExhaustedError(f"the attrs of function {name!r} nest {many}")


def hashable(value: Any) -> Hashable:
    """Equal only for values that are interchangeable: 1 and True are not, nor 0.0 and -0.0."""
    if isinstance(value, Mapping):
        return tuple((name, hashable(value[name])) for name in sorted(value))
    if isinstance(value, list):
        return ("list", *map(hashable, value))
    if isinstance(value, FunctionRef):
        return ("func", value.name, hashable(value.attrs))
    if isinstance(value, np.dtype):
        return ("type", dtypes.name(value))
    if isinstance(value, np.ndarray):
        # A splat may be huge, but one element says it all.
        stored = value if any(value.strides) else value.flat[:1]
        content = tuple(stored.flat) if value.dtype == dtypes.STRING else stored.tobytes()
        return ("tensor", dtypes.name(value.dtype), value.shape, content)
    return repr(value)
