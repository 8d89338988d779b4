"""Translates system functions, which native code calls by C's convention."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from types import FunctionType
from typing import Any

from headrace.backends.cpu.codegen.assembler import Function, Module, Reg
from headrace.backends.cpu.routines.code import Code
from headrace.backends.cpu.routines.statements import Body
from headrace.backends.cpu.routines.values import OutsideSubset, Scalar, Static, Value, scalar
from headrace.backends.cpu.system.raw import BySystem, External, Intrinsic, from_word, to_word
from headrace.ir.routine.faults import Fault


def export_functions(module: Module, functions: Mapping[str, Callable[..., Any]]) -> None:
    """By their symbols. The module needs the thorough optimisation, as a routine's does."""
    for symbol, function in functions.items():
        module.export(symbol, _translate(module, function, symbol))


def call_system_function(f: Function, function: Callable[[], int]) -> Reg:
    """From generated code, whose module gets its own copy."""
    own = _translate(f.module, function, function.__name__)
    return f.value(f"call i64 {f.module.add(function.__name__, own)}()", "i64")


def _translate(module: Module, function: Any, symbol: str) -> Function:
    signature = inspect.signature(function, eval_str=True)
    kinds = [_kind(parameter.annotation) for parameter in signature.parameters.values()]
    f = _SystemCode(module, symbol, kinds, returns := _kind(signature.return_annotation))
    result = Body(f, function).run([Scalar(int, to_word(x)) for x in f.parameters])
    f.do("ret void" if returns == "void" else f"ret {from_word(scalar(result).x, returns)}")
    return f


def _kind(annotation: Any) -> str:
    return {None: "void", int: "i64"}.get(annotation) or str(annotation.__metadata__[0])


class _SystemCode(Code):
    """It has no context, so it has no vectors and raises nothing."""

    def __init__(self, module: Module, symbol: str, parameters: list[str], returns: str) -> None:
        Function.__init__(self, module, parameters, returns)
        self.symbol = symbol

    def require(self, condition: Reg, fault: Fault, *details: Reg) -> None:
        with self.seldom(~condition):
            self.call("llvm.trap", "void", [])
            self.end("unreachable")

    def for_target(self, callee: Any) -> Any:
        return callee.on(self.target.system) if isinstance(callee, BySystem) else callee

    def extension(self, callee: Any) -> Callable[..., Value] | None:
        return partial(self._intrinsic, callee) if isinstance(callee, Intrinsic) else None

    def _intrinsic(self, callee: Intrinsic, *arguments: Value) -> Value:
        try:
            result = callee.emit(self, *map(self._word, arguments))
        except TypeError as problem:
            raise OutsideSubset(str(problem)) from None
        if result is None:
            return Static(None)
        return Scalar(bool, result) if result.kind == "i1" else Scalar(int, to_word(result))

    def _word(self, value: Value) -> Reg:
        match value:
            case Static(str() as text):
                return to_word(self.table(text.encode() + b"\0"))
            case Static(External() as function):
                return to_word(function.address(self))
            case Static(FunctionType() as function):
                own = _translate(self.module, function, f"{self.symbol}.{function.__name__}")
                return to_word(Reg(self, self.module.add(function.__name__, own), "ptr"))
        return to_word(scalar(value).x)
