"""Interprets IR with NumPy. It defines what the other back ends must compute."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from headrace.backends.interface import Deadline, Host, Launch
from headrace.dtypes import Array
from headrace.errors import Error, InternalError
from headrace.ir import primitives, sizes
from headrace.ir.core import Block, HostFunction, Instruction, Program, Role, Value
from headrace.ir.evaluate import evaluate, scatter_in_place, update_slice_in_place
from headrace.ir.failure import named
from headrace.ir.routine import Routine
from headrace.ir.sizes import Size
from headrace.subnormals import flushing, keeping


class ReferenceBackend:
    def compile(self, program: Program) -> Interpreted:
        return Interpreted(program)


class Interpreted:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._last_uses: dict[Instruction, list[Value]] = {}
        self._in_place: set[Instruction] = set()
        self._analyse(program.body)

    def _analyse(self, block: Block) -> None:
        """Find where each value can be freed, and the loop state that can be updated in place."""
        last: dict[Value, Instruction] = {}
        uses = Counter(block.results)
        for instruction in block.instructions:
            last.update(dict.fromkeys(instruction.results, instruction))
            for value in values_used_by(instruction):
                uses[value] += 1
                if value in last:
                    last[value] = instruction
            for inner in instruction.blocks:
                self._analyse(inner)
        for value in last.keys() - set(block.results):
            self._last_uses.setdefault(last[value], []).append(value)
        # An update whose result only feeds itself, one iteration later, owns that array.
        for parameter, result in zip(block.parameters, block.results):
            is_update = result.op in primitives.UPDATES and result.operands[0] is parameter
            if is_update and parameter.depth and uses[parameter] == uses[result] == 1:
                assert result.producer
                self._in_place.add(result.producer)

    def prepare(self, weights: Sequence[Array]) -> Sequence[Array]:
        return weights

    def specialize(self, symbols: Mapping[str, int]) -> Launch | int:
        if (failed := self._program.failed_guard(symbols)) is not None:
            return failed
        attrs = {
            instruction: _attrs_of(instruction, symbols)
            for instruction in self._program.body.walk()
            if not instruction.needed_sizes()
        }

        @flushing
        def launch(
            weights: Any, others: Iterable[Array], deadline: Deadline, host: Host | None
        ) -> list[Array]:
            sources = iter(others), iter(weights)
            arguments = [next(sources[role is Role.WEIGHT]) for role in self._program.roles]
            run = self.start(dict(symbols), attrs, self._last_uses, self._in_place, deadline, host)
            with np.errstate(all="ignore"):
                return [np.array(x, order="C") for x in run.block(self._program.body, arguments)]

        return launch

    def start(self, *arguments: Any) -> Run:
        return Run(*arguments)


def _attrs_of(instruction: Instruction, symbols: Mapping[str, int]) -> dict[str, Any]:
    size_of = partial(sizes.evaluate, values=symbols)
    return {name: sizes.map_sizes(attr, size_of) for name, attr in instruction.attrs.items()}


def values_used_by(instruction: Instruction) -> list[Value]:
    used = list(instruction.operands)
    for block in instruction.blocks:
        used += block.results
        for inner in block.instructions:
            used += values_used_by(inner)
    return used


class Run:
    def __init__(
        self,
        symbols: dict[str, int],
        attrs: Mapping[Instruction, dict[str, Any]],
        last_uses: Mapping[Instruction, list[Value]],
        in_place: set[Instruction],
        deadline: Deadline,
        host: Host | None,
    ) -> None:
        self._attrs, self._last_uses, self._in_place = attrs, last_uses, in_place
        self.symbols, self.deadline, self._host = symbols, deadline, host
        self.arrays: dict[Value, Array] = {}

    def block(self, block: Block, arguments: Sequence[Array]) -> list[Array]:
        self.arrays.update(zip(block.parameters, arguments))
        self.instructions(block)
        return [self.arrays[result] for result in block.results]

    def instructions(self, block: Block) -> None:
        for instruction in block.instructions:
            self.step(instruction)

    def step(self, instruction: Instruction) -> None:
        self.deadline.check()
        arrays = self.arrays
        operands = [arrays[operand] for operand in instruction.operands]
        arrays.update(zip(instruction.results, self._instruction(instruction, operands)))
        if instruction not in self._attrs:
            self._verify_shapes(instruction)
        for value in self._last_uses.get(instruction, ()):
            arrays.pop(value, None)

    def run_routine(self, routine: Routine, operands: list[Array]) -> list[Array]:
        return routine.run(operands)

    def _verify_shapes(self, instruction: Instruction) -> None:
        """The verifier cannot tell whether run-time sizes fit."""
        for result in instruction.results:
            declared, actual = self._values_of(result.shape), self.arrays[result].shape
            if declared != actual:
                problem = f"gives shape {actual}, not {declared}"
                raise InternalError(f"{instruction.op} from node {instruction.node!r} {problem}")

    def _values_of(self, shape: Iterable[Size]) -> tuple[int, ...]:
        return tuple(sizes.evaluate(size, self.symbols) for size in shape)

    def _bind(self, instruction: Instruction, values: Iterable[int]) -> None:
        self.symbols.update(zip((symbol.key for symbol in instruction.binds), values))

    def _instruction(self, instruction: Instruction, operands: list[Array]) -> Sequence[Array]:
        op, attrs = instruction.op, self._attrs.get(instruction)
        attrs = _attrs_of(instruction, self.symbols) if attrs is None else attrs
        if instruction in self._in_place:
            update = scatter_in_place if op == "scatter" else update_slice_in_place
            return [update(*operands, **attrs)]
        if op in primitives.PURE:
            try:
                return [evaluate(op, operands, attrs)]
            except ValueError as problem:  # NumPy refuses vast shapes even where they are empty
                if "too big" not in str(problem):
                    raise
                raise MemoryError(str(problem)) from None
        if op == "while":
            self._bind(instruction, attrs.get("starts", ()))
            return self._loop(instruction, operands)
        if op == "case":
            index, branches = int(operands[0]), instruction.blocks
            results = self.block(taken := branches[index if 0 <= index < len(branches) else -1], ())
            self._bind(instruction, self._values_of(taken.sizes))
            return results
        if op == "call":
            results = self._call(instruction, operands)
            self._bind(instruction, map(len, results))
            return results
        if op == "read":
            return [operands[0].copy()]
        if op == "bind":
            low, high = instruction.binds[0].bounds
            self._bind(instruction, [int(min(max(int(operands[0]), low), high))])
        elif op == "write":
            operands[0][...] = operands[1]
        elif not operands[0]:
            raise attrs["failure"].exception(operands[1:])
        return ()

    def _call(self, instruction: Instruction, operands: list[Array]) -> list[Array]:
        callee = instruction.attrs["callee"]
        if isinstance(callee, HostFunction):
            assert self._host
            copies = [np.array(x) for x in operands]  # it may keep them, and loops write in place
            return [x.ravel() for x in keeping(self._host)(callee.number, copies)]
        try:
            return self.run_routine(callee, operands)
        except Error as error:
            problem = named(str(error), instruction.attrs.get("names", ()))
            raise type(error)(problem).at_node(instruction.node, instruction.attrs["op"]) from None

    def _loop(self, loop: Instruction, state: list[Array]) -> list[Array]:
        test, step = loop.blocks
        state = [
            x.copy() if end.producer in self._in_place else x for x, end in zip(state, step.results)
        ]
        while self.block(test, state)[0]:
            self.deadline.check()
            state = self.block(step, state)
            self._bind(loop, self._values_of(step.sizes))
        return state
