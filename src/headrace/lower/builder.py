"""The builder behind a program: its inputs, its variables, and the functions that it calls."""

from __future__ import annotations

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from enum import Flag
from typing import Any

import numpy as np

from headrace import dtypes
from headrace.artifact.executable import Kind, Source
from headrace.artifact.input_guards import (
    InputDim,
    InputGuards,
    ShapeProfile,
    form_of,
    identity_of,
    is_tensor,
)
from headrace.dtypes import Array, DType
from headrace.errors import (
    MODEL_ERRORS,
    Error,
    FailedPreconditionError,
    InvalidArgumentError,
    ResourceExhaustedError,
)
from headrace.graph.control_flow import FRAMES
from headrace.graph.dead import DEAD
from headrace.graph.model import Function, FunctionRef, Port
from headrace.ir import known, sizes
from headrace.ir.core import SIZE_LIMIT, Block, NeedsLibrary, NotCompilable, Role, Value
from headrace.ir.failure import TOO_LARGE
from headrace.ir.guards import Guards
from headrace.ir.rewrite import Rewriter
from headrace.ir.sizes import Shape, Size, Sym
from headrace.ir.strings import Strings
from headrace.lower.deadness import LIVENESS
from headrace.lower.deciding import Decider
from headrace.lower.host_calls import HostCalls, HostValue, source_of
from headrace.ops.builder import OpBuilder
from headrace.ops.context import Context
from headrace.ops.flow import carry
from headrace.ops.flow.cells import Handle
from headrace.ops.schedule import OutputType, Step
from headrace.state.resources import CompositeValue, KnownResource, Reference, Variable

_MAX_NESTING = 32
_MAX_RANK = 64  # NumPy's
_ENLARGING = frozenset(
    {"broadcast", "stretch", "reshape", "iota", "windows", "pad", "concat", "gather", "dot", "conv"}
)
_LIMIT_IN_BRANCH = 1 << 27  # memory is set aside for every branch, whether it is taken or not


FAILS = "it fails: "
"""How the reason for running a node on the host starts, if lowering it raised an error."""

TAKES_HOST_VALUE = "it takes a value that lives on the host"

REFUSALS: tuple[type[Exception], ...] = (NotCompilable, *MODEL_ERRORS)


class Conflict(NotCompilable):
    """Both compiled code and the host use variables, and one of them writes."""


class _Use(Flag):
    NONE = 0
    READ, WRITE, HOST_READ, HOST_WRITE = 1, 2, 4, 8


