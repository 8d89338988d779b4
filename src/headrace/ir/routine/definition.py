"""A routine, and what its annotations say of its operands and outputs."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple, TypeVar, cast, get_args, get_origin

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array, DType
from headrace.errors import InternalError
from headrace.ir.routine.containers import MutableSpan, Span, Vector
from headrace.ir.routine.faults import Fault
from headrace.ir.routine.python_form import python_form, where
from headrace.ir.routine.scalars import DTYPES, scalar_type


class Parameter(NamedTuple):
    name: str
    container: type | None
    """`Span`, `MutableSpan`, `Vector`, or None for a scalar."""
    element: Any
    """A scalar type, a narrow dtype, or a `TypeVar`."""


class Routine:
    """Its parameters are operands, which are scalars and `Span`s, and then outputs, `Vector`s."""

    def __init__(self, function: FunctionType) -> None:
        self.function = function
        self.__module__, self.__doc__ = function.__module__, function.__doc__
        self.name = f"{function.__module__}.{function.__name__}".removeprefix("headrace.ops.")

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self.function.__name__

    @functools.cached_property
    def operands(self) -> list[Parameter]:
        return [p for p in self._parameters if p.container is not Vector]

    @functools.cached_property
    def changes_operands(self) -> bool:
        return any(p.container is MutableSpan for p in self._parameters)

    @functools.cached_property
    def _parameters(self) -> list[Parameter]:
        found: list[Parameter] = []
        for name, given in inspect.signature(self.function, eval_str=True).parameters.items():
            container, element = None, given.annotation
            if get_origin(element) in (Span, MutableSpan, Vector):
                container, (element,) = get_origin(element), get_args(element)
            if hasattr(element, "__metadata__"):
                (element,) = element.__metadata__
            if not (isinstance(element, TypeVar | np.dtype) or element in DTYPES):
                raise self._refusal(f"{name} must be annotated as a scalar, a Span or a Vector")
            if container is not Vector and found and found[-1].container is Vector:
                raise self._refusal(f"the operand {name} must come before the outputs")
            is_open = isinstance(element, TypeVar) and all(element is not p.element for p in found)
            if container is Vector and is_open:
                raise self._refusal(f"no operand gives the dtype of {name}")
            found.append(Parameter(name, container, element))
        return found

    def _refusal(self, problem: str) -> SyntaxError:
        return where(self.function, self.function.__code__.co_firstlineno, problem)

    def output_dtypes(self, operand_dtypes: Sequence[DType]) -> list[DType]:
        """Also checks the operands. An `int` takes any dtype that is read as one."""
        if len(operand_dtypes) != len(self.operands):
            count = f"{len(self.operands)} operands, not {len(operand_dtypes)}"
            raise InternalError(f"the routine {self} takes {count}")
        known: dict[Any, DType] = dict(DTYPES)
        for (name, _, element), dtype in zip(self.operands, operand_dtypes):
            if isinstance(element, type):
                fits = scalar_type(dtype) is element
            elif isinstance(element, TypeVar):
                fits = scalar_type(dtype) is not None and known.setdefault(element, dtype) == dtype
            else:
                fits = dtype == element
            if not fits:
                raise InternalError(f"{name} of the routine {self} cannot be {dtypes.name(dtype)}")
        return [known.get(p.element, p.element) for p in self._parameters[len(self.operands) :]]

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        """In Python. Operands of any shape are read flat, and each result is a vector."""
        outputs = [Vector[Any](dtype) for dtype in self.output_dtypes([x.dtype for x in arrays])]
        operands: list[Any] = []
        for parameter, array in zip(self.operands, arrays):
            if parameter.container is None and array.size != 1:
                raise Fault.SCALAR.error(array.size)
            operands.append(parameter.container(array) if parameter.container else Span(array)[0])
        function = python_form(self.function)
        with np.errstate(all="ignore"):
            function(*operands, *outputs)
            return [output.to_array() for output in outputs]


def routine(function: Callable[..., None]) -> Routine:
    return Routine(cast(FunctionType, function))


RunRoutine = Callable[[Routine, Sequence[Array]], list[Array]]
"""`Routine.run`, or something that runs the compiled form."""
