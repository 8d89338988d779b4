"""The builder behind a program: its inputs, its variables, and the functions that it calls."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array
from headrace.errors import (
    MODEL_ERRORS,
    FailedPreconditionError,
    InvalidArgumentError,
    ResourceExhaustedError,
)
from headrace.graph.dead import DEAD
from headrace.graph.model import Function, FunctionRef, Port
from headrace.ir import known, sizes
from headrace.ir.core import SIZE_LIMIT, Block, NotCompilable, Role, Value
from headrace.ir.guards import Guards
from headrace.ir.rewrite import Rewriter
from headrace.ir.sizes import Shape, Size, Sym
from headrace.lower.deciding import Decider
from headrace.lower.expectations import (
    Expectations,
    History,
    Place,
    form_of,
    identity_of,
    is_tensor,
)
from headrace.ops.builder import OpBuilder
from headrace.ops.context import Context
from headrace.ops.flow import carry
from headrace.ops.resources import Bundle, Variable
from headrace.ops.schedule import Step

_MAX_NESTING = 32
_MAX_RANK = 64  # NumPy's
_ENLARGING = frozenset(
    {"broadcast", "stretch", "reshape", "iota", "windows", "pad", "concat", "gather", "dot", "conv"}
)
_LIMIT_IN_BRANCH = 1 << 27  # memory is set aside for every branch, whether it is taken or not


@dataclass(frozen=True)
class HostValue:
    """An input that stays on the host, such as strings or a table. It can only be passed on."""

    port: Port


class ProgramBuilder(OpBuilder):
    def __init__(self, context: Context, values: Mapping[Port, Any], history: History) -> None:
        super().__init__(context, eager=False)
        self.guards = Guards()
        self.expects = Expectations()
        self.sources: dict[Value, Port | Variable] = {}
        """Where each parameter of the program comes from."""
        self._values, self._history = values, history
        self._states: dict[Variable, Value] = {}
        self._active: list[Function] = []
        self._callees: dict[Hashable, tuple[Block, list[Any]] | None] = {}
        self._named: dict[str, Sym] = {}
        self.computes_sizes = history.computes_sizes
        self._specialize = self._elements

    def _admit(self, op: str, operands: Sequence[Value], shape: Shape) -> None:
        if len(shape) > _MAX_RANK:
            raise InvalidArgumentError(f"rank {len(shape)} is over the limit of {_MAX_RANK}")
        self._named.update((size.key, size) for size in shape if isinstance(size, Sym))
        if sizes.computed_in(shape):
            if op in _ENLARGING and not any(_holds_as_many(x.shape, shape) for x in operands):
                self._check_size(shape)
            return
        # Comparing symbols leaves a guard, which takes a later and larger call to the host.
        elements = sizes.product(shape if self._history.has_host else map(sizes.hint, shape))
        if elements > (_LIMIT_IN_BRANCH if self.is_in_branch else SIZE_LIMIT - 1):
            raise NotCompilable(f"it makes a tensor of {sizes.hint(elements)} elements")

    def _check_size(self, shape: Shape) -> None:
        """In floats, which do not wrap. An empty tensor's other axes count too, as loops do."""
        if math.prod(max(sizes.high(size), 1) for size in shape) < SIZE_LIMIT:
            return
        count = self.const(math.prod(max(n, 1) for n in shape if type(n) is int), dtypes.FLOAT64)
        for size in sorted((size for size in shape if isinstance(size, Sym)), key=str):
            unsigned = self.bitcast(self.const(size, dtypes.INT64), dtypes.UINT64)
            count *= self.maximum(self.convert(unsigned, dtypes.FLOAT64), 1)
        problem = f"a tensor of {{}} elements is over the limit of {SIZE_LIMIT}"
        self.check(count < SIZE_LIMIT, problem, count, error=ResourceExhaustedError)

    def sizes(self, value: Value) -> list[Size]:
        if self._history.is_generic and dtypes.is_integer(value.dtype):
            found: list[Size] = known.known(value, None, self).ravel().tolist()
        else:
            found = super().sizes(value)
        self._named.update((size.key, size) for size in found if isinstance(size, Sym))
        return found

    def input(self, port: Port) -> Any:
        value = self._values[port]
        if not is_tensor(value):
            self.expects.objects[port] = identity_of(value)
            return identity_of(value) or HostValue(port)
        shape = tuple(self._size_at(Place(port, axis), n) for axis, n in enumerate(value.shape))
        self.expects.tensors[port] = value.dtype, shape
        parameter = self.parameter(value.dtype, shape)
        self.sources[parameter] = port
        if not self._history.is_generic:
            return parameter
        free = (self.as_size(self.const(n, dtypes.INT64), hint=sizes.hint(n)) for n in shape)
        return self.emit("reshape", [parameter], shape=tuple(free))

    def peek_input(self, port: Port) -> Any:
        """An input, if it is there yet, without making the program depend on it."""
        return self._values.get(port)

    def _size_at(self, place: Place, actual: int) -> Size:
        if place not in self._history.open:
            return actual
        symbol = self.guards.new_symbol(actual, signed=place.is_element)
        self.expects.places[symbol.key] = place
        return symbol

    def _elements(self, parameter: Value) -> Array:
        port = self.sources[parameter]
        assert isinstance(port, Port)  # the value of a variable comes from `read`
        if port not in self.expects.elements:
            actual = self._values[port].copy()
            if actual.size > known.SMALL:
                raise NotCompilable("it needs the value of a large input")
            if dtypes.is_integer(actual.dtype):
                numbers = enumerate(actual.ravel().tolist())
                elements = [self._size_at(Place(port, i, True), n) for i, n in numbers]
                if not sizes.is_static(elements):
                    actual = np.array(elements, object).reshape(actual.shape)
            self.expects.elements[port] = actual, self.top_node
        return self.expects.elements[port][0]

    def is_initialized(self, variable: Variable) -> bool:
        if variable in self._history.reshaped:
            raise NotCompilable(f"variable {variable.name!r} keeps changing its shape")
        self.expects.variables[variable] = form_of(variable)
        return variable.content is not None

    def _state(self, variable: Variable) -> Value:
        if variable not in self._states:
            if not self.is_initialized(variable):
                raise FailedPreconditionError(f"variable {variable.name!r} is not initialised")
            if not is_tensor(variable.content) or variable.content.size > SIZE_LIMIT:
                raise NotCompilable("its variable holds strings or a list, or is too large")
            state = self.parameter(variable.dtype, variable.content.shape, Role.STATE)
            self._states[variable], self.sources[state] = state, variable
        return self._states[variable]

    def read(self, variable: Variable) -> Value:
        return self.read_state(self._state(variable))

    def write(self, variable: Variable, value: Any) -> None:
        if not self.is_initialized(variable):
            raise NotCompilable("it initialises a variable")
        state = self._state(variable)
        if not isinstance(value, Value) or (value.dtype, value.rank) != (state.dtype, state.rank):
            raise NotCompilable("it changes the type of a variable")
        if value.shape != state.shape:
            raise NotCompilable("it changes the shape of a variable")
        self.write_state(state, self.emit("reshape", [value], shape=state.shape))

    def lower(self, step: Step, inputs: list[Any]) -> list[Any]:
        """Lower one node. A pure host kernel is run now if its inputs are constant."""
        if not step.forwards and any(isinstance(x, HostValue) for x in inputs):
            raise NotCompilable("it takes strings, a list or a resource that lives on the host")
        if not step.has_lowering and step.is_pure:
            arrays = [x.constant if isinstance(x, Value) else None for x in inputs]
            if all(array is not None for array in arrays):
                return [self.folded(x) for x in step.run(arrays)]

        def attempt() -> list[Any]:
            return step.lower(
                self, [self.refined(x) if isinstance(x, Value) else x for x in inputs]
            )

        return Decider(self, step.node, attempt, self._named).lower()

    def folded(self, value: Any) -> Value:
        if not isinstance(value, np.ndarray):
            raise NotCompilable("it gives a value that lives on the host")
        return self.constant(value)

    def call(self, function: FunctionRef, arguments: Sequence[Any]) -> list[Any]:
        schedule = self.context.host.schedule(function)
        body = schedule.function
        if len(arguments) != len(body.arguments):
            counts = f"{len(body.arguments)} arguments, not {len(arguments)}"
            raise InvalidArgumentError(f"function {body.name!r} takes {counts}")
        if body in self._active or len(self._active) >= _MAX_NESTING:
            raise NotCompilable(f"function {body.name!r} is recursive, or nested too deeply")
        values = {Port(name): x for name, x in zip(body.arguments, arguments)}
        self._active.append(body)
        try:
            for step in schedule.steps:
                outputs = self._lower_inner(step, _tensors(body, values, step.node.inputs))
                values.update((Port(step.node.name, i), x) for i, x in enumerate(outputs))
        finally:
            self._active.pop()
        return _tensors(body, values, body.results)

    def _lower_inner(self, step: Step, inputs: list[Any]) -> list[Any]:
        try:
            outputs = self.lower(step, inputs)
        except NotCompilable as refusal:
            raise type(refusal)(f"in it, node {step.node.name!r}: {refusal}") from None
        if any(x is DEAD for x in outputs):
            raise NotCompilable(f"in it, node {step.node.name!r} gives a dead tensor")
        return outputs

    def call_shared(self, function: FunctionRef, arguments: Sequence[Any]) -> list[Any]:
        operands = [x for x in arguments if _is_operand(x)]
        # What is known of a run-time size differs from one call to the next.
        if any(isinstance(x, Bundle) for x in arguments) or any(
            sizes.computed_in(x.shape) for x in operands
        ):
            return self.call(function, arguments)
        key = self.context.host.function(function), *map(_argument_class, arguments)
        if key not in self._callees:
            self._callees[key] = self._lower_apart(function, arguments)
        if (callee := self._callees[key]) is None:
            return self.call(function, arguments)
        block, results = callee
        copier = Rewriter(block, self)
        copier.new.update(zip(block.parameters, operands))
        return carry.with_parts(results, copier.copy(block))

    def _lower_apart(
        self, function: FunctionRef, arguments: Sequence[Any]
    ) -> tuple[Block, list[Any]] | None:
        """None if the callee has to see where its operands come from."""
        with self.detached([x for x in arguments if _is_operand(x)]) as block:
            parameters = iter(block.parameters)
            inner = [
                next(parameters) if _is_operand(x) else self.wrap(self.unwrap(x)) for x in arguments
            ]
            try:
                results = [self.dereference(x) for x in self.call(function, inner)]
            except (NotCompilable, *MODEL_ERRORS):
                return None
            block.results = carry.parts(results)
        return block, results

    def forget_callees(self) -> None:
        """Needed after an `undo`, which may have dropped constants that they use."""
        self._callees.clear()


def _tensors(body: Function, values: Mapping[Port, Any], ports: Sequence[Port]) -> list[Any]:
    try:
        return [values[port] for port in ports]
    except KeyError as missing:
        raise InvalidArgumentError(f"function {body.name!r} has no tensor {missing}") from None


def _holds_as_many(shape: Shape, other: Shape) -> bool:
    """Whether `other` has only sizes of `shape`, and ones."""
    return not Counter(str(n) for n in other if not sizes.same(n, 1)) - Counter(map(str, shape))


def _is_operand(argument: Any) -> bool:
    return isinstance(argument, Value) and argument.constant is None


def _argument_class(argument: Any) -> Hashable:
    """A parameter by its type; a constant, which is shared by content, and a resource as is."""
    if _is_operand(argument):
        return argument.dtype, tuple(map(str, argument.shape))
    return argument  # type: ignore[no-any-return]
