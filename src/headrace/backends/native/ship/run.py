"""A signature's `run`: it checks the inputs, picks a program, finds it memory and calls it."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from headrace.backends.native.compiler import Generated
from headrace.backends.native.llvm.assembler import Function, Reg
from headrace.backends.native.llvm.convention import Context
from headrace.backends.native.llvm.conversions import memory_kind, resize
from headrace.backends.native.llvm.frame import Frame
from headrace.backends.native.plan.arena import ALIGNMENT
from headrace.backends.native.plan.loops import Buffer
from headrace.backends.native.ship.c_function import (
    BaselineModule,
    CFunction,
    field,
    get,
    is_null,
    literal,
    process,
    put,
)
from headrace.backends.native.ship.failures import emit_failures
from headrace.backends.native.ship.handle import Handle, Layout, draw_seeds
from headrace.backends.native.ship.interface import (
    Case,
    Input,
    Method,
    Origin,
    Result,
    State,
    Status,
    Tensor,
)
from headrace.dtypes import DType
from headrace.errors import InternalError
from headrace.ir import sizes
from headrace.ir.sizes import Atom, Shape, Size

_MAX_BYTES = 2.0**47
_HUGE_PAGE, _MADV_HUGEPAGE = 1 << 21, 14
_TESTS = {"==": "eq", "!=": "ne", ">=": "ge"}


@dataclass
class Compiled:
    """A case, and where its parts have gone."""

    case: Case
    generated: Generated
    entry: str
    table: int
    """The position of its first weight among all the programs' weights."""
    constants: Mapping[int, int]
    """For each output that is a constant, its offset in the weights file."""


def emit_run(
    module: BaselineModule,
    method: Method,
    programs: Sequence[Compiled],
    layout: Layout,
) -> None:
    body = module.add("run", _Run(module, method, layout).emit(programs))
    f = CFunction(module, ["ptr"] * 3)
    handle, inputs, outputs, _ = f.parameters
    required = {"handle": handle, "outputs": outputs} | (
        {"inputs": inputs} if method.inputs else {}
    )
    for name, pointer in required.items():
        f.fail_if(is_null(pointer), Status.INVALID_ARGUMENT, f"the argument '{name}' is NULL")
    busy = field(handle, Handle.IS_BUSY)
    was_busy = f.value(f"atomicrmw xchg {busy}, i64 1 acquire", "i64")
    problem = "the handle is in use by another thread; open one for each"
    f.fail_if(f.compare("ne", was_busy, 0), Status.FAILED_PRECONDITION, problem)
    status = f.call_own(body, *f.parameters)
    f.do(f"store atomic i64 0, {busy} release, align 8")
    f.do(f"ret {status}")
    module.export(f"{method.prefix}_run", f)


