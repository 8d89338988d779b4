"""Constant folding: replace a node by its values, where constants or shapes decide them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array
from headrace.errors import MODEL_ERRORS
from headrace.graph.model import Function, Node
from headrace.graph.passes.editing import const, no_op
from headrace.ops.kernel import Kernel
from headrace.optimize.behaviour import COPIES
from headrace.optimize.inference import Outcome, is_splat
from headrace.optimize.scope import Scope
from headrace.optimize.sweep import Sweep

SIZE_LIMIT = 100 << 10
"""Bytes. A result may be larger only if the inputs are."""

SPLAT_LIMIT = 16 << 20
"""Bytes. A splat is small in the file, but TensorFlow fills it in even in an untaken branch."""

_JOIN_LIMIT = 16 << 20  # bytes; or joining a value with itself could double it at every node
_MAX_OPERAND_ELEMENTS = 1 << 28
_MOVES = frozenset({"Reshape", "Transpose", "ExpandDims", "Squeeze", "ConcatV2", "Pack", "Split"})
# Their integer inputs are data, and not sizes.
_NO_LARGER_THAN_INPUTS = frozenset(
    {"AsString", "Unique", "UniqueV2", "Where", "ListDiff", "Substr"}
)


def fold_constants(function: Function, scope: Scope) -> Function:
    """Nodes come after their inputs, so one sweep reaches the fixed point."""
    return Sweep(function, scope).run(_fold)


def _fold(sweep: Sweep, node: Node) -> None:
    if node.op == "Assert":
        condition = sweep.value(node.inputs[0])
        if condition is not None and condition.shape == () and condition:
            sweep.put(no_op(node.name, sweep.waits_for_inputs(node)))
        return
    kernel = sweep.behaviour(node).kernel
    # A copy of a constant would be stored twice. Its consumers see through it as it is.
    if kernel is None or node.op in COPIES or node.op == "IdentityN" or not kernel.output_count:
        return
    values = _values(sweep, node, kernel)
    types = sweep.behaviour(node).outputs
    if values is None or [x.dtype for x in values] != types:
        return
    # A quantized type equals its storage type, so a kernel may give either.
    values = [
        x.view(dtype) if dtype.metadata or x.dtype.metadata else x
        for x, dtype in zip(values, types)
    ]
    controls = sweep.waits_for_inputs(node)
    if len(values) == 1:
        sweep.put(const(node.name, values[0], controls))
    else:
        parts = [sweep.constant(node, f"folded_{i}", x, controls) for i, x in enumerate(values)]
        sweep.split(node, parts)


def _values(sweep: Sweep, node: Node, kernel: Kernel) -> Sequence[Array] | None:
    outcome = sweep.shapes.outcome(node.name)
    operands = [x for port in node.inputs if (x := sweep.value(port)) is not None]
    computes = node.op not in _MOVES
    if computes and len(operands) == len(node.inputs) and any(map(_has_denormals, operands)):
        return None
    values = [fact.value for fact in outcome.outputs if fact.value is not None]
    if outcome.can_fail or len(values) < kernel.output_count:
        if len(operands) < len(node.inputs) or sweep.work.fold_seconds <= 0:
            return None
        stored = list(map(_stored_bytes, operands))
        limit = max(SIZE_LIMIT, min(sum(stored), _JOIN_LIMIT), *stored)
        if _largest_result(sweep, node, outcome, operands) > limit:
            return None
        values = sweep.work.timed(lambda: _evaluate(kernel, operands))
        if not values or sum(map(_stored_bytes, values)) > limit:
            return None
    if any(is_splat(x) and x.nbytes > SPLAT_LIMIT for x in values):
        return None
    return values


def _largest_result(sweep: Sweep, node: Node, outcome: Outcome, operands: list[Array]) -> float:
    """A bound on the bytes that evaluating would allocate."""
    if outcome.has_shape_error or sum(x.size for x in operands) > _MAX_OPERAND_ELEMENTS:
        return math.inf
    types = sweep.behaviour(node).outputs
    if outcome.outputs and all(fact.is_static for fact in outcome.outputs):
        return sum(math.prod(x.shape or ()) * t.itemsize for x, t in zip(outcome.outputs, types))
    if node.op.startswith(("Decode", "Parse")):  # the bytes themselves say how large it is
        return math.inf
    # With no shapes to go by, any input may broadcast against any other, and any integer be a size.
    bound = math.prod(max(x.size, 1) for x in operands)
    if node.op not in _NO_LARGER_THAN_INPUTS:
        for x in operands:
            if dtypes.is_integer(x.dtype) and x.size:
                bound *= max(int(x.max()), -int(x.min()), 1) ** min(x.size, 8)
    return bound


def _evaluate(kernel: Kernel, operands: list[Array]) -> list[Array]:
    """Nothing for a node that fails, which is left to fail when it runs."""
    try:
        with np.errstate(all="ignore"):
            values = kernel.run(operands)
    except MODEL_ERRORS:
        return []
    return values if all(isinstance(x, np.ndarray) for x in values) else []


def _stored_bytes(array: Array) -> int:
    stored = array.flat[:1] if is_splat(array) else array
    return sum(map(len, stored.flat)) if array.dtype == dtypes.STRING else stored.nbytes


def _has_denormals(array: Array) -> bool:
    """Most of TensorFlow's kernels take them for zero, but not all that call libm."""
    if array.dtype.kind not in "fc" or array.dtype == dtypes.FLOAT16:
        return False
    magnitudes = np.abs(array.flat[:1] if is_splat(array) else array)
    return bool(((magnitudes > 0) & (magnitudes < np.finfo(array.dtype).tiny)).any())
