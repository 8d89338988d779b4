"""A specialisation: one executable, joined to its code, its variables and its host kernels."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from threading import RLock
from typing import TYPE_CHECKING, Any

import numpy as np

from headrace.artifact.executable import Executable, HostKernel, Kind, Source
from headrace.artifact.input_guards import Miss
from headrace.backends.interface import (
    Compiled,
    ConvertsStrings,
    Deadline,
    Launch,
    OnDevice,
    StringCodec,
)
from headrace.dtypes import Array
from headrace.errors import InternalError
from headrace.graph.model import Port
from headrace.ir import spans
from headrace.ir.core import Role
from headrace.runtime.feeds import fits
from headrace.runtime.tuples import picker
from headrace.state.resources import Store, Variable

if TYPE_CHECKING:
    from headrace.runtime.overlap import Overlap

Run = Callable[[Sequence[Any], Deadline], list[Any] | None]
"""Gives None, with nothing done, if the variables are no longer as the program expects."""

_ARRAY, _STRINGS, _SLOT = Kind.ARRAY, Kind.STRINGS, Kind.SLOT  # reading an enum is slow
_CHEAP_TO_PACK = 1 << 18  # bytes. Packing a smaller variable after each write beats compiling again


@dataclass(slots=True)
class _Weights:
    """The packed weights, and the variables' contents that they were made from."""

    epoch: int
    contents: list[Any]
    prepared: Any


def variable_miss(executable: Executable) -> Miss | None:
    if variable := executable.guards.changed_variable():
        reason = f"variable {variable.name!r} changed its shape, or was initialised"
        return Miss(reason, variable=variable)
    for source, role, _ in executable.parameters:
        if role is not Role.WEIGHT or not isinstance(source, Variable):
            continue
        if source.is_written_often and source.content.nbytes > _CHEAP_TO_PACK:
            return Miss(f"variable {source.name!r} is now written, so it is no longer packed")
    return None


