"""Runs a routine's source in Python, with the machine's arithmetic in place of Python's.

Python's integers grow without end and its floats refuse to divide by zero. So each operator that
differs becomes a call. Lines keep their numbers, for tracebacks and debuggers.
"""

from __future__ import annotations

import ast
import functools
import inspect
import operator
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np

from headrace.ir.routine import scalars
from headrace.ir.routine.faults import Fault
from headrace.ir.routine.scalars import CONVERSIONS, wrapped


def _divisor(x: Any) -> Any:
    if x == 0:
        raise Fault.DIVISION.error()
    return x


def _count(x: int) -> int:
    if not 0 <= x < 64:
        raise Fault.SHIFT.error(x)
    return int(x)


def _range(*bounds: int) -> range:
    if bounds[2:] == (0,):
        raise Fault.STEP.error()
    return range(*bounds)


OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: lambda a, b: wrapped(a + b),
    ast.Sub: lambda a, b: wrapped(a - b),
    ast.Mult: lambda a, b: wrapped(a * b),
    ast.Div: lambda a, b: a / b if b or isinstance(a + b, np.float32) else float(np.float64(a) / b),
    ast.FloorDiv: lambda a, b: wrapped(a // _divisor(b)),
    ast.Mod: lambda a, b: a % _divisor(b),
    ast.LShift: lambda a, b: wrapped(a << _count(b)),
    ast.RShift: lambda a, b: a >> _count(b),
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.USub: lambda a: wrapped(-a),
    ast.Invert: operator.invert,
}

_BUILTINS = {"int": CONVERSIONS[int], "abs": lambda x: wrapped(abs(x)), "range": _range}
_INDEX = "<index>"


def parse(function: FunctionType) -> ast.FunctionDef:
    """With the line numbers of its file."""
    lines, first = inspect.getsourcelines(function)
    if lines[0][0].isspace():
        raise where(function, first, "a routine's functions must be at the top of a module")
    tree = ast.increment_lineno(ast.parse("".join(lines)), first - 1).body[0]
    if not isinstance(tree, ast.FunctionDef):
        raise where(function, first, "a routine's functions must be written with `def`")
    return tree


def where(function: FunctionType, line: int, problem: str) -> SyntaxError:
    """The error for what is outside the subset."""
    return SyntaxError(problem, (function.__code__.co_filename, line, None, None))


def is_helper(value: Any) -> bool:
    """Whether it is a function in the subset, and not one that the subset provides."""
    return isinstance(value, FunctionType) and value.__module__ != scalars.__name__


class _Rewriter(ast.NodeTransformer):
    def _call(self, node: ast.AST, op: ast.AST, *operands: ast.expr) -> ast.expr:
        name = ast.Name(f"<{type(op).__name__}>", ast.Load())
        return ast.copy_location(ast.Call(name, [*map(self.visit, operands)], []), node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        return self._call(node, node.op, node.left, node.right)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if type(node.op) in OPERATORS:
            return self._call(node, node.op, node.operand)
        return self.generic_visit(node)

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        target, old = node.target, ast.expr()
        if isinstance(target, ast.Subscript):  # the index is computed once
            index = ast.NamedExpr(ast.Name(_INDEX, ast.Store()), target.slice)
            old = ast.Subscript(target.value, index, ast.Load())
            target = ast.Subscript(target.value, ast.Name(_INDEX, ast.Load()), ast.Store())
        elif isinstance(target, ast.Name):
            old = ast.Name(target.id, ast.Load())
        new = self._call(node, node.op, old, node.value)
        return ast.copy_location(ast.Assign([target], new), node)

    def visit_FormattedValue(self, node: ast.FormattedValue) -> ast.AST:
        node.conversion = ord("s")  # or a float32 is printed with a float's digits
        return self.generic_visit(node)

    def visit_arg(self, node: ast.arg) -> ast.AST:
        node.annotation = None
        return node


@functools.cache
def python_form(function: FunctionType) -> Callable[..., Any]:
    tree = parse(function)
    tree.decorator_list, tree.returns = [], None
    module = ast.fix_missing_locations(ast.Module([_Rewriter().visit(tree)], []))
    names: dict[str, Any] = {f"<{op.__name__}>": call for op, call in OPERATORS.items()} | _BUILTINS
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    for name in used.difference(function.__code__.co_varnames) & function.__globals__.keys():
        value = function.__globals__[name]
        if isinstance(value, type):
            names[name] = CONVERSIONS.get(value, value)
        else:
            names[name] = python_form(value) if is_helper(value) else value
    exec(compile(module, function.__code__.co_filename, "exec"), names)
    rewritten: Callable[..., Any] = names[tree.name]
    return rewritten
