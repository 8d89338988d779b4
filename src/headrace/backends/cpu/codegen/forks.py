"""Emits independent runs of steps (a `Fork` of `Strand`s) as one parallel loop.

A strand is a function, `i32(ptr context, ptr record, ptr blocks, i64 team)`, so equal ones are
compiled once. Its record has what it takes from the program, and then the sizes that it has
computed. `blocks` are those of the thread that runs it.
"""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from headrace.backends.cpu.codegen.assembler import Function, Module, Reg
from headrace.backends.cpu.codegen.convention import Block
from headrace.backends.cpu.codegen.frame import Frame, Kernel, KernelFrame
from headrace.backends.cpu.schedule.arena import Arena
from headrace.backends.cpu.schedule.loops import Buffer, Fork, Strand

CONTEXT, RECORDS, BLOCKS = "context", "records", "blocks"
"""The loop's kernel takes these addresses as it takes symbolic sizes."""


class _Record(IntEnum):
    FUNCTION = 0
    FAILURES_BEFORE = 1  # a strand numbers its own from 1
    ARGUMENTS = 2


class StrandFrame(Frame):
    def __init__(self, module: Module, strand: Strand) -> None:
        super().__init__(Function(module, ["ptr", "ptr", "ptr", "i64"], "i32"))
        self.context, self._record, self._blocks, self.team = self.f.parameters
        self._strand, self._arena = strand, Arena(strand.steps)
        self._arguments: dict[Buffer | str, Reg] = {}
        self._variables: dict[str, Reg] = {}

    def _argument(self, item: Buffer | str, kind: str) -> Reg:
        if item not in self._arguments:
            position = _Record.ARGUMENTS + len(self._arguments)
            self._arguments[item] = self.f.load_on_entry(self._record, position, kind)
        return self._arguments[item]

    def block(self, buffer: Buffer) -> Reg:
        if (number := self._arena.block_of.get(buffer.root)) is None:
            return self._argument(buffer.root, "ptr")
        return self.f.at(self._blocks, "i64", len(Block) * number)

    def variable(self, name: str) -> Reg:
        if name not in self._variables:
            self._variables[name] = self.f.variable(self.f.const(0))
        return self._variables[name]

    def _outside_pointer(self, buffer: Buffer) -> Reg:
        if buffer.is_on_heap:
            return self.f.load(self.f.at(self.block(buffer), "i64", int(Block.DATA)), "ptr")
        if buffer in self._arena.on_stack:
            return self.allocate(buffer)
        return self._argument(buffer, "ptr")

    def _outside_symbol(self, name: str) -> Reg:
        if name in self._variables:
            return self.f.load(self._variables[name], "i64")
        return self._argument(name, "i64")

    def finish(self) -> StrandFunction:
        for position, variable in enumerate(self._variables.values(), len(self._arguments)):
            field = self.f.at(self._record, "i64", _Record.ARGUMENTS + position)
            self.f.store(self.f.load(variable, "i64"), field)
        self.f.do("ret i32 0")
        name = self.f.module.add("strand", self.f)
        return StrandFunction(name, self._strand, [*self._arguments], [*self._variables])


class StrandFunction(NamedTuple):
    name: str
    strand: Strand
    arguments: list[Buffer | str]
    computed: list[str]


def fill_records(
    frame: Frame, functions: list[StrandFunction], failures_before: list[int]
) -> tuple[Reg, int]:
    """Gives the first record, and how many fields each has."""
    f = frame.f
    stride = _Record.ARGUMENTS + max(len(x.arguments) + len(x.computed) for x in functions)
    records = f.alloca("i64", stride * len(functions))
    for number, (function, failures) in enumerate(zip(functions, failures_before)):
        fields = [Reg(f, function.name, "ptr"), f.const(failures)]
        fields += (_argument(frame, function.strand, x) for x in function.arguments)
        for position, field in enumerate(fields, number * stride):
            f.store(field, f.at(records, "i64", position))
        for position, name in enumerate(function.computed, number * stride + len(fields)):
            frame.recorded[name] = records, position
    return records, stride


def _argument(frame: Frame, strand: Strand, item: Buffer | str) -> Reg:
    if isinstance(item, str):
        return frame.size(strand.given[item]) if item in strand.given else frame.symbol(item)
    return frame.block(item) if item.is_on_heap else frame.pointer(item)


def fork_kernel(module: Module, fork: Fork, stride: int, status: Buffer) -> Kernel:
    frame = KernelFrame(module)
    f = frame.f
    context, records, blocks = (
        f.cast("inttoptr", frame.symbol(name), "ptr") for name in (CONTEXT, RECORDS, BLOCKS)
    )
    blocks = f.at(blocks, "i64", frame.thread * (len(Block) * fork.blocks))
    with f.loop(frame.first_task, frame.end_task) as strand:
        record = f.at(records, "i64", strand.index * stride)
        code = f.value(
            f"call i32 {f.load(record, 'ptr').name}({context}, {record}, {blocks}, {frame.team})",
            "i32",
        )
        with f.when(f.compare("ne", code, 0)):
            before = f.load(f.at(record, "i64", int(_Record.FAILURES_BEFORE)), "i64")
            own = f.select(code > 0, code + f.cast("trunc", before, "i32"), code)
            f.store(own, frame.pointer(status))
            f.do("ret void")
            f.start(f.fresh("dead"))
    return frame.finish("fork", len(fork.strands), fork.cycles)
