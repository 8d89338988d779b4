"""Builds a program from a function of IR values, and runs it on a back end."""

from arrays import normal as normal

from headrace.backends.interface import Cancellation
from headrace.backends.native.backend import NativeBackend
from headrace.backends.native.llvm import launcher, nests
from headrace.backends.native.passes import reductions
from headrace.backends.native.plan import slabs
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
    return lambda *arrays: launch(prepared, arrays, Cancellation())


def run(build, inputs, weights=(), backend=None):
    return runner(build, inputs, weights, backend)(*inputs)


def treat_small_as_large(monkeypatch):
    """Make small tensors take the paths of large ones: threads, slabs and split reductions."""
    monkeypatch.setattr(nests, "PARALLEL_CYCLES", 20)
    monkeypatch.setattr(launcher, "PARALLEL_CYCLES", 20)
    monkeypatch.setattr(nests, "_CYCLES_PER_CHUNK", 5)
    monkeypatch.setattr(slabs, "_CACHE_BYTES", 64)
    monkeypatch.setattr(slabs, "_ENOUGH_SLABS", 2)
    monkeypatch.setattr(reductions, "_LARGE", 64)
    monkeypatch.setattr(reductions, "_ROWS_OF_A_COLUMN", 4)
