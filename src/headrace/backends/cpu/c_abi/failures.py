"""Generates the C status code and message for each check that a program can fail."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from enum import Enum, IntEnum
from string import Formatter
from typing import TypeAlias

from headrace import dtypes
from headrace.backends.cpu.c_abi.c_function import CFunction, field, get, literal
from headrace.backends.cpu.codegen.assembler import Reg
from headrace.backends.cpu.codegen.convention import OUT_OF_MEMORY, Context
from headrace.backends.cpu.codegen.conversions import convert, memory_kind, resize
from headrace.dtypes import DType
from headrace.errors import StatusCode, printable, status_code
from headrace.ir.failure import Failure, named


class _Text(Enum):
    """Details that are no numbers, with their conversions."""

    NAME = "%s"  # a position among the failure's names
    WORD = "%.8s"  # a `text_word`


_Detail: TypeAlias = "DType | _Text"


class _Row(IntEnum):
    """The fields that the object keeps for a check."""

    GROUP = 0
    STATUS = 1
    TEMPLATE = 2
    NAMES = 3


def emit_failures(
    f: CFunction, number: Reg, context: Reg, checks: Sequence[tuple[Failure, list[DType]]]
) -> None:
    """`number` is what the entry returned. Checks with the same types of details share code."""
    with f.when(f.compare("ne", number, 0)):
        problem = "out of memory for a tensor whose size depends on data"
        f.fail_if(f.compare("eq", number, OUT_OF_MEMORY), StatusCode.RESOURCE_EXHAUSTED, problem)
        is_unknown = (number < 0) | (number > len(checks))
        f.fail_if(is_unknown, StatusCode.INTERNAL, "the program stopped with the status %d", number)
        groups: dict[tuple[_Detail, ...], int] = {}
        fields: list[int | str] = []
        for failure, types in checks:
            template, details = _for_printf(failure, types)
            names = f.module.record([f.module.string(printable(x)) for x in failure.names])
            group = groups.setdefault(details, len(groups))
            fields += group, status_code(failure.error), f.module.string(template), names
        table = Reg(f, f.module.record(fields), "ptr")
        row = field(table, (f.cast("sext", number, "i64") - 1) * len(_Row))
        for details, group in groups.items():
            with f.when(f.compare("eq", get(row, _Row.GROUP), group)):
                _fail(f, row, details, context)


def _fail(f: CFunction, row: Reg, details: Sequence[_Detail], context: Reg) -> None:
    values: list[Reg] = []
    for position, detail in enumerate(details):
        address = field(context, Context.DETAILS + 2 * position)
        if detail is _Text.NAME:
            values.append(get(get(row, _Row.NAMES, "ptr"), get(address, 0), "ptr"))
        else:
            values += [address] if detail is _Text.WORD else _printed(f, address, detail)
    f.fail(f.cast("trunc", get(row, _Row.STATUS), "i32"), get(row, _Row.TEMPLATE, "ptr"), *values)


def _for_printf(failure: Failure, types: Sequence[DType]) -> tuple[str, tuple[_Detail, ...]]:
    """The template, and what each detail is."""
    template, details = literal(str(replace(failure, template="").exception([]))), list[_Detail]()
    for text, slot, form, _ in Formatter().parse(failure.template):
        is_name = slot is not None and bool(failure.names) and text.endswith("#")
        shown = named(text[:-1] if is_name else text, failure.names)
        template += literal(printable(shown, keep="\n"))
        if slot is not None:
            details.append(_Text.NAME if is_name else _Text.WORD if form else types[len(details)])
            template += _conversion(details[-1])
    return template, tuple(details)


def _conversion(detail: _Detail) -> str:
    if isinstance(detail, _Text):
        return detail.value
    if detail == dtypes.FLOAT64:
        return "%.17g"
    return {"c": "(%g%+gj)", "b": "%s", "i": "%lld", "u": "%llu"}.get(detail.kind, "%.9g")


def _printed(f: CFunction, address: Reg, dtype: DType) -> list[Reg]:
    """The arguments for its conversion."""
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
