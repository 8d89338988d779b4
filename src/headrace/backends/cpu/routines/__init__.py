"""Translates routines to LLVM.

    i32 routine(ptr context, ptr arguments)

`arguments` is a table of 8-byte fields: each operand's address and number of elements, and then the
address of a `Block` for each vector, outputs first. A routine grows a block through
`Context.REALLOCATE` and never frees it. The status is 0, `OUT_OF_MEMORY`, or the number of a
failure, from 1, whose details are at `Context.DETAILS`.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from headrace import dtypes
from headrace.artifact.cache.folder import Folder
from headrace.artifact.cache.keys import digest, environment
from headrace.backends.cpu.codegen.assembler import Module
from headrace.backends.cpu.routines.code import Code, FailureKind
from headrace.backends.cpu.routines.containers import MutableSpanValue, SpanValue, VectorValue
from headrace.backends.cpu.routines.statements import Body
from headrace.backends.cpu.routines.values import Value
from headrace.backends.cpu.target import Target
from headrace.dtypes import DType
from headrace.ir.routine import MutableSpan, Routine
from headrace.ir.routine.faults import Fault


@dataclass(frozen=True)
class Translation:
    symbol: str
    text: str
    """A module that exports only `symbol`, and needs only libc and libm."""
    target: Target
    blocks: int
    failures: list[FailureKind]

    def object_code(self, folder: Folder | None) -> bytes:
        return _object_code(self.text, self.target, folder)


def translate(routine: Routine, operand_dtypes: Sequence[DType], target: Target) -> Translation:
    """Raises `SyntaxError`, with the file and line, for what is outside the subset."""
    return _translate(routine, tuple(operand_dtypes), target)


@functools.cache
def _translate(routine: Routine, operand_dtypes: tuple[DType, ...], target: Target) -> Translation:
    output_dtypes = routine.output_dtypes(operand_dtypes)
    symbol = ".".join(["routine", routine.name, *map(dtypes.name, operand_dtypes)])
    f = Code(Module(target), symbol, len(operand_dtypes))
    operands: list[Value] = []
    for position, (parameter, dtype) in enumerate(zip(routine.operands, operand_dtypes)):
        kind = MutableSpanValue if parameter.container is MutableSpan else SpanValue
        span = kind(dtype, *f.operand(position))
        if parameter.container is None:
            f.require(f.compare("eq", span.length, 1), Fault.SCALAR, span.length)
        operands.append(span if parameter.container else span.get(f.const(0)))
    outputs = [VectorValue(f, dtype) for dtype in output_dtypes]
    Body(f, routine.function).run([*operands, *outputs])
    for output in outputs:
        output.publish()
    f.do("ret i32 0")
    f.module.export(symbol, f)
    return Translation(symbol, f.module.text(), target, f.blocks, f.failures)


@functools.cache
def _object_code(text: str, target: Target, folder: Folder | None) -> bytes:
    name = f"code-{digest(text, target, environment())}"
    code: bytes | None = folder.get(name) if folder else None
    if code is None:
        from headrace.backends.cpu.codegen import toolchain

        code = toolchain.object_code(text, target, thorough=True)
        if folder:
            folder.put(name, code)
    return code
