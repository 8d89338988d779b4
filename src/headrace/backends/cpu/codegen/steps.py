"""Emits steps in order: control flow, checks, copies and calls of kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

from headrace import dtypes
from headrace.backends.cpu.codegen import forks, nests
from headrace.backends.cpu.codegen.assembler import Reg
from headrace.backends.cpu.codegen.convention import CANCELLED, OUT_OF_MEMORY, Block, Context
from headrace.backends.cpu.codegen.conversions import from_memory, memory_kind
from headrace.backends.cpu.codegen.frame import ITERATION, Frame, Kernel, KernelFrame
from headrace.backends.cpu.codegen.kernels import Kernels
from headrace.backends.cpu.codegen.launcher import Launcher
from headrace.backends.cpu.codegen.nonzero import nonzero_kernel
from headrace.backends.cpu.codegen.polling import CYCLES_BETWEEN_POLLS, Poller, host_trampoline
from headrace.backends.cpu.codegen.sorting import sort_kernel
from headrace.backends.cpu.codegen.timing import Timers
from headrace.backends.cpu.schedule.copies import as_nest
from headrace.backends.cpu.schedule.locality import keeps_to_one_thread
from headrace.backends.cpu.schedule.loops import (
    Bind,
    Buffer,
    Call,
    Case,
    Check,
    Copy,
    Fork,
    Move,
    Nest,
    Nonzero,
    Publish,
    Reserve,
    Rows,
    Slabs,
    Sort,
    Step,
    Strand,
    Swap,
    While,
)
from headrace.dtypes import DType
from headrace.ir import sizes
from headrace.ir.core import SIZE_LIMIT, HostFunction
from headrace.ir.failure import Failure
from headrace.ir.sizes import Size

_CONTEXT = "context"  # a slab's kernel takes it as it takes symbolic sizes
_LIKELY_TRIPS = 16
_CYCLES_IN_LINE = 4
_MOST_UNPOLLED = 8


@dataclass
class Findings:
    """What emitting a whole program shows."""

    failures: list[tuple[Failure, list[DType]]] = field(default_factory=list)
    """For each status from 1 on, the error and the types of its details."""
    kernels: Kernels = field(default_factory=Kernels)
    is_parallel: bool = False
    polls: bool = False
    fits_blocks: bool = False
    """Whether a block is to be no larger than its buffer, as guard pages need."""


@dataclass
class StepEmitter:
    frame: Frame
    launcher: Launcher
    team: Reg | None
    """The threads that may share a kernel. None where the program has no use for a pool."""
    leave: Callable[[Reg], None]
    """Ends the function with a status that is not zero."""
    findings: Findings
    timers: Timers | None = None

    def __post_init__(self) -> None:
        self._poller = Poller(self.launcher.context)
        self._is_parallel = False
        self._counter: Reg | None = None

    def emit(self, steps: list[Step]) -> Size:
        """Returns a rough cost in cycles, of what follows the last poll among them."""
        unpolled: list[Size] = []
        likely = varying = 0
        for step in steps:
            f = self.frame.f
            # A size that is small in its hint need not stay so. Slabs and strands are short.
            is_due = likely > CYCLES_BETWEEN_POLLS or varying > _MOST_UNPOLLED
            if is_due and not isinstance(self.frame, KernelFrame | forks.StrandFrame):
                with f.scope():
                    self._poller.spend(self.frame.size(sizes.total(unpolled)))
                    self._poll()
                unpolled, likely, varying = [], 0, 0
            with f.scope(), self.timers.around(f, step) if self.timers else nullcontext():
                unpolled.append(cost := self._step(step))
            likely, varying = likely + sizes.hint(cost), varying + (not isinstance(cost, int))
        return sizes.total(unpolled)

    def _step(self, step: Step) -> Size:
        module = self.frame.f.module
        match step:
            case Nest() | Rows() if isinstance(step, Rows) or not nests.is_tiny(step):
                return self._call(self.findings.kernels.of(module, step), self.team)
            case Sort():
                return self._call(sort_kernel(module, step), self.team)
            case Nonzero():
                return self._call(nonzero_kernel(module, step), None)
            case Copy() if sizes.hint(step.source.bytes) > nests.SPREAD_BYTES:
                nest = as_nest(step, (step.source.size,))
                return self._call(nests.nest_kernel(module, nest), self.team)
            case Slabs():
                return self._slabs(step)
            case Fork():
                return self._fork(step)
            case While():
                return self._while(step)
            case Case():
                return self._case(step)
            case Nest():
                nests.emit_in_line(self.frame, step)
            case Copy():
                self._copy(self.frame.pointer(step.target), step.source)
            case Swap():
                placed = self.frame.placed
                placed[step.first], placed[step.second] = placed[step.second], placed[step.first]
            case Bind():
                self._bind(step)
            case Call():
                return self._routine(step)
            case Reserve():
                self._reserve(step)
            case Move():
                self._move(step)
            case Publish():
                self._publish(step)
            case Check():
                self.findings.failures.append((step.failure, [x.dtype for x in step.details]))
                status = self.frame.f.const(len(self.findings.failures), "i32")
                self._leave_unless(self._scalar(step.condition), status, step.details)
        return _CYCLES_IN_LINE

    def _iteration(self) -> Reg:
        f = self.frame.f
        return f.load(self._counter, "i64") if self._counter else f.const(0)

    def _call(self, kernel: Kernel, team: Reg | None) -> Size:
        given = {ITERATION: self._iteration()} if ITERATION in kernel.arguments else {}
        with self.frame.binding(given):
            self._is_parallel |= self.launcher.call(kernel, team)
        self.findings.is_parallel |= self._is_parallel
        if self.timers:
            self.timers.latest = kernel if team else None
        return kernel.cycles

    def _scalar(self, buffer: Buffer) -> Reg:
        stored = self.frame.f.load(self.frame.pointer(buffer), memory_kind(buffer.dtype))
        return from_memory(stored, buffer.dtype)

    def _copy(self, target: Reg, source: Buffer) -> None:
        arguments = target, self.frame.pointer(source), self.frame.size(source.bytes), "i1 0"
        self.frame.f.call("llvm.memcpy.p0.p0.i64", "void", arguments)

    def _bind(self, bind: Bind) -> None:
        frame, f, values = self.frame, self.frame.f, []
        for symbol, value in zip(bind.symbols, bind.values):
            if isinstance(value, Buffer):
                low, high = (min(max(int(x), -(2**63)), 2**63 - 1) for x in symbol.bounds)
                values.append(
                    f.intrinsic("smin", f.intrinsic("smax", self._scalar(value), low), high)
                )
            else:
                values.append(frame.size(value))
        for symbol, register in zip(bind.symbols, values):
            f.store(register, frame.variable(symbol.key))

    def _routine(self, call: Call) -> Size:
        frame, f = self.frame, self.frame.f
        arguments = [y for x, ns in call.operands for y in (frame.pointer(x), *map(frame.size, ns))]
        blocks = [frame.block(vector) for vector in call.vectors]
        if isinstance(call.callee, HostFunction):
            arguments.insert(0, f.const(call.callee.number))
            function = host_trampoline(self.launcher.context).name
        else:
            function = f.cast("inttoptr", frame.symbol(call.callee.symbol), "ptr").name
        table = self.launcher.table([*arguments, *blocks])
        status = f.value(f"call i32 {function}({self.launcher.context}, {table})", "i32")
        own = f.select(status > 0, status + len(self.findings.failures), status)
        self.findings.failures += call.failures
        all_bits, is_done = f.const(0), f.compare("eq", status, 0)
        for symbol, block in zip(call.lengths, blocks):
            all_bits |= (length := f.load(f.at(block, "i64", int(Block.LENGTH)), "i64"))
            f.store(length, frame.variable(symbol.key))
        self._leave_unless(is_done & (all_bits < SIZE_LIMIT), f.select(is_done, OUT_OF_MEMORY, own))
        return _CYCLES_IN_LINE * sizes.total(sizes.product(x) for _, x in call.operands)

    def _reserve(self, reserve: Reserve) -> None:
        f, block = self.frame.f, self.frame.block(reserve.buffer)
        data, capacity = (f.at(block, "i64", int(x)) for x in (Block.DATA, Block.CAPACITY))
        wanted = self.frame.size(reserve.bytes)
        test = "ne" if self.findings.fits_blocks else "gt"
        with f.when(f.compare(test, wanted, f.load(capacity, "i64"))):
            reallocate = self.launcher.field(Context.REALLOCATE, "ptr").name
            grown = f.value(f"call ptr {reallocate}({f.load(data, 'ptr')}, {wanted}) cold", "ptr")
            has_memory = f.value(f"icmp ne {grown}, null", "i1")
            self._leave_unless(has_memory, f.const(OUT_OF_MEMORY, "i32"))
            f.store(grown, data)
            f.store(wanted, capacity)

    def _move(self, move: Move) -> None:
        f = self.frame.f
        blocks = [self.frame.block(buffer) for buffer in (move.source, move.target)]
        contents = [f.load(block, "i64", 2) for block in blocks]  # the data and the capacity
        for block, content in zip(blocks, reversed(contents)):
            f.store(content, block)

    def _publish(self, publish: Publish) -> None:
        frame, record = self.frame, self.frame.pointer(publish.record)
        for position, x in enumerate(
            [frame.pointer(publish.source), *map(frame.size, publish.shape)]
        ):
            frame.f.store(x, frame.f.at(record, "i64", position))

    def _leave_unless(self, condition: Reg, status: Reg, details: Sequence[Buffer] = ()) -> None:
        f = self.frame.f
        fine, stop = f.fresh("fine"), f.fresh("stop")
        f.branch(condition, fine, stop)
        f.start(stop)
        with f.scope():
            for position, detail in enumerate(details):
                self._copy(
                    f.at(self.launcher.context, "i64", Context.DETAILS + 2 * position), detail
                )
            self.leave(status)
        f.start(fine)

    def _poll(self) -> None:
        f = self.frame.f
        with f.when(self._poller.is_due()):
            self._leave_unless(~self._poller.look(), f.const(CANCELLED, "i32"))
        self.findings.polls = True

    def _while(self, loop: While) -> Size:
        frame, f = self.frame, self.frame.f
        test, body, done = f.fresh("test"), f.fresh("body"), f.fresh("done")
        swaps = (step for step in loop.body if isinstance(step, Swap))
        slots = {x: f.alloca("ptr", 1) for swap in swaps for x in (swap.first, swap.second)}

        def go_to_test() -> None:
            for buffer, slot in slots.items():
                f.store(frame.pointer(buffer), slot)
            f.jump(test)

        go_to_test()
        own_places = {x: frame.placed[x] for x in slots if x in frame.placed}
        f.start(test)
        frame.placed |= (at_test := {buffer: f.load(slot, "ptr") for buffer, slot in slots.items()})
        cycles = self.emit(loop.test)
        f.branch(self._scalar(loop.condition), body, done)
        f.start(body)
        with f.scope():
            self._poll()
            outer, self._counter = (self._counter, self.team), f.variable(f.const(0))
            self.team = None if keeps_to_one_thread(loop) else self.team
            cycles += self.emit(loop.body)
            f.store(self._iteration() + 1, self._counter)
            self._counter, self.team = outer
            self._poller.spend(frame.size(cycles))
            go_to_test()
        f.start(done)
        frame.placed |= at_test
        self.emit(loop.exit)
        frame.placed = {x: at for x, at in frame.placed.items() if x not in slots} | own_places
        return _LIKELY_TRIPS * cycles

    def _case(self, case: Case) -> Size:
        f, costs = self.frame.f, []
        labels, done = [f.fresh("branch") for _ in case.branches], f.fresh("done")
        arms = " ".join(f"i32 {i}, label %{label}" for i, label in enumerate(labels[:-1]))
        f.do(f"switch {self._scalar(case.index)}, label %{labels[-1]} [{arms}]")
        for label, branch in zip(labels, case.branches):
            f.start(label)
            costs.append(self.emit(branch))
            f.jump(done)
        f.start(done)
        return max(costs, key=sizes.hint)

    def _fork(self, fork: Fork) -> Size:
        frame, f, status = self.frame, self.frame.f, Buffer(dtypes.INT32, 1)
        functions, failures_before = [], []
        for strand in fork.strands:
            failures_before.append(len(self.findings.failures))
            functions.append(self._strand(strand))
        records, stride = forks.fill_records(frame, functions, failures_before)
        kernel = forks.fork_kernel(f.module, fork, stride, status)
        addresses = {
            forks.CONTEXT: self.launcher.context,
            forks.RECORDS: records,
            forks.BLOCKS: frame.block(fork.first_block),
        }
        with frame.binding({k: f.cast("ptrtoint", x, "i64") for k, x in addresses.items()}):
            team = self.team and f.intrinsic("smin", self.team, fork.threads)
            self._call_fallible(kernel, team, status)
        return fork.cycles

    def _strand(self, strand: Strand) -> forks.StrandFunction:
        frame = forks.StrandFrame(self.frame.f.module, strand)
        launcher, team = Launcher(frame, frame.context), self.team and frame.team
        own = replace(self.findings, failures=[])
        inner = StepEmitter(
            frame, launcher, team, lambda code: frame.f.do(f"ret {code}"), own, self.timers
        )
        inner._poller.spend(frame.size(inner.emit(strand.steps)))
        inner._poll()
        self.findings.failures += own.failures
        self.findings.is_parallel |= own.is_parallel
        self.findings.polls = True
        return frame.finish()

    def _call_fallible(self, kernel: Kernel, team: Reg | None, status: Buffer) -> None:
        f = self.frame.f
        f.store(zero := f.const(0, "i32"), self.frame.allocate(status))
        self._call(kernel, team)
        # Threads race to report a failure. One alone finds the first, and nothing else is lost.
        with f.when(f.compare("ne", self._scalar(status), zero)):
            self._call(kernel, None)
            self._leave_unless(f.const(0, "i1"), self._scalar(status))

    def _slabs(self, slabs: Slabs) -> Size:
        frame, f, status = self.frame, self.frame.f, Buffer(dtypes.INT32, 1)
        kernel = self._slab_kernel(slabs, status)
        with frame.binding({_CONTEXT: f.cast("ptrtoint", self.launcher.context, "i64")}):
            self._call_fallible(kernel, self.team, status)
        return kernel.cycles

    def _slab_kernel(self, slabs: Slabs, status: Buffer) -> Kernel:
        frame = KernelFrame(self.frame.f.module)
        f = frame.f
        start = f.at(frame.pointer(slabs.scratch), "i8", frame.thread * frame.size(slabs.stride))
        for buffer, offset in slabs.private.items():
            if offset is None:
                frame.allocate(buffer)
            else:
                frame.placed[buffer] = f.at(start, "i8", frame.size(offset))

        def leave(code: Reg) -> None:
            f.store(code, frame.pointer(status))
            f.do("ret void")

        launcher = Launcher(frame, f.cast("inttoptr", frame.symbol(_CONTEXT), "ptr"))
        team = self.team and frame.team
        timers = None if slabs.is_map else self.timers
        inner = StepEmitter(frame, launcher, team, leave, self.findings, timers)
        with (
            f.loop(frame.first_task, frame.end_task) as slab,
            frame.binding({slabs.loop.name: slab.index}),
        ):
            if slabs.is_map:
                inner._poll()
            each = sizes.substitute(inner.emit(slabs.steps), {slabs.loop.name: 0})
            inner._poller.spend(frame.size(each))
        kernel = frame.finish("slabs", slabs.loop.extent, slabs.loop.extent * each)
        kernel.polls, kernel.is_nesting = slabs.is_map, inner._is_parallel
        return kernel
