"""Liveness analysis: which values a program's results and effects depend on."""

from __future__ import annotations

from headrace.ir import sizes
from headrace.ir.core import Block, Instruction, Value
from headrace.ir.failure import TOO_LARGE
from headrace.ir.primitives import ELEMENTWISE

_EFFECTS = frozenset({"check", "write", "call"})


class Liveness:
    """Loop state and branch results are followed one by one, so unused ones are found dead."""

    def __init__(self, body: Block) -> None:
        self.values: set[Value] = set()
        self.instructions: set[Instruction] = set()
        self._owner: dict[Value, tuple[Instruction, int]] = {}
        self._binders = {x.key: each for each in body.walk() for x in each.binds}
        self._work: list[Value | Instruction] = list(body.results)
        self._size_checks: list[tuple[Instruction, ...]] = []  # each with what encloses it
        self._scan(body, ())
        self._drain()
        while self._size_checks and self._keep_size_checks():
            self._drain()

    def _drain(self) -> None:
        while self._work:
            item = self._work.pop()
            if isinstance(item, Instruction):
                self._keep(item)
            elif item not in self.values:
                self.values.add(item)
                self._visit(item)

    def _scan(self, block: Block, around: tuple[Instruction, ...]) -> None:
        """Keep the effects of a block, and the loops and branches around them."""
        for instruction in block.instructions:
            for nested in instruction.blocks:
                self._scan(nested, (instruction, *around))
                self._owner.update((x, (instruction, i)) for i, x in enumerate(nested.parameters))
            if instruction.blocks:
                self._owner.update((x, (instruction, i)) for i, x in enumerate(instruction.results))
            if instruction.op == "check" and instruction.attrs["failure"].template == TOO_LARGE:
                self._size_checks.append((instruction, *around))
            elif instruction.op in _EFFECTS:
                self._work += instruction, *around

    def _keep_size_checks(self) -> bool:
        """Those on sizes that live tensors have. A gradient may save lists that nothing reads."""
        in_use = sizes.computed_in(tuple(x.shape for x in self.values))
        for check, *around in self._size_checks:
            if check not in self.instructions and _sizes_behind(check.operands[0]) <= in_use:
                self._work += check, *around
        return bool(self._work)

    def _keep(self, instruction: Instruction) -> None:
        if instruction not in self.instructions:
            self.instructions.add(instruction)
            is_loop = instruction.op == "while"
            self._work += instruction.blocks[0].results if is_loop else instruction.operands
            if self._binders:
                names = instruction.needed_sizes() & self._binders.keys()
                self._work += (self._binders[name] for name in names)

    def _visit(self, value: Value) -> None:
        if value in self._owner:
            instruction, i = self._owner[value]
            self._keep(instruction)
            if instruction.op == "while":
                carried = instruction.operands, instruction.results, instruction.blocks[1].results
                self._work += (values[i] for values in carried)
            else:
                self._work += (block.results[i] for block in instruction.blocks)
        elif value.producer:
            self._keep(value.producer)
        else:  # a parameter, whose size another one may give
            self._work += (self._binders[name] for name in sizes.computed_in(value.shape))


def _sizes_behind(x: Value) -> frozenset[str]:
    if x.op == "size":
        return sizes.computed(x.attrs["size"])
    return frozenset().union(*map(_sizes_behind, x.operands if x.op in ELEMENTWISE else ()))
