"""Counts the trips of a loop whose condition follows from constants alone.

JAX can differentiate a loop backwards only if it knows that number.
"""

from __future__ import annotations

import numpy as np

from headrace.dtypes import Array
from headrace.ir import primitives
from headrace.ir.core import Block, Instruction, Value
from headrace.ir.evaluate import evaluate

MAX_TRIPS = 100_000


def trip_count(loop: Instruction) -> int | None:
    """For a program with no symbolic size. None if data decides, or there are too many."""
    test, step = loop.blocks
    if (found := _counters(loop)) is None:
        return None
    counters, needed = found
    arrays = {x: x.constant for x in needed if x.constant is not None}

    def run(block: Block, state: list[Array]) -> None:
        arrays.update(zip((block.parameters[i] for i in counters), state))
        for each in block.instructions:
            if each.results and each.results[0] in needed:
                operands = [arrays[x] for x in each.operands]
                arrays[each.results[0]] = evaluate(each.op, operands, each.attrs)

    state = [arrays[loop.operands[i]] for i in counters]
    with np.errstate(all="ignore"):
        for trips in range(MAX_TRIPS + 1):
            run(test, state)
            if not arrays[test.results[0]]:
                return trips
            run(step, state)
            state = [arrays[step.results[i]] for i in counters]
    return None


def _counters(loop: Instruction) -> tuple[list[int], set[Value]] | None:
    """The positions in the state that the condition depends on, and the values on the way."""
    test, step = loop.blocks
    position = {x: i for block in loop.blocks for i, x in enumerate(block.parameters)}
    inside = {*test.instructions, *step.instructions}
    needed: set[Value] = set()
    pending = [test.results[0]]
    while pending:
        if (value := pending.pop()) in needed:
            continue
        needed.add(value)
        if value in position:
            pending += loop.operands[position[value]], step.results[position[value]]
        elif value.producer in inside and value.op in primitives.PURE:
            pending += value.operands
        elif value.constant is None:
            return None
    return sorted({position[x] for x in needed if x in position}), needed
