"""The record layouts and error messages that all parts of a C library share."""

from __future__ import annotations

from enum import IntEnum

from headrace.backends.cpu.codegen.assembler import Function, Reg
from headrace.backends.cpu.system.libc import snprintf
from headrace.backends.cpu.system.raw import Intrinsic

MESSAGE_BYTES = 512


class Library(IntEnum):
    """The record that describes a model to the system functions. It is the object's one global."""

    WEIGHTS = 0  # the file's content, while any handle is open
    HANDLES = 1
    LOCKED_BY = 2  # a process
    FILE_BYTES = 3
    IDENTITY = 4  # two fields
    CHECKSUM = 6  # two fields
    TEST_CPU = 8  # i32(ptr error)
    IS_PARALLEL = 9
    CONTEXT_FIELDS = 10
    AREAS = 11  # how many a handle has, for the arena, the outputs and the inputs' strings
    BLOCKS = 12  # how many the programs need
    WEIGHT_COUNT = 13
    WEIGHT_OFFSETS = 14  # in the file, for each program in turn
    VARIABLE_COUNT = 15
    VARIABLES = 16  # a `Variable` record for each
    VARIABLE_BYTES = 17  # they lie at the start of the file
    SEED_COUNT = 18  # the first variables are seeds, which each process draws anew


class Variable(IntEnum):
    NAME = 0  # null if it has none
    OFFSET = 1
    BYTES = 2
    FIELDS = 3


@Intrinsic
def fail(f: Function, error: Reg, status: Reg, template: Reg, *values: Reg) -> Reg:
    """Puts a message, as printf makes it, into the `error` of the header. Gives `status`."""
    snprintf.emit(
        f, error, f.select(f.compare("eq", error, 0), 0, MESSAGE_BYTES), template, *values
    )
    return status
