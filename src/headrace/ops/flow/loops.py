"""Builds a loop whose state is any items, of any sizes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from headrace import dtypes
from headrace.errors import Error
from headrace.ir.core import NotCompilable, Value
from headrace.ops.builder import OpBuilder
from headrace.ops.flow import carry, windows
from headrace.ops.flow.cells import Cell, changed_since

T = TypeVar("T")

_DIFFER = "the loop's state changes"


def loop(
    b: OpBuilder,
    start: list[Any],
    goes_on: Callable[[list[Any]], Value],
    advance: Callable[[list[Any]], list[Any]],
) -> list[Any]:
    """The body may show that a size changes, that a cell does, or what a list's elements are like.

    It is then lowered again, knowing that.
    """
    state, cells = list(start), list[Cell]()

    sized = carry.LoopSizes(b, initial := carry.flattened(b, state))
    for _ in range(carry.MAX_WIDENINGS):
        with b.nested(sized.types, is_loop=True, binds=sized.binds) as step:
            fact_count, starts = b.facts.count, carry.unflattened(state, step.parameters)
            with windows.assuming(b, step) as assumed, _skipping(b) as skipped:
                ends = advance(carry.stored(b, cells, starts))
            found = [x for x in changed_since(b, fact_count) if x not in cells]
            ends += [cell.get(b) for cell in cells + found]
            ends[: len(starts)] = (carry.widened(*each, _DIFFER) for each in zip(ends, starts))
            if has_form := [*map(carry.form, ends)] == [*map(carry.form, starts)]:
                step.results = carry.flattened(b, ends)
                changes = sized.changes(step.results)
        if not has_form:
            state, cells = state + [cell.get(b) for cell in found], cells + found
            state = [carry.widened(x, end, _DIFFER) for x, end in zip(state, ends, strict=True)]
            sized = carry.LoopSizes(b, initial := carry.flattened(b, state))
        elif (following := sized.next_sizes(changes, _DIFFER)) is not None:
            step.sizes = following
            break
    else:
        raise NotCompilable("the loop's state keeps changing in form")
    if skipped:
        if b.skipped is None:
            raise skipped[0]
        b.skipped += skipped  # an outer loop's state may yet change
    with b.nested(sized.types, is_loop=True, binds=sized.binds) as test:
        arguments = carry.stored(b, cells, carry.unflattened(state, test.parameters))
        fact_count = b.facts.count
        test.results = [goes_on(arguments)]
        if changed_since(b, fact_count):
            raise NotCompilable("the loop's condition changes an array or a stack")
    if not windows.are_in_range(b, assumed, initial, test, step):
        with windows.not_assuming(b):
            return loop(b, start, goes_on, advance)
    results = b.loop_of(test, step, initial, sized.binds, sized.starts)
    return carry.stored(b, cells, carry.unflattened(state, results))


@contextmanager
def _skipping(b: OpBuilder) -> Iterator[list[Error]]:
    """Leaves out the branches that fail, as `x[-1]` does if `x` starts empty, and gives the errors.

    The rest of the body shows how the state changes. They are tried again with that state.
    """
    outer, b.skipped = b.skipped, []
    try:
        yield b.skipped
    finally:
        b.skipped = outer


def for_each(b: OpBuilder, count: Value, start: T, step: Callable[[Value, T], T]) -> T:
    """`step` takes each int32 index below `count`, and the result so far."""
    result: T = loop(
        b,
        [b.const(0, dtypes.INT32), start],
        lambda state: state[0] < count,
        lambda state: [state[0] + 1, step(*state)],
    )[1]
    return result
