"""Generates a signature's dispatcher from its executables' guards, parameters and results.

It checks the inputs, picks a program, finds it memory, calls it and describes the outputs.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from headrace.aot.lowering import Method, Tensor
from headrace.artifact.executable import Executable, Kind, Parameter
from headrace.artifact.input_guards import InputDim
from headrace.backends.cpu.c_abi import areas
from headrace.backends.cpu.c_abi.c_function import (
    BaselineModule,
    CFunction,
    field,
    get,
    is_null,
    literal,
    put,
)
from headrace.backends.cpu.c_abi.exports import call_system
from headrace.backends.cpu.c_abi.failures import emit_failures
from headrace.backends.cpu.c_abi.handle import Handle
from headrace.backends.cpu.c_abi.interface import Library, Status
from headrace.backends.cpu.c_abi.weights_file import WeightsFile
from headrace.backends.cpu.codegen.assembler import Reg
from headrace.backends.cpu.codegen.convention import Block, Context
from headrace.backends.cpu.codegen.conversions import memory_kind, resize
from headrace.backends.cpu.codegen.frame import Frame
from headrace.backends.cpu.compiler import Generated
from headrace.backends.cpu.schedule.loops import Buffer
from headrace.dtypes import DType
from headrace.errors import InternalError
from headrace.ir import sizes
from headrace.ir.core import SIZE_LIMIT, Role
from headrace.ir.guards import Guard
from headrace.ir.sizes import Atom, Shape, Size
from headrace.state.resources import Variable

_MAX_BYTES, _MAX_EXACT = 2.0**47, 2.0**62
_TESTS = {"==": "eq", "!=": "ne", ">=": "ge"}


class Shipped(NamedTuple):
    """An executable, and where its parts have gone."""

    executable: Executable
    generated: Generated
    entry: str
    table: int
    """The position of its first weight among all the programs' weights."""


class _View(NamedTuple):
    data: Reg
    shape: list[Reg]

    @property
    def size(self) -> Reg:
        return functools.reduce(Reg.__mul__, self.shape, self.data.f.const(1))