class Specialization:
    def __init__(
        self,
        executable: Executable,
        code: Compiled,
        kernels: Mapping[int, HostKernel],
        store: Store,
        compile_lock: RLock,
        threads: int,
    ) -> None:
        """`threads` is for the host calls that it announces."""
        self._threads = threads
        self.executable, self._code, self._kernels = executable, code, kernels
        self._store, self._compile_lock = store, compile_lock
        self._packed = [x for x in executable.parameters if x.role is Role.WEIGHT]
        self._others = [x for x in executable.parameters if x.role is not Role.WEIGHT]
        self._has_variables = any(isinstance(x.source, Variable) for x in self._others)
        self._writes = any(x.role is Role.STATE for x in self._others)
        for source, role, _ in self._others:
            if role is Role.STATE and isinstance(source, Variable):
                source.is_written_often = True
        # Plain tuples, as reading an enum or a named tuple takes as long as a small kernel.
        self._sources = [(x.source, x.role is Role.STATE, x.is_strings) for x in self._others]
        self._upload = code.upload if isinstance(code, OnDevice) else None
        self._weights = _Weights(-1, [], None)
        self._returns_arrays = all(
            kind is Kind.ARRAY and what == i for i, (kind, what) in enumerate(executable.results)
        )
        self.is_self_contained = not (executable.host_calls or executable.rest) and all(
            kind in (Kind.ARRAY, Kind.STRINGS) for kind, _ in executable.results
        )
        """Whether it is the whole function, needs no Python, and gives only new arrays."""
        self._strings: StringCodec = spans
        self.checked_strings: frozenset[int | Variable] = frozenset()
        """The arguments for which it raises `NotBytes` before it has done anything."""
        if isinstance(code, ConvertsStrings) and executable.has_strings:
            self._strings = code.string_codec()
            self.checked_strings = frozenset(x.source for x in self._others if x.is_strings)

    def bind(self, arguments: Mapping[Port, Any]) -> Run | Miss:
        """What runs it on arguments like these."""
        guards = self.executable.guards
        if isinstance(symbols := variable_miss(self.executable) or guards.bind(arguments), Miss):
            return symbols
        launch = self._code.specialize(symbols)
        return guards.miss_of(launch) if isinstance(launch, int) else self._runner(launch)

    def _runner(self, launch: Launch) -> Run:
        store = self._store
        if self._threads > 1:
            return partial(self._run_overlapped, launch)
        is_numeric = self._returns_arrays and not any(x.is_strings for x in self._others)
        if self._has_variables or self._kernels or not is_numeric:
            return partial(self._run, launch)
        positions = [x.source for x in self._others]
        takes_all = positions == list(range(self.executable.slots))
        take = picker(positions)

        def run(arguments: Sequence[Any], deadline: Deadline) -> list[Any] | None:
            if self._weights.epoch != store.epoch and not self.prepare(deadline):
                return None
            given = arguments if takes_all else take(arguments)
            return launch(self._weights.prepared, given, deadline, None)

        return run

    def prepare(self, deadline: Deadline) -> bool:
        """Pack the weights again if they have changed. False if the variables no longer fit."""
        with self._store.lock:
            epoch, before = self._store.epoch, self._weights
            if variable_miss(self.executable):
                return False
            contents = [self._content(x.source) for x in self._packed]
        prepared = before.prepared
        if before.epoch < 0 or any(a is not b for a, b in zip(contents, before.contents)):
            with deadline.paused(), self._compile_lock:
                pairs = zip(contents, self._packed)
                prepared = self._code.prepare(
                    [y for x, p in pairs for y in (self._parts(x) if p.is_strings else [x])]
                )
        self._weights = _Weights(epoch, contents, prepared)
        return True

    def _content(self, variable: Any) -> Any:
        is_on_device = self._upload and not variable.dtype.hasobject
        return variable.on_device(self._upload) if is_on_device else variable.read()

    def _run_overlapped(
        self, launch: Launch, arguments: Sequence[Any], deadline: Deadline
    ) -> list[Any] | None:
        from headrace.runtime.overlap import Overlap

        with closing(Overlap(self._kernels, self._threads, deadline)) as overlap:
            return self._run(launch, arguments, deadline, overlap)

    def _run(
        self,
        launch: Launch,
        arguments: Sequence[Any],
        deadline: Deadline,
        overlap: Overlap | None = None,
    ) -> list[Any] | None:
        store, executable = self._store, self.executable
        if self._weights.epoch != store.epoch and not self.prepare(deadline):
            return None
        slots, host = arguments, None
        if self._kernels:
            slots = [*arguments, *[None] * (executable.slots - len(arguments))]
            host = partial(self._call_host, slots, overlap)
        loans: list[Callable[[], None]] = []
        if not self._has_variables:
            results = launch(self._weights.prepared, self._given(arguments, loans), deadline, host)
            return (
                results
                if self._returns_arrays
                else self._collect(executable.results, results, slots)
            )
        try:
            with store.lock:
                if self._weights.epoch != store.epoch and not self.prepare(deadline):
                    return None
                prepared, given = self._weights.prepared, self._given(arguments, loans)
                if self._writes:
                    self._weights.epoch = store.epoch  # its own writes change no shape or weight
                    results = launch(prepared, given, deadline, host)
            if not self._writes:
                results = launch(prepared, given, deadline, host)
        finally:
            for end in loans:
                end()
        return (
            results if self._returns_arrays else self._collect(executable.results, results, slots)
        )

    def _given(self, arguments: Sequence[Any], loans: list[Callable[[], None]]) -> list[Any]:
        given: list[Any] = []
        for source, is_state, is_strings in self._sources:
            if isinstance(source, int):
                given += self._parts(arguments[source]) if is_strings else (arguments[source],)
            elif self._upload:
                given.append(source if is_state else source.on_device(self._upload))
            elif is_state:
                given.append(source.buffer())
            else:
                content, end = source.borrow()
                given.append(content)
                loans.append(end)
        return given

    @np.errstate(all="ignore")
    def _call_host(
        self, slots: list[Any], overlap: Overlap | None, number: int, operands: list[Array]
    ) -> list[Array]:
        call, results, found = self.executable.host_calls[number], list[Array](), list[int]()
        inputs = self._collect(call.inputs, operands, slots)
        if call.announces is not None:
            if overlap:
                overlap.announce(call.announces, inputs)
            return []
        outputs = overlap.run(number, inputs) if overlap else self._kernels[number](inputs)
        for x, (kind, slot, shape) in zip(outputs, call.outputs):
            if shape is None:
                slots[slot] = x
            elif isinstance(x, np.ndarray) and fits(x.shape, shape):
                found += (size for size, declared in zip(x.shape, shape) if declared is None)
                results += self._strings.encode(x) if kind is _STRINGS else (x,)
            else:
                problem = f"a bug in headrace: it gives shape {np.shape(x)}, not {shape}"
                raise InternalError(problem).at_node(call.node.name, call.node.op)
        return [*results, np.array(found, np.int64)] if found else results

    def _parts(self, strings: Array) -> tuple[Array, ...]:
        return spans.parameters(*self._strings.encode(strings))

    def _collect(
        self, sources: Sequence[Source], arrays: list[Array], slots: Sequence[Any]
    ) -> list[Any]:
        values = []
        for kind, what in sources:
            if kind is _ARRAY:
                values.append(arrays[what])
            elif kind is _STRINGS:
                values.append(self._strings.decode(arrays[what], arrays[what + 1]))
            else:
                values.append(slots[what] if kind is _SLOT else what)
        return values
