"""Random ops draw once for the whole batch, so each row gets numbers of its own."""

from __future__ import annotations

from headrace.graph.model import Node
from headrace.vectorizer.batch import Batch
from headrace.vectorizer.registry import rule
from headrace.vectorizer.values import Tensor, Value


@rule("RandomUniform", "RandomStandardNormal", "TruncatedNormal", "RandomUniformInt")
def draw(b: Batch, node: Node, shape: Value, *limits: Value) -> list[Tensor]:
    whole = b.batch_shape(b.shared(shape, "shape"))
    return b.copy(node, whole, *(b.shared(limit, "range") for limit in limits))
