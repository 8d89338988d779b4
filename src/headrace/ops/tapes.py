"""Runs a lowering on the host without lowering it each time.

Slicing or comparing strings takes NumPy a microsecond, and working out how takes fifty. So the
primitives are kept, for the shapes that come more than once.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any

from numpy import ndarray

from headrace.dtypes import Array
from headrace.errors import MODEL_ERRORS
from headrace.graph.model import FunctionRef, Port
from headrace.ir import primitives, sizes
from headrace.ir.core import SMALL, Instruction, NotCompilable, Value
from headrace.ir.evaluate import evaluator
from headrace.ops.builder import OpBuilder
from headrace.ops.context import Context
from headrace.ops.host_arrays import frozen

Lowering = Callable[[OpBuilder, Sequence[Any]], list[Any]]

_MAX_TAPES = 256
_MAX_ELEMENTS = 1 << 16  # a tape frees nothing until its end
_STRETCH_SCALARS = frozenset({"eq", "ne", "select"})


class Tapes:
    """Those of one node, whose op is pure."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._varying: Sequence[int] = range(len(context.node.inputs))
        self._known: tuple[frozenset[int], dict[Hashable, _Tape | bool]] = frozenset(), {}
        """The inputs whose values matter. By key, a tape, or whether to record one next time."""

    def fix(self, constant: Container[Port]) -> None:
        """Before the first run, name the tensors that are the same in all."""
        self._varying = [i for i, x in enumerate(self._context.node.inputs) if x not in constant]

    def run(self, lower: Lowering, inputs: Sequence[Any]) -> list[Array] | None:
        """None if there is no tape for these inputs."""
        by_value, tapes = self._known
        key: list[Hashable] = []
        for position in self._varying:
            if type(x := inputs[position]) is not ndarray:
                return None
            key += x.dtype, x.shape
        for position in by_value:
            if inputs[position].size > SMALL:
                return None
            key.append(inputs[position].tobytes())
        tape = tapes.get(whole := tuple(key))
        if type(tape) is _Tape:
            return tape.run(inputs)
        if tape is None:
            if len(tapes) >= _MAX_TAPES:
                tapes.clear()
            tapes[whole] = True
        elif tape and all(type(x) is ndarray for x in inputs):
            recorder = _Recorder(self._context, inputs, self._varying)
            tapes[whole] = recorder.record(lower, by_value) or False
            if not recorder.by_value <= by_value:
                self._known = by_value | recorder.by_value, {}
        return None


class _Recorder(OpBuilder):
    allows_strings = True

    def __init__(self, context: Context, inputs: Sequence[Array], varying: Container[int]) -> None:
        super().__init__(context, eager=False)
        self._inputs = inputs
        self._parameters = [self.parameter(x.dtype, x.shape) for x in inputs]
        self._operands = [
            parameter if position in varying else self.constant(x)
            for position, (x, parameter) in enumerate(zip(inputs, self._parameters))
        ]
        self._specialize = self._elements
        self.by_value: set[int] = set()

    def record(self, lower: Lowering, in_key: frozenset[int]) -> _Tape | None:
        try:
            results = lower(self, self._operands)
        except (NotCompilable, *MODEL_ERRORS):
            return None
        if not (self.by_value <= in_key and all(isinstance(x, Value) for x in results)):
            return None
        instructions = self.finish(results).body.instructions
        if not all(x.op in primitives.PURE or x.op == "check" for x in instructions):
            return None
        return _Tape(self._parameters, instructions, results)

    def call(self, function: FunctionRef, arguments: Sequence[Any]) -> list[Any]:
        raise NotCompilable("it calls a function")

    def _admit(self, op: str, operands: Sequence[Value], shape: sizes.Shape) -> None:
        if sizes.product(shape) > _MAX_ELEMENTS:
            raise NotCompilable("it is too large to gain")

    def _elements(self, parameter: Value) -> Array:
        position = self._parameters.index(parameter)
        array = self._inputs[position]
        if array.size > SMALL or array.dtype.hasobject:
            raise NotCompilable("the input cannot be part of a key")
        self.by_value.add(position)
        return array.copy()


class _Tape:
    def __init__(
        self, inputs: list[Value], instructions: Sequence[Instruction], results: list[Value]
    ) -> None:
        operands = {step: _operands(step) for step in instructions}
        needed, steps = set(results), list[Instruction]()
        for step in reversed(instructions):
            if step.op == "check" or (
                step.results[0] in needed and step.results[0].constant is None
            ):
                needed.update(operands[step])
                steps.insert(0, step)
        constants = {x: frozen(x.constant) for x in needed if x.constant is not None}
        slots: list[Any] = [*constants, *inputs, *(x.results and x.results[0] for x in steps)]
        self._constants = list(constants.values())
        self._steps = [(_function(x), [*map(slots.index, operands[x])]) for x in steps]
        self._results = [*map(slots.index, results)]

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        slots = [*self._constants, *inputs]
        for function, operands in self._steps:
            slots.append(function(*map(slots.__getitem__, operands)))
        return [*map(slots.__getitem__, self._results)]


def _operands(step: Instruction) -> Sequence[Value]:
    """NumPy stretches a scalar for nothing, and is slow to make a broadcast view."""
    if step.op not in _STRETCH_SCALARS:
        return step.operands
    slim = [
        x.operands[0] if x.op == "broadcast" and not x.operands[0].shape else x
        for x in step.operands
    ]
    return slim if any(x.shape for x in slim) else step.operands


def _function(step: Instruction) -> Callable[..., Any]:
    if step.op != "check":
        return evaluator(step.op, step.attrs)
    failure = step.attrs["failure"]

    def check(holds: Array, *details: Array) -> None:
        if not holds:
            raise failure.exception(details)

    return check
