"""The status and the message of each check that a program can fail."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from string import Formatter

from headrace import dtypes
from headrace.backends.native.c_abi.c_function import CFunction, field, get, literal
from headrace.backends.native.c_abi.interface import Status
from headrace.backends.native.llvm.assembler import Reg
from headrace.backends.native.llvm.convention import OUT_OF_MEMORY, Context
from headrace.backends.native.llvm.conversions import convert, memory_kind, resize
from headrace.dtypes import DType
from headrace.errors import Error, printable
from headrace.ir.failure import Failure


def emit_failures(
    f: CFunction, number: Reg, context: Reg, checks: Sequence[tuple[Failure, list[DType]]]
) -> None:
    """`number` is what the entry returned. Checks with the same types of details share code."""
    with f.when(f.compare("ne", number, 0)):
        problem = "out of memory for a tensor whose size depends on data"
        f.fail_if(f.compare("eq", number, OUT_OF_MEMORY), Status.RESOURCE_EXHAUSTED, problem)
        is_unknown = (number < 0) | (number > len(checks))
        f.fail_if(is_unknown, Status.INTERNAL, "the program stopped with the status %d", number)
        groups: dict[tuple[DType, ...], int] = {}
        fields: list[int | str] = []
        for failure, given in checks:
            slots = (kind for _, slot, kind, _ in Formatter().parse(failure.template) if slot == "")
            types = [dtypes.STRING if is_text else x for x, is_text in zip(given, slots)]
            group = groups.setdefault(tuple(types), len(groups))
            fields += group, _status(failure.error), f.module.string(_template(failure, types))
        table = Reg(f, f.module.record(fields), "ptr")
        row = field(table, (f.cast("sext", number, "i64") - 1) * 3)
        for details, group in groups.items():
            with f.when(f.compare("eq", get(row, 0), group)):
                places = (field(context, Context.DETAILS + 2 * i) for i in range(len(details)))
                values = (x for at, dtype in zip(places, details) for x in _printed(f, at, dtype))
                f.fail(f.cast("trunc", get(row, 1), "i32"), get(row, 2, "ptr"), *values)


def _template(failure: Failure, types: Sequence[DType]) -> str:
    """For printf."""
    template, details = literal(str(replace(failure, template="").exception([]))), iter(types)
    for text, slot, _, _ in Formatter().parse(failure.template):
        template += literal(printable(text, keep="\n"))
        if slot is not None:
            template += _conversion(next(details))
    return template


def _conversion(dtype: DType) -> str:
    if dtype == dtypes.FLOAT64:
        return "%.17g"
    if dtype == dtypes.STRING:  # a `text_word`
        return "%.8s"
    return {"c": "(%g%+gj)", "b": "%s", "i": "%lld", "u": "%llu"}.get(dtype.kind, "%.9g")


def _printed(f: CFunction, address: Reg, dtype: DType) -> list[Reg]:
    """The arguments for its conversion."""
    if dtype == dtypes.STRING:
        return [address]
    if dtypes.is_complex(dtype):
        part = dtypes.real_part(dtype)
        return [x for at in (0, part.itemsize) for x in _printed(f, f.at(address, "i8", at), part)]
    x = f.load(address, memory_kind(dtype))
    if dtype == dtypes.BOOL:
        return [f.select(f.compare("ne", x, 0), f.string("True"), f.string("False"))]
    if dtypes.is_integer(dtype):
        return [resize(x, "i64", signed=dtype.kind == "i")]
    single = convert(x, dtype, dtypes.FLOAT32) if dtypes.is_half(dtype) else x
    return [f.cast("fpext", single, "double")]


def _status(error: type[Error]) -> Status:
    names = ("_".join(re.findall("[A-Z][a-z]+", kind.__name__)[:-1]) for kind in error.__mro__)
    known = (Status[name.upper()] for name in names if name.upper() in Status.__members__)
    return next(known, Status.INTERNAL)
