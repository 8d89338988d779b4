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
from headrace.ir.sizes import Size, Sym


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
        self._sizes = dict(solved or {})
        self._names: dict[str, str] = {}
        self._is_in_own_program = builder is not None and builder.computes_sizes

    def run(self, program: Program) -> Program:
        """The result has the same parameters, used or not."""
        for value, role in zip(self.body.parameters, program.roles):
            self.new[value] = self.parameter(value, role)
        return self.b.finish(self.copy(self.body), program.symbols)

    def parameter(self, value: Value, role: Role) -> Value:
        return self.b.parameter(value.dtype, self.sized(value.shape), role)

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

    def sized(self, attr: Any) -> Any:
        if self._names:
            attr = sizes.map_sizes(attr, partial(sizes.renamed, new=self._names))
        if not self._sizes:
            return attr
        return sizes.map_sizes(attr, partial(sizes.substitute, values=self._sizes))

    def _symbols(self, old: Instruction) -> list[Sym]:
        """A block that is copied within its own program needs new names for its sizes."""
        if not self._is_in_own_program:
            return list(old.binds)
        new = [
            self.b.new_symbol(low=sizes.low(x), high=sizes.high(x), hint=x.hint) for x in old.binds
        ]
        self._names.update((x.key, symbol.key) for x, symbol in zip(old.binds, new))
        return new

    def _like(self, old: Value) -> Value:
        return self.b.placeholder(old.dtype, self.sized(old.shape))

    def _instruction(self, old: Instruction) -> None:
        if old.op == "while":
            return self._loop(old)
        operands = [self.new[operand] for operand in old.operands]
        if old.op == "case":
            self._case(old, operands[0])
        elif old.op == "bind":
            self.b.bind(self._symbols(old)[0], operands[0])
        elif old.op == "call":
            self.b.node_op = old.attrs["op"]
            names = old.attrs.get("names", ())
            results = self.b.invoke(old.attrs["callee"], operands, self._symbols(old), names)
            self.new.update(zip(old.results, results))
        elif old.op == "check":
            self.b.fail_unless(operands[0], old.attrs["failure"], operands[1:])
        elif old.op == "write":
            self.b.write_state(*operands)
        elif old.op == "read":
            self.new[old.results[0]] = self.read(operands[0])
        else:
            attrs = {name: self.sized(attr) for name, attr in old.attrs.items()}
            self.new[old.results[0]] = self.pure(old.results[0], operands, attrs)
        return None

    def carried(self, old: Instruction, kept: Sequence[int]) -> tuple[list[Value], list[Sym]]:
        """The types of a loop's or a branch's results, and the sizes that it binds.

        A pass that carries values in another form overrides this, `passed` and `received`.
        """
        binds = self._symbols(old)
        return [self._like(old.results[i]) for i in kept], binds

    def passed(
        self, old: Instruction, kept: Sequence[int], values: Sequence[Value], given: Sequence[Size]
    ) -> tuple[list[Value], list[Size]]:
        """The values and the sizes that enter a loop, or leave its body or a branch."""
        return [self.new[values[i]] for i in kept], [*map(self.sized, given)]

    def received(self, old: Value, new: Value) -> Value:
        return new

    def receive(self, old: Sequence[Value], kept: Sequence[int], new: Sequence[Value]) -> None:
        for i, value in zip(kept, new):
            self.new[old[i]] = self.received(old[i], value)

    def _case(self, old: Instruction, index: Value) -> None:
        kept = [i for i, result in enumerate(old.results) if result in self.live.values]
        if (known := splat(index)) is not None and not old.binds:
            taken = old.blocks[known if 0 <= known < len(old.blocks) else -1]
            self.new.update(zip((old.results[i] for i in kept), self.copy(taken, kept)))
            return
        blocks = []
        for branch in old.blocks:
            with self.b.nested() as block:
                self.copy(branch, ())
                block.results, block.sizes = self.passed(old, kept, branch.results, branch.sizes)
            blocks.append(block)
        self.receive(old.results, kept, self.b.case_of(index, blocks, *self.carried(old, kept)))

    def _loop(self, old: Instruction) -> None:
        test, step = old.blocks
        kept = []
        for i, result in enumerate(old.results):
            if result not in self.live.values:
                continue
            start, end = old.operands[i], step.results[i]
            is_unchanged = end is step.parameters[i] or (end is start and splat(end) is not None)
            if is_unchanged and (not old.binds or sizes.same_shape(start.shape, result.shape)):
                for alias in result, test.parameters[i], step.parameters[i]:
                    self.new[alias] = self.new[start]
            else:
                kept.append(i)
        initial, starts = self.passed(old, kept, old.operands, old.attrs.get("starts", ()))
        like, binds = self.carried(old, kept)
        with self.b.nested(like, is_loop=True, binds=binds) as new_test:
            self.receive(test.parameters, kept, new_test.parameters)
            new_test.results = self.copy(test)
        with self.b.nested(like, is_loop=True, binds=binds) as body:
            self.receive(step.parameters, kept, body.parameters)
            self.copy(step, ())
            body.results, body.sizes = self.passed(old, kept, step.results, step.sizes)
        self.receive(old.results, kept, self.b.loop_of(new_test, body, initial, binds, starts))


def clean(program: Program) -> Program:
    return Rewriter(program.body).run(program)
