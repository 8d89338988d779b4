"""One program of a stage, joined to the variables and values that it works on."""

from __future__ import annotations

import copy
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from headrace.backends.interface import Cancellation, Executable, Launch, OnDevice
from headrace.dtypes import Array
from headrace.graph.model import Port
from headrace.ir import sizes
from headrace.ir.core import Program, Role
from headrace.lower.expectations import Miss
from headrace.ops.resources import Variable
from headrace.runtime.records import VariantRecord
from headrace.runtime.tuples import picker

if TYPE_CHECKING:
    from headrace.runtime.plan import Plan

_SMALL_PROGRAM = 100_000  # elements, over all its instructions
_COMPILE_SECONDS = 0.02
_COMPILE_SECONDS_PER_INSTRUCTION = 0.0005


class Variant:
    def __init__(self, plan: Plan, record: VariantRecord, *, compile_now: bool) -> None:
        session, sources = plan.session, record.sources
        self.next = plan.stage(record.following)
        self._session, self._store, self._expects = session, session.store, record.expects
        self.computed, self.known, self.forwarded = record.computed, record.known, record.forwarded
        self._weights = [
            x for x, role in sources if role is Role.WEIGHT and isinstance(x, Variable)
        ]
        others = [(x, role) for x, role in sources if role is not Role.WEIGHT]
        self.inputs = [x for x, _ in others if isinstance(x, Port)]
        self.take_inputs = picker(self.inputs)
        self._variables = [
            (position, x, role)
            for position, (x, role) in enumerate(others)
            if isinstance(x, Variable)
        ]
        self._writes = any(role is Role.STATE for _, role in sources)
        if session.settings.backend == "xla":  # the interpreter would fetch them from the device
            compile_now |= bool(self._variables)
        self._executable = executable = _executable(plan, record, compile_now)
        self._upload = executable.upload if isinstance(executable, OnDevice) else None
        self._prepared: Any = None
        self._snapshot: list[Array] | None = None
        self._epoch = -1

    def match(self, values: Mapping[Port, Any]) -> dict[str, int] | Miss:
        if self._epoch != self._store.epoch and (variable := self._expects.changed_variable()):
            reason = f"variable {variable.name!r} changed its shape, or was initialised"
            return Miss(reason, variable=variable)
        return self._expects.match(values)

    def specialize(self, symbols: Mapping[str, int]) -> Launch:
        return self._executable.specialize(symbols)

    def run(
        self, launch: Launch, inputs: Sequence[Array], cancellation: Cancellation
    ) -> list[Array] | None:
        """None, with nothing done, if a variable no longer has the shape that it expects."""
        store = self._store
        if self._epoch == store.epoch and not self._variables:
            return launch(self._prepared, inputs, cancellation)
        with store.lock:
            if self._epoch != store.epoch and not self._refresh():
                return None
            prepared, arguments = self._prepared, list(inputs)
            for position, variable, role in self._variables:
                arguments.insert(position, self._argument(variable, role))
            if self._writes:
                self._epoch = store.epoch  # its own writes change no shape and no weight
                return launch(prepared, arguments, cancellation)
        return launch(prepared, arguments, cancellation)

    def prepare(self) -> None:
        with self._store.lock:
            self._refresh()

    def _refresh(self) -> bool:
        if self._epoch != self._store.epoch:
            if self._expects.changed_variable():
                return False
            snapshot = [self._argument(variable, Role.WEIGHT) for variable in self._weights]
            if self._snapshot is None or any(a is not b for a, b in zip(snapshot, self._snapshot)):
                self._prepared, self._snapshot = self._executable.prepare(snapshot), snapshot
            self._epoch = self._store.epoch
        return True

    def _argument(self, variable: Variable, role: Role) -> Any:
        if self._upload:
            return variable if role is Role.STATE else variable.on_device(self._upload)
        return variable.buffer() if role is Role.STATE else variable.read()


def _executable(plan: Plan, record: VariantRecord, compile_now: bool) -> Executable:
    session, program = plan.session, record.code
    if not isinstance(program, Program):
        return session.backend.link(program)  # type: ignore[attr-defined, no-any-return]
    if not program.body.instructions or session.settings.backend == "reference":
        return _interpreted(program)
    if compile_now or session.settings.always_compile or not _is_small(program):
        return _compiled(plan, record, program)
    if session.settings.backend == "xla":
        return _CompiledWhenShapeIsHot(plan, record, program)
    return _CompiledWhenHot(plan, record, program)


def _interpreted(program: Program) -> Executable:
    from headrace.backends.reference import Interpreted

    return Interpreted(program)


def _compiled(plan: Plan, record: VariantRecord, program: Program) -> Executable:
    executable = plan.session.backend.compile(program)
    if binary := getattr(executable, "binary", None):  # only native code has one
        record.code = binary
        plan.keep()
    return executable


def _is_small(program: Program) -> bool:
    instructions = list(program.body.walk())
    elements = sum(sizes.hint(x.size) for step in instructions for x in step.results)
    return elements <= _SMALL_PROGRAM and not any(step.op == "while" for step in instructions)


class _CompiledWhenHot:
    """Interprets a small program until that has cost about as much as compiling it would."""

    def __init__(self, plan: Plan, record: VariantRecord, program: Program) -> None:
        self._session, self._compile = plan.session, partial(_compiled, plan, record, program)
        self._interpreted = _interpreted(program)
        self._compiled: Executable | None = None
        count = sum(1 for _ in program.body.walk())
        self._budget = _COMPILE_SECONDS + _COMPILE_SECONDS_PER_INSTRUCTION * count

    def prepare(self, weights: Sequence[Array]) -> list[Any]:
        """The weights, then their prepared form once that is needed."""
        return [weights]

    def specialize(self, symbols: Mapping[str, int]) -> Launch:
        slow = None if self._compiled else self._interpreted.specialize(symbols)
        fast: Launch | None = None

        def launch(
            weights: Any, others: Sequence[Array], cancellation: Cancellation
        ) -> list[Array]:
            nonlocal fast
            if slow and self._budget > 0:
                start = time.perf_counter()
                results = slow(weights[0], others, cancellation)
                self._budget -= time.perf_counter() - start
                return results
            if fast is None or len(weights) == 1:
                with self._session.store.lock, self._session.compile_lock:
                    self._compiled = self._compiled or self._compile()
                    fast = fast or self._compiled.specialize(symbols)
                    weights[1:] = [self._compiled.prepare(weights[0])]
            return fast(weights[1], others, cancellation)

        return launch


class _CompiledWhenShapeIsHot(_CompiledWhenHot):
    """XLA compiles anew for each shape, so each shape has to earn that."""

    def specialize(self, symbols: Mapping[str, int]) -> Launch:
        return _CompiledWhenHot.specialize(copy.copy(self), symbols)
