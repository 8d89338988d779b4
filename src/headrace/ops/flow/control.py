"""Calls, loops and branches. Each has a lowering, and a host kernel for when that cannot work."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array
from headrace.errors import InvalidArgumentError
from headrace.graph.model import FunctionRef
from headrace.ir.core import NeedsValue, NotCompilable, Value
from headrace.ops.arrays.checks import require_rank
from headrace.ops.builder import OpBuilder
from headrace.ops.context import Context
from headrace.ops.flow import carry, loops
from headrace.ops.registry import host_kernel, lowering
from headrace.state.resources import dereferenced

_CALLS = "PartitionedCall", "StatefulPartitionedCall"


@lowering(*_CALLS, forwards=True)
def call(b: OpBuilder, args: list[Any], *, f: FunctionRef) -> list[Any]:
    results = b.call_shared(f, [b.dereference(x) for x in args])
    return [b.dereference(x) for x in results]


@host_kernel(*_CALLS, forwards=True)
def call_on_host(context: Context, args: list[Any], *, f: FunctionRef) -> list[Any]:
    return [dereferenced(x) for x in context.call(f, [dereferenced(x) for x in args])]


@lowering("ToBool")
def truth(b: OpBuilder, x: Any) -> Value:
    """A scalar is true unless it is zero or empty; any other tensor, if it has elements."""
    x = b.dereference(x)
    if not isinstance(x, Value):
        raise NotCompilable("its condition is on the host")
    if x.shape:
        return b.const(x.size, dtypes.INT64) > 0
    return x if x.dtype == dtypes.BOOL else b.not_equal(x, b.zeros((), x.dtype))


def _is_true(value: Any) -> bool:
    x: Array = dereferenced(value)
    return bool(x.size if x.ndim else x.item())


@lowering("While", "StatelessWhile", forwards=True)
def while_loop(
    b: OpBuilder, start: list[Any], *, cond: FunctionRef, body: FunctionRef
) -> list[Any]:
    schedule = b.context.host.schedule(body)
    if not len(start) == len(schedule.function.arguments) == len(schedule.function.results):
        raise InvalidArgumentError(f"the body must take and give the loop's {len(start)} values")
    return _loop(
        b,
        start,
        [i for i in range(len(start)) if not schedule.returns_unchanged(i)],
        lambda state: truth(b, _only(b.call(cond, state))),
        lambda state: b.call(body, state),
    )


def _loop(
    b: OpBuilder,
    start: list[Any],
    varying: list[int],
    goes_on: Callable[[list[Any]], Value],
    advance: Callable[[list[Any]], list[Any]],
) -> list[Any]:
    """Only the positions in `varying` become the loop's state."""

    def arguments(state: list[Any]) -> list[Any]:
        carried = dict(zip(varying, state))
        return [carried.get(i, invariant) for i, invariant in enumerate(start)]

    def carried(items: list[Any]) -> list[Any]:
        return [b.dereference(items[i]) for i in varying]

    return arguments(
        loops.loop(
            b,
            carried(start),
            lambda state: goes_on(arguments(state)),
            lambda state: carried(advance(arguments(state))),
        )
    )


def _only(results: list[Any]) -> Any:
    if len(results) != 1:
        raise InvalidArgumentError(f"the loop's condition gives {len(results)} results, not one")
    return results[0]


@host_kernel("While", "StatelessWhile", forwards=True)
def while_on_host(
    context: Context, state: list[Any], *, cond: FunctionRef, body: FunctionRef
) -> list[Any]:
    varying = [i for i in context.host.varying(body) if i < len(state)]
    goes_on, advance = context.host.callee(cond), context.host.callee(body)
    while True:
        for i in varying:
            state[i] = dereferenced(state[i])
        if not _is_true(_only(goes_on(state))):
            return state
        state = advance(state)


def _check_range(b: OpBuilder, bounds: Sequence[Any]) -> list[Value]:
    """A For's start, limit and step, as int64 so that the counter cannot wrap around."""
    if not all(isinstance(b.dereference(x), Value) for x in bounds):
        raise NotCompilable("its bounds are on the host")
    start, limit, delta = (
        b.convert(require_rank(b.dereference(x), 0, "a bound"), dtypes.INT64) for x in bounds
    )
    ends = b.equal(start, limit) | ((limit - start) * delta > 0)
    b.check(ends, "a loop from {} never gets to {} by steps of {}", start, limit, delta)
    return [start, limit, delta]


