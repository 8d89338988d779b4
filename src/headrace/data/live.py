"""Reading TensorFlow's own dataset objects. TensorFlow has no public interface for that."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from typing import Any

from headrace.errors import InvalidArgumentError, UnimplementedError


def tensorflow() -> Any:
    """Whoever has a dataset has imported it."""
    return sys.modules.get("tensorflow")


def require_dataset(dataset: Any) -> None:
    tf = tensorflow()
    if tf is None or not isinstance(dataset, tf.data.Dataset):
        raise InvalidArgumentError(f"expected a tf.data.Dataset, not {type(dataset).__name__}")


def stages_of(dataset: Any) -> Iterator[Any]:
    """Each once, the last stage first."""
    pending, seen = [dataset], {id(dataset)}
    while pending:
        yield (stage := pending.pop())
        for source in stage._inputs():
            if id(source) not in seen:
                seen.add(id(source))
                pending.append(source)


def graph_of(dataset: Any) -> Any:
    """A GraphDef with all its stages and tensors, whose `_Retval` node takes the dataset."""
    tf = tensorflow()
    ignore_state = tf.data.experimental.ExternalStatePolicy.IGNORE
    try:
        data = dataset._as_serialized_graph(external_state_policy=ignore_state).numpy()
    except tf.errors.OpError as error:
        problem = f"TensorFlow cannot write this pipeline as a graph: {error.message}"
        raise UnimplementedError(problem) from None
    return tf.compat.v1.GraphDef.FromString(data)


def graph_with_shapes(functions: Iterable[Any]) -> Any:
    """A GraphDef whose library has these concrete functions, with the shapes of their tensors."""
    graph = tensorflow().Graph()
    for function in functions:
        function.add_to_graph(graph)
    return graph.as_graph_def(add_shapes=True)


def name_of(function: Any) -> str:
    return str(tensorflow().compat.as_str(function.name))
