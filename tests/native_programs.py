"""Builds a program from a function of IR values, and runs it on a back end."""

import numpy as np
from arrays import normal as normal

from headrace.backends.cpu.backend import NativeBackend
from headrace.backends.cpu.codegen import launcher, nests
from headrace.backends.cpu.compiler import plan_of
from headrace.backends.cpu.passes import attention, bands, rankings, reductions
from headrace.backends.cpu.schedule import (
    batch_parallel_loops,
    double_buffering,
    pad_concat_elision,
    rows,
    tile_and_fuse,
)
from headrace.backends.cpu.schedule.loops import Slabs, blocks_of
from headrace.backends.cpu.target import host_target
from headrace.backends.interface import Deadline, Numerics
from headrace.backends.reference import ReferenceBackend
from headrace.ir.builder import Builder
from headrace.ir.core import Role


def program_of(build, inputs, weights=()):
    b = Builder()
    roles = [*((x, Role.INPUT) for x in inputs), *((x, Role.WEIGHT) for x in weights)]
    results = build(b, *(b.parameter(x.dtype, x.shape, role) for x, role in roles))
    return b.finish(results if isinstance(results, list | tuple) else [results])


def runner(build, inputs, weights=(), backend=None):
    executable = (backend or NativeBackend()).compile(program_of(build, inputs, weights))
    launch, prepared = executable.specialize({}), executable.prepare(weights)
    return lambda *arrays: launch(prepared, arrays, Deadline(), None)


def run(build, inputs, weights=(), backend=None):
    return runner(build, inputs, weights, backend)(*inputs)


def treat_small_as_large(monkeypatch):
    """Make small tensors take the paths of large ones: threads, slabs, stencils and the like."""
    monkeypatch.setattr(nests, "PARALLEL_CYCLES", 20)
    monkeypatch.setattr(launcher, "PARALLEL_CYCLES", 20)
    monkeypatch.setattr(nests, "_CYCLES_PER_CHUNK", 5)
    monkeypatch.setattr(tile_and_fuse, "_CACHE_BYTES", 64)
    monkeypatch.setattr(tile_and_fuse, "_ENOUGH_SLABS", 2)
    monkeypatch.setattr(pad_concat_elision, "_MIN_ELEMENTS", 0)
    monkeypatch.setattr(pad_concat_elision, "_MIN_ROW", 0)
    monkeypatch.setattr(batch_parallel_loops, "_MIN_WORK", 0)
    monkeypatch.setattr(batch_parallel_loops, "_MAX_COMMON", 1)
    monkeypatch.setattr(double_buffering, "_MIN_BYTES", 0)
    monkeypatch.setattr(reductions, "_LARGE", 64)
    monkeypatch.setattr(rankings, "_LARGE", 0)
    monkeypatch.setattr(rankings, "_ROWS", 2)
    monkeypatch.setattr(reductions, "_ROWS_OF_A_COLUMN", 4)
    monkeypatch.setattr(reductions, "_ELEMENTS_OF_A_PART", 8)
    monkeypatch.setattr(rows, "_SHORT_ROW", 2)
    monkeypatch.setattr(attention, "_LARGE", 0)
    monkeypatch.setattr(attention, "_SCORES_IN_BLOCK", 0)
    monkeypatch.setattr(attention, "_FEWEST_ROWS", 2)
    monkeypatch.setattr(bands, "_LARGE_BYTES", 0)
    monkeypatch.setattr(bands, "_MOST_REDONE", 1000)
    monkeypatch.setattr(bands, "_FEWEST_BANDS", 2)


def planned(build, inputs, weights=(), *, exact=False):
    """The steps, once they have given the reference's answer."""
    want = run(build, inputs, weights, ReferenceBackend())
    for got, expected in zip(
        run(build, inputs, weights, NativeBackend(numerics=Numerics(exact))), want
    ):
        np.testing.assert_allclose(got, expected, rtol=0, atol=1e-5 * np.abs(expected).max())
    return plan_of(program_of(build, inputs, weights), host_target(), Numerics(exact))[0].steps


def everything_in(steps):
    for step in steps:
        yield step
        for block in [step.steps] if isinstance(step, Slabs) else blocks_of(step):
            yield from everything_in(block)
