"""Recognises loops that count: their counters, their limits, and independent iterations."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterator

from headrace.ir import sizes
from headrace.ir.core import Block, Instruction, Value
from headrace.ir.simplify import splat
from headrace.ir.sizes import Size


def under(value: Value, op: str) -> Value:
    while value.op == op:
        value = value.operands[0]
    return value


def counters(loop: Instruction) -> list[int]:
    """The positions of the state that counts 0, 1, 2 and on."""
    body = loop.blocks[1]
    return [
        i
        for i, (start, now, then) in enumerate(zip(loop.operands, body.parameters, body.results))
        if not now.shape
        and now.dtype.kind == "i"
        and now.dtype.itemsize >= 4
        and splat(start) == 0
        and then.op == "add"
        and then.operands[0] is now
        and splat(then.operands[1]) == 1
    ]


def stride(body: Block, position: int) -> int:
    """What each iteration adds to that part of the state, or 0 if it is no counter."""
    now, then = body.parameters[position], body.results[position]
    if now.shape or now.dtype.kind != "i" or then.op not in ("add", "sub"):
        return 0
    amount = splat(then.operands[1]) if then.operands[0] is now else 0
    return int(amount or 0) * (-1 if then.op == "sub" else 1)


def conjuncts(condition: Value) -> Iterator[Value]:
    parts = [condition]
    while parts:
        if (part := parts.pop()).op == "and":
            parts += part.operands
        else:
            yield part


def limits(loop: Instruction) -> list[Size | None]:
    """For each part of the condition, the size that it keeps a counter below, or else None."""
    test = loop.blocks[0]
    counting = {test.parameters[i] for i in counters(loop)}
    found: list[Size | None] = []
    for part in conjuncts(test.results[0]):
        if part.op == "lt" and part.operands[0] in counting:
            bound = under(part.operands[1], "convert")
            found.append(bound.attrs["size"] if bound.op == "size" else splat(part.operands[1]))
        else:
            found.append(None)
    return found


def independent_iterations(loop: Instruction) -> Size | None:
    """How often the loop runs, if each iteration writes only its own row of each result."""
    test, body = loop.blocks
    bounds = [limit for limit in limits(loop) if limit is not None]
    if len(bounds) < len(limits(loop)) or any(x.token for x in test.instructions):
        return None
    inner = [loop, *test.walk(), *body.walk()]
    if any(x.op in ("read", "write", "call") or x.binds for x in inner):
        return None
    counting = {body.parameters[i] for i in counters(loop)}
    uses = Counter(body.results)
    for instruction in body.walk():
        uses.update(instruction.operands)
        uses.update(x for block in instruction.blocks for x in block.results)
    for now, then in zip(body.parameters, body.results):
        if now not in counting and not (
            then.op == "dynamic_update_slice"
            and then.operands[0] is now
            and uses[now] == uses[then] == 1
            and sizes.same(then.operands[1].shape[0], 1)
            and _widened(then.operands[2]) in counting
            and any(sizes.same(bound, now.shape[0]) for bound in bounds)
        ):
            return None
    return sizes.maximum(functools.reduce(sizes.minimum, bounds), 0)


def _widened(value: Value) -> Value:
    return value.operands[0] if value.op == "convert" else value
