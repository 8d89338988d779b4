"""Runs a node with a function that the user registered, and checks what that returns."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array, DType
from headrace.errors import Error, InvalidArgumentError
from headrace.graph.custom import CustomOp
from headrace.graph.opdef import OpDef
from headrace.ir.core import NotCompilable, Value
from headrace.ops.builder import OpBuilder
from headrace.ops.context import Context
from headrace.ops.schedule import OutputType
from headrace.runtime.feeds import as_tensor
from headrace.state.resources import Reference


class CustomStep:
    writes = forwards = False

    def __init__(self, context: Context, op: CustomOp, definition: OpDef | None) -> None:
        self.context, self.node = context, context.node
        self.has_lowering = op.is_lowering
        self.heavy_from: int | None = None
        self.is_pure = self.is_harmless = not (
            op.is_stateful or (definition and definition.stateful)
        )
        advice = "; name the outputs with register_op(..., outputs=[...])"
        self.advice_on_outputs = "" if definition else advice
        attrs = self.node.attrs
        with self._located():
            parameters = inspect.signature(op.function).parameters.values()
            wanted = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY and p.name in attrs]
            self._function = functools.partial(op.function, **{k: attrs[k] for k in wanted})
            self._dtypes: list[DType | None] = [None]
            if definition and definition is op.definition:
                self._dtypes *= sum(arg.count(attrs) for arg in definition.outputs)
            elif definition:
                self._dtypes = list(definition.output_dtypes(attrs))
        self.output_count = len(self._dtypes)
        self.tensor_outputs = [True] * self.output_count

    def lower(self, b: OpBuilder, inputs: list[Any]) -> list[Any]:
        if not self.has_lowering:
            raise NotCompilable("its op is a host kernel")
        outer = b.context, b.node, b.node_op
        b.context, b.node, b.node_op = self.context, self.node.name, self.node.op
        try:
            with self._located():
                values = [b.dereference(x) for x in inputs]
                if not b.eager and not all(isinstance(x, Value) for x in values):
                    raise NotCompilable("an input of it is on the host")
                return [_checked_value(*each) for each in self._outputs(self._function(b, *values))]
        finally:
            b.context, b.node, b.node_op = outer

    def output_types(self, b: OpBuilder, inputs: list[Any]) -> list[OutputType | None]:
        return [None] * self.output_count

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        if self.has_lowering:
            b = OpBuilder(self.context)
            return [b.unwrap(x) for x in self.lower(b, [b.wrap(x) for x in inputs])]
        with self._located():
            returned = self._function(*map(_read_only, inputs))
            return [_checked_array(*each) for each in self._outputs(returned)]

    def _outputs(self, returned: Any) -> Iterator[tuple[Any, DType | None]]:
        outputs = () if returned is None else returned
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        if len(outputs) != self.output_count:
            counts = f"its function returned {len(outputs)} outputs, not {self.output_count}"
            advice = (outputs and self.advice_on_outputs) or "; return a tuple of arrays"
            raise InvalidArgumentError(counts + advice)
        return zip(outputs, self._dtypes)

    @contextmanager
    def _located(self) -> Iterator[None]:
        try:
            yield
        except NotCompilable:
            raise
        except Error as error:
            error.at_node(self.node.name, self.node.op)
            raise
        except Exception as error:
            problem = InvalidArgumentError(f"its function raised {type(error).__name__}: {error}")
            raise problem.at_node(self.node.name, self.node.op) from error


def _read_only(value: Any) -> Any:
    """An input may be the caller's array or a weight."""
    value = value.variable.read() if isinstance(value, Reference) else value
    if isinstance(value, np.ndarray):
        value = value.view()
        value.flags.writeable = False
    return value


def _checked_array(value: Any, dtype: DType | None) -> Array:
    """A copy, since the function may keep its array and change it later."""
    try:
        if dtype is None:
            given = np.asarray(value).dtype
            dtype = dtypes.STRING if given.kind in "OSU" else given
        return np.array(as_tensor(value, dtype))
    except (ValueError, TypeError, OverflowError) as problem:
        expected = "a tensor" if dtype is None else dtypes.name(dtype)
        raise InvalidArgumentError(f"its function must return {expected}: {problem}") from None


def _checked_value(value: Any, dtype: DType | None) -> Value:
    if not isinstance(value, Value):
        kind = type(value).__name__
        raise InvalidArgumentError(f"its lowering returned {kind}, not a value of the builder")
    if dtype is not None and value.dtype != dtype:
        types = f"{dtypes.name(value.dtype)}, not {dtypes.name(dtype)}"
        raise InvalidArgumentError(f"its lowering returned {types}; use b.convert")
    return value
