"""Einsum, as diagonals, sums, transposes and at most one `dot`."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from headrace.errors import InvalidArgumentError
from headrace.ir import sizes
from headrace.ir.core import Value
from headrace.ir.shaping import broadcast_shapes
from headrace.ir.sizes import Shape, Size
from headrace.ops.builder import OpBuilder
from headrace.ops.registry import lowering

_ELLIPSIS = "..."

Label = str | int
"""A letter, or for an axis under the ellipsis its negative position there."""


class _Term(NamedTuple):
    value: Value
    labels: list[Label]

    def arranged(self, b: OpBuilder, labels: Sequence[Label]) -> Value:
        return b.transpose(self.value, map(self.labels.index, labels))


@functools.cache
def _parse(equation: str) -> tuple[list[list[str]], list[str]]:
    """The subscripts of each input, and those of the output."""
    sides = equation.split("->")
    if len(sides) != 2 or sides[0].count(",") > 1:
        raise InvalidArgumentError(f"{equation!r} must have one or two inputs and one '->'")
    *inputs, output = (re.findall(r"\.\.\.|.", part) for part in (*sides[0].split(","), sides[1]))
    if any("." in part or part.count(_ELLIPSIS) > 1 for part in (*inputs, output)):
        raise InvalidArgumentError(f"{equation!r} has a stray '.'")
    if unknown := set(output).difference(*inputs, [_ELLIPSIS]):
        raise InvalidArgumentError(f"no input of {equation!r} has the labels {sorted(unknown)}")
    return inputs, output


def _validate(*, equation: str) -> None:
    _parse(equation)


def _expand(subscripts: Sequence[str], unnamed: int) -> list[Label]:
    expansions = (range(-unnamed, 0) if item == _ELLIPSIS else [item] for item in subscripts)
    return [label for expansion in expansions for label in expansion]


def _label(x: Value, subscripts: Sequence[str]) -> _Term:
    labels = _expand(subscripts, x.rank - len(subscripts) + 1)
    if len(labels) != x.rank:
        raise InvalidArgumentError(f"{''.join(subscripts)!r} does not fit shape {list(x.shape)}")
    return _Term(x, labels)


def _check_sizes(terms: Sequence[_Term]) -> None:
    seen: dict[Label, Size] = {}
    for term in terms:
        for label, size in zip(term.labels, term.value.shape):
            if isinstance(label, str) and seen.setdefault(label, size) != size:
                raise InvalidArgumentError(f"label {label!r} has sizes {seen[label]} and {size}")


def _unnamed_shape(term: _Term) -> Shape:
    return tuple(n for label, n in zip(term.labels, term.value.shape) if isinstance(label, int))


def _align_unnamed(b: OpBuilder, term: _Term, unnamed: Shape) -> _Term:
    """Drop the axes under the ellipsis that broadcast, so that the other term alone has them."""
    stretched = [
        axis
        for axis, (label, size) in enumerate(zip(term.labels, term.value.shape))
        if isinstance(label, int)
        and not sizes.same(size, unnamed[label])
        and size != unnamed[label]
    ]
    return _Term(b.squeeze(term.value, stretched), _without(term.labels, stretched))


def _without(labels: Sequence[Label], axes: Sequence[int]) -> list[Label]:
    return [label for axis, label in enumerate(labels) if axis not in axes]


def _take_diagonals(b: OpBuilder, term: _Term) -> _Term:
    for label in dict.fromkeys(term.labels):
        axes = [axis for axis, other in enumerate(term.labels) if other == label]
        if len(axes) > 1:
            rest = [axis for axis in range(term.value.rank) if axis not in axes]
            along = [b.iota(term.value.shape[axes[0]])] * len(axes)
            diagonal = b.gather(b.transpose(term.value, axes + rest), *along)
            term = _Term(diagonal, [label, *_without(term.labels, axes)])
    return term


def _sum_unless(b: OpBuilder, term: _Term, needed: Sequence[Label]) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in needed]
    return _Term(b.sum(term.value, axes), _without(term.labels, axes)) if axes else term


def _contract(b: OpBuilder, left: _Term, right: _Term, output: Sequence[Label]) -> _Term:
    left = _sum_unless(b, left, [*right.labels, *output])
    right = _sum_unless(b, right, [*left.labels, *output])
    batch = [label for label in output if label in left.labels and label in right.labels]
    rows = [label for label in output if label not in right.labels]
    columns = [label for label in output if label not in left.labels]
    summed = [label for label in right.labels if label not in output]
    x, y = left.arranged(b, batch + rows + summed), right.arranged(b, batch + summed + columns)
    if summed:
        product = b.dot(x, y, len(batch), len(summed))
    else:
        product = x[(..., *[None] * len(columns))] * b.reshape(
            y, (*y.shape[: len(batch)], *[1] * len(rows), *y.shape[len(batch) :])
        )
    return _Term(product, batch + rows + columns)


def _spread_on_diagonals(b: OpBuilder, x: Value, output: Sequence[Label]) -> Value:
    """A label that the output repeats fills a diagonal, with zeros elsewhere."""
    for axis, label in enumerate(output):
        if (first := output.index(label)) < axis:
            x = b.expand_dims(x, axis)
            shape = (*x.shape[:axis], x.shape[first], *x.shape[axis + 1 :])
            x = b.select(b.equal(b.positions(shape, first), b.positions(shape, axis)), x, 0)
    return x


@lowering("Einsum", validate=_validate)
def einsum(b: OpBuilder, inputs: list[Value], *, equation: str) -> Value:
    input_subscripts, output_subscripts = _parse(equation)
    if len(inputs) != len(input_subscripts):
        raise InvalidArgumentError(f"{equation!r} does not take {len(inputs)} inputs")
    terms = list(map(_label, map(b.widen, inputs), input_subscripts))
    _check_sizes(terms)
    unnamed = broadcast_shapes(*map(_unnamed_shape, terms))
    if unnamed and _ELLIPSIS not in output_subscripts:
        raise InvalidArgumentError(f"the output of {equation!r} needs an ellipsis")
    output = _expand(output_subscripts, len(unnamed))
    distinct = list(dict.fromkeys(output))
    terms = [_take_diagonals(b, _align_unnamed(b, term, unnamed)) for term in terms]
    if len(terms) == 1:
        result = _sum_unless(b, terms[0], distinct)
    else:
        result = _contract(b, terms[0], terms[1], distinct)
    return b.convert(_spread_on_diagonals(b, result.arranged(b, distinct), output), inputs[0].dtype)
