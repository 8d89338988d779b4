"""Generates a signature's dispatcher from its executables' guards, parameters and results.

It checks the inputs, asks each program whether it admits them, finds memory for the first that
does, calls it and describes the outputs.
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
from headrace.backends.cpu.c_abi.interface import Library
from headrace.backends.cpu.c_abi.weights_file import WeightsFile
from headrace.backends.cpu.codegen.assembler import Reg
from headrace.backends.cpu.codegen.convention import (
    MAX_BYTES,
    OUT_OF_MEMORY,
    Block,
    Context,
    Result,
)
from headrace.backends.cpu.codegen.conversions import memory_kind, resize
from headrace.backends.cpu.compiler import Generated, admission_of
from headrace.errors import StatusCode
from headrace.ir.core import SIZE_LIMIT, Role
from headrace.state.resources import Variable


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


class Dispatcher:
    def __init__(
        self,
        module: BaselineModule,
        method: Method,
        states: Mapping[Variable, int],
        file: WeightsFile,
    ) -> None:
        """`states` gives the offsets of the variables in a handle's memory. Others go in `file`."""
        self.f = f = CFunction(module, ["ptr"] * 3)
        self._method, self._states, self._file = method, states, file
        self._handle, inputs, self._outputs, _ = f.parameters
        self._context = field(self._handle, Handle.CONTEXT)
        if method.inputs:
            f.fail_if(is_null(inputs), StatusCode.INVALID_ARGUMENT, "the argument 'inputs' is NULL")
        self._inputs: list[_View] = []
        for tensor in method.inputs:
            shape = [get(inputs, 1 + axis) for axis in range(len(tensor.shape))]
            self._inputs.append(_View(get(inputs, 0, "ptr"), shape))
            inputs = field(inputs, 1 + len(shape))
        self._areas_taken = self.area_count = 1  # the arena's

    def emit(self, programs: Sequence[Shipped]) -> str:
        """Returns the function's name."""
        f = self.f
        for tensor, given in zip(self._method.inputs, self._inputs):
            self._check_input(tensor, given)
        refusals = [self._try(program) for program in programs]
        for number, guard in enumerate(programs[0].executable.guards.guards, 1):
            if guard in self._method.conditions:
                problem = literal(self._method.describe(guard))
                f.fail_if(
                    f.compare("eq", refusals[0], number), StatusCode.INVALID_ARGUMENT, problem
                )
        f.fail(
            StatusCode.RESOURCE_EXHAUSTED, "the call needs a tensor that is over the limit on sizes"
        )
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
        f.fail_if(is_wrong, StatusCode.INVALID_ARGUMENT, problem, *shape)
        is_huge = extent * tensor.dtype.itemsize > MAX_BYTES
        f.fail_if(is_huge, StatusCode.INVALID_ARGUMENT, f"{name} is too large: {got}", *shape)
        problem = f"the call needs {name} to have under {SIZE_LIMIT} elements, not {got}"
        f.fail_if(extent >= SIZE_LIMIT, StatusCode.RESOURCE_EXHAUSTED, problem, *shape)
        f.fail_if(
            is_null(data) & (given.size > 0), StatusCode.INVALID_ARGUMENT, f"{name} has no data"
        )

    def _try(self, program: Shipped) -> Reg:
        """Runs it and leaves, or else gives the number of the guard that failed."""
        f, generated, places = self.f, program.generated, program.executable.guards.places
        given = [self._value_at(places[name]) for name in generated.symbols]
        given += (f.routine(routine.symbol) for routine in generated.routines)
        sizes = self._table(given, generated.table.length)
        status = f.call(admission_of(program.entry), "i64", [sizes])
        with f.when(f.compare("eq", status, OUT_OF_MEMORY)):
            problem = "the call needs about %.3g bytes of memory"
            f.fail(StatusCode.RESOURCE_EXHAUSTED, problem, get(sizes, 0, "double"))
        with f.when(f.compare("eq", status, 0)):
            self._call(program, sizes)
        return status

    def _value_at(self, place: InputDim) -> Reg:
        position = self._method.arguments[place.port]
        data, shape = self._inputs[position]
        if not place.is_element:
            return shape[place.position]
        dtype = self._method.inputs[position].dtype
        kind = memory_kind(dtype)
        element = self.f.load(self.f.at(data, kind, place.position), kind)
        return resize(element, "i64", signed=dtype.kind == "i")

    def _call(self, program: Shipped, sizes: Reg) -> None:
        f, executable, generated = self.f, program.executable, program.generated
        self._areas_taken = 1
        capacity = get(sizes, generated.table.capacity_at)
        arena = self._reserve(get(self._handle, Handle.AREAS, "ptr"), capacity)
        put(self._context, Context.ARENA, arena)

        others = (x for x in executable.parameters if x.role is not Role.WEIGHT)
        arguments = [x for parameter in others for x in self._arguments(parameter)]
        places = [self._place_for(result, sizes) for result in generated.table.results]
        weights = field(get(self._handle, Handle.WEIGHT_TABLE, "ptr"), program.table)
        arguments += (place.data for place in places)
        table = self._table(arguments, len(arguments))
        status = f.call(program.entry, "i32", [self._context, weights, table, sizes])
        emit_failures(f, status, self._context, generated.checks)

        results = [*map(self._result, generated.table.results, places)]
        outputs = [
            self._strings(*results[at : at + 2]) if kind is Kind.STRINGS else results[at]
            for kind, at in executable.results
        ]
        for position, value in enumerate(x for data, shape in outputs for x in (data, *shape)):
            put(self._outputs, position, value)
        f.leave(StatusCode.OK)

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

    def _place_for(self, result: Result, sizes: Reg) -> _View:
        """A result's memory or, if its size is computed, the record that the program fills in."""
        if result.shape_at is None:
            return _View(self.f.alloca("i64", 1 + result.rank), [])
        shape = [get(sizes, result.shape_at + axis) for axis in range(result.rank)]
        count = functools.reduce(Reg.__mul__, shape, self.f.const(result.dtype.itemsize))
        return _View(self._reserve(self._new_area(), count), shape)

    def _result(self, result: Result, place: _View) -> _View:
        if result.shape_at is not None:
            return place
        record, area = place.data, self._new_area()
        found = _View(get(record, 0, "ptr"), [get(record, 1 + axis) for axis in range(result.rank)])
        call_system(self.f, areas.keep, area, found.data, found.size * result.dtype.itemsize)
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

    def _reserve(self, area: Reg, count: Reg) -> Reg:
        call_system(self.f, areas.reserve, area, count)
        return get(area, Block.DATA, "ptr")

    def _table(self, values: Sequence[Reg], length: int) -> Reg:
        table = self.f.alloca("i64", max(length, 1))
        for position, value in enumerate(values):
            put(table, position, value)
        return table
