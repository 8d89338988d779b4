"""Compiles and runs one concrete function of TensorFlow's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context, record
from tensorflow.python.eager.forwardprop_util import pack_tangents

from headrace.backends.interface import Backend
from headrace.errors import FailedPreconditionError, UnimplementedError
from headrace.formats.saved_model.graph_def import parse_graph
from headrace.graph.model import Node, parse_port
from headrace.graph.traversal import reachable_nodes
from headrace.ops.registry import those_that_write
from headrace.runtime.call import Call
from headrace.runtime.log import Log
from headrace.runtime.session import Session
from headrace.runtime.settings import Settings
from headrace.tf_jit.state import Bound, State
from headrace.tf_jit.tensors import tensor_of, view_of


class Trace:
    def __init__(
        self, concrete: Any, state: State, settings: Settings, backend: Backend, log: Log
    ) -> None:
        self.concrete, self._state = concrete, state
        graph = parse_graph(concrete.graph.as_graph_def().SerializeToString())
        captured = list(concrete.captured_inputs)
        inputs = concrete.inputs[: len(concrete.inputs) - len(captured)]
        if any(x.dtype == tf.variant for x in (*concrete.inputs, *concrete.outputs)):
            raise UnimplementedError("a dataset or a list cannot enter or leave a jitted function")

        self.captures_late = bool(concrete.graph.deferred_internal_captures)
        """Whether Python code gives some of its captures anew for each call."""
        handles = []
        for inner, outer in zip(concrete.inputs[len(inputs) :], captured):
            if self.captures_late:
                inputs.append(inner)
            elif outer.dtype == tf.resource:
                inputs.append(inner)
                handles.append(outer)
            else:  # as a constant it is folded and packed
                name, attrs = inner.op.name, graph.nodes[inner.op.name].attrs
                constant = {"value": view_of(outer), "dtype": attrs["dtype"]}
                graph.nodes[name] = Node(name, "Const", attrs=constant)

        self._names = {id(v.handle): v.name.removesuffix(":0") for v in concrete.variables}
        self._is_trainable = bool(concrete.trainable_variables)
        self._handles, self._bound = handles, Bound(state, handles, self._names)
        self._takes_resources = any(x.dtype == tf.resource for x in inputs[: -len(handles) or None])
        self._dtypes = [x.dtype for x in concrete.outputs]
        session = Session(graph, settings)
        session.store, session.backend = state.store, backend
        ports = [[parse_port(x.name) for x in each] for each in (inputs, concrete.outputs)]
        targets = [op.name for op in concrete.graph.control_outputs]
        self._generator = _generator()
        self._call = Call(session, ports[0], ports[1], targets, log=log)
        reached = reachable_nodes(self._call.function, graph.library)
        self._writes = those_that_write(node.op for _, node in reached)

    def __call__(self, flat: Sequence[Any]) -> Any:
        """Takes a tensor or an array for each input of the concrete function."""
        if self.captures_late:
            flat = [*flat, *self.concrete.captured_inputs]
        if record.could_possibly_record():
            self._refuse_tape(flat)
        if self._takes_resources:
            flat = [*flat, *self._handles]
            bound = Bound(self._state, [x for x in flat if _is_handle(x)], self._names)
            values = iter(bound.values)
            arguments = [next(values) if _is_handle(x) else _as_array(x) for x in flat]
        else:
            bound = self._bound
            arguments = [*map(_as_array, flat), *bound.values]
        results = self._run(bound, arguments)
        return self.concrete.function_type.pack_output([*map(tensor_of, results, self._dtypes)])

    def _run(self, bound: Bound, arguments: list[Any]) -> list[Any]:
        with self._state.store.lock:
            self._follow_set_seed()
            if self._call.prepared.record.writes:
                with bound.updating(self._writes):
                    return self._call(arguments)
            bound.read()
        return self._call(arguments)

    def _follow_set_seed(self) -> None:
        """`tf.random.set_seed` makes a new generator, and has every random op start again."""
        if (generator := _generator()) is not self._generator:
            self._generator = generator
            for variable in self._call.session.variables.values():
                variable.start_again()

    def _refuse_tape(self, flat: Sequence[Any]) -> None:
        """Otherwise gradients would come out as None, or miss a term."""
        tensors = [x for x in (*flat, *self.concrete.captured_inputs) if tf.is_tensor(x)]
        is_watched = record.should_record_backprop(tensors) or pack_tangents(tensors).tangents
        if is_watched or self._is_trainable or self._takes_resources:
            raise FailedPreconditionError(
                "a gradient tape cannot see into a jitted function. Put the tape inside the "
                "function, or call it under tape.stop_recording()."
            )


def _generator() -> object:
    return getattr(context.context(), "_rng", None)


def _is_handle(value: Any) -> bool:
    return type(value) is not np.ndarray and value.dtype == tf.resource


def _as_array(value: Any) -> Any:
    return value if type(value) is np.ndarray else view_of(value)
