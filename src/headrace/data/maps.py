"""Turns a chain of TensorFlow's map functions into one function of a batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from headrace import dtypes
from headrace.data.live import graph_with_shapes, name_of, tensorflow
from headrace.data.replay import Replay
from headrace.dtypes import DType
from headrace.formats.saved_model.graph_def import parse_graph
from headrace.graph.model import FunctionRef, PartialShape
from headrace.vectorizer.effects import draws_by_seed
from headrace.vectorizer.emitter import Emitter
from headrace.vectorizer.values import Declined, is_complete, is_opaque
from headrace.vectorizer.vectorize import Parameter, vectorize

_INLINE_CONSTANT = 64  # elements


def flat_specs(element_spec: Any) -> list[Any]:
    from tensorflow.python.data.util import structure

    return list(structure.get_flat_tensor_specs(element_spec))


def _dtype(x: Any) -> DType:
    return dtypes.from_number(x.dtype.as_datatype_enum)


def _shape(x: Any) -> PartialShape:
    return None if x.shape.rank is None else tuple(x.shape.as_list())


def _captured(x: Any) -> Parameter:
    dtype, shape = _dtype(x), _shape(x)
    is_small = is_complete(shape) and x.shape.num_elements() <= _INLINE_CONSTANT
    is_constant = is_small and dtypes.is_integer(dtype)  # it may be an axis or a size
    return Parameter(dtype, shape, True, tensorflow().get_static_value(x) if is_constant else None)


class BatchedMaps:
    """Call it while a map over batches is traced. Raises Declined if there is no such function."""

    def __init__(self, maps: Sequence[Any]) -> None:
        specs = flat_specs(maps[0]._input_dataset.element_spec)
        self._output_spec = maps[-1]._map_func.output_structure
        if any(is_opaque(_dtype(x)) for x in (*specs, *flat_specs(self._output_spec))):
            raise Declined("its elements are not plain tensors")
        if not specs or not all(is_complete(_shape(spec)) for spec in specs):
            raise Declined("the elements may differ in shape before it, so they cannot be batched")
        functions = [stage._map_func.function for stage in maps]
        graph = graph_with_shapes(functions)
        library = parse_graph(graph.SerializeToString()).library
        self._captured = [x for function in functions for x in function.captured_inputs]
        self._replay = Replay(
            library, functions, {f.signature.name for f in graph.library.function}
        )

        chain = Emitter("maps")
        values = [chain.argument(_dtype(spec)) for spec in specs]
        for position, function in enumerate(functions):
            chain.scope = f"map_{position + 1}"
            inputs = values + [chain.argument(_dtype(x)) for x in function.captured_inputs]
            callee, types = FunctionRef(name_of(function)), list(map(_dtype, function.outputs))
            values = chain.ops("StatefulPartitionedCall", inputs, f=callee, Tout=types)
            chain.keep_last()
        parameters = [Parameter(_dtype(spec), _shape(spec)) for spec in specs]
        parameters += map(_captured, self._captured)
        whole = chain.finish(values)
        self.result = vectorize(whole, library, parameters, is_batched=True)
        self.has_seeded_draws = any(draws_by_seed(x, library) for x in whole.nodes.values())

    def __call__(self, *element: Any) -> Any:
        from tensorflow.python.data.util import structure

        tf = tensorflow()
        columns = [x for x in tf.nest.flatten(element) if x is not None]
        results = self._replay.call(self.result.function, [*columns, *self._captured])
        for result, spec in zip(results, flat_specs(self._output_spec), strict=True):
            result.set_shape(columns[0].shape[:1].concatenate(spec.shape))
        batch_spec = tf.nest.map_structure(lambda spec: spec._batch(None), self._output_spec)
        return structure.from_compatible_tensor_list(batch_spec, results)
