"""Rebuilds one of our functions in the TensorFlow graph that is being traced."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from headrace import dtypes
from headrace.data.live import tensorflow
from headrace.dtypes import DType
from headrace.graph.model import ARGUMENT, Function, FunctionRef, Library, Node, Port
from headrace.graph.traversal import topological_order
from headrace.vectorizer.effects import draws_by_seed
from headrace.vectorizer.emitter import definition_of, output_dtypes


class Replay:
    def __init__(self, library: Library, originals: Sequence[Any], stored: set[str]) -> None:
        """`stored` names the functions that came with the concrete functions `originals`."""
        self._library, self._originals, self._stored = library, originals, stored

    def call(self, function: Function, arguments: Sequence[Any]) -> list[Any]:
        graph = tensorflow().compat.v1.get_default_graph()
        tensors = {Port(name): x for name, x in zip(function.arguments, arguments, strict=True)}
        operations: dict[str, Any] = {}
        for node in topological_order(function):
            if node.op == ARGUMENT:
                continue
            inputs, types = [tensors[x] for x in node.inputs], [*map(_dtype, output_dtypes(node))]
            is_in_turn = node.op == "MapDefun" and draws_by_seed(node, self._library)
            attrs = {} if is_in_turn else self._attrs(node, graph)
            with graph.control_dependencies([operations[name] for name in node.controls]):
                operation = operations[node.name] = (
                    self._in_turn(node, inputs, types)
                    if is_in_turn
                    else graph.create_op(
                        node.op, inputs, types, name=node.name.lstrip("_/"), attrs=attrs
                    )
                )
            tensors.update((Port(node.name, i), x) for i, x in enumerate(operation.outputs))
        with graph.control_dependencies([operations[name] for name in function.control_results]):
            return [tensorflow().identity(tensors[port]) for port in function.results]

    def _in_turn(self, node: Node, inputs: list[Any], types: list[Any]) -> Any:
        """An op that gives what this MapDefun does. TensorFlow's own runs its rows in any order."""
        tf, count = tensorflow(), len(node.attrs["Targuments"])
        function = self._library.instantiate(node.attrs["f"])
        results = tf.map_fn(
            tf.autograph.experimental.do_not_convert(
                lambda row: self.call(function, [*row, *inputs[count:]])
            ),
            inputs[:count],
            parallel_iterations=1,
            fn_output_signature=types,
        )
        return tf.identity_n(results)[0].op

    def _attrs(self, node: Node, graph: Any) -> dict[str, Any]:
        from tensorflow.python.framework.op_def_library import value_to_attr_value

        attrs = {
            name: value_to_attr_value(self._value(node.attrs[name], node, graph), attr.type, name)
            for name, attr in definition_of(node.op).attrs.items()
            # An older TensorFlow may not know an attr that has its default.
            if attr.required or not _is_default(node.attrs[name], attr.default)
        }
        for value in attrs.values():
            if value.WhichOneof("value") is None:  # an empty list has to say that it is one
                value.list.SetInParent()
        return attrs

    def _value(self, value: Any, node: Node, graph: Any) -> Any:
        tf = tensorflow()
        if isinstance(value, list):
            return [self._value(item, node, graph) for item in value]
        if isinstance(value, FunctionRef):
            return self._function(value, node, graph)
        if isinstance(value, np.dtype):
            return _dtype(value)
        if isinstance(value, np.ndarray):
            return tf.make_tensor_proto(value, _dtype(value.dtype), value.shape)
        if isinstance(value, str):
            return value.encode(errors="surrogateescape")
        return tf.TensorShape(value) if value is None or isinstance(value, tuple) else value

    def _function(self, reference: FunctionRef, node: Node, graph: Any) -> Any:
        tf = tensorflow()
        if reference.name in self._stored:
            for original in self._originals:
                original.add_to_graph(graph)
            return reference.name
        function = self._library.instantiate(reference)
        # A branch does not get the condition, and every other callee gets all of the inputs.
        types = definition_of(node.op).input_dtypes(node.attrs)[-len(function.arguments) :]

        def vectorized(*arguments: Any) -> list[Any]:
            return self.call(function, arguments)

        specs = [tf.TensorSpec(None, _dtype(dtype)) for dtype in types]
        return tf.function(vectorized, autograph=False).get_concrete_function(*specs)


def _dtype(dtype: DType) -> Any:
    return tensorflow().as_dtype(dtypes.to_number(dtype))


def _is_default(value: Any, default: Any) -> bool:
    return isinstance(value, str | int | float) and value == default
