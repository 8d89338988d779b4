"""Routines inside programs."""

import numpy as np
import pytest

import headrace
from headrace import dtypes
from headrace.backends.cpu.backend import NativeBackend
from headrace.backends.cpu.guard_pages import GuardedBackend
from headrace.backends.interface import Deadline
from headrace.backends.reference import ReferenceBackend
from headrace.errors import InvalidArgumentError
from headrace.ir.builder import Builder
from headrace.ir.rewrite import clean
from headrace.ir.routine import Span, Vector, routine


@routine
def count_up(limits: Span[int], out: Vector[int]) -> None:
    for i in range(len(limits)):
        if limits[i] < 0:
            raise InvalidArgumentError(f"limit {i} is {limits[i]}")
        for n in range(limits[i]):
            out.append(n)


@pytest.mark.parametrize("backend", [ReferenceBackend(), NativeBackend(), GuardedBackend("after")])
def test_a_routine_takes_and_gives_run_time_sizes(backend):
    b = Builder()
    b.computes_sizes, b.node, b.node_op = True, "ramp", "Ramp"
    (once,) = b.routine(count_up, b.parameter(dtypes.INT64, (3,)))
    (twice,) = b.routine(count_up, once + 1)
    b.facts.is_frozen = True
    executable = backend.compile(clean(b.finish([once, twice * 2])))
    launch, weights = executable.specialize({}), executable.prepare([])
    for limits in [2, 0, 3], [0, 0, 0], [300, 1, 2]:
        first = np.concatenate([np.arange(n) for n in limits])
        second = [2 * i for n in first for i in range(n + 1)]
        got = launch(weights, [np.array(limits)], Deadline(), None)
        assert [x.tolist() for x in got] == [first.tolist(), second]
    with pytest.raises(headrace.InvalidArgumentError, match=r"'ramp' \(Ramp\): limit 1 is -4"):
        launch(weights, [np.array([1, -4, 2])], Deadline(), None)
