"""Translates the expressions of one call of a function."""

from __future__ import annotations

import ast
import builtins
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import FunctionType
from typing import Any

from headrace.backends.cpu.codegen.assembler import Reg
from headrace.backends.cpu.codegen.conversions import constant
from headrace.backends.cpu.routines import operators
from headrace.backends.cpu.routines.code import Cell, Code
from headrace.backends.cpu.routines.containers import Container, SpanValue, VectorValue
from headrace.backends.cpu.routines.values import (
    Literal,
    OutsideSubset,
    Scalar,
    Static,
    Tuple,
    Value,
    Variable,
    scalar,
    settled,
)
from headrace.ir.routine import Span, Vector
from headrace.ir.routine.python_form import is_helper, where
from headrace.ir.routine.scalars import DTYPES


class Expressions(ABC):
    def __init__(self, f: Code, function: FunctionType) -> None:
        self.f, self.function = f, function
        self.variables = {name: Variable(f, name) for name in function.__code__.co_varnames}
        self.assigned: frozenset[str] | None = frozenset()
        """The variables that have a value on every path to here. None if there is no path."""

    @abstractmethod
    def inline(self, function: FunctionType, arguments: Sequence[Value]) -> Value: ...

    @contextmanager
    def located(self, node: ast.stmt | ast.expr) -> Iterator[None]:
        try:
            yield
        except OutsideSubset as problem:
            raise where(self.function, node.lineno, str(problem)) from None

    def value(self, node: ast.expr) -> Value:
        with self.located(node):
            return self._value(node)

    def integer(self, node: ast.expr) -> Reg:
        return scalar(self.value(node), int).x

    def _value(self, node: ast.expr) -> Value:
        match node:
            case ast.Constant(known):
                return self._known(known)
            case ast.Name(name):
                return self._name(name)
            case ast.Attribute(owner, name):
                return self._attribute(self.value(owner), name)
            case ast.Tuple(items):
                return Tuple([settled(self.value(item)) for item in items])
            case ast.BinOp(a, op, b):
                return operators.binary(self.f, op, self.value(a), self.value(b))
            case ast.UnaryOp(op, a):
                return operators.unary(self.f, op, self.value(a))
            case ast.BoolOp(op, operands):
                tests = (scalar(self.value(x), bool).x for x in operands)
                return self._short_circuit(tests, stop_at=isinstance(op, ast.Or))
            case ast.Compare():
                return self._short_circuit(self._comparisons(node), stop_at=False)
            case ast.IfExp(test, if_true, if_false):
                result, condition = (
                    Variable(self.f, "the result"),
                    operators.truth(self.value(test)),
                )
                for is_taken, choice in (condition, if_true), (~condition, if_false):
                    with self.f.when(is_taken):
                        result.set(self.value(choice))
                return result.get()
            case ast.Subscript(owner, index):
                return self._subscript(self.value(owner), index)
            case ast.Call(callee, arguments, []):
                return self._callee(callee)(*map(self.value, arguments))
        raise OutsideSubset(f"`{ast.unparse(node)}` is not in the subset")

    def _known(self, known: Any) -> Value:
        if type(known) in (int, float):
            return Literal(self.f, known)
        for kind, dtype in DTYPES.items():
            if isinstance(known, kind):
                return Scalar(kind, constant(self.f, known, dtype))
        if isinstance(known, Span) and not isinstance(known, Vector):
            table = self.f.table(known.to_array().tobytes())
            return SpanValue(known.dtype, table, self.f.const(len(known)))
        return Static(known)

    def _name(self, name: str) -> Value:
        if name in self.variables:
            if self.assigned is not None and name not in self.assigned:
                raise OutsideSubset(f"{name} may have no value here")
            return self.variables[name].get()
        for names in self.function.__globals__, vars(builtins):
            if name in names:
                return self._known(names[name])
        raise OutsideSubset(f"{name} is not defined")

    def _attribute(self, owner: Value, name: str) -> Value:
        if isinstance(owner, Tuple) and name in owner.fields:
            return owner.items[owner.fields.index(name)]
        if isinstance(owner, Container) and name == "dtype":
            return Static(owner.dtype)
        if isinstance(owner, Static) and hasattr(owner.object, name):
            if callable(known := getattr(owner.object, name)):
                raise OutsideSubset(f"{name} must be in the subset, and imported by its own name")
            return self._known(known)
        raise OutsideSubset(f"{owner.type} has no {name} in the subset")

    def _comparisons(self, node: ast.Compare) -> Iterator[Reg]:
        left = self.value(node.left)
        for op, right in zip(node.ops, map(self.value, node.comparators)):
            yield operators.compare(self.f, op, left, right)
            left = right

    def _short_circuit(self, tests: Iterator[Reg], *, stop_at: bool) -> Scalar:
        """Each test's code is written as it is drawn, so it runs only if those before pass."""
        f = self.f
        result, end = Cell(f, "i1"), f.fresh("decided")
        for test in tests:
            result.set(test)
            following = f.fresh("undecided")
            f.branch(test if stop_at else ~test, end, following)
            f.start(following)
        f.jump(end)
        f.start(end)
        return Scalar(bool, result.get())

    def _subscript(self, owner: Value, index: ast.expr) -> Value:
        match owner, index:
            case SpanValue() as span, ast.Slice(start, stop, None):
                first = self.integer(start) if start else self.f.const(0)
                return span.slice(first, self.integer(stop) if stop else span.length)
            case _, ast.Slice():
                raise OutsideSubset("only a Span has slices, and they have no step")
            case Container() as container, _:
                return container.get(self.integer(index))
            case Tuple(items), ast.Constant(int(position)) if position < len(items):
                return items[position]
        raise OutsideSubset(f"{owner.type} cannot be indexed by `{ast.unparse(index)}`")

    def _callee(self, node: ast.expr) -> Callable[..., Value]:
        if isinstance(node, ast.Attribute) and node.attr in VectorValue.METHODS:
            if not isinstance(owner := self.value(node.value), VectorValue):
                raise OutsideSubset(f"{owner.type} has no {node.attr}")
            return partial(_call, node.attr, getattr(owner, node.attr))
        callee = self.value(node)
        known = self.f.for_target(callee.object if isinstance(callee, Static) else None)
        if extension := self.f.extension(known):
            return extension
        if is_helper(known):
            return lambda *arguments: self.inline(known, arguments)
        if isinstance(known, type) and issubclass(known, tuple) and hasattr(known, "_fields"):
            return partial(_named_tuple, known)
        if callable(known) and known in operators.BUILTINS:
            return partial(_call, callee.type, partial(operators.BUILTINS[known], self.f))
        raise OutsideSubset(f"{ast.unparse(node)} cannot be called in the subset")


def _call(name: str, emit: Callable[..., Value | None], *arguments: Value) -> Value:
    try:
        inspect.signature(emit).bind(*arguments)
    except TypeError:
        raise OutsideSubset(f"{name} does not take {len(arguments)} arguments") from None
    return emit(*arguments) or Static(None)


def _named_tuple(kind: Any, *items: Value) -> Tuple:
    if len(items) != len(kind._fields):
        raise OutsideSubset(f"{kind.__name__} does not take {len(items)} arguments")
    return Tuple([*map(settled, items)], kind._fields)
