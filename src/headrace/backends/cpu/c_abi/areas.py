"""Allocates a C handle's *areas*: the buffers for its arena, its outputs and its strings.

An area is a `Block` record. In C a string is two fields, its address and its length.
"""

from __future__ import annotations

from headrace.backends.cpu.c_abi.interface import fail
from headrace.backends.cpu.codegen.convention import Block
from headrace.backends.cpu.schedule.arena import ALIGNMENT
from headrace.backends.cpu.system.aligned import allocate_aligned, free_aligned
from headrace.backends.cpu.system.libc import memcpy
from headrace.backends.cpu.system.portable import prefer_huge_pages
from headrace.backends.cpu.system.raw import Address, CInt, field, get, put
from headrace.errors import StatusCode
from headrace.ir.core import SIZE_LIMIT
from headrace.ir.strings import span_of, start_of

_HUGE_PAGE = 1 << 21


def reserve(area: Address, size: int, error: Address) -> CInt:
    """The area's content is lost if it grows."""
    if size < get(area, Block.CAPACITY):
        return StatusCode.OK
    free_aligned(get(area, Block.DATA))
    unit = _HUGE_PAGE if size >= _HUGE_PAGE else ALIGNMENT
    capacity = (size + unit) & -unit
    memory = allocate_aligned(unit, capacity)
    put(area, Block.DATA, memory)
    put(area, Block.CAPACITY, capacity if memory else 0)
    if not memory:
        return fail(
            error, StatusCode.RESOURCE_EXHAUSTED, "the call needs %lld bytes of memory", size
        )
    if unit == _HUGE_PAGE:
        prefer_huge_pages(memory, capacity)
    return StatusCode.OK


def keep(area: Address, source: Address, size: int, error: Address) -> CInt:
    """Copies a result out of a program's block, which the next run will use again."""
    status = reserve(area, size, error)
    if status == StatusCode.OK and size > 0:
        memcpy(get(area, Block.DATA), source, size)
    return status


def encode_strings(
    area: Address, strings: Address, count: int, name: Address, error: Address
) -> CInt:
    """The area gets the spans and then the bytes. Its length is the number of bytes."""
    total = 0
    for i in range(count):
        length = get(strings, 2 * i + 1)
        if length < 0 or length >= SIZE_LIMIT - total:
            problem = "the strings of input %s are over the limit of %lld bytes"
            return fail(error, StatusCode.RESOURCE_EXHAUSTED, problem, name, SIZE_LIMIT)
        if length > 0 and not get(strings, 2 * i):
            return fail(
                error, StatusCode.INVALID_ARGUMENT, "string %lld of %s has no data", i, name
            )
        total += length
    status = reserve(area, 8 * count + total, error)
    if status:
        return status
    spans, end = get(area, Block.DATA), 0
    for i in range(count):
        start, end = end, end + get(strings, 2 * i + 1)
        put(spans, i, span_of(start, end))
        if end > start:
            memcpy(field(spans, count) + start, get(strings, 2 * i), end - start)
    put(area, Block.LENGTH, total)
    return StatusCode.OK


def decode_strings(
    area: Address, spans: Address, count: int, data: Address, error: Address
) -> CInt:
    """The area gets C's strings, which point into `data`."""
    status = reserve(area, 16 * count, error)
    if status:
        return status
    for i in range(count):
        put(get(area, Block.DATA), 2 * i, data + start_of(get(spans, i)))
        put(get(area, Block.DATA), 2 * i + 1, get(spans, i) >> 32)
    return StatusCode.OK
