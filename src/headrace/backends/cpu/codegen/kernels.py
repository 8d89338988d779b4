"""Generates one kernel for all nests that differ only in their buffers, as equal layers do."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import replace

from headrace.backends.cpu.codegen import nests
from headrace.backends.cpu.codegen.assembler import Module
from headrace.backends.cpu.codegen.frame import Kernel
from headrace.backends.cpu.microkernels.matmul import matmul_kernel
from headrace.backends.cpu.schedule.loops import Buffer, Expr, Loop, Nest, Rows
from headrace.ir import sizes
from headrace.ir.sizes import Size


class Kernels:
    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[Kernel, _Form]] = {}

    def of(self, module: Module, step: Nest | Rows) -> Kernel:
        form = _Form(step)
        if form.key not in self._known:
            make: Callable[..., Kernel] = (
                nests.rows_kernel
                if isinstance(step, Rows)
                else matmul_kernel
                if step.matmul
                else nests.nest_kernel
            )
            self._known[form.key] = make(module, step), form
        kernel, first = self._known[form.key]
        own: dict[Buffer | str, Buffer] = dict(zip(first.buffers, form.buffers))
        return replace(kernel, arguments=[own.get(x, x) for x in kernel.arguments])


class _Form:
    """All that a kernel's code depends on, with numbers for its buffers and its loops."""

    def __init__(self, step: Nest | Rows) -> None:
        self.buffers: dict[Buffer, int] = {}
        self._names: dict[str, int] = {}
        self._exprs: dict[Expr, int] = {}
        self._parts: list[Hashable] = []
        if isinstance(step, Rows):
            self._parts += self._loops(step.loops), tuple(map(self._buffer, step.private))
        for nest in step.nests if isinstance(step, Rows) else [step]:
            self._nest(nest)
        self.key = tuple(self._parts)

    def _nest(self, nest: Nest) -> None:
        self._parts += self._loops(nest.loops), len(nest.targets)
        if x := nest.matmul:
            loops = self._loops([x.panel, x.lane, *x.contracted])
            self._parts += loops, x.batch, self._buffer(x.tile), *map(self._expr, (x.left, x.right))
        self._parts.append(tuple(map(self._expr, nest.roots)))

    def _loops(self, loops: list[Loop] | tuple[Loop, ...]) -> Hashable:
        return tuple((self._name(x.name), self._size(x.extent), x.is_ordered) for x in loops)

    def _name(self, name: str) -> int:
        return self._names.setdefault(name, len(self._names))

    def _buffer(self, buffer: Buffer) -> Hashable:
        root = buffer.root
        number = self.buffers.setdefault(root, len(self.buffers))
        return number, *((x.dtype, self._size(x.size), x.home is None) for x in (buffer, root))

    def _size(self, size: Size) -> Hashable:
        if isinstance(size, int):
            return size
        return frozenset(
            (factor, *sorted(map(self._atom, monomial), key=repr))
            for monomial, factor in sizes.terms_of(size).items()
        )

    def _atom(self, atom: sizes.Atom) -> Hashable:
        if atom.function:
            return atom.function, *map(self._size, atom.arguments)
        below = None if atom.below is None else self._size(atom.below)
        return self._names.get(atom.key, atom.key), atom.hint, atom.low, atom.high, below

    def _expr(self, x: Expr) -> int:
        if x not in self._exprs:
            bound = self._loops(x.loops), *map(self._name, x.lookups)
            operands = tuple(map(self._expr, x.operands))
            buffer = x.buffer and self._buffer(x.buffer)
            self._parts.append(
                (x.op, x.dtype, repr(x.attr), bound, operands, buffer, self._size(x.offset))
            )
            self._exprs[x] = len(self._exprs)
        return self._exprs[x]
