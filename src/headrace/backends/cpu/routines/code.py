"""The one LLVM function of a routine. Every call in the source is inlined into it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from headrace.backends.cpu.codegen.assembler import Function, Module, Reg
from headrace.backends.cpu.codegen.convention import Context
from headrace.backends.cpu.codegen.conversions import to_memory
from headrace.dtypes import INT64, DType
from headrace.errors import Error, InternalError
from headrace.ir.routine.faults import Fault


class FailureKind(NamedTuple):
    error: type[Error]
    template: str
    details: tuple[DType, ...]


class Cell:
    """A variable. LLVM keeps it in a register."""

    def __init__(self, f: Function, kind: str) -> None:
        self._f, self._kind, self._address = f, kind, f.alloca(kind, 1)

    @classmethod
    def of(cls, x: Reg) -> Cell:
        cell = cls(x.f, x.kind)
        cell.set(x)
        return cell

    def get(self) -> Reg:
        return self._f.load(self._address, self._kind)

    def set(self, x: Reg) -> None:
        self._f.store(x, self._address)


class Code(Function):
    def __init__(self, module: Module, symbol: str, operands: int) -> None:
        super().__init__(module, ["ptr", "ptr"], "i32")
        self.context, self._arguments = self.parameters
        self.symbol, self._operands = symbol, operands
        self.blocks = 0
        self.failures: list[FailureKind] = []

    def start(self, label: str) -> None:
        super().start(label)
        self.known = {}  # jumps go anywhere, so an earlier result may not have been computed

    def for_target(self, callee: Any) -> Any:
        """What a name that is called stands for."""
        return callee

    def extension(self, callee: Any) -> Callable[..., Any] | None:
        """How to call something that only this kind of function may."""
        return None

    def operand(self, position: int) -> tuple[Reg, Reg]:
        """Its address and length."""
        length = self.load_on_entry(self._arguments, 2 * position + 1, "i64")
        self.call("llvm.assume", "void", [length >= 0])
        return self.load_on_entry(self._arguments, 2 * position, "ptr"), length

    def new_block(self) -> Reg:
        self.blocks += 1
        return self.load_on_entry(self._arguments, 2 * self._operands + self.blocks - 1, "ptr")

    def table(self, content: bytes) -> Reg:
        name, escaped = self.fresh(f"@{self.symbol}.table"), "".join(f"\\{x:02x}" for x in content)
        self.module.definitions.append(
            f'{name} = private unnamed_addr constant [{len(content)} x i8] c"{escaped}"'
        )
        return Reg(self, name, "ptr")

    def end(self, terminator: str) -> None:
        """Whatever is written next is never reached."""
        self.do(terminator)
        self.start(self.fresh("dead"))

    def fail(self, kind: FailureKind, details: Sequence[Reg]) -> None:
        if kind not in self.failures:
            self.failures.append(kind)
        for position, x in enumerate(details):
            self.store(to_memory(x), self.at(self.context, "i64", Context.DETAILS + 2 * position))
        self.end(f"ret i32 {self.failures.index(kind) + 1}")

    @contextmanager
    def seldom(self, condition: Reg) -> Iterator[None]:
        with self.when(self.intrinsic("expect", condition, False)):
            yield

    def require(self, condition: Reg, fault: Fault, *details: Reg) -> None:
        with self.seldom(~condition):
            self.fail(FailureKind(InternalError, fault.value, (INT64,) * len(details)), details)
