"""Branches and loops."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from headrace import dtypes
from headrace.graph.model import Function, FunctionRef, Node, Port
from headrace.graph.traversal import called_functions, is_stateful, reachable_nodes
from headrace.vectorizer.batch import Batch
from headrace.vectorizer.convert import convert, flattened
from headrace.vectorizer.effects import cannot_fail
from headrace.vectorizer.emitter import output_dtypes
from headrace.vectorizer.registry import rule
from headrace.vectorizer.values import (
    Declined,
    Tensor,
    Value,
    declared_shape,
    is_complete,
    is_opaque,
)


def _body(b: Batch, reference: FunctionRef) -> Function:
    return flattened(b.library.instantiate(reference), b.library)


def _inner(
    b: Batch, label: str, like: Sequence[Value], fixed: Sequence[bool] = ()
) -> tuple[Batch, list[Value]]:
    """A function that takes the row numbers, and then values like these."""
    inner = Batch(f"{b.name}_{label}", b.library)
    inner.rows = inner.argument(dtypes.INT32)
    values = []
    for x, is_fixed in zip(like, fixed or [True] * len(like)):
        tensor = inner.argument(x.dtype)
        if is_fixed and not x.is_stacked and (known := b.constant(x.tensor)) is not None:
            tensor = inner.const(known, x.dtype)
        values.append(Value(tensor, x.shape, x.is_stacked))
    return inner, values


def _define(b: Batch, inner: Batch, results: Sequence[Tensor]) -> FunctionRef:
    b.adopt(inner)
    return b.library.define(inner.finish(results))


def _emit(b: Batch, op: str, *inputs: Any, **attrs: Any) -> list[Tensor]:
    """In its stateless form where that is true, as tf.data treats such functions better."""
    callees = called_functions(Node(op, op, attrs=attrs), b.library)
    reached = (x for f in callees for _, x in reachable_nodes(b.library.instantiate(f), b.library))
    has_state = any(is_stateful(node, b.library) for node in reached)
    outputs = b.ops(op if has_state else f"Stateless{op}", *inputs, **attrs)
    b.keep_last()
    return outputs


def _regular(b: Batch, function: Function, arguments: Sequence[Value]) -> list[Value]:
    results = convert(b, function, arguments)
    if any(x.lengths for x in results):
        raise Declined("a result may differ in shape between elements")
    return results


def _where(b: Batch, mask: Tensor, chosen: Tensor, other: Tensor, rank: int) -> Tensor:
    return b.op("SelectV2", b.widened(mask, rank), chosen, other)


def _only_rows_in(b: Batch, mask: Tensor, values: Sequence[Value]) -> list[Value]:
    """With each row outside the mask replaced by one inside it, so that it causes no error."""
    stand_in = b.op("ArgMax", b.cast(mask, dtypes.INT32), 0, output_type=dtypes.INT32)
    rows = b.op("SelectV2", mask, b.row_numbers(), stand_in)
    return [
        Value(b.op("GatherV2", x, rows, 0), x.shape, True) if x.is_stacked else x for x in values
    ]


def _branch(b: Batch, function: Function, inputs: Sequence[Value]) -> FunctionRef:
    inner, arguments = _inner(b, "branch", inputs)
    return _define(b, inner, list(map(inner.stacked, _regular(inner, function, arguments))))


@rule("If", "StatelessIf", "Case", "StatelessCase")
def conditional(b: Batch, node: Node, selector: Value, *inputs: Value) -> list[Tensor]:
    is_if = node.op.endswith("If")
    names = (
        [node.attrs["then_branch"], node.attrs["else_branch"]] if is_if else node.attrs["branches"]
    )
    branches, types = [_body(b, name) for name in names], output_dtypes(node)
    if selector.rank or (is_if and selector.dtype != dtypes.BOOL) or any(map(is_opaque, types)):
        raise Declined("its condition is not a scalar, or it gives a list or a resource")
    if not selector.is_stacked:
        batched = [_branch(b, branch, inputs) for branch in branches]
        attrs: dict[str, Any] = {"branches": batched}
        if is_if:
            attrs = dict(zip(("then_branch", "else_branch"), batched))
        return _emit(
            b, "If" if is_if else "Case", selector, [b.row_numbers(), *inputs], Tout=types, **attrs
        )
    shapes = [declared_shape(node, i) for i in range(len(types))]
    if not all(map(is_complete, shapes)):
        raise Declined("the shapes of its results may depend on the branch")
    masks = (
        [selector.tensor] if is_if else [b.op("Equal", selector, i) for i in range(len(names) - 1)]
    )
    taken = b.op("Any", b.op("Pack", masks), 0) if masks else b.op("NotEqual", selector, selector)
    masks.append(b.op("LogicalNot", taken))
    results: list[Tensor] = []
    for branch, mask in zip(branches, masks):
        outputs = _branch_for_rows(b, node, branch, mask, inputs)
        pairs = zip(outputs, results, shapes)
        results = [_where(b, mask, new, old, len(s or ())) for new, old, s in pairs] or outputs
    return results


def _branch_for_rows(
    b: Batch, node: Node, branch: Function, mask: Tensor, inputs: Sequence[Value]
) -> list[Tensor]:
    """Results that are right for the rows in the mask. The other rows never cause an error."""
    if cannot_fail(branch) and all(is_complete(x.shape) or is_opaque(x.dtype) for x in inputs):
        return list(map(b.stacked, _regular(b, branch, inputs)))
    given, types = [Value(mask, (), True), *inputs], output_dtypes(node)
    taken, (inside, *arguments) = _inner(b, "taken", given)
    values = _regular(taken, branch, _only_rows_in(taken, inside.tensor, arguments))
    skipped, _ = _inner(b, "skipped", given)
    blanks = [
        skipped.op(
            "Fill",
            skipped.batch_shape(skipped.const(declared_shape(node, i))),
            skipped.const(dtypes.zeros((), dtype)),
        )
        for i, dtype in enumerate(types)
    ]
    return _emit(
        b,
        "If",
        b.op("Any", mask, 0),
        [b.row_numbers(), *given],
        Tout=types,
        then_branch=_define(b, taken, list(map(taken.stacked, values))),
        else_branch=_define(b, skipped, blanks),
    )


def _passes_through(body: Function, position: int) -> bool:
    port = body.results[position]
    while body.nodes[port.node].op == "Identity":
        port = body.nodes[port.node].inputs[0]
    return port == Port(body.arguments[position])


@rule("While", "StatelessWhile")
def loop(b: Batch, node: Node, *inputs: Value) -> list[Value]:
    return _Loop(b, node, inputs).build()


class _Loop:
    """If rows may stop at different times, it runs until the last has, and masks the others."""

    def __init__(self, b: Batch, node: Node, inputs: Sequence[Value]) -> None:
        self._b, self._used = b, b.used_outputs
        self._test, self._step = _body(b, node.attrs["cond"]), _body(b, node.attrs["body"])
        self._fixed = [_passes_through(self._step, i) for i in range(len(inputs))]
        self._state = [
            x if is_fixed else Value(x.tensor, declared_shape(node, i), x.is_stacked)
            for i, (x, is_fixed) in enumerate(zip(inputs, self._fixed))
        ]

    def _condition(self, b: Batch, state: Sequence[Value]) -> Value:
        (holds,) = _regular(b, self._test, state)
        if holds.rank or holds.dtype != dtypes.BOOL:
            raise Declined("its condition is not a boolean scalar")
        return holds

    def _settle(self) -> bool:
        """Stack each variable that comes to differ between rows. True if the condition does."""
        while True:
            trial, state = _inner(self._b, "trial", self._state, self._fixed)
            is_masked = self._condition(trial, state).is_stacked
            changed = [
                i
                for i, new in enumerate(_regular(trial, self._step, state))
                if not (self._fixed[i] or state[i].is_stacked)
                and (new.is_stacked or (is_masked and i in self._used))
            ]
            if not changed:
                return is_masked
            for i in changed:
                self._state[i] = Value(self._b.stacked(self._state[i]), state[i].shape, True)

    def _advance(self, b: Batch, state: Sequence[Value]) -> list[Value]:
        return [
            Value(b.stacked(new) if old.is_stacked else new.tensor, old.shape, old.is_stacked)
            for old, new in zip(state, _regular(b, self._step, state))
        ]

    def build(self) -> list[Value]:
        b = self._b
        if self._settle():
            carried = [self._condition(b, self._state), *self._state]
            cond, body = self._masked(carried)
        else:
            carried = self._state
            test, state = _inner(b, "test", carried, self._fixed)
            cond = _define(b, test, [self._condition(test, state).tensor])
            step, state = _inner(b, "step", carried, self._fixed)
            numbers = step.rows
            body = _define(b, step, [numbers, *(x.tensor for x in self._advance(step, state))])
        inputs = [b.row_numbers(), *carried]
        # With no shapes at all, TensorFlow would assume that each variable keeps its first one.
        outputs = _emit(
            b, "While", inputs, cond=cond, body=body, output_shapes=[None] * len(inputs)
        )
        finals = zip(self._state, outputs[-len(self._state) :], self._fixed)
        return [x if is_fixed else replace(x, tensor=final) for x, final, is_fixed in finals]

    def _masked(self, carried: Sequence[Value]) -> tuple[FunctionRef, FunctionRef]:
        b, fixed = self._b, [False, *self._fixed]
        if not all(is_complete(x.shape) for x, is_fixed in zip(carried, fixed) if not is_fixed):
            raise Declined("a loop variable may change its shape")
        test, (active, *_) = _inner(b, "test", carried, fixed)
        cond = _define(b, test, [test.op("Any", active, 0)])
        step, (active, *state) = _inner(b, "step", carried, fixed)
        numbers = step.rows
        is_safe = cannot_fail(self._step) and cannot_fail(self._test)
        after = self._advance(step, state if is_safe else _only_rows_in(step, active.tensor, state))
        results = [numbers, step.op("LogicalAnd", active, self._condition(step, after))]
        for i, (old, new) in enumerate(zip(state, after)):
            if self._fixed[i]:
                results.append(old.tensor)
            elif i in self._used:
                results.append(_where(step, active.tensor, new.tensor, old.tensor, old.rank))
            else:  # nothing reads it for a row that has stopped
                results.append(new.tensor)
        return cond, _define(b, step, results)