class _Run(Frame):
    f: CFunction

    def __init__(self, module: BaselineModule, method: Method, layout: Layout) -> None:
        super().__init__(CFunction(module, ["ptr"] * 3))
        self._method, self._layout = method, layout
        self._handle, inputs, self._outputs, _ = self.f.parameters
        self._context = field(self._handle, Handle.CONTEXT)
        self._inputs = [
            (get(inputs, at, "ptr"), [get(inputs, at + 1 + axis) for axis in range(len(x.shape))])
            for x, at in zip(method.inputs, _positions(method.inputs))
        ]

    def _outside_pointer(self, buffer: Buffer) -> Reg:
        raise InternalError("only a program has buffers")

    def _outside_symbol(self, name: str) -> Reg:
        raise InternalError(f"no input gives the size {name}")

    def emit(self, programs: Sequence[Compiled]) -> Function:
        f = self.f
        for tensor, (data, shape) in zip(self._method.inputs, self._inputs):
            self._check_input(tensor, data, shape)
        draw_seeds(f, self._handle, self._layout)
        for compiled in programs:
            origins = compiled.case.origins
            with self.binding({name: self._value_at(x) for name, x in origins.items()}):
                holds = f.const(1, "i1")
                for guard in compiled.case.guards:
                    holds &= f.compare(_TESTS[guard.relation], self.size(guard.size), 0)
                with f.when(holds):
                    self._call(compiled)
        self._refuse_sizes(programs[0].case)
        return f.finish()

    def _check_input(self, tensor: Tensor, data: Reg, shape: Sequence[Reg]) -> None:
        f, name = self.f, f"input {literal(repr(tensor.name))}"
        count, is_wrong = f.const(tensor.dtype.itemsize, "double"), f.const(0, "i1")
        for size, declared in zip(shape, tensor.shape):
            is_wrong |= size < 0 if declared is None else f.compare("ne", size, declared)
            count *= f.cast("sitofp", size, "double")
        wanted = ", ".join("?" if n is None else str(n) for n in tensor.shape)
        got = f"[{', '.join(['%lld'] * len(shape))}]"
        problem = f"{name} must have shape [{wanted}], not {got}"
        f.fail_if(is_wrong, Status.INVALID_ARGUMENT, problem, *shape)
        f.fail_if(
            count > _MAX_BYTES, Status.INVALID_ARGUMENT, f"{name} is too large: {got}", *shape
        )
        f.fail_if(is_null(data) & (count > 0.0), Status.INVALID_ARGUMENT, f"{name} has no data")

    def _value_at(self, origin: Origin) -> Reg:
        data, shape = self._inputs[origin.input]
        if not origin.is_element:
            return shape[origin.position]
        dtype = self._method.inputs[origin.input].dtype
        kind = memory_kind(dtype)
        element = self.f.load(self.f.at(data, kind, origin.position), kind)
        return resize(element, "i64", signed=dtype.kind == "i")

    def _refuse_sizes(self, case: Case) -> None:
        """In the terms of the first program, which serves the usual sizes."""
        with self.binding({name: self._value_at(x) for name, x in case.origins.items()}):
            for guard in case.guards:
                names = sorted(guard.size.names)
                places = (f"{name} is {self._describe(case.origins[name])}" for name in names)
                where = ", ".join(f"{literal(place)}: %lld" for place in places)
                problem = literal(f"node {guard.node!r} needs {guard}") + f" ({where})"
                holds = self.f.compare(_TESTS[guard.relation], self.size(guard.size), 0)
                values = (self.indices[name] for name in names)
                self.f.fail_if(~holds, Status.INVALID_ARGUMENT, problem, *values)

    def _describe(self, origin: Origin) -> str:
        name = self._method.inputs[origin.input].name
        return f"{'element' if origin.is_element else 'axis'} {origin.position} of {name!r}"

    def _call(self, compiled: Compiled) -> None:
        f, handle, case, generated = self.f, self._handle, compiled.case, compiled.generated
        put(self._context, Context.THREADS, self._threads(generated))
        slots = [list(slot.values()) for slot in generated.arena.slots]
        results = [_bytes(dtype, shape) for dtype, shape in generated.results]
        self._refuse_overflow([*results, *(size for slot in slots for size in slot)])

        *starts, capacity = generated.arena.starts()
        numbers = [self.indices[name] for name in generated.symbols]
        numbers += map(self.size, starts)
        arena = self._reserve(field(handle, Handle.ARENA), self.size(capacity))
        put(self._context, Context.ARENA, arena)

        # An output that is an input or a variable is copied, so that all outputs last equally long.
        copied = list(dict.fromkeys(x for x in case.outputs if isinstance(x, Input | State)))
        lengths = [*map(self.size, results), *map(self._length, copied)]
        offsets = [f.const(0)]
        for length in lengths:
            offsets.append(offsets[-1] + ((length + (ALIGNMENT - 1)) & -ALIGNMENT))
        turn = get(handle, Handle.TURN)
        area = self._reserve(field(handle, turn * 2 + int(Handle.OUTPUTS)), offsets[-1])
        addresses = [f.at(area, "i8", offset) for offset in offsets[:-1]]

        arguments = [*map(self._argument, case.arguments), *addresses[: len(results)]]
        weights = field(handle, self._layout.tables + compiled.table)
        tables = self._table(arguments), self._table(numbers)
        status = f.call_own(compiled.entry, self._context, weights, *tables)
        emit_failures(f, status, self._context, generated.checks)

        copies = dict(zip(copied, addresses[len(results) :]))
        for source, target in copies.items():
            f.call("memmove", "ptr", [target, self._argument(source), self._length(source)])
        self._describe_outputs(compiled, addresses, copies)
        put(handle, Handle.TURN, turn ^ 1)
        f.leave(Status.OK)

    def _describe_outputs(
        self, compiled: Compiled, results: Sequence[Reg], copies: Mapping[Input | State, Reg]
    ) -> None:
        places = _positions(self._method.outputs)
        for position, (source, at) in enumerate(zip(compiled.case.outputs, places)):
            if isinstance(source, Result):
                data = results[source.position]
                shape = list(map(self.size, compiled.generated.results[source.position][1]))
            elif isinstance(source, Input | State):
                data, shape = copies[source], self._shape(source)
            else:
                data = self._in(Handle.WEIGHTS, compiled.constants[position])
                shape = list(map(self.size, source.shape))
            for offset, value in enumerate((data, *shape)):
                put(self._outputs, at + offset, value)

    def _threads(self, generated: Generated) -> Reg:
        if not generated.is_parallel:
            return self.f.const(1)
        is_forked = self.f.compare("ne", get(self._handle, Handle.PROCESS), process(self.f))
        return self.f.select(is_forked, 1, get(self._handle, Handle.THREADS))

    def _argument(self, source: Input | State) -> Reg:
        if isinstance(source, Input):
            return self._inputs[source.position][0]
        return self._in(Handle.VARIABLES, self._layout.states[source])

    def _in(self, memory: Handle, offset: int) -> Reg:
        return self.f.at(get(self._handle, memory, "ptr"), "i8", offset)

    def _shape(self, source: Input | State) -> list[Reg]:
        if isinstance(source, Input):
            return self._inputs[source.position][1]
        return list(map(self.size, source.initial.shape))

    def _length(self, source: Input | State) -> Reg:
        if isinstance(source, State):
            return self.f.const(source.initial.nbytes)
        itemsize = self.f.const(self._method.inputs[source.position].dtype.itemsize)
        return functools.reduce(Reg.__mul__, self._shape(source), itemsize)

    def _table(self, values: Sequence[Reg]) -> Reg:
        table = self.f.alloca("i64", max(len(values), 1))
        for position, value in enumerate(values):
            put(table, position, value)
        return table

    def _reserve(self, area: Reg, size: Reg) -> Reg:
        self.f.leave_if_failed(self.f.call_own(_reserve(self.f.module), area, size, self.f.error))
        return get(area, 0, "ptr")

    def _refuse_overflow(self, lengths: Sequence[Size]) -> None:
        """A size that wrapped around would make a buffer too small, so bound them in floats."""
        f = self.f
        total = functools.reduce(Reg.__add__, map(self._bound, lengths), f.const(0, "double"))
        problem = "the call needs about %.3g bytes of memory"
        f.fail_if(~(total <= _MAX_BYTES), Status.RESOURCE_EXHAUSTED, problem, total)

    def _bound(self, size: Size) -> Reg:
        """No less than its magnitude."""
        total = self.f.const(0, "double")
        for monomial, factor in sizes.terms_of(size).items():
            start = self.f.const(abs(factor), "double")
            total += functools.reduce(Reg.__mul__, map(self._atom_bound, monomial), start)
        return total

    def _atom_bound(self, atom: Atom) -> Reg:
        f = self.f
        if not atom.function:
            return f.intrinsic("fabs", f.cast("sitofp", self.indices[atom.key], "double"))
        a, b = map(self._bound, atom.arguments)
        if atom.function in ("floordiv", "mod"):
            return a if atom.function == "floordiv" else b
        is_least = atom.function == "min" and all(sizes.low(x) >= 0 for x in atom.arguments)
        return f.select(a < b if is_least else a > b, a, b)