class ProgramBuilder(OpBuilder):
    def __init__(self, context: Context, values: Mapping[Port, Any], profile: ShapeProfile) -> None:
        super().__init__(context, eager=False)
        self.guards = Guards()
        self.input_guards = InputGuards()
        self.sources: dict[Value, Port | Variable] = {}
        """The argument or the variable that each parameter, or each tensor of strings, is."""
        self.parameters: list[Value] = []
        self.host_calls = HostCalls(self, len(values))
        self._values, self._profile = values, profile
        self.slots = {port: position for position, port in enumerate(values)}
        self._states: dict[Variable, Value] = {}
        self._uses = _Use.NONE
        self.borrowed: dict[Variable, Value] = {}
        self.changes_tables = False
        """Whether a host call may do so. Then the program cannot hold on to their memory."""
        self._lengths: list[tuple[Sym, Value]] = []
        self._active: list[Function] = []
        self._callees: dict[Hashable, tuple[Block, list[Any]] | None] = {}
        self._named: dict[str, Sym] = {}
        self.computes_sizes, self.has_host = profile.computes_sizes, profile.has_host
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
        elements = sizes.product(shape if self._profile.has_host else map(sizes.hint, shape))
        node, self.guards.node = self.guards.node, ""
        is_too_large = elements > (_LIMIT_IN_BRANCH if self.is_in_branch else SIZE_LIMIT - 1)
        self.guards.node = node
        if is_too_large:
            raise NotCompilable(f"it makes a tensor of {sizes.hint(elements)} elements")

    def _check_size(self, shape: Shape) -> None:
        """In floats, which do not wrap. An empty tensor's other axes count too, as loops do."""
        if math.prod(max(sizes.high(size), 1) for size in shape) < SIZE_LIMIT:
            return
        varying = sorted((size for size in shape if isinstance(size, Sym)), key=str)
        unsigned = [self.bitcast(self.const(n, dtypes.INT64), dtypes.UINT64) for n in varying]
        room = -(-SIZE_LIMIT // math.prod(max(n, 1) for n in shape if type(n) is int))
        if len(unsigned) > 1:
            unsigned = [self.maximum(self.convert(x, dtypes.FLOAT64), 1) for x in unsigned]
        count = functools.reduce(operator.mul, unsigned)
        self.check(count < room, TOO_LARGE, error=ResourceExhaustedError)

    def sizes(self, value: Value) -> list[Size]:
        if self._profile.is_generic and dtypes.is_integer(value.dtype):
            found: list[Size] = known.known(value, None, self).ravel().tolist()
        else:
            found = super().sizes(value)
        self._named.update((size.key, size) for size in found if isinstance(size, Sym))
        return found

    def input(self, port: Port) -> Any:
        if port not in self._values:
            if port.output == LIVENESS:  # of an argument
                return None
            raise InvalidArgumentError(f"tensor {port} does not exist")
        value = self._values[port]
        if not is_tensor(value) or (value.dtype == dtypes.STRING and not self.computes_sizes):
            self.input_guards.objects[port] = identity_of(value)
            return identity_of(value) or HostValue(self.slots[port])
        shape = tuple(self._size_at(InputDim(port, axis), n) for axis, n in enumerate(value.shape))
        self.input_guards.tensors[port] = value.dtype, shape
        parameter = self._parameter_for(port, value.dtype, shape, Role.INPUT)
        if not self._profile.is_generic:
            return parameter
        free = (self.as_size(self.const(n, dtypes.INT64), hint=sizes.hint(n)) for n in shape)
        self.sources[generic := self.emit("reshape", [parameter], shape=tuple(free))] = port
        return generic

    def _parameter_for(
        self, source: Port | Variable, dtype: DType, shape: Shape, role: Role
    ) -> Value:
        if dtype == dtypes.STRING:
            spans, count = (self.parameter(dtypes.INT64, each, role) for each in (shape, ()))
            data = self.parameter(dtypes.UINT8, (self._length_given_by(count),), role)
            value: Value = Strings(spans, data)
        else:
            value = self.parameter(dtype, shape, role)
        self.sources[value] = source
        self.parameters.append(value)
        return value

    def _length_given_by(self, parameter: Value) -> Sym:
        self._lengths.append((length := self.new_symbol(), parameter))
        self.bind(length, parameter)
        return length

    def peek_input(self, port: Port) -> Any:
        """An input, if it is there yet, without making the program depend on it."""
        return self._values.get(port)

    def _size_at(self, place: InputDim, actual: int) -> Size:
        if place not in self._profile.open:
            return actual
        symbol = self.guards.new_symbol(actual, signed=place.is_element)
        self.input_guards.places[symbol.key] = place
        return symbol

    def _elements(self, parameter: Value) -> Array:
        port = self.sources[parameter]
        assert isinstance(port, Port)  # the value of a variable comes from `read`
        if port not in self.input_guards.elements:
            actual = self._values[port].copy()
            if actual.size > known.SMALL:
                raise NotCompilable("it needs the value of a large input")
            if dtypes.is_integer(actual.dtype):
                numbers = enumerate(actual.ravel().tolist())
                elements = [self._size_at(InputDim(port, i, True), n) for i, n in numbers]
                if not sizes.is_static(elements):
                    actual = np.array(elements, object).reshape(actual.shape)
            self.input_guards.elements[port] = actual, self.top_node
        return self.input_guards.elements[port][0]

    def is_initialized(self, variable: Variable) -> bool:
        if variable in self._profile.reshaped:
            raise NotCompilable(f"variable {variable.name!r} keeps changing its shape")
        self._use(variable, _Use.READ, _Use.HOST_WRITE)
        # Another thread may assign it meanwhile. The program is for the form that was seen first.
        return self.input_guards.variables.setdefault(variable, form_of(variable)) is not False

    def _use(self, variable: Variable | None, use: _Use, conflicts: _Use) -> None:
        if variable is None or variable.name:  # the ops on variables cannot reach a nameless one
            if self._uses & conflicts:
                raise Conflict("compiled code and the host would both use a variable that changes")
            self._uses |= use

    def _state(self, variable: Variable) -> Value:
        if not self.is_initialized(variable):
            raise FailedPreconditionError(f"variable {variable.name!r} is not initialised")
        if variable not in self._states:
            shape, is_strings = (
                self.input_guards.variables[variable],
                variable.dtype == dtypes.STRING,
            )
            if not isinstance(shape, tuple) or math.prod(shape) >= SIZE_LIMIT:
                raise NotCompilable("its variable holds a list, or is too large")
            if is_strings and not self.computes_sizes:
                raise NotCompilable("its variable holds strings")
            role = Role.WEIGHT if is_strings else Role.STATE
            self._states[variable] = self._parameter_for(variable, variable.dtype, shape, role)
        return self._states[variable]

    def read(self, variable: Variable) -> Value:
        state = self._state(variable)
        return state if isinstance(state, Strings) else self.read_state(state)

    @contextmanager
    def borrowing(self, vector: Variable, length: Variable) -> Iterator[Value]:
        if not self.has_host:  # so nothing changes it
            yield self.read(vector)
            return
        if self.changes_tables:
            raise NotCompilable("the call may also change the table")
        if vector not in self.borrowed:
            self.is_initialized(length)
            vector.is_written_often = length.is_written_often = True
            count = self._parameter_for(length, length.dtype, (), Role.INPUT)
            shape = (self._length_given_by(count),)
            self.borrowed[vector] = self._parameter_for(vector, vector.dtype, shape, Role.INPUT)
        yield self.borrowed[vector]

    def write(self, variable: Variable, value: Any) -> None:
        if variable.dtype == dtypes.STRING:
            raise NotCompilable("it changes a variable of strings")
        if not self.is_initialized(variable):
            raise NotCompilable("it initialises a variable")
        self._use(variable, _Use.WRITE, _Use.HOST_READ)
        state = self._state(variable)
        if not isinstance(value, Value) or (value.dtype, value.rank) != (state.dtype, state.rank):
            raise NotCompilable("it changes the type of a variable")
        if value.shape != state.shape:
            raise NotCompilable("it changes the shape of a variable")
        self.write_state(state, self.emit("reshape", [value], shape=state.shape))

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """If it raises, nothing that was built in it stays."""
        mark, uses = self.mark(), self._uses
        try:
            yield
        except REFUSALS:
            self.undo(mark)
            self._uses = uses
            self._callees.clear()  # they may use constants that have gone
            self._bind_lengths()
            raise

    def _bind_lengths(self) -> None:
        """Parameters outlast an attempt that fails, and the sizes in their shapes have to."""
        for symbol, count in self._lengths:
            if not self.defines(symbol.computed):
                self.bind(symbol, count)

    def lower(self, step: Step, inputs: list[Any]) -> list[Any]:
        """Compile one node. A pure host kernel is run now if its inputs are constant."""
        if not step.has_lowering and step.is_pure:
            arrays = [x.constant if isinstance(x, Value) else None for x in inputs]
            if all(array is not None for array in arrays):
                return [self.folded(x) for x in step.run(arrays)]
        if not step.has_lowering:
            raise NotCompilable("its op is a host kernel")
        if not step.forwards and any(isinstance(x, HostValue) for x in inputs):
            raise NotCompilable(TAKES_HOST_VALUE)
        return self._decided(step, lambda: step.lower(self, self._refined(inputs)))

    def _refined(self, inputs: list[Any]) -> list[Any]:
        return [self.refined(x) if isinstance(x, Value) else x for x in inputs]

    def _decided(self, step: Step, lower: Callable[[], list[Any]]) -> list[Any]:
        return Decider(self, step.node, lower, self._named).lower()

    def decided(self, lower: Callable[[], list[Any]]) -> list[Any]:
        return Decider(self, self.context.node, lower, self._named).lower()

    def call_host(self, step: Step, inputs: list[Any], refusal: Exception) -> list[Any]:
        """Have the program run the node on the host, since lowering it raised `refusal`."""
        if not self.has_host:
            raise refusal
        self._use_on_host(step, inputs)
        reason = f"{FAILS}{refusal}" if isinstance(refusal, Error) else str(refusal)
        self.node, self.node_op = step.node.name, step.node.op
        operands: list[Value] = []
        if any(isinstance(x, CompositeValue) for x in inputs):
            raise NotCompilable(reason)
        sources = [self.source_of(x, operands) for x in inputs]
        unknown: list[OutputType | None] = [None] * step.output_count
        if not any(isinstance(x, HostValue) and x.may_be_tensor for x in inputs):
            with suppress(*REFUSALS), self.attempt():  # running will tell
                return self._decided(
                    step,
                    lambda: self.host_calls.add(
                        step,
                        inputs,
                        sources,
                        operands,
                        step.output_types(self, self._refined(inputs)),
                        reason,
                    ),
                )
        return self.host_calls.add(step, inputs, sources, operands, unknown, reason)

    def source_of(self, item: Any, arrays: list[Value]) -> Source:
        """An argument is passed on as the object that it came as."""
        if isinstance(item, Value) and isinstance(port := self.sources.get(item), Port):
            return Source(Kind.SLOT, self.slots[port])
        return source_of(self, item, arrays)

    def _use_on_host(self, step: Step, inputs: list[Any]) -> None:
        """A program works on its variables' memory, so the host must leave that alone meanwhile."""
        has_handles = any(isinstance(x, HostValue) for x in inputs)
        has_tables = has_handles or any(
            isinstance(x, KnownResource) and x.is_mutable for x in inputs
        )
        self.changes_tables |= has_tables and not step.is_harmless
        # An iterator runs functions, which may have captured any variable.
        if step.writes or (has_handles and not step.is_harmless and "Iterator" in step.node.op):
            earlier_reads = _Use.READ if self.depth else _Use.NONE  # a loop would repeat them
            self._use(None, _Use.HOST_READ | _Use.HOST_WRITE, _Use.WRITE | earlier_reads)
        elif any(isinstance(x, Variable | Reference) for x in inputs) or (
            has_handles and not step.is_harmless
        ):
            self._use(None, _Use.HOST_READ, _Use.WRITE)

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
            outputs = self._lower_or_call_host(step, inputs)
        except NotCompilable as refusal:
            raise type(refusal)(f"in it, node {step.node.name!r}: {refusal}") from None
        if any(x is DEAD for x in outputs):
            raise NotCompilable(f"in it, node {step.node.name!r} gives a dead tensor")
        return outputs

    def _lower_or_call_host(self, step: Step, inputs: list[Any]) -> list[Any]:
        try:
            with self.attempt():
                return self.lower(step, inputs)
        except REFUSALS as refusal:
            # A block cannot stop to learn a rank. On the host, the loop or branch can.
            # A table tells the rank of what is looked up in it.
            has_table = not step.forwards and any(isinstance(x, KnownResource) for x in inputs)
            is_awaited = step.has_lowering and any(step.tensor_outputs) and not has_table
            is_awaited &= not isinstance(refusal, NeedsLibrary)
            if isinstance(refusal, Conflict) or is_awaited or step.node.op == FRAMES:
                raise
            return self.call_host(step, inputs, refusal)

    def call_shared(self, function: FunctionRef, arguments: Sequence[Any]) -> list[Any]:
        operands = [x for x in carry.parts(arguments) if _is_operand(x)]
        # What is known of a run-time size differs from one call to the next.
        if any(isinstance(x, Handle) for x in arguments) or any(
            sizes.computed_in(x.shape) or x.dtype == dtypes.STRING for x in operands
        ):
            return self.call(function, arguments)
        key = self.context.host.function(function), *map(_argument_class, arguments)
        if key not in self._callees:
            self._callees[key] = self._lower_apart(function, arguments, operands)
        if (callee := self._callees[key]) is None:
            return self.call(function, arguments)
        block, results = callee
        copier = Rewriter(block, self)
        copier.new.update(zip(block.parameters, operands))
        return carry.with_parts(results, copier.copy(block))

    def _lower_apart(
        self, function: FunctionRef, arguments: Sequence[Any], operands: Sequence[Value]
    ) -> tuple[Block, list[Any]] | None:
        """None if the callee has to see where its operands come from."""
        with self.detached(operands) as block:
            parameters, host_calls = iter(block.parameters), len(self.host_calls.calls)
            parts = [
                next(parameters) if _is_operand(x) else self.wrap(x.constant)
                for x in carry.parts(arguments)
            ]
            skipped, self.skipped = self.skipped, None  # the next call would not hear of them
            try:
                inner = carry.with_parts(arguments, parts)
                results = [self.dereference(x) for x in self.call(function, inner)]
            except REFUSALS:
                return None
            finally:
                self.skipped = skipped
            block.results = carry.parts(results)
        has_strings = any(x.dtype == dtypes.STRING for x in block.results)
        return None if has_strings or len(self.host_calls.calls) > host_calls else (block, results)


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
    if isinstance(argument, CompositeValue):
        return argument.form(), *map(_argument_class, argument.parts())
    if _is_operand(argument):
        return argument.dtype, tuple(map(str, argument.shape))
    return argument  # type: ignore[no-any-return]
