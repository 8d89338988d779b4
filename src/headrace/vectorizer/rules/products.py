"""Matrix products."""

from __future__ import annotations

import string

from headrace.graph.model import Node
from headrace.vectorizer.batch import Batch
from headrace.vectorizer.registry import rule
from headrace.vectorizer.values import Declined, Tensor, Value


@rule("MatMul")
def matmul(b: Batch, node: Node, x: Value, y: Value) -> Tensor:
    if x.rank != 2 or y.rank != 2:
        raise Declined("its inputs are not matrices")
    left, right = (
        b.op("Transpose", m, [0, 2, 1] if m.is_stacked else [1, 0])
        if node.attrs[flag]
        else m.tensor
        for m, flag in ((x, "transpose_a"), (y, "transpose_b"))
    )
    if y.is_stacked:
        return b.op("BatchMatMulV2", left, right)
    height = b.size(left, 1)
    tall = b.op("Pack", [b.op("Mul", b.count(), height), b.size(left, 2)])
    product = b.op("MatMul", b.op("Reshape", left, tall), right)
    return b.op("Reshape", product, b.op("Pack", [b.count(), height, b.size(right, 1)]))


@rule("BatchMatMulV2", "BatchMatMulV3")
def batch_matmul(b: Batch, node: Node, x: Value, y: Value) -> list[Tensor]:
    if min(x.rank, y.rank) < 2:
        raise Declined("its inputs are not matrices")
    return b.copy(node, *b.aligned([x, y]))


@rule("Einsum")
def einsum(b: Batch, node: Node, *inputs: Value) -> list[Tensor]:
    equation: str = node.attrs["equation"]
    label = next((letter for letter in string.ascii_letters if letter not in equation), None)
    if label is None or "->" not in equation:
        raise Declined("its equation has no label to spare")
    operands, result = equation.split("->")
    terms = [label * x.is_stacked + term for x, term in zip(inputs, operands.split(","))]
    return b.copy(node, *inputs, equation=f"{','.join(terms)}->{label}{result}")