def _reserve(module: BaselineModule) -> str:
    """`(area, size, error)` makes the area large enough. Its content is lost if it grows."""
    f = CFunction(module, ["ptr", "i64"])
    area, size, _ = f.parameters
    with f.when(size >= get(area, 1)):
        f.call("free", "void", [get(area, 0, "ptr")])
        is_large = size >= _HUGE_PAGE
        unit = f.select(is_large, _HUGE_PAGE, ALIGNMENT)
        capacity = (size + unit) & -unit
        memory = f.call("aligned_alloc", "ptr", [unit, capacity])
        put(area, 0, memory)
        put(area, 1, f.select(is_null(memory), 0, capacity))
        problem = "the call needs %lld bytes of memory"
        f.fail_if(is_null(memory), Status.RESOURCE_EXHAUSTED, problem, size)
        with f.when(is_large):
            f.call("madvise", "i32", [memory, capacity, f"i32 {_MADV_HUGEPAGE}"])
    return module.add("reserve", f.finish())


def _bytes(dtype: DType, shape: Shape) -> Size:
    return sizes.product(shape) * dtype.itemsize


def _positions(tensors: Sequence[Tensor]) -> list[int]:
    """The field at which each starts in their struct."""
    return [sum(1 + len(x.shape) for x in tensors[:i]) for i in range(len(tensors))]
