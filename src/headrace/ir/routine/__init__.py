"""Routines: loops over bytes and indices, in a subset of Python that compiles.

docs/contributing.md describes the subset.
"""

from headrace.ir.routine.containers import MutableSpan, Span, Vector
from headrace.ir.routine.definition import Routine, RunRoutine, routine
from headrace.ir.routine.scalars import (
    bits,
    exp,
    float32,
    float32_from_bits,
    float_from_bits,
    int8,
    int16,
    int32,
    load32,
    load64,
    log,
    sqrt,
    uint8,
    uint16,
    uint32,
    uint64,
)

__all__ = [
    "MutableSpan",
    "Routine",
    "RunRoutine",
    "Span",
    "Vector",
    "bits",
    "exp",
    "float32",
    "float32_from_bits",
    "float_from_bits",
    "int8",
    "int16",
    "int32",
    "load32",
    "load64",
    "log",
    "routine",
    "sqrt",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
]
