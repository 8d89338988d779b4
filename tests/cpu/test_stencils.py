"""Shifted reads need no copy, and a loop's state changes places with its new value."""

import numpy as np
import pytest
from native_programs import everything_in, normal, planned

from headrace.backends.cpu.schedule.loops import Copy, Nest, Rows, Swap, While
from headrace.dtypes import INT32


def roll(b, x, shift, axis):
    cut = -shift % x.shape[axis]
    rest = x.shape[axis] - cut
    return b.concat([b.slice_axis(x, axis, cut, rest), b.slice_axis(x, axis, 0, cut)], axis)


def padded(b, u):
    p = b.pad(u, [1, 2], [1, 2], 0.5)
    return u + (p[:-2, 2:-2] + p[2:, 2:-2] + p[1:-1, :-4] - p[1:-1, 4:]) / 8


def rolled(b, u):
    return (roll(b, roll(b, u, 1, 0), -1, 1) + roll(b, u, 3, 1) - roll(b, u, -2, 0)) / 2


def mirrored(b, u):
    p = b.concat([u[:, 2:0:-1], u, u[:, -2:-4:-1]], 1)
    return (p[:, 4:] + p[::-1, ::-1][:, :-4]) / 2


def repeated(b, step, turns, *state):
    start = [b.const(0, INT32), *state]
    return b.while_loop(lambda i, *_: i < turns, lambda i, *x: [i + 1, *step(*x)], start)[1:]


@pytest.mark.parametrize("stencil", [padded, rolled, mirrored])
def test_a_stencil_writes_each_element_once_a_turn(stencil):
    steps = planned(lambda b, u: repeated(b, lambda u: [stencil(b, u)], 3, u), [normal(70, 90)])
    (loop,) = (step for step in steps if isinstance(step, While))
    nests = [x for step in loop.body for x in (step.nests if isinstance(step, Rows) else [step])]
    written = {t.memory for x in nests if isinstance(x, Nest) for t in x.targets}
    assert sorted(buffer.size for buffer in written) == [1, 70 * 90]
    assert not any(isinstance(step, Copy) for step in loop.body)


@pytest.mark.parametrize("turns", range(5))
def test_states_that_move_round_end_in_their_own_places(turns):
    def waves(b, u, v, turns):
        def twice(u, v):
            u, v = repeated(b, lambda u, v: [rolled(b, u) - v, u], turns, u, v)
            return v, b.transpose(u, [1, 0])

        return repeated(b, twice, 2, u, v)

    inputs = [normal(80, 80), normal(80, 80, seed=1), np.array(turns, np.int32)]
    assert any(isinstance(step, Swap) for step in everything_in(planned(waves, inputs)))
