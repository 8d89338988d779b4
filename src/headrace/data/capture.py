"""Takes a pipeline over from TensorFlow."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from headrace.data.live import (
    graph_of,
    graph_with_shapes,
    name_of,
    require_dataset,
    stages_of,
    tensorflow,
)
from headrace.data.pipeline import Pipeline, Watched
from headrace.data.settled import settle
from headrace.data.stored import Stored
from headrace.data.structure import describe
from headrace.dtypes import Array
from headrace.errors import FailedPreconditionError


def from_tensorflow(dataset: Any) -> Pipeline:
    """The same elements as a tf.data.Dataset, as NumPy arrays that headrace computes.

    Each pass starts from the current values of the variables that its functions use.
    """
    require_dataset(dataset)
    tf = tensorflow()
    if not tf.executing_eagerly():
        raise FailedPreconditionError("from_tensorflow works only outside tf.function and graphs")
    structure = describe(dataset.element_spec)
    if not all(isinstance(spec, tf.TensorSpec) for spec in tf.nest.flatten(dataset.element_spec)):
        dataset = dataset.map(tf.autograph.experimental.do_not_convert(_components))
    functions = [wrapper.function for stage in stages_of(dataset) for wrapper in stage._functions()]
    settle(graph := graph_of(dataset))
    shaped = {f.signature.name: f for f in graph_with_shapes(functions).library.function}
    for function in graph.library.function:
        if function.signature.name in shaped:
            function.CopyFrom(shaped[function.signature.name])
    watched = _name_variables(graph, {name_of(f): f.captured_inputs for f in functions})
    (result,) = (node for node in graph.node if node.op == "_Retval")
    output = result.input[0]
    graph.node.remove(result)
    return Pipeline(Stored(graph.SerializeToString(), output, structure, {}), None, watched)


def _components(*element: Any) -> tuple[Any, ...]:
    flat = tensorflow().nest.flatten(element, expand_composites=True)
    return tuple(x for x in flat if x is not None)


def _name_variables(graph: Any, captured: dict[str, list[Any]]) -> Watched:
    """The graph has a nameless copy of a variable for each use. Give the copies of one its name."""
    nodes = {node.name: node for node in graph.node}
    names: dict[int, str] = {}
    watched = {}
    for node in graph.node:
        functions = [value.func.name for value in node.attr.values() if value.func.name]
        if len(functions) != 1 or functions[0] not in captured:
            continue
        first = 1 + len(node.attr["Tstate"].list.type if "Tstate" in node.attr else ())
        for reference, handle in zip(node.input[first:], captured[functions[0]]):
            source = nodes[reference.partition(":")[0]]
            while source.op == "Identity":
                source = nodes[source.input[0].partition(":")[0]]
            if source.op == "VarHandleOp":
                name = names.setdefault(id(handle), f"variable_{len(names)}")
                source.attr["shared_name"].s = name.encode()
                watched[name] = functools.partial(_read, handle, source.attr["dtype"].type)
    return watched


def _read(handle: Any, dtype_number: int) -> Array:
    tf = tensorflow()
    value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.as_dtype(dtype_number))
    return np.array(value.numpy(), value.dtype.as_numpy_dtype)
