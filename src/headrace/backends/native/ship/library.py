"""Joins the programs, the thread pool and the C interface into one object."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import BinaryIO

import numpy as np

from headrace.backends.native.compiler import ENTRY, generate
from headrace.backends.native.llvm.assembler import Module
from headrace.backends.native.llvm.pool import emit_pool
from headrace.backends.native.prepare import Cache, Weight
from headrace.backends.native.ship.c_function import BaselineModule
from headrace.backends.native.ship.handle import POOL_SCOPE, Layout, emit_handle
from headrace.backends.native.ship.interface import Method, states_of
from headrace.backends.native.ship.run import Compiled, emit_run
from headrace.backends.native.ship.weights_file import WeightsFile
from headrace.backends.native.target import Target

_DEFINED = re.compile(r"^(?:define [^@\n]*)?@([\w.]+)", re.MULTILINE)
_NAME = re.compile(r"@([\w.]+)")
_DECLARATION = re.compile(r"^declare .*$", re.MULTILINE)


def library_text(
    name: str, methods: Sequence[Method], target: Target, weights_to: BinaryIO, *, exact: bool
) -> str:
    """Writes the weights file. Every public symbol of the LLVM text starts with `name`."""
    module, file, cache = BaselineModule(target), WeightsFile(), Cache()
    pool = Module(target)
    emit_pool(pool)
    _include(module, pool.text(), POOL_SCOPE)

    # They come first, for a handle to copy. A view each, as two variables may start from one array.
    states = {state: file.add(state.initial.view()) for state in states_of(methods)}
    weights: list[Weight] = []
    programs: list[list[Compiled]] = []
    for method in methods:
        programs.append([])
        for case in method.cases:
            generated = generate(
                case.program, target, exact=exact, use_threads=True, for_python=False
            )
            scope = f"program{sum(map(len, programs))}"
            _include(module, generated.text, scope)
            constants = {
                i: file.add(x) for i, x in enumerate(case.outputs) if isinstance(x, np.ndarray)
            }
            entry = f"@{scope}.{ENTRY}"
            programs[-1].append(Compiled(case, generated, entry, len(weights), constants))
            weights += (recipe.weight(case.weights, cache) for recipe in generated.recipes)

    every = [compiled.generated for each in programs for compiled in each]
    layout = Layout(
        max((len(types) for each in every for _, types in each.checks), default=0),
        [file.add(weight.array) for weight in weights],
        states,
        any(each.is_parallel for each in every),
    )
    emit_handle(module, name, layout, file.write(weights_to))
    for method, compiled in zip(methods, programs):
        emit_run(module, method, compiled, layout)
    return module.text()


def _include(module: Module, text: str, scope: str) -> None:
    """Add another module's text, with all that it defines made private and put in `scope`."""
    defined = set(_DEFINED.findall(text))
    module.declarations.update(_DECLARATION.findall(text))
    text = _NAME.sub(lambda at: f"@{scope}.{at[1]}" if at[1] in defined else at[0], text)
    text = re.sub(r"^define (?!internal)", "define internal ", text, flags=re.MULTILINE)
    module.definitions.append(_DECLARATION.sub("", text))
