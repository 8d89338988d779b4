"""The text form of a program, for people and for tests."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from headrace import dtypes
from headrace.ir.core import Block, Instruction, Program, Token, Value
from headrace.ir.failure import Failure


def to_text(program: Program) -> str:
    printer = _Printer()
    body = program.body
    parameters = (f"{r.value} {printer.typed([x])}" for x, r in zip(body.parameters, program.roles))
    symbols = f"<{', '.join(program.symbols)}>" if program.symbols else ""
    head = f"program{symbols}({', '.join(parameters)}) from {printer.name(body.entry)} {{"
    return "\n".join([head, *printer.block(body, "  "), "}"]) + "\n"


class _Printer:
    def __init__(self) -> None:
        self._values: dict[Value, str] = {}
        self._tokens: dict[Token, str] = {}

    def name(self, item: Value | Token) -> str:
        if isinstance(item, Token):
            return self._tokens.setdefault(item, f"!{len(self._tokens)}")
        return self._values.setdefault(item, f"%{len(self._values)}")

    def typed(self, values: Iterable[Value]) -> str:
        return ", ".join(f"{self.name(value)}: {value}" for value in values)

    def block(self, block: Block, indent: str) -> Iterator[str]:
        for instruction in block.instructions:
            yield indent + self._line(instruction)
            for inner in instruction.blocks:
                yield f"{indent}  ({self.typed(inner.parameters)}) from {self.name(inner.entry)} {{"
                yield from self.block(inner, indent + "    ")
                yield indent + "  }"
        returned = [*map(self.name, block.results), *map(str, block.sizes)]
        yield f"{indent}return {', '.join(returned)}".rstrip()

    def _line(self, instruction: Instruction) -> str:
        defined = [self.typed([result]) for result in instruction.results]
        defined += map(str, instruction.binds)
        used = [self.name(operand) for operand in instruction.operands]
        if instruction.after and instruction.token:
            used.insert(0, self.name(instruction.after))
            defined.insert(0, self.name(instruction.token))
        shown = (item for item in instruction.attrs.items() if item[0] not in ("shape", "dtype"))
        used += (f"{name}={_attr(attr)}" for name, attr in shown)
        origin = f"  # {instruction.node!r}" if instruction.node else ""
        return f"{', '.join(defined)} = {instruction.op}({', '.join(used)}){origin}"


def _attr(attr: Any) -> str:
    if isinstance(attr, np.ndarray):
        return str(attr.tolist()) if attr.size <= 8 else "..."
    if isinstance(attr, Failure):
        return f"{attr.error.__name__}({attr.template!r})"
    if isinstance(attr, np.dtype):
        return dtypes.name(attr)
    return str(list(attr) if isinstance(attr, tuple) else attr)
