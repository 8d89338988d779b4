"""Copies a program through a builder. Every pass is such a copy with some primitives replaced."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from headrace.ir import sizes
from headrace.ir.builder import Builder
from headrace.ir.core import Block, Instruction, Program, Role, Value
from headrace.ir.liveness import Liveness
from headrace.ir.simplify import splat
from headrace.ir.sizes import Size


class _Replacements(dict[Value, Value]):
    def __missing__(self, value: Value) -> Value:
        return value  # defined around the block that is being copied


class Rewriter:
    """The copy drops dead code and unchanging loop state, and is simplified and hoisted anew."""

    def __init__(
        self,
        body: Block,
        builder: Builder | None = None,
        solved: Mapping[str, Size] | None = None,
    ) -> None:
        self.b = builder or Builder()
        self.body = body
        self.live = Liveness(body)
        self.new = _Replacements()
        self._substitute = partial(sizes.substitute, values=solved) if solved else None

    def run(self, program: Program) -> Program:
        """The result has the same parameters, used or not."""
        for value, role in zip(self.body.parameters, program.roles):
            self.new[value] = self.parameter(value, role)
        return self.b.finish(self.copy(self.body), program.symbols)

    def parameter(self, value: Value, role: Role) -> Value:
        return self.b.parameter(value.dtype, self._sized(value.shape), role)

    def pure(self, old: Value, operands: list[Value], attrs: dict[str, Any]) -> Value:
        """The replacement for the result of a pure primitive. Passes override this."""
        if old.op == "constant":
            return self.b.constant(attrs["value"])
        return self.b.emit(old.op, operands, **attrs)

    def read(self, state: Value) -> Value:
        return self.b.read_state(state)

    def use_counts(self) -> Counter[Value]:
        uses = Counter(self.body.results)
        for instruction in self.body.walk():
            if instruction in self.live.instructions:
                uses.update(instruction.operands)
                for block in instruction.blocks:
                    uses.update(block.results)
        return uses

    def copy(self, block: Block, kept: Sequence[int] | None = None) -> list[Value]:
        """Copy a block's instructions to the builder's current block, and return its results."""
        for instruction in block.instructions:
            if instruction in self.live.instructions:
                self.b.node = instruction.node
                self._instruction(instruction)
        positions = range(len(block.results)) if kept is None else kept
        return [self.new[block.results[i]] for i in positions]

    def _sized(self, attr: Any) -> Any:
        return sizes.map_sizes(attr, self._substitute) if self._substitute else attr

    def _instruction(self, old: Instruction) -> None:
        if old.op == "while":
            return self._loop(old)
        operands = [self.new[operand] for operand in old.operands]
        if old.op == "case":
            kept = [i for i, result in enumerate(old.results) if result in self.live.values]
            branches = [partial(self.copy, block, kept) for block in old.blocks]
            self.new.update(zip((old.results[i] for i in kept), self.b.case(operands[0], branches)))
        elif old.op == "check":
            self.b.fail_unless(operands[0], old.attrs["failure"], operands[1:])
        elif old.op == "write":
            self.b.write_state(*operands)
        elif old.op == "read":
            self.new[old.results[0]] = self.read(operands[0])
        else:
            attrs = {name: self._sized(attr) for name, attr in old.attrs.items()}
            self.new[old.results[0]] = self.pure(old.results[0], operands, attrs)
        return None

    def _loop(self, old: Instruction) -> None:
        test, step = old.blocks
        kept = []
        for i, result in enumerate(old.results):
            if result not in self.live.values:
                continue
            start, end = old.operands[i], step.results[i]
            if end is step.parameters[i] or (end is start and splat(end) is not None):
                for alias in result, test.parameters[i], step.parameters[i]:
                    self.new[alias] = self.new[start]
            else:
                kept.append(i)

        def enter(block: Block, state: Sequence[Value], results: Sequence[int]) -> list[Value]:
            self.new.update(zip((block.parameters[i] for i in kept), state))
            return self.copy(block, results)

        finals = self.b.while_loop(
            lambda *state: enter(test, state, [0])[0],
            lambda *state: enter(step, state, kept),
            [self.new[old.operands[i]] for i in kept],
        )
        self.new.update(zip((old.results[i] for i in kept), finals))


def clean(program: Program) -> Program:
    return Rewriter(program.body).run(program)
