"""The vectoriser's entry point."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array, DType
from headrace.errors import MODEL_ERRORS
from headrace.graph.model import Function, FunctionRef, Library, PartialShape
from headrace.ops.tables.storage import Table
from headrace.state.resources import Variable
from headrace.vectorizer import rules  # noqa: F401  (fills the registry)
from headrace.vectorizer.batch import Batch
from headrace.vectorizer.convert import convert, flattened
from headrace.vectorizer.effects import cannot_fail, refuse_effects
from headrace.vectorizer.values import Declined, Fallback, Value, is_opaque


class Parameter(NamedTuple):
    dtype: DType
    shape: PartialShape
    is_captured: bool = False
    """One value for all elements. The others get a batch axis."""
    constant: Array | None = None


@dataclass(frozen=True)
class Vectorized:
    function: Function
    is_ragged: tuple[bool, ...]
    """For each result of the original. A ragged one is two: the rows joined, and their lengths."""
    fallbacks: tuple[Fallback, ...]
    rules_applied: int
    can_fail: bool


def vectorize(
    function: Function, library: Library, parameters: Sequence[Parameter], *, is_batched: bool
) -> Vectorized:
    """A function of one or more rows, which gives what `function` gives for each.

    Shapes come from the nodes' `_output_shapes`. `is_batched` says that the results are to be
    stacked anyway, so the new function may fail where they differ in shape. Raises Declined if
    there is no such function.
    """
    refuse_effects(function, library)
    b = Batch(f"{function.name}_batched", library)
    arguments = []
    for dtype, shape, is_captured, constant in parameters:
        if is_opaque(dtype) and not is_captured:
            raise Declined("the elements are not plain tensors")
        tensor = b.argument(dtype)
        tensor = tensor if constant is None else b.const(constant, dtype)
        arguments.append(Value(tensor, shape, not is_captured))
    b.rows = next(x.tensor for x in arguments if x.is_stacked)
    flat = flattened(function, library)
    values = convert(b, flat, arguments, range(len(flat.results)) if is_batched else ())
    results = [part for x in values for part in (b.stacked(x), x.lengths) if part]
    is_ragged = tuple(x.lengths is not None for x in values)
    return Vectorized(
        b.finish(results), is_ragged, tuple(b.fallbacks), b.rules_applied, not cannot_fail(flat)
    )


def for_arrays(
    function: Function, library: Library, columns: Sequence[Array], captured: Sequence[Any]
) -> tuple[FunctionRef, Sequence[bool]] | None:
    """For rows shaped like those of `columns`. The caller goes row by row where a batch fails."""
    parameters = [Parameter(column.dtype, column.shape[1:]) for column in columns]
    for x in captured:
        if isinstance(x, np.ndarray):
            parameters.append(Parameter(x.dtype, x.shape, True))
        else:
            is_resource = isinstance(x, Variable | Table)
            parameters.append(
                Parameter(dtypes.RESOURCE if is_resource else dtypes.VARIANT, (), True)
            )
    if len(parameters) != len(function.arguments):
        return None
    # Results of unknown shape mostly have one shape, but are not worth a try if they are ragged.
    for is_batched in (False, True):
        with contextlib.suppress(Declined, *MODEL_ERRORS):
            result = vectorize(function, library, parameters, is_batched=is_batched)
            return library.define(result.function), result.is_ragged
    return None
