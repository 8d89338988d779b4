"""Runs a program that XLA cannot take whole: one with run-time sizes, routines or host calls.

Each run of other instructions is a program of its own for XLA. The rest is interpreted, the loops
and branches around such instructions included.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from headrace.backends.interface import Launch
from headrace.backends.reference import Interpreted, Run, values_used_by
from headrace.dtypes import Array
from headrace.ir import sizes
from headrace.ir.core import Block, Instruction, Program, Role, Value
from headrace.ir.routine import Routine

_WORTH_COMPILING = 100_000  # elements. XLA compiles for each set of sizes, which takes long


def fits_xla(instructions: Iterable[Instruction]) -> bool:
    every = Block(instructions=list(instructions)).walk()
    return not any(each.binds or each.op == "call" for each in every)


class Split(Interpreted):
    """Variables are on the host here, and an XLA program takes them as it does its inputs."""

    def __init__(self, program: Program, compile_part: Callable[[Program], Any]) -> None:
        super().__init__(program)
        parameters = zip(program.body.parameters, program.roles)
        self._weights = {x for x, role in parameters if role is Role.WEIGHT}
        self._compile_part, self._parts = compile_part, dict[Block, list[_Part | Instruction]]()
        self._split(program.body)

    def _split(self, block: Block) -> None:
        parts = self._parts[block] = []
        last_uses = {
            x: i for i, each in enumerate(block.instructions) for x in values_used_by(each)
        }
        last_uses |= dict.fromkeys(block.results, len(block.instructions))
        is_guarded = _has_run_time_sizes(block)
        for is_part, pairs in itertools.groupby(
            enumerate(block.instructions), lambda x: _is_plain(x[1], is_guarded)
        ):
            positions, group = zip(*pairs)
            if is_part:
                made = (x for each in group for x in each.results)
                needed = [x for x in made if last_uses.get(x, -1) > positions[-1]]
                parts.append(_Part(group, needed, self._weights, self._compile_part))
                continue
            parts += group
            for inner in (inner for each in group for inner in each.blocks):
                self._split(inner)

    def start(self, *arguments: Any) -> Run:
        return _SplitRun(self._parts, *arguments)


def _has_run_time_sizes(block: Block) -> bool:
    shapes = (x.shape for each in block.walk() for x in (*each.operands, *each.results))
    return any(map(sizes.computed_in, shapes))


def _is_plain(instruction: Instruction, checks_guard_sizes: bool) -> bool:
    # XLA traces what does not run too, where run-time sizes need not fit each other.
    if any(map(_has_run_time_sizes, instruction.blocks)) or (
        checks_guard_sizes and instruction.op == "check"
    ):
        return False
    inner = Block(instructions=[instruction]).walk()
    return fits_xla([instruction]) and not any(each.op in ("read", "write") for each in inner)


class _Part:
    def __init__(
        self,
        instructions: Sequence[Instruction],
        results: list[Value],
        weights: set[Value],
        compile_part: Callable[[Program], Any],
    ) -> None:
        self.instructions, self.results = instructions, results
        every = list(Block(instructions=list(instructions)).walk())
        own = {x for each in every for x in each.results}
        own.update(x for each in every for block in each.blocks for x in block.parameters)
        used = dict.fromkeys(
            x for each in instructions for x in values_used_by(each) if x not in own
        )
        self.weights = [x for x in used if x in weights]
        self.inputs = [x for x in used if x not in weights]
        shapes = [x.shape for x in own] + [tuple(each.attrs.values()) for each in every]
        self._names = sorted(_names_in(tuple(shapes)))
        self._work = sizes.total(x.size for each in every for x in each.results)
        self._has_loop = any(each.op == "while" for each in every)
        roles = [Role.INPUT] * len(self.inputs) + [Role.WEIGHT] * len(self.weights)
        body = Block([*self.inputs, *self.weights], list(instructions), results)
        self._code = compile_part(Program(body, roles))
        self._prepared: tuple[list[Array], Any] | None = None

    def launch_for(self, symbols: Mapping[str, int]) -> Launch | None:
        """None if it is quicker to interpret."""
        if not self._has_loop and sizes.evaluate(self._work, symbols) < _WORTH_COMPILING:
            return None
        launch: Launch = self._code.specialize({name: symbols[name] for name in self._names})
        return launch

    def prepared(self, weights: list[Array]) -> Any:
        known = self._prepared
        if known is None or any(a is not b for a, b in zip(weights, known[0])):
            known = self._prepared = weights, self._code.prepare(weights)
        return known[1]


def _names_in(attr: Any) -> frozenset[str]:
    if type(attr) is tuple:
        return frozenset().union(*map(_names_in, attr))
    return sizes.names(attr)


class _SplitRun(Run):
    def __init__(self, parts: Mapping[Block, list[_Part | Instruction]], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._parts = parts

    def instructions(self, block: Block) -> None:
        for part in self._parts.get(block, block.instructions):
            if isinstance(part, Instruction):
                self.step(part)
            elif launch := part.launch_for(self.symbols):
                weights, inputs = (
                    [self.arrays[x] for x in xs] for xs in (part.weights, part.inputs)
                )
                results = launch(part.prepared(weights), inputs, self.deadline, None)
                self.arrays.update(zip(part.results, results))
            else:
                for instruction in part.instructions:
                    self.step(instruction)

    def run_routine(self, routine: Routine, operands: list[Array]) -> list[Array]:
        from headrace.backends.cpu.routines.direct import run_compiled

        return run_compiled(routine, operands)
