"""Turns a program into steps over buffers. Each value gets its own; `copies` then merges them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from headrace import dtypes
from headrace.backends.cpu.schedule.forks import gather_forks
from headrace.backends.cpu.schedule.loops import (
    Bind,
    Buffer,
    Call,
    Case,
    Check,
    Copy,
    Loop,
    Map,
    Nest,
    Publish,
    Rows,
    Step,
    While,
    accesses,
)
from headrace.backends.cpu.schedule.stores import Stores
from headrace.backends.cpu.schedule.strands import Strands
from headrace.backends.cpu.schedule.tracing import Tracer
from headrace.backends.cpu.target import Target
from headrace.ir import counting, primitives, sizes
from headrace.ir.core import SIZE_LIMIT, Block, HostFunction, Instruction, Program, Role, Value
from headrace.ir.failure import Failure
from headrace.ir.sizes import Size, Sym


@dataclass
class Steps:
    steps: list[Step]
    parameters: list[Buffer]
    results: list[Buffer]


def steps_of(program: Program, target: Target) -> Steps:
    """The program may hold no constant but scalars."""
    strands = Strands(program)
    writer = _Writer(program.body, target, strands.places)
    parameters = [
        Buffer(value.dtype, value.size, is_state=role is Role.STATE)
        for value, role in zip(program.body.parameters, program.roles)
    ]
    results = [Buffer(value.dtype, value.size) for value in program.body.results]
    steps = writer.block(program.body, parameters, results)
    if strands.cycles:
        gather_forks(steps, writer.places, strands.cycles)
    for position, value in enumerate(program.body.results):
        if sizes.computed_in(value.shape):
            source, results[position] = results[position], Buffer(dtypes.INT64, 1 + value.rank)
            source.home = steps
            steps.append(Publish(source, value.shape, results[position]))
    return Steps(steps, parameters, results)


class _Writer(Stores):
    """Adds blocks, control flow and effects."""

    def block(
        self,
        block: Block,
        state: Sequence[Buffer],
        results: Sequence[Buffer],
        binds: tuple[Sym, ...] = (),
    ) -> list[Step]:
        outer, self._steps = self._steps, []
        self._buffers.update(zip(block.parameters, state))
        self._instructions(block)
        # By way of temporaries, since one result may be the old value of another's buffer.
        held = [self._copy_of(value) for value in block.results]
        self._steps += map(Copy, held, results)
        if binds:
            self._steps.append(Bind(binds, tuple(block.sizes)))
        _drop_unread(self._steps)
        steps, self._steps = self._steps, outer
        return steps

    def _instructions(self, block: Block) -> None:
        outer, self._assembled = self._assembled, set()
        for instruction in block.instructions:
            with self._placed_with(instruction):
                if instruction.op not in primitives.PURE:
                    self._effect(instruction)
                elif instruction.results[0] in self._fusion.stored:
                    self._store(instruction.results[0])
        self._assembled = outer

    def _effect(self, instruction: Instruction) -> None:
        op, operands = instruction.op, [self._buffers[x] for x in instruction.operands]
        results: list[Buffer] = []
        if op == "check":
            self._steps.append(Check(operands[0], operands[1:], instruction.attrs["failure"]))
        elif op == "bind":
            self._steps.append(Bind(instruction.binds, tuple(operands)))
        elif op == "call":
            results = self._call(instruction, operands)
        elif op == "read":
            results = [self._copy_of(instruction.operands[0])]
        elif op == "write":
            self._steps.append(Copy(operands[1], operands[0]))
        elif op == "while" and (count := counting.independent_iterations(instruction)) is not None:
            results = self._map(instruction, count)
        elif op == "while":
            results = self._while(instruction, operands)
        else:
            results = self._case(instruction, operands[0])
        self._buffers.update(zip(instruction.results, results))

    def _call(self, instruction: Instruction, buffers: Sequence[Buffer]) -> list[Buffer]:
        callee, operands, node = instruction.attrs["callee"], instruction.operands, instruction.node
        results = [self._temporary(value) for value in instruction.results]
        shapes, vectors, failures = [x.shape for x in operands], list(results), []
        if not isinstance(callee, HostFunction):
            from headrace.backends.cpu.routines import translate

            callee = translate(callee, [x.dtype for x in operands], self._target)
            shapes, op = [(x.size,) for x in operands], instruction.attrs["op"]
            names = instruction.attrs.get("names", ())
            failures = [(Failure(*x[:2], node, op, names), [*x.details]) for x in callee.failures]
            # Nothing reads the size of scratch. It only has to be one that puts it on the heap.
            unknown = sizes.computed_symbol("scratch", 0, None, 0, SIZE_LIMIT)
            spare = range(callee.blocks - len(results))
            vectors += (Buffer(dtypes.UINT8, unknown, self._steps) for _ in spare)
        given = [*zip(buffers, shapes)]
        self._steps.append(Call(callee, given, vectors, instruction.binds, failures, node))
        return results

    def _while(self, instruction: Instruction, initial: Sequence[Buffer]) -> list[Buffer]:
        (test, body), binds = instruction.blocks, instruction.binds
        state = [self._temporary(value) for value in instruction.results]
        self._steps += map(Copy, initial, state)
        if binds:
            self._steps.append(Bind(binds, instruction.attrs["starts"]))
        condition = self._temporary(test.results[0])
        blocks = self.block(test, state, [condition]), self.block(body, state, state, binds)
        self._steps.append(While(condition, *blocks))
        return state

    def _map(self, instruction: Instruction, count: Size) -> list[Buffer]:
        body, counters = instruction.blocks[1], counting.counters(instruction)
        results = [
            self._temporary(start) if _fills(then, count) else self._copy_of(start)
            for start, then in zip(instruction.operands, body.results)
        ]
        loop, outer = Loop(f"iteration{body.parameters[0].depth}", count), self._steps
        self._steps = []
        for position, (now, then) in enumerate(zip(body.parameters, body.results)):
            if position in counters:
                self._buffers[now] = self._temporary(now)
                self._set(self._buffers[now], loop.index)
            else:
                self._shared_results[then] = results[position]
        was_in_map, self._is_in_map = self._is_in_map, True
        self._instructions(body)
        self._is_in_map = was_in_map
        _drop_unread(self._steps)
        steps, self._steps = self._steps, outer
        self._steps.append(Map(loop, steps))
        for position in counters:
            self._set(results[position], count)
        return results

    def _set(self, scalar: Buffer, value: Size) -> None:
        tracer = Tracer({})
        self._steps.append(
            Nest([], [tracer.load(scalar, 0)], [tracer.index(value, scalar.dtype)], ())
        )

    def _case(self, instruction: Instruction, index: Buffer) -> list[Buffer]:
        """A result that every branch makes by updating one value starts out as that value."""
        results, before = [], {}
        for position, result in enumerate(instruction.results):
            origins = {_origin(block.results[position]) for block in instruction.blocks}
            origin = origins.pop()
            is_alike = sizes.same_shape(origin.shape, result.shape)
            if origins or origin.depth > result.depth or origin in before or not is_alike:
                results.append(self._temporary(result))
            else:
                results.append(self._copy_of(origin))
                before[origin], self._buffers[origin] = self._buffers[origin], results[-1]
        branches = [self.block(x, (), results, instruction.binds) for x in instruction.blocks]
        self._steps.append(Case(index, branches))
        self._buffers.update(before)
        return results


def _drop_unread(steps: list[Step]) -> None:
    read: set[Buffer] = set()
    kept = []
    for step in reversed(steps):
        reads, writes = accesses(step)
        if not isinstance(step, Nest | Rows) or any(
            x.home is not steps or x in read for x in writes
        ):
            read.update(reads)
            kept.append(step)
    steps[:] = reversed(kept)


def _fills(update: Value, count: Size) -> bool:
    """Whether a map's iterations write all of this result, so that it needs no first value."""
    if update.op != "dynamic_update_slice":
        return False
    return sizes.same_shape((count, *update.operands[1].shape[1:]), update.shape)


def _origin(value: Value) -> Value:
    """The value that this one is an updated form of."""
    depth = value.depth
    while value.depth == depth and value.op in (*primitives.UPDATES, "while"):
        assert value.producer
        if value.producer.binds:
            break
        value = value.operands[value.producer.results.index(value)]
    return value
