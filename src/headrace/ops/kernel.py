"""`Kernel`: a node joined to its op's definition, checked once and then lowered or run."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from headrace import dtypes
from headrace.errors import (
    PYTHON_ERRORS,
    Error,
    InternalError,
    InvalidArgumentError,
    UnimplementedError,
    translated,
)
from headrace.graph import op_table
from headrace.graph.model import FunctionRef
from headrace.graph.opdef import ArgDef
from headrace.ir.core import NotCompilable, Value
from headrace.memory import with_room
from headrace.ops.builder import OpBuilder
from headrace.ops.context import Context
from headrace.ops.registry import Definition, definitions
from headrace.ops.schedule import OutputType
from headrace.state.resources import Reference
from headrace.subnormals import flushing

_FAILURES = (Error, *PYTHON_ERRORS)
_UNDECLARED_STATE = ("FractionalMaxPool", "FractionalAvgPool")  # they draw random numbers
_SCALARS, _TENSORS = (np.generic, bytes), (Value, ndarray)


def unsupported(op: str, attrs: Mapping[str, Any]) -> str | None:
    """How to name the op in a list of unsupported ones, or None if it is supported."""
    candidates = definitions().get(op)
    if not candidates or op_table.find(op) is None:
        return op
    if any(candidate.covers(attrs) for candidate in candidates):
        return None
    types = (f"{name}={dtypes.name(attrs[name])}" for name in candidates[0].types if name in attrs)
    return f"{op} ({', '.join(types)})"


def chosen(candidates: Sequence[Definition], attrs: Mapping[str, Any]) -> list[Definition]:
    """See `Options.when`."""
    special = [d for d in candidates if d.when and d.when(**_keywords(d.when, attrs))]
    return special or [d for d in candidates if not d.when]


class Kernel:
    def __init__(self, context: Context, producer: int) -> None:
        self.context = context
        self.node = node = context.node
        try:
            opdef = op_table.find(node.op)
            if opdef is None or unsupported(node.op, node.attrs):
                raise UnimplementedError("headrace does not support this op")
            opdef.validate(node, producer)
            found = [d for d in definitions()[node.op] if d.covers(node.attrs)]
            for definition in found:
                if definition.validate:
                    definition.validate(**_keywords(definition.validate, node.attrs))
            found = chosen(found, node.attrs)
        except Error as error:
            raise error.at_node(node.name, node.op) from None
        self._lowering = self._bind(next((d for d in reversed(found) if not d.on_host), None))
        self._host = self._bind(next((d for d in reversed(found) if d.on_host), None))
        self.has_lowering = self._lowering is not None
        self._inputs = _spans(opdef.inputs, node.attrs)
        self._opdef, self._outputs = opdef, opdef.outputs
        self.advice_on_outputs = ""
        self.output_count = sum(arg.count(node.attrs) for arg in opdef.outputs)
        self.writes = any(definition.writes for definition in found)
        self.forwards = any(definition.forwards for definition in found)
        self._takes_reference = [
            self.forwards or arg.is_ref
            for arg in opdef.inputs
            for _ in range(arg.count(node.attrs))
        ]
        self._input_dtypes = [] if self.forwards else opdef.input_dtypes(node.attrs)
        self._has_flat_inputs = not any(arg.is_list for arg in opdef.inputs)
        self._has_flat_outputs = not any(arg.is_list for arg in opdef.outputs)
        self._has_one_output = self._has_flat_outputs and len(opdef.outputs) == 1
        parameters = _parameters(self._host.func) if self._host else {}
        takes_context = next(iter(parameters), None) == "context"
        if self._host and takes_context:
            self._host = functools.partial(self._host, context)
        has_state = opdef.stateful or node.op in _UNDECLARED_STATE
        self.is_pure = not (has_state or takes_context or any(arg.is_ref for arg in opdef.inputs))
        self.is_harmless = self.is_pure or all(definition.harmless for definition in found)
        self.heavy_from = next((d.heavy_from for d in found if d.heavy_from), None)
        self._shapes = next((d.shapes for d in reversed(found) if d.shapes), None)
        # Parsers keep subnormals, and the nodes of a function that this one calls decide alone.
        if (
            any(dtypes.is_float(x) or dtypes.is_complex(x) for x in self._input_dtypes)
            and dtypes.STRING not in self._input_dtypes
            and not any(isinstance(x, FunctionRef) for x in _flat(node.attrs.values()))
        ):
            self.run = flushing(self.run)  # type: ignore[method-assign]

    def _bind(self, definition: Definition | None) -> functools.partial[Any] | None:
        if definition is None:
            return None
        function = definition.function
        return functools.partial(function, **_keywords(function, self.node.attrs))

    @property
    def tensor_outputs(self) -> list[bool]:
        kinds = self._opdef.output_dtypes(self.node.attrs)
        return [dtype not in (dtypes.RESOURCE, dtypes.VARIANT) for dtype in kinds]

    def lower(self, b: OpBuilder, inputs: Sequence[Any]) -> list[Any]:
        if self._lowering is None:
            raise NotCompilable("its op is a host kernel")
        return self._build(self._lowering, b, inputs)

    def output_types(self, b: OpBuilder, inputs: Sequence[Any]) -> list[OutputType | None]:
        """What it will give when it runs on the host, as far as its definition tells."""
        if self._shapes is None:
            return [None] * self.output_count
        rule = functools.partial(self._shapes, **_keywords(self._shapes, self.node.attrs))
        kinds = self._opdef.output_dtypes(self.node.attrs)
        shapes = self._build(rule, b, inputs)
        return [None if shape is None else (x, tuple(shape)) for x, shape in zip(kinds, shapes)]

    def _build(
        self, function: Callable[..., Any], b: OpBuilder, inputs: Sequence[Any]
    ) -> list[Any]:
        outer = b.context, b.node, b.node_op
        b.context, b.node, b.node_op = self.context, self.node.name, self.node.op
        try:
            inputs = [
                x if ref else b.dereference(x) for x, ref in zip(inputs, self._takes_reference)
            ]
            self._check_dtypes(inputs)
            return self._flatten(function(b, *self._grouped(inputs)))
        except _FAILURES as error:
            raise self._located(error, inputs) from error.__cause__ or _unless_ours(error)
        finally:
            b.context, b.node, b.node_op = outer

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """Run on the host. The caller silences NumPy's floating-point warnings."""
        if self._host is None:
            return self._run_lowering(inputs)
        try:
            for x, dtype in zip(inputs, self._input_dtypes):
                if (type(x) is ndarray and x.dtype is not dtype) or type(x) is Reference:
                    inputs = self._as_taken(inputs)
                    break
            returned = self._host(*self._grouped(inputs))
            if self._has_one_output and type(returned) is ndarray:
                return [returned]
            outputs = self._flatten(returned)
        except _FAILURES as error:
            raise self._located(error, inputs) from error.__cause__ or _unless_ours(error)
        return [_as_array(x) if isinstance(x, _SCALARS) else x for x in outputs]

    def _run_lowering(self, inputs: Sequence[Any]) -> list[Any]:
        b = OpBuilder(self.context)
        return self._with_room(map(b.unwrap, self.lower(b, [*map(b.wrap, inputs)])))

    def _as_taken(self, inputs: Sequence[Any]) -> list[Any]:
        inputs = [
            x.variable.read() if isinstance(x, Reference) and not ref else x
            for x, ref in zip(inputs, self._takes_reference)
        ]
        self._check_dtypes(inputs)
        return inputs

    def _grouped(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """An argument for each named input."""
        if self._has_flat_inputs:
            return inputs
        return [*map(list(inputs).__getitem__, self._inputs)]

    def _with_room(self, outputs: Iterable[Any]) -> list[Any]:
        try:
            return list(map(with_room, outputs))
        except Error as error:
            raise self._located(error) from None

    def _check_dtypes(self, inputs: Sequence[Any]) -> None:
        for position, (value, dtype) in enumerate(zip(inputs, self._input_dtypes)):
            if isinstance(value, _TENSORS) and value.dtype != dtype:
                types = f"{dtypes.name(value.dtype)}, not {dtypes.name(dtype)}"
                raise InvalidArgumentError(f"input {position} is {types}")

    def _flatten(self, returned: Any) -> list[Any]:
        if self._has_one_output:
            return [returned]
        groups = [returned] if len(self._outputs) == 1 else (returned if self._outputs else ())
        if self._has_flat_outputs:
            outputs = [*groups][: len(self._outputs)]
        else:
            outputs = []
            for arg, group in zip(self._outputs, groups):
                outputs += group if arg.is_list else (group,)
        if len(outputs) != self.output_count:
            raise InvalidArgumentError(f"it gives {len(outputs)} outputs, not {self.output_count}")
        return outputs

    def _not_tensors(self, inputs: Sequence[Any]) -> list[int]:
        """Asked only after a failure, since some ops pass their handles as strings or floats."""
        opdef = op_table.find(self.node.op)
        declared = opdef.input_dtypes(self.node.attrs) if opdef else []
        return [
            position
            for position, (value, dtype) in enumerate(zip(inputs, declared))
            if not isinstance(value, Value | np.ndarray | Reference)
            and dtype not in (dtypes.RESOURCE, dtypes.VARIANT)
        ]

    def _located(self, error: Exception, inputs: Sequence[Any] = ()) -> Error:
        """An op checks its own inputs, so what Python or NumPy raises in it is our bug."""
        if not isinstance(error, Error):
            error = translated(error)
            if isinstance(error, InternalError) and (others := self._not_tensors(inputs)):
                error = InvalidArgumentError(f"input {others[0]} is a resource or a variant")
        return error.at_node(self.node.name, self.node.op)


def _unless_ours(error: BaseException) -> BaseException | None:
    return None if isinstance(error, Error) else error


def _flat(attrs: Iterable[Any]) -> list[Any]:
    return [x for attr in attrs for x in (attr if isinstance(attr, list | tuple) else [attr])]


def _as_array(scalar: Any) -> Any:
    return np.array(scalar, object if isinstance(scalar, bytes) else None)


def _spans(args: Sequence[ArgDef], attrs: Mapping[str, Any]) -> list[Any]:
    """For each named input its flat position, or a slice if it is a list."""
    spans: list[int | slice] = []
    start = 0
    for arg in args:
        end = start + arg.count(attrs)
        spans.append(slice(start, end) if arg.is_list else start)
        start = end
    return spans


@functools.cache
def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


def _keywords(function: Callable[..., Any], attrs: Mapping[str, Any]) -> dict[str, Any]:
    """The attrs that a definition names. It gets text as bytes where it is annotated so."""
    keywords = {}
    for name, parameter in _parameters(function).items():
        if parameter.kind is parameter.KEYWORD_ONLY and name in attrs:
            value = attrs[name]
            keywords[name] = _encoded(value) if "bytes" in str(parameter.annotation) else value
    return keywords


def _encoded(text: Any) -> Any:
    if isinstance(text, str):
        return text.encode(errors="surrogateescape")
    return [_encoded(item) for item in text] if isinstance(text, list | tuple) else text
