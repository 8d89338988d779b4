"""The ops that apply a forest to a batch of features."""

from __future__ import annotations

from headrace.dtypes import FLOAT32, INT32
from headrace.errors import InvalidArgumentError, NotFoundError
from headrace.ir import strings
from headrace.ir.core import Value
from headrace.ops.builder import OpBuilder
from headrace.ops.forests.layout import Parts
from headrace.ops.forests.loading import ForestHandle, forest_named, forest_of
from headrace.ops.forests.scoring import Batch, by_stretches, predictions
from headrace.ops.registry import lowering


def _read(b: OpBuilder, handle: Value | ForestHandle) -> Parts[Value]:
    variables = forest_of(handle).parts
    if not all(map(b.is_initialized, variables)):
        raise NotFoundError("the forest has not been loaded")
    return Parts(*map(b.read, variables))


@lowering("SimpleMLInferenceOpWithHandle", harmless=True)
def predict(b: OpBuilder, *inputs: Value, dense_output_dim: int) -> tuple[Value, Value]:
    return _predict(b, _read(b, inputs[-1]), Batch(*inputs[:-1]), dense_output_dim)


@lowering("SimpleMLInferenceOp", harmless=True)
def predict_by_name(
    b: OpBuilder, *features: Value, model_identifier: str, dense_output_dim: int
) -> tuple[Value, Value]:
    forest = _read(b, forest_named(b.context, model_identifier))
    return _predict(b, forest, Batch(*features), dense_output_dim)


def _predict(b: OpBuilder, forest: Parts[Value], batch: Batch, width: int) -> tuple[Value, Value]:
    if forest.label_spans.size != width:
        problem = f"dense_output_dim is {width}, but the forest gives {forest.label_spans.size}"
        raise InvalidArgumentError(problem)
    found = by_stretches(b, forest, batch, width, FLOAT32, lambda x: predictions(b, forest, x))
    return found, strings.packed(b, forest.label_spans, forest.label_bytes)


@lowering("SimpleMLInferenceLeafIndexOpWithHandle", harmless=True)
def leaf_indices(b: OpBuilder, *inputs: Value) -> Value:
    forest, batch = _read(b, inputs[-1]), Batch(*inputs[:-1])
    firsts = forest.first_leaves
    return by_stretches(
        b, forest, batch, firsts.size, INT32, lambda x: b.transpose(x, [1, 0]) - firsts
    )
