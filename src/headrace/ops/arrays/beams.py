"""The last step of a beam search from TensorFlow Addons, or from TF1's `tf.contrib.seq2seq`."""

from __future__ import annotations

from headrace.dtypes import INT64
from headrace.errors import InvalidArgumentError
from headrace.ir.core import Value
from headrace.ir.routine import Span, Vector, int32, routine
from headrace.ops.arrays.checks import require_rank, require_shape
from headrace.ops.builder import OpBuilder
from headrace.ops.registry import lowering


@routine
def _follow_parents(
    tokens: Span[int32],
    parents: Span[int32],
    lengths: Span[int32],
    end_token: int32,
    width: int,
    beams: Vector[int32],
) -> None:
    beams.resize(len(tokens), end_token)
    stride = len(lengths) * width
    for column in range(stride):
        length, first = (
            min(lengths[column // width], len(tokens) // stride),
            column // width * width,
        )
        parent = column - first
        for from_end in range(length):
            row = (length - 1 - from_end) * stride
            if not 0 <= parent < width:
                raise InvalidArgumentError(f"parent {parent} is not one of the {width} beams")
            beams[row + column], parent = (
                tokens[row + first + parent],
                parents[row + first + parent],
            )
        for time in range(1, length):
            if beams[(time - 1) * stride + column] == end_token:
                beams[time * stride + column] = end_token


@lowering("Addons>GatherTree", "GatherTree")
def gather_tree(
    b: OpBuilder, tokens: Value, parents: Value, lengths: Value, end_token: Value
) -> Value:
    """Tokens and parents are [time, batch, beam]."""
    require_shape(parents.shape, require_rank(tokens, 3, "step_ids").shape, "parent_ids")
    require_shape(lengths.shape, tokens.shape[1:2], "max_sequence_lengths")
    scalars = require_rank(end_token, 0, "end_token"), b.const(tokens.shape[2], INT64)
    return b.routine(_follow_parents, tokens, parents, lengths, *scalars, shapes=[tokens.shape])[0]