@lowering("For", forwards=True)
def for_loop(
    b: OpBuilder, first: Any, last: Any, step: Any, start: list[Any], *, body: FunctionRef
) -> list[Any]:
    counter, limit, delta = _check_range(b, [first, last, step])

    def advance(state: list[Any]) -> list[Any]:
        return [state[0] + delta, *b.call(body, [b.convert(state[0], dtypes.INT32), *state[1:]])]

    def goes_on(state: list[Any]) -> Value:
        remains: Value = (limit - state[0]) * delta > 0
        return remains

    return _loop(b, [counter, *start], list(range(1 + len(start))), goes_on, advance)[1:]


@host_kernel("For", forwards=True)
def for_on_host(
    context: Context, first: Any, last: Any, step: Any, state: list[Any], *, body: FunctionRef
) -> list[Any]:
    b = OpBuilder(context)
    start, limit, delta = map(b.integer, _check_range(b, [b.wrap(x) for x in (first, last, step)]))
    for i in range(start, limit, delta or 1):
        state = context.call(body, [np.array(i, np.int32), *map(dereferenced, state)])
    return state


@lowering("If", "StatelessIf", forwards=True)
def if_(
    b: OpBuilder, cond: Any, args: list[Any], *, then_branch: FunctionRef, else_branch: FunctionRef
) -> list[Any]:
    return _choose(b, truth(b, cond), [else_branch, then_branch], args)


@host_kernel("If", "StatelessIf", forwards=True)
def if_on_host(
    context: Context,
    cond: Any,
    args: list[Any],
    *,
    then_branch: FunctionRef,
    else_branch: FunctionRef,
) -> list[Any]:
    return context.call(then_branch if _is_true(cond) else else_branch, args)


@lowering("Case", "StatelessCase", forwards=True)
def case(b: OpBuilder, index: Any, args: list[Any], *, branches: list[FunctionRef]) -> list[Any]:
    index = b.dereference(index)
    if not isinstance(index, Value) or index.shape or index.dtype != dtypes.INT32:
        raise NotCompilable("its index is no int32 scalar")
    return _choose(b, index, branches, args)


@host_kernel("Case", "StatelessCase", forwards=True)
def case_on_host(
    context: Context, index: Any, args: list[Any], *, branches: list[FunctionRef]
) -> list[Any]:
    if np.ndim(index := dereferenced(index)):
        raise InvalidArgumentError("the branch index must be a scalar")
    return context.call(_branch(branches, int(index)), args)


def _branch(branches: list[FunctionRef], index: int) -> FunctionRef:
    return branches[index if 0 <= index < len(branches) else -1]


def _choose(b: OpBuilder, index: Value, branches: list[FunctionRef], args: list[Any]) -> list[Any]:
    if index.constant is not None:
        return b.call(_branch(branches, int(index.constant)), args)
    try:
        return _both_ways(b, b.convert(index, dtypes.INT32), branches, args)
    except NotCompilable as refusal:
        # Each branch then gets a program of its own, which guards on the index.
        try:
            settled = b.array(index) if (known := b.peek(index)) is None else known
        except NeedsValue:
            is_final = type(refusal) is NotCompilable
            raise (NeedsValue(str(refusal)) if is_final else refusal) from None
    return b.call(_branch(branches, int(settled)), args)


def _both_ways(
    b: OpBuilder, index: Value, branches: list[FunctionRef], args: list[Any]
) -> list[Any]:
    latest = branches[0]

    def lower(branch: FunctionRef) -> list[Any]:
        nonlocal latest
        latest = branch
        return [b.dereference(x) for x in b.call(branch, args)]

    try:
        return carry.choose(b, index, [partial(lower, branch) for branch in branches])
    except InvalidArgumentError as error:
        if b.skipped is None or not (others := [x for x in branches if x is not latest]):
            raise
        b.skipped.append(error)
    return _both_ways(b, index, others, args)
