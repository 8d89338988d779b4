"""Emits the call of a kernel: direct, or through the thread pool where that pays."""

from __future__ import annotations

from headrace.backends.native.llvm import nests
from headrace.backends.native.llvm.assembler import Reg
from headrace.backends.native.llvm.convention import Context
from headrace.backends.native.llvm.conversions import memory_kind
from headrace.backends.native.llvm.frame import Frame, Kernel, KernelFrame
from headrace.backends.native.llvm.products import product_kernel
from headrace.backends.native.llvm.sorting import sort_kernel
from headrace.backends.native.plan.loops import Nest, Rows, Slabs, Sort, Step
from headrace.ir import sizes

_CONTEXT, _THREADS = "context", "threads"  # passed to a slab's kernel as symbolic sizes are


class Launcher:
    def __init__(self, frame: Frame, context: Reg | None, threads: Reg | None = None) -> None:
        """With no `context`, everything runs on the calling thread."""
        self._frame, self._f, self._context, self._given_threads = frame, frame.f, context, threads
        self._tables: dict[int, Reg] = {}
        self.is_parallel = False

    def run(self, step: Step) -> Kernel | None:
        module = self._f.module
        if isinstance(step, Slabs):
            return self._run_slabs(step)
        if isinstance(step, Rows):
            kernel = nests.rows_kernel(module, step)
        elif isinstance(step, Sort):
            kernel = sort_kernel(module, step)
        else:
            assert isinstance(step, Nest)
            if nests.is_tiny(step):
                return nests.emit_in_line(self._frame, step)  # type: ignore[func-returns-value]
            kernel = (
                product_kernel(module, step) if step.product else nests.nest_kernel(module, step)
            )
        self._call(kernel)
        return kernel

    def _field(self, position: int, kind: str) -> Reg:
        assert self._context
        return self._f.load(self._f.at(self._context, "i64", int(position)), kind)

    def _threads(self) -> Reg:
        return self._given_threads or self._field(Context.THREADS, "i64")

    def _call(self, kernel: Kernel, threads: Reg | None = None) -> None:
        frame, f, count = self._frame, self._f, len(kernel.arguments)
        if count not in self._tables:
            self._tables[count] = f.alloca("i64", count)
        table = self._tables[count]
        for position, item in enumerate(kernel.arguments):
            argument = frame.symbol(item) if isinstance(item, str) else frame.pointer(item)
            f.store(argument, f.at(table, "i64", position))
        tasks = frame.size(kernel.tasks)
        is_small = sizes.high(kernel.cycles) < nests.PARALLEL_CYCLES
        if is_small or tasks.number == 1 or not self._context:
            return f.do(f"call void {kernel.name}({table}, i64 0, {tasks}, i64 0)")
        self.is_parallel = True
        pool, run = self._field(Context.POOL, "ptr"), self._field(Context.PARALLEL, "ptr")
        is_brief = frame.size(kernel.cycles) < nests.PARALLEL_CYCLES
        threads = f.select(is_brief, 1, threads or self._threads())
        return f.do(f"call void {run.name}({pool}, ptr {kernel.name}, {table}, {tasks}, {threads})")

    def _run_slabs(self, slabs: Slabs) -> Kernel:
        """Threads take whole slabs if those share out evenly. If not, they share each kernel."""
        kernel, is_parallel = self._slab_kernel(slabs)
        self.is_parallel |= is_parallel
        if not self._context:
            self._call(kernel)
            return kernel
        f, count = self._f, self._frame.size(slabs.loop.extent)
        threads = f.intrinsic("smax", self._threads(), 1)
        is_even = f.compare("eq", f.binary("urem", count, threads), 0) | (count >= threads * 4)
        address = f.cast("ptrtoint", self._context, "i64")
        with self._frame.binding({_CONTEXT: address, _THREADS: f.select(is_even, 1, threads)}):
            self._call(kernel, f.select(is_even, threads, 1))
        return kernel

    def _slab_kernel(self, slabs: Slabs) -> tuple[Kernel, bool]:
        frame = KernelFrame(self._f.module)
        f = frame.f
        scratch = frame.pointer(slabs.scratch)
        start = f.at(
            scratch, memory_kind(slabs.scratch.dtype), frame.thread * frame.size(slabs.stride)
        )
        for buffer, offset in slabs.private.items():
            frame.placed[buffer] = f.at(start, "i8", frame.size(offset))
        inner = Launcher(frame, None)
        if self._context:
            context = f.cast("inttoptr", frame.symbol(_CONTEXT), "ptr")
            inner = Launcher(frame, context, frame.symbol(_THREADS))
        with (
            f.loop(frame.first_task, frame.end_task) as slab,
            frame.binding({slabs.loop.name: slab.index}),
        ):
            kernels = [inner.run(step) for step in slabs.steps]
        each = sizes.total(sizes.substitute(k.cycles, {slabs.loop.name: 0}) for k in kernels if k)
        return frame.finish("slabs", slabs.loop.extent, slabs.loop.extent * each), inner.is_parallel
