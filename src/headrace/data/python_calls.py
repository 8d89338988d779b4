"""Lets a pipeline call the user's own Python, as `from_generator` and `py_function` have it."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from headrace import dtypes
from headrace.dtypes import Array, DType
from headrace.tf_jit.tensors import our_errors, tensor_of, view_of
from headrace.vectorizer.effects import PYTHON_CALLS


class PythonCalls:
    def __init__(self, dataset: Any, graph: Any) -> None:
        """Turns the graph's calls into ops of headrace's own."""
        self._dataset = dataset  # TensorFlow forgets a function when its dataset goes
        nodes = [x for f in graph.library.function for x in f.node_def if x.op in PYTHON_CALLS]
        self.count = len(nodes)
        for node in nodes:
            node.attr["op"].s, node.op = node.op.encode(), "_LivePython"
            node.attr.pop("is_async", None)

    def __call__(self, op: str, token: str, inputs: list[Array], types: list[DType]) -> list[Array]:
        """The token means something only to TensorFlow, which keeps the functions."""
        kinds = [tf.as_dtype(dtypes.to_number(dtype)) for dtype in types]
        with our_errors():
            results = getattr(tf.raw_ops, op)(
                input=[*map(tensor_of, inputs)], token=token, Tout=kinds
            )
        return [view_of(x).copy() for x in results or ()]
