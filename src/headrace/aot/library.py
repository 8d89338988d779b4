"""Joins the executables, their dispatchers and the system functions into one object."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import BinaryIO

import numpy as np

from headrace.aot.dispatcher import Dispatcher, Shipped
from headrace.aot.lowering import Method, states_of
from headrace.artifact.executable import Executable
from headrace.backends.cpu.c_abi.c_function import BaselineModule
from headrace.backends.cpu.c_abi.exports import State, export_open, export_run, system_text
from headrace.backends.cpu.c_abi.weights_file import WeightsFile
from headrace.backends.cpu.codegen import toolchain
from headrace.backends.cpu.compiler import generate
from headrace.backends.cpu.prepare import Cache, Weight
from headrace.backends.cpu.target import Target
from headrace.backends.interface import Numerics
from headrace.dtypes import Array
from headrace.ir import spans
from headrace.ir.core import Role
from headrace.state.resources import Variable

_LIKELY_THREADS = 16


def library_code(
    name: str, methods: Sequence[Method], target: Target, weights_to: BinaryIO, numerics: Numerics
) -> bytes:
    """Also writes the weights file. Every public symbol of the object starts with `name`."""
    module, file, cache = BaselineModule(target), WeightsFile(), Cache()
    states = {x: file.add(_first_value(x)) for x in states_of(methods)}
    contents: dict[Variable, Sequence[Array]] = {}
    weights: list[Weight] = []
    programs: list[Shipped] = []
    area_count = 0
    for method in methods:
        first = len(programs)
        for executable in method.executables:
            entry = f"program.{len(programs)}"
            generated = generate(
                executable.code, target, numerics, threads=_LIKELY_THREADS, c_entry=entry
            )
            programs.append(Shipped(executable, generated, entry, len(weights)))
            given = _weight_parameters(executable, contents)
            weights += (transform.weight(given, cache) for transform in generated.transforms)
        dispatcher = Dispatcher(module, method, states, file)
        export_run(module, f"{method.prefix}_run", dispatcher.emit(programs[first:]))
        area_count = max(area_count, dispatcher.area_count)

    offsets = [file.add(weight.array) for weight in weights]
    every = [program.generated for program in programs]
    seal = file.write(weights_to)
    export_open(module, f"{name}_open", seal, every, offsets, _described(states), area_count)
    routines = dict.fromkeys(routine.text for x in every for routine in x.routines)
    public = [f"{name}_{x}" for x in ("open", "close", "variable")]
    public += (f"{method.prefix}_run" for method in methods)
    plain = [module.text(), *(x.text for x in every)]
    return toolchain.joined_code(plain, [system_text(name, target), *routines], public, target)


def _first_value(variable: Variable) -> Array:
    """A seed is drawn when a handle runs. Leaving it out makes compiling repeatable."""
    content: Array = variable.read()
    # A view, as two variables may start from one array, and the file stores an array once.
    return np.zeros_like(content) if variable.is_seed else content.view()


def _described(offsets: Mapping[Variable, int]) -> list[State]:
    return [State(x.name, offset, x.content.nbytes, x.is_seed) for x, offset in offsets.items()]


def _weight_parameters(
    executable: Executable, contents: dict[Variable, Sequence[Array]]
) -> list[Array]:
    """`contents` lets programs share the arrays."""
    arrays: list[Array] = []
    for source, role, is_strings in executable.parameters:
        if role is Role.WEIGHT and isinstance(source, Variable):
            if source not in contents:
                content = source.read()
                contents[source] = (
                    spans.parameters(*spans.encode(content)) if is_strings else [content]
                )
            arrays += contents[source]
    return arrays
