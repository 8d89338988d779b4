"""Converts a live tf.data.Dataset into a pipeline that headrace runs."""

from __future__ import annotations

from typing import Any

from headrace.data.live import (
    graph_of,
    graph_with_shapes,
    name_of,
    require_dataset,
    stages_of,
    tensorflow,
)
from headrace.data.pipeline import Pipeline
from headrace.data.settled import settle
from headrace.data.stored import Stored
from headrace.data.structure import describe
from headrace.errors import FailedPreconditionError, translate_errors


@translate_errors()
def from_tensorflow(dataset: Any) -> Pipeline:
    """The same elements as a tf.data.Dataset, as NumPy arrays that headrace computes.

    It reads and writes the variables and the mutable tables that its functions use.
    """
    require_dataset(dataset)
    from headrace.data.link import Link  # it imports TensorFlow

    tf = tensorflow()
    if not tf.executing_eagerly():
        raise FailedPreconditionError("from_tensorflow works only outside tf.function and graphs")
    structure = describe(dataset.element_spec)
    if not all(isinstance(spec, tf.TensorSpec) for spec in tf.nest.flatten(dataset.element_spec)):
        dataset = dataset.map(tf.autograph.experimental.do_not_convert(_components))
    functions = [wrapper.function for stage in stages_of(dataset) for wrapper in stage._functions()]
    settle(graph := graph_of(dataset))
    _store_variants(graph)
    shaped = {f.signature.name: f for f in graph_with_shapes(functions).library.function}
    for function in graph.library.function:
        if function.signature.name in shaped:
            function.CopyFrom(shaped[function.signature.name])
    link = Link(dataset, graph, {name_of(f): f.captured_inputs for f in functions})
    (result,) = (node for node in graph.node if node.op == "_Retval")
    output = result.input[0]
    graph.node.remove(result)
    return Pipeline(Stored(graph.SerializeToString(), output, structure, {}), None, link)


def _store_variants(graph: Any) -> None:
    """Slices of a sparse or a ragged tensor are constants that no array can hold."""
    for node in graph.node:
        if node.op == "Const" and node.attr["dtype"].type == tensorflow().variant.as_datatype_enum:
            serialized = node.attr["value"].tensor.SerializeToString()
            node.ClearField("attr")
            node.op, node.attr["serialized"].s = "_StoredVariants", serialized


def _components(*element: Any) -> tuple[Any, ...]:
    flat = tensorflow().nest.flatten(element, expand_composites=True)
    return tuple(x for x in flat if x is not None)
