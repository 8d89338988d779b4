"""Translates the statements of one call of a function."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import cast

from headrace.backends.cpu.codegen.assembler import Reg
from headrace.backends.cpu.routines import operators
from headrace.backends.cpu.routines.code import Cell, Code, FailureKind
from headrace.backends.cpu.routines.containers import Changeable, Container, SpanValue
from headrace.backends.cpu.routines.expressions import Expressions
from headrace.backends.cpu.routines.values import (
    OutsideSubset,
    Scalar,
    Static,
    Tuple,
    Value,
    Variable,
    scalar,
)
from headrace.dtypes import UINT8
from headrace.errors import Error
from headrace.ir.failure import EXCERPT_WORDS, TEXT_SLOT, literal, text_word
from headrace.ir.routine.faults import Fault
from headrace.ir.routine.python_form import parse, where
from headrace.ir.routine.scalars import DTYPES


@dataclass
class _Join:
    """A place that several paths lead to."""

    label: str
    paths: list[frozenset[str]] = field(default_factory=list)
    """What each has assigned."""


class Body(Expressions):
    def __init__(self, f: Code, function: FunctionType, callers: Sequence[FunctionType] = ()):
        super().__init__(f, function)
        self._callers = [*callers, function]
        self._result, self._end = Variable(f, "the result"), _Join(f.fresh("return"))
        self._loops: list[tuple[_Join, _Join]] = []  # where `continue` and `break` go

    def run(self, arguments: Sequence[Value]) -> Value:
        tree = parse(self.function)
        names = [parameter.arg for parameter in tree.args.args]
        given = tree.args
        if given.posonlyargs or given.vararg or given.kwonlyargs or given.kwarg or given.defaults:
            raise where(self.function, tree.lineno, "parameters must be plain, with no defaults")
        if len(arguments) != len(names):
            raise OutsideSubset(f"{tree.name} does not take {len(arguments)} arguments")
        for name, argument in zip(names, arguments):
            self._assign(ast.Name(name), argument)
        self._block([*tree.body, ast.Return(None, lineno=tree.end_lineno or tree.lineno)])
        self._arrive(self._end)
        return self._result.get()

    def inline(self, function: FunctionType, arguments: Sequence[Value]) -> Value:
        if function in self._callers:
            raise OutsideSubset(f"{function.__name__} calls itself: keep a stack in a Vector")
        return Body(self.f, function, self._callers).run(arguments)

    def _go(self, join: _Join) -> None:
        if self.assigned is not None:
            join.paths.append(self.assigned)
        self.f.end(f"br label %{join.label}")
        self.assigned = None

    def _arrive(self, join: _Join) -> None:
        self._go(join)
        self.f.do("unreachable")
        self.f.start(join.label)
        self.assigned = frozenset.intersection(*join.paths) if join.paths else None

    def _go_unless(self, condition: Reg, join: _Join) -> None:
        assigned = self.assigned
        with self.f.when(~condition):
            self._go(join)
        self.assigned = assigned

    def _block(self, statements: Sequence[ast.stmt]) -> None:
        for node in statements:
            if self.assigned is not None:
                with self.located(node):
                    self._statement(node)

    def _statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Pass():
                pass
            case ast.Expr(expression):
                self.value(expression)
            case ast.Assign(targets, expression):
                value = self.value(expression)
                for target in targets:
                    self._assign(target, value)
            case ast.AnnAssign(target, _, ast.expr() as expression):
                self._assign(target, self.value(expression))
            case ast.AugAssign(ast.Subscript(owner, position), op, expression):
                vector, index = self._vector(owner), self.integer(position)
                old = vector.get(index)
                vector.set(index, operators.binary(self.f, op, old, self.value(expression)))
            case ast.AugAssign(target, op, expression):
                value = operators.binary(self.f, op, self.value(target), self.value(expression))
                self._assign(target, value)
            case ast.If(test, body, otherwise):
                other, end = _Join(self.f.fresh("else")), _Join(self.f.fresh("endif"))
                self._go_unless(operators.truth(self.value(test)), other)
                self._block(body)
                self._go(end)
                self._arrive(other)
                self._block(otherwise)
                self._arrive(end)
            case ast.While(ast.Constant(True), body, []):
                self._loop(lambda end: None, body)
            case ast.While(test, body, []):
                self._loop(
                    lambda end: self._go_unless(operators.truth(self.value(test)), end), body
                )
            case ast.For(target, iterable, body, []):
                self._for(target, iterable, body)
            case ast.Continue() | ast.Break():
                self._go(self._loops[-1][isinstance(node, ast.Break)])
            case ast.Return(result):
                self._result.set(self.value(result) if result else Static(None))
                self._go(self._end)
            case ast.Raise(ast.Call(error, [message], []), None):
                self._raise(self.value(error), message)
            case _:
                raise OutsideSubset(f"`{ast.unparse(node).splitlines()[0]}` is not in the subset")

    def _vector(self, node: ast.expr) -> Changeable:
        if not isinstance(value := self.value(node), Changeable):
            raise OutsideSubset(f"{value.type} cannot be changed")
        return value

    def _assign(self, target: ast.expr, value: Value) -> None:
        match target, value:
            case ast.Name("_"), _:
                pass
            case ast.Name(name), _ if name in self.variables and self.assigned is not None:
                self.variables[name].set(value)
                self.assigned |= {name}
            case ast.Subscript(owner, index), _:
                self._vector(owner).set(self.integer(index), value)
            case ast.Tuple(targets), Tuple(items) if len(targets) == len(items):
                for part, item in zip(targets, items):
                    self._assign(part, item)
            case _:
                raise OutsideSubset(f"{value.type} cannot be assigned to `{ast.unparse(target)}`")

    def _loop(self, begin: Callable[[_Join], None], body: Sequence[ast.stmt]) -> None:
        """`begin` starts each iteration, or goes to the end."""
        top, end = _Join(self.f.fresh("loop")), _Join(self.f.fresh("done"))
        self._arrive(top)
        begin(end)
        self._loops.append((top, end))
        self._block(body)
        self._loops.pop()
        self._go(top)
        self._arrive(end)

    def _for(self, target: ast.expr, iterable: ast.expr, body: Sequence[ast.stmt]) -> None:
        count, item = self._sequence(iterable)
        iterations = Cell.of(self.f.const(0))

        def begin(end: _Join) -> None:
            iteration = iterations.get()
            self._go_unless(self.f.compare("lt", iteration, count(), signed=False), end)
            iterations.set(self.f.binary("add nuw", iteration, 1))
            self._assign(target, item(iteration))

        self._loop(begin, body)

    def _sequence(self, node: ast.expr) -> tuple[Callable[[], Reg], Callable[[Reg], Value]]:
        """How to find its length, which a vector's loop may change, and each item."""
        match node:
            case ast.Call(callee, [_] | [_, _] | [_, _, _] as bounds, []) if self._is(
                callee, range
            ):
                return self._range([*map(self.integer, bounds)])
            case ast.Call(callee, [inner], []) if self._is(callee, enumerate):
                count, item = self._sequence(inner)
                return count, lambda iteration: Tuple([Scalar(int, iteration), item(iteration)])
        if not isinstance(elements := self.value(node), Container):
            raise OutsideSubset(f"a loop cannot go over {elements.type}")
        return lambda: elements.length, elements.get

    def _is(self, node: ast.expr, builtin: type) -> bool:
        return isinstance(node, ast.Name) and self.value(node).is_like(Static(builtin))

    def _range(self, bounds: list[Reg]) -> tuple[Callable[[], Reg], Callable[[Reg], Value]]:
        """Counts the iterations first, since a step past the end may overflow."""
        f = self.f
        start, stop = bounds[:2] if len(bounds) > 1 else (f.const(0), *bounds)
        step = bounds[2] if len(bounds) > 2 else f.const(1)
        f.require(f.compare("ne", step, 0), Fault.STEP)
        low, high, stride = (
            f.select(step > 0, up, down)
            for up, down in [(start, stop), (stop, start), (step, -step)]
        )
        count = f.select(low < high, f.binary("udiv", high - low - 1, stride) + 1, 0)
        return lambda: count, lambda iteration: Scalar(int, start + iteration * step)

    def _excerpt(self, text: SpanValue) -> list[Scalar]:
        f, words = self.f, self.f.alloca("i64", EXCERPT_WORDS)
        with f.loop(0, EXCERPT_WORDS) as each:
            operands = text, Scalar(int, each.index), Scalar(int, f.const(EXCERPT_WORDS))
            word = scalar(self.inline(cast(FunctionType, text_word), operands))
            f.store(word.x, f.at(words, "i64", each.index))
        return [Scalar(int, f.load(f.at(words, "i64", i), "i64")) for i in range(EXCERPT_WORDS)]

    def _raise(self, error: Value, message: ast.expr) -> None:
        kind = error.object if isinstance(error, Static) else None
        if not (isinstance(kind, type) and issubclass(kind, Error)):
            raise OutsideSubset(f"{error.type} is not one of headrace's errors")
        template, details = "", []
        for part in message.values if isinstance(message, ast.JoinedStr) else [message]:
            if (
                isinstance(part, ast.FormattedValue)
                and part.conversion < 0
                and not part.format_spec
            ):
                part = part.value
            if isinstance(value := self.value(part), Static) and isinstance(value.object, str):
                template += literal(value.object)
            elif isinstance(value, SpanValue) and value.dtype == UINT8:
                template += TEXT_SLOT * EXCERPT_WORDS
                details += self._excerpt(value)
            else:
                template += "{}"
                details.append(scalar(value))
        failure = FailureKind(kind, template, tuple(DTYPES[x.kind] for x in details))
        self.f.fail(failure, [detail.x for detail in details])
        self.assigned = None