class Dispatcher(Frame):
    f: CFunction

    def __init__(
        self,
        module: BaselineModule,
        method: Method,
        states: Mapping[Variable, int],
        file: WeightsFile,
    ) -> None:
        """`states` gives the offsets of the variables in a handle's memory. Others go in `file`."""
        super().__init__(f := CFunction(module, ["ptr"] * 3))
        self._method, self._states, self._file = method, states, file
        self._handle, inputs, self._outputs, _ = f.parameters
        self._context = field(self._handle, Handle.CONTEXT)
        if method.inputs:
            f.fail_if(is_null(inputs), Status.INVALID_ARGUMENT, "the argument 'inputs' is NULL")
        self._inputs: list[_View] = []
        for tensor in method.inputs:
            shape = [get(inputs, 1 + axis) for axis in range(len(tensor.shape))]
            self._inputs.append(_View(get(inputs, 0, "ptr"), shape))
            inputs = field(inputs, 1 + len(shape))
        self._areas_taken = self.area_count = 1  # the arena's

    def _outside_pointer(self, buffer: Buffer) -> Reg:
        raise InternalError("only a program has buffers")

    def _outside_symbol(self, name: str) -> Reg:
        raise InternalError(f"no input gives the size {name}")

    def emit(self, programs: Sequence[Shipped]) -> str:
        """Returns the function's name."""
        f = self.f
        for tensor, given in zip(self._method.inputs, self._inputs):
            self._check_input(tensor, given)
        for program in programs:
            with self.binding(self._symbols(program.executable)):
                tests = map(self._holds, program.executable.guards.guards)
                with f.when(functools.reduce(Reg.__and__, tests, f.const(1, "i1"))):
                    self._call(program)
        with self.binding(self._symbols(programs[0].executable)):
            for guard in self._method.conditions:
                problem = literal(self._method.describe(guard))
                f.fail_if(~self._holds(guard), Status.INVALID_ARGUMENT, problem)
        f.fail(Status.RESOURCE_EXHAUSTED, "the call needs a tensor that is over the limit on sizes")
        return f.module.add("dispatcher", f.finish())

    def _check_input(self, tensor: Tensor, given: _View) -> None:
        f, name, (data, shape) = self.f, f"input {literal(repr(tensor.name))}", given
        extent, is_wrong = f.const(1, "double"), f.const(0, "i1")
        for size, declared in zip(shape, tensor.shape):
            is_wrong |= size < 0 if declared is None else f.compare("ne", size, declared)
            extent *= f.cast("sitofp", f.intrinsic("smax", size, 1), "double")
        wanted = ", ".join("?" if n is None else str(n) for n in tensor.shape)
        got = f"[{', '.join(['%lld'] * len(shape))}]"
        problem = f"{name} must have shape [{wanted}], not {got}"
        f.fail_if(is_wrong, Status.INVALID_ARGUMENT, problem, *shape)
        is_huge = extent * tensor.dtype.itemsize > _MAX_BYTES
        f.fail_if(is_huge, Status.INVALID_ARGUMENT, f"{name} is too large: {got}", *shape)
        problem = f"the call needs {name} to have under {SIZE_LIMIT} elements, not {got}"
        f.fail_if(extent >= SIZE_LIMIT, Status.RESOURCE_EXHAUSTED, problem, *shape)
        f.fail_if(is_null(data) & (given.size > 0), Status.INVALID_ARGUMENT, f"{name} has no data")

    def _symbols(self, executable: Executable) -> dict[str, Reg]:
        return {name: self._value_at(place) for name, place in executable.guards.places.items()}

    def _value_at(self, place: InputDim) -> Reg:
        position = self._method.arguments[place.port]
        data, shape = self._inputs[position]
        if not place.is_element:
            return shape[place.position]
        dtype = self._method.inputs[position].dtype
        kind = memory_kind(dtype)
        element = self.f.load(self.f.at(data, kind, place.position), kind)
        return resize(element, "i64", signed=dtype.kind == "i")

    def _holds(self, guard: Guard) -> Reg:
        is_exact = self._bound(guard.size) < _MAX_EXACT
        return is_exact & self.f.compare(_TESTS[guard.relation], self.size(guard.size), 0)

    def _call(self, program: Shipped) -> None:
        f, executable, generated = self.f, program.executable, program.generated
        self._areas_taken = 1
        slots = [size for slot in generated.arena.slots for size in slot.values()]
        known = [_bytes(*x) for x in generated.results if not sizes.computed_in(x[1])]
        self._refuse_overflow([*known, *slots])

        *starts, capacity = generated.arena.starts()
        numbers = [self.indices[name] for name in generated.symbols]
        numbers += (f.routine(routine.symbol) for routine in generated.routines)
        numbers += map(self.size, starts)
        arena = self._reserve(get(self._handle, Handle.AREAS, "ptr"), capacity)
        put(self._context, Context.ARENA, arena)

        others = (x for x in executable.parameters if x.role is not Role.WEIGHT)
        arguments = [x for parameter in others for x in self._arguments(parameter)]
        places = [self._place_for(*result) for result in generated.results]
        weights = field(get(self._handle, Handle.WEIGHT_TABLE, "ptr"), program.table)
        tables = self._table([*arguments, *places]), self._table(numbers)
        status = f.call(program.entry, "i32", [self._context, weights, *tables])
        emit_failures(f, status, self._context, generated.checks)

        results = [self._result(at, *result) for at, result in zip(places, generated.results)]
        outputs = [
            self._strings(*results[at : at + 2]) if kind is Kind.STRINGS else results[at]
            for kind, at in executable.results
        ]
        for position, value in enumerate(x for data, shape in outputs for x in (data, *shape)):
            put(self._outputs, position, value)
        f.leave(Status.OK)

    def _arguments(self, parameter: Parameter) -> list[Reg]:
        f, source = self.f, parameter.source
        if isinstance(source, Variable):
            return [self._variable(source)]
        position = list(self._method.arguments.values())[source]
        given = self._inputs[position]
        if not parameter.is_strings:
            return [given.data]
        area, name = self._new_area(), f.string(repr(self._method.inputs[position].name))
        call_system(f, areas.encode_strings, area, given.data, given.size, name)
        spans = get(area, Block.DATA, "ptr")
        return [spans, field(area, Block.LENGTH), field(spans, given.size)]

    def _variable(self, variable: Variable) -> Reg:
        if variable in self._states:
            variables = get(self._handle, Handle.VARIABLES, "ptr")
            return self.f.at(variables, "i8", self._states[variable])
        # Such as a mutable table's memory, which only the host could change. Handles share it.
        weights = get(get(self._handle, Handle.LIBRARY, "ptr"), Library.WEIGHTS, "ptr")
        return self.f.at(weights, "i8", self._file.add(variable.read()))

    def _place_for(self, dtype: DType, shape: Shape) -> Reg:
        """A result's memory or, if its size is computed, the record that the program fills in."""
        if sizes.computed_in(shape):
            return self.f.alloca("i64", 1 + len(shape))
        return self._reserve(self._new_area(), _bytes(dtype, shape))

    def _result(self, place: Reg, dtype: DType, shape: Shape) -> _View:
        if not sizes.computed_in(shape):
            return _View(place, [*map(self.size, shape)])
        found = _View(get(place, 0, "ptr"), [get(place, 1 + axis) for axis in range(len(shape))])
        area = self._new_area()
        call_system(self.f, areas.keep, area, found.data, found.size * dtype.itemsize)
        return _View(get(area, Block.DATA, "ptr"), found.shape)

    def _strings(self, spans: _View, text: _View) -> _View:
        area = self._new_area()
        call_system(self.f, areas.decode_strings, area, spans.data, spans.size, text.data)
        return _View(get(area, Block.DATA, "ptr"), spans.shape)

    def _new_area(self) -> Reg:
        """One of a pair, so that the run after this one leaves it alone."""
        number = get(self._handle, Handle.TURN) + self._areas_taken
        self._areas_taken += 2
        self.area_count = max(self.area_count, self._areas_taken)
        return field(get(self._handle, Handle.AREAS, "ptr"), number * len(Block))

    def _reserve(self, area: Reg, size: Size) -> Reg:
        call_system(self.f, areas.reserve, area, self.size(size))
        return get(area, Block.DATA, "ptr")

    def _table(self, values: Sequence[Reg]) -> Reg:
        table = self.f.alloca("i64", max(len(values), 1))
        for position, value in enumerate(values):
            put(table, position, value)
        return table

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


def _bytes(dtype: DType, shape: Shape) -> Size:
    return sizes.product(shape) * dtype.itemsize
