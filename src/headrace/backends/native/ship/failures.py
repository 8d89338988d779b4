"""The status and the message of each check that a program can fail."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from string import Formatter

from headrace import dtypes
from headrace.backends.native.llvm.assembler import Reg
from headrace.backends.native.llvm.convention import Context
from headrace.backends.native.llvm.conversions import convert, memory_kind, resize
from headrace.backends.native.ship.c_function import CFunction, field, literal
from headrace.backends.native.ship.interface import Status
from headrace.dtypes import DType
from headrace.errors import Error, printable
from headrace.ir.failure import Failure


def emit_failures(
    f: CFunction, number: Reg, context: Reg, checks: Sequence[tuple[Failure, list[DType]]]
) -> None:
    """`number` is what the entry returned."""
    with f.when(f.compare("ne", number, 0)):
        for position, (failure, types) in enumerate(checks, 1):
            with f.when(f.compare("eq", number, position)):
                _fail(f, failure, types, context)
        f.fail(Status.INTERNAL, "the program stopped with the unknown status %d", number)


def _fail(f: CFunction, failure: Failure, types: Sequence[DType], context: Reg) -> None:
    template = literal(str(replace(failure, template="").exception([])))
    values: list[Reg] = []
    details = iter(enumerate(types))
    for text, slot, _, _ in Formatter().parse(failure.template):
        template += literal(printable(text, keep="\n"))
        if slot is not None:
            position, dtype = next(details)
            conversion, printed = _printed(f, field(context, Context.DETAILS + 2 * position), dtype)
            template, values = template + conversion, values + printed
    f.fail(_status(failure.error), template, *values)


def _printed(f: CFunction, address: Reg, dtype: DType) -> tuple[str, list[Reg]]:
    """A conversion for printf, and its arguments."""
    if dtypes.is_complex(dtype):
        part = dtypes.real_part(dtype)
        parts = (_printed(f, f.at(address, "i8", at), part)[1][0] for at in (0, part.itemsize))
        return "(%g%+gj)", list(parts)
    x = f.load(address, memory_kind(dtype))
    if dtype == dtypes.BOOL:
        return "%s", [f.select(f.compare("ne", x, 0), f.string("True"), f.string("False"))]
    if dtypes.is_integer(dtype):
        is_signed = dtype.kind == "i"
        return "%lld" if is_signed else "%llu", [resize(x, "i64", signed=is_signed)]
    single = convert(x, dtype, dtypes.FLOAT32) if dtypes.is_half(dtype) else x
    return "%.17g" if dtype == dtypes.FLOAT64 else "%.9g", [f.cast("fpext", single, "double")]


def _status(error: type[Error]) -> Status:
    names = ("_".join(re.findall("[A-Z][a-z]+", kind.__name__)[:-1]) for kind in error.__mro__)
    known = (Status[name.upper()] for name in names if name.upper() in Status.__members__)
    return next(known, Status.INTERNAL)
