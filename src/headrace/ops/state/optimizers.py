"""Runs an update rule as each of its ops: dense or on chosen rows, on either kind of variable."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from headrace.dtypes import DType
from headrace.graph import op_table
from headrace.ir.core import Value
from headrace.ops.arrays.checks import check_range, require_min_rank, require_rank, require_shape
from headrace.ops.arrays.combining import update_rows
from headrace.ops.builder import OpBuilder
from headrace.ops.registry import lowering
from headrace.ops.state.variables import read_variable, variable_of
from headrace.state.resources import Reference, Variable

Rule = TypeVar("Rule", bound=Callable[..., Sequence[Value]])
Limits = Callable[[OpBuilder, Mapping[str, Value]], None]

_SWITCHES = "use_nesterov", "update_slots", "multiply_linear_by_lr"


def optimizer(
    name: str, *, sparse: bool = True, references: bool = True, limits: Limits | None = None
) -> Callable[[Rule], Rule]:
    """Define `ResourceApply<name>`, and its forms for chosen rows and for reference variables.

    A rule takes the op's inputs in order, less `indices`, with the variables read, and its
    attrs as keywords. It gives the variables' new values. `limits` checks the scalars, by name.
    """
    kinds = ("Resource", "") if references else ("Resource",)
    forms = ("Apply", "SparseApply") if sparse else ("Apply",)

    def register(rule: Rule) -> Rule:
        ops = (kind + form + name for kind in kinds for form in forms)
        lowering(*ops, writes=True)(functools.partial(_apply, rule, limits))
        return rule

    return register


def _apply(
    rule: Callable[..., Sequence[Value]],
    limits: Limits | None,
    b: OpBuilder,
    *inputs: Any,
    T: DType,
) -> Variable | Reference:
    opdef = op_table.find(b.node_op)
    assert opdef is not None
    count = sum(arg.is_ref or arg.type_name == "resource" for arg in opdef.inputs)
    variables = [variable_of(handle) for handle in inputs[:count]]
    old: list[Value] = [read_variable(b, variable, dtype=T) for variable in variables]
    for arg, slot in zip(opdef.inputs[1:], old[1:]):
        require_shape(slot.shape, old[0].shape, arg.name)

    named = {arg.name: x for arg, x in zip(opdef.inputs[count:], inputs[count:])}
    indices = named.pop("indices", None)
    gradient_name = "delta" if "delta" in named else "grad"
    for name in named.keys() - {gradient_name}:
        require_rank(named[name], 0, name)
    if limits:
        limits(b, named)
    attrs = b.context.node.attrs
    switches = {name: attrs[name] for name in _SWITCHES if name in opdef.attrs}

    def update(state: list[Value], gradient: Value) -> list[Value]:
        operands = [*state, *(named | {gradient_name: gradient}).values()]
        return [b.convert(x, T) for x in rule(b, *map(b.widen, operands), **switches)]

    gradient = named[gradient_name]
    if indices is None:
        require_shape(gradient.shape, old[0].shape, gradient_name)
        new = update(old, gradient)
    else:
        rows, *row = require_min_rank(old[0], 1, "var").shape
        require_shape(gradient.shape, [*require_rank(indices, 1, "indices").shape, *row], "grad")
        check_range(b, indices, rows)
        new = update_rows(b, old, indices, gradient, update)
    for variable, before, after in zip(variables, old, new):
        if after is not before:
            b.write(variable, after)
    handle: Variable | Reference = inputs[0]
    return handle
