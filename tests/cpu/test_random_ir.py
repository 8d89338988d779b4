"""The native back end against the reference, on random programs.

`HEADRACE_RANDOM_IR=first:last` runs another range of seeds.
"""

import os

import numpy as np
import pytest
from native_programs import treat_small_as_large
from random_ir import RandomProgram

import headrace
from headrace.backends.cpu.backend import NativeBackend
from headrace.backends.cpu.guard_pages import GuardedBackend
from headrace.backends.interface import Deadline
from headrace.backends.reference import ReferenceBackend
from headrace.ir.core import Role
from headrace.ir.text import to_text
from headrace.ir.verify import verify

SEEDS = range(*map(int, os.environ.get("HEADRACE_RANDOM_IR", "0:120").split(":")))


def outcome(executable, roles, symbols, arguments):
    """The results or the error, and then every argument as the call left it."""
    arguments = [x.copy() for x in arguments]
    weights = [x for x, role in zip(arguments, roles) if role is Role.WEIGHT]
    others = [x for x, role in zip(arguments, roles) if role is not Role.WEIGHT]
    try:
        results = executable.specialize(symbols)(
            executable.prepare(weights), others, Deadline(), None
        )
    except headrace.InvalidArgumentError as error:
        results = [np.array(str(error))]
    return [*results, *arguments]


@pytest.mark.parametrize("seed", SEEDS)
def test_native_equals_reference(seed, monkeypatch):
    if seed % 2:
        treat_small_as_large(monkeypatch)
    generated = RandomProgram(seed)
    program = generated.program
    verify(program)
    side = (None, "after", None, "before", None)[seed % 5]
    threads = (2, 3, 16, 2, 64, 2, 3)[seed % 7]
    native = GuardedBackend(side, threads) if side else NativeBackend(threads)
    backends = ReferenceBackend(), native
    executables = [backend.compile(program) for backend in backends]
    for symbols in generated.symbol_values():
        arguments = generated.arguments(symbols)
        want, got = (outcome(x, program.roles, symbols, arguments) for x in executables)
        assert len(got) == len(want), to_text(program)
        for ours, theirs in zip(got, want):
            np.testing.assert_array_equal(
                ours, theirs, f"{symbols}\n{to_text(program)}", strict=True
            )
