"""Which values a program's results and effects depend on."""

from __future__ import annotations

from headrace.ir import sizes
from headrace.ir.core import Block, Instruction, Value

_EFFECTS = frozenset({"check", "write", "call"})


class Liveness:
    """Loop state and branch results are followed one by one, so unused ones are found dead."""

    def __init__(self, body: Block) -> None:
        self.values: set[Value] = set()
        self.instructions: set[Instruction] = set()
        self._owner: dict[Value, tuple[Instruction, int]] = {}
        self._binders = {x.key: each for each in body.walk() for x in each.binds}
        self._work: list[Value | Instruction] = list(body.results)
        self._scan(body)
        while self._work:
            item = self._work.pop()
            if isinstance(item, Instruction):
                self._keep(item)
            elif item not in self.values:
                self.values.add(item)
                self._visit(item)

    def _scan(self, block: Block) -> bool:
        """Keep the effects of a block, and say whether it has any."""
        has_effects = False
        for instruction in block.instructions:
            inner = [self._scan(nested) for nested in instruction.blocks]
            for holder in instruction.blocks:
                self._owner.update((x, (instruction, i)) for i, x in enumerate(holder.parameters))
            if instruction.blocks:
                self._owner.update((x, (instruction, i)) for i, x in enumerate(instruction.results))
            if any(inner) or instruction.op in _EFFECTS:
                has_effects = True
                self._keep(instruction)
        return has_effects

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
