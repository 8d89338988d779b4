"""A loop over independent members runs in parts, and any other loop stays whole."""

import numpy as np
import pytest
from native_programs import normal, planned, run

from headrace.backends.cpu.schedule.loops import Slabs, While
from headrace.dtypes import INT32
from headrace.errors import InvalidArgumentError


def recurrence(mixing=lambda b, h: h, stop=None):
    def build(b, xs, u):
        def turn(i, total, h, outputs):
            b.check(i < (stop or 99), "turn {} is too late", i)
            x = b.dynamic_slice(xs, [i, 0, 0], (1, *h.shape))[0]
            h = b.tanh(x + mixing(b, h) @ u / 8)
            return i + 1, total + i, h, b.dynamic_update_slice(outputs, h[None], [i, 0, 0])

        zero = b.const(0, INT32)
        start = [zero, zero, xs[0], b.zeros(xs.shape, xs.dtype)]
        return b.while_loop(lambda i, *_: i < xs.shape[0], turn, start)

    return build


def is_split(steps):
    return any(isinstance(x, Slabs) and any(isinstance(y, While) for y in x.steps) for x in steps)


@pytest.mark.parametrize("batch", [2, 7, 48, 301])
def test_a_batch_of_sequences_runs_in_parts(batch):
    assert is_split(planned(recurrence(), [normal(9, batch, 48)], [normal(48, 48)]))


@pytest.mark.parametrize(
    "mixing",
    [
        lambda b, h: h[::-1],
        lambda b, h: h - b.sum(h, [0], True) / 48,
        lambda b, h: b.transpose(h, [1, 0]),
        lambda b, h: h + h[:1],
        lambda b, h: b.gather(h, b.convert(b.abs(h[:, 0]) > 0.5, INT32)),
    ],
)
def test_members_that_meet_stay_together(mixing):
    assert not is_split(planned(recurrence(mixing), [normal(9, 48, 48)], [normal(48, 48)]))


def test_a_failure_in_the_parts_is_reported():
    with pytest.raises(InvalidArgumentError, match="turn 5 "):
        run(recurrence(stop=5), [normal(9, 16, 48)], [normal(48, 48)])


def test_particles_run_in_parts_unless_they_decide_when_to_stop():
    def halving(goes_on):
        def build(b, x):
            return b.while_loop(
                lambda i, x: goes_on(b, i, x), lambda i, x: [i + 1, x / 2], [b.const(0, INT32), x]
            )

        return build

    x = normal(70_001)
    assert is_split(planned(halving(lambda b, i, x: i < 5), [x]))
    assert not is_split(planned(halving(lambda b, i, x: b.reduce("max", x) > 0.1), [x]))


@pytest.mark.parametrize("shape", [(1000,), (8, 16), (5, 7, 33), (1000, 130)])
def test_running_sums_along_rows_keep_their_order(shape):
    x = normal(*shape)
    (got,) = run(lambda b, x: b.cumulative("add", x, -1), [x])
    np.testing.assert_array_equal(got, np.cumsum(x, -1))
