"""Makes a program announce its slow host calls early, so that other threads can start them.

An announcement is only a hint: the inputs that a later call is likely to get. The call itself stays
where it is, and takes the early result if its inputs turn out the same. So results and errors do
not depend on what was announced. `runtime/overlap.py` is the other side.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

from headrace import dtypes
from headrace.artifact.executable import MAX_AHEAD
from headrace.ir import counting, primitives, sizes
from headrace.ir.builder import Builder
from headrace.ir.core import Block, HostFunction, Instruction, Value
from headrace.ir.rewrite import Rewriter
from headrace.ir.sizes import Size, Sym
from headrace.ir.strings import Strings
from headrace.lower.host_calls import HostCalls

_MOVES = primitives.VIEWS | {"gather"}
_MAX_DEPTH = 32


class _Continuation(Builder):
    """Its new run-time sizes do not clash with those of the program that it copies."""

    def __init__(self, source: Builder) -> None:
        super().__init__()
        self._source = source

    def new_symbol(self, **bounds: Any) -> Sym:
        return self._source.new_symbol(**bounds)


class Announcer(Rewriter):
    """Copies a program. Ahead of a heavy call it announces those that do not have to wait for it:
    its own in the loop's next iterations, and the block's later ones whose inputs are there.
    """

    def __init__(self, body: Block, calls: HostCalls, solved: Mapping[str, Size]) -> None:
        super().__init__(body, _Continuation(calls.b), solved)
        self._calls = calls
        self._loops: list[Instruction] = []
        self._unannounced: dict[int, Instruction] = {}

    def copy(self, block: Block, kept: Sequence[int] | None = None) -> list[Value]:
        outer = self._unannounced
        candidates = block.instructions if self._calls.heavy else ()
        self._unannounced = {n: x for x in candidates if (n := self._number(x)) is not None}
        results = super().copy(block, kept)
        self._unannounced = outer
        return results

    def _number(self, instruction: Instruction) -> int | None:
        callee = instruction.attrs.get("callee")
        is_heavy = isinstance(callee, HostFunction) and callee.number in self._calls.heavy
        return instruction.attrs["callee"].number if is_heavy else None

    def _loop(self, old: Instruction) -> None:
        self._loops.append(old)
        super()._loop(old)
        self._loops.pop()

    def _instruction(self, old: Instruction) -> None:
        if old.op == "call" and (number := self._number(old)) is not None:
            self._announce_neighbours(number)
            self.b.node, self.b.node_op = old.node, old.attrs["op"]
            if self._loops:
                self._announce_iterations(number, _Iterations(self, self._loops[-1]))
        super()._instruction(old)

    def _announce_neighbours(self, current: int) -> None:
        self._unannounced.pop(current, None)
        for number, call in [*islice(self._unannounced.items(), MAX_AHEAD)]:
            inputs = self._calls.heavy[number]
            if all(x in self.new for x in _parts(inputs)):
                del self._unannounced[number]
                self.b.node, self.b.node_op = call.node, call.attrs["op"]
                self._announce(number, {x: self.new[x] for x in _parts(inputs)})

    def _announce_iterations(self, number: int, iterations: _Iterations) -> None:
        """The first iteration announces many, and each later one the next."""
        b, parts = self.b, _parts(self._calls.heavy[number])
        if not all(map(iterations.can_foresee, parts)) or not any(map(iterations.varies, parts)):
            return
        if any(isinstance(n, int) and n < 2 for n in counting.limits(iterations.loop)):
            return

        def announce(ahead: Value) -> list[Value]:
            self._announce(number, {x: iterations.foreseen(x, ahead) for x in parts})
            return [ahead + 1]

        start = b.select(iterations.is_first(), b.const(1, dtypes.INT64), MAX_AHEAD)
        b.while_loop(
            lambda ahead: (ahead <= MAX_AHEAD) & iterations.goes_on(ahead), announce, [start]
        )

    def _announce(self, number: int, new: Mapping[Value, Value]) -> None:
        """Unless the input is so small that passing it to another thread would take longer."""
        b, (_, step) = self.b, self._calls.calls[number]
        assert step.heavy_from is not None
        inputs = [
            Strings(new[x.spans], new[x.data], is_compact=x.is_compact)
            if isinstance(x, Strings)
            else new.get(x, x)
            for x in self._calls.heavy[number]
        ]
        first = inputs[0]
        size, least = b.const(first.size, dtypes.INT64), b.const(step.heavy_from, dtypes.INT64)
        is_heavy = (
            b.sum(first.lengths) > size * least if isinstance(first, Strings) else size > least
        )

        def announce() -> list[Value]:
            return self._calls.announce(b, number, inputs)

        b.case(b.convert(is_heavy, dtypes.INT32), [list, announce])


def _parts(inputs: Iterable[Value]) -> list[Value]:
    """The numbers that a program has for them."""
    computed = (x for x in inputs if x.constant is None)
    return [y for x in computed for y in ((x.spans, x.data) if isinstance(x, Strings) else (x,))]


class _Iterations:
    """What can be told of a loop's later iterations from its counters.

    That is the parts of outer values that they select. A wrong guess is safe: indices are clamped.
    """

    def __init__(self, copier: Announcer, loop: Instruction) -> None:
        self._copier, self._b, self.loop = copier, copier.b, loop
        test, step = loop.blocks
        strides = {i: n for i in range(len(step.parameters)) if (n := counting.stride(step, i))}
        self._starts = {step.parameters[i]: loop.operands[i] for i in strides}
        self._counters = {
            block.parameters[i]: (step.parameters[i], n)
            for i, n in strides.items()
            for block in loop.blocks
        }
        self._inner = {*test.parameters, *step.parameters}
        self._inner.update(
            x for block in loop.blocks for each in block.walk() for x in each.results
        )
        self._bound = {x.key for each in (loop, *step.walk(), *test.walk()) for x in each.binds}
        self.can_foresee = functools.cache(self._can_foresee)
        self.varies = functools.cache(self._varies)

    def _can_foresee(self, x: Value, is_index: bool = False, depth: int = 0) -> bool:
        if x not in self._inner:
            return x in self._copier.new
        if x in self._counters or x.producer is None or depth > _MAX_DEPTH:
            return is_index and x in self._counters
        if x.producer.needed_sizes() & self._bound:
            return False
        if x.op in _MOVES:
            operands = enumerate(x.operands)
            return all(self.can_foresee(y, is_index or i > 0, depth + 1) for i, y in operands)
        is_cheap = x.op in (*primitives.ELEMENTWISE, "size") and sizes.same(x.size, 1)
        return (
            is_index and is_cheap and all(self.can_foresee(y, True, depth + 1) for y in x.operands)
        )

    def _varies(self, x: Value) -> bool:
        return x in self._counters or (x in self._inner and any(map(self.varies, x.operands)))

    def foreseen(self, value: Value, ahead: Value) -> Value:
        """What it will be in so many iterations."""
        b, new = self._b, self._copier.new

        @functools.cache
        def later(x: Value) -> Value:
            if x in self._counters:
                counter, stride = self._counters[x]
                return new[counter] + b.convert(ahead, x.dtype) * stride
            if x not in self._inner:
                return new[x]
            attrs = {name: self._copier.sized(attr) for name, attr in x.attrs.items()}
            return b.emit(x.op, [*map(later, x.operands)], **attrs)

        return later(value)

    def is_first(self) -> Value:
        new = self._copier.new
        counter = next(x for x in self._starts if x in self._copier.live.values)
        return self._b.equal(new[counter], new[self._starts[counter]])

    def goes_on(self, ahead: Value) -> Value:
        """As far as the counters tell."""
        tests = counting.conjuncts(self.loop.blocks[0].results[0])
        known = (self.foreseen(x, ahead) for x in tests if self.can_foresee(x, True))
        return functools.reduce(operator.and_, known, self._b.const(True))
