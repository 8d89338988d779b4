"""Structure that a graph repeats is compiled once."""

import numpy as np
import pytest
import tensorflow as tf
from saved_models import assert_close, floats, normal, serving

from headrace.backends.cpu.codegen import kernels
from headrace.backends.cpu.passes.reroll import reroll

STEPS = 40
W, U = tf.constant(normal(9, 6) / 3), tf.constant(normal(12, 6, seed=1) / 3)


def states(inputs, weights=W):
    h, found = tf.zeros_like(inputs[0] @ weights[:-6]), []
    for x in inputs:
        found.append(h := tf.tanh(tf.concat([x, h], 1) @ weights) * 0.9 + h * 0.1)
    return found


def both_ways(xs):
    backward = states(xs[::-1], W * 0.5)[::-1]
    return tf.stack([a * b for a, b in zip(states(xs), backward)], 1)


def with_time(xs):
    order = np.random.default_rng(0).permutation(STEPS)
    return states([xs[i] * (t + 2.5) for t, i in enumerate(order)])[-1]


def in_a_branch(xs):
    found = states(xs)
    return tf.cond(found[-1][0, 0] > 0, lambda: found[5], lambda: tf.concat(found[7:9], 0)[::2])


def skipping(xs):
    found = [xs[0] @ W[:3]] * 3
    for x in xs:
        found.append(tf.tanh(tf.concat([x, found[-1]], 1) @ W) + found[-3])
    return found[-1]


NETWORKS = {
    "last": (lambda xs: states(xs)[-1], True),
    "all": (lambda xs: tf.stack(states(xs), 1), True),
    "some": (lambda xs: tf.concat(states(xs)[::-3], 1), True),
    "layers": (lambda xs: tf.concat(states(states(xs), U), 0), True),
    "both_ways": (both_ways, True),
    "with_time": (with_time, True),
    "in_a_branch": (in_a_branch, True),
    "skipping": (skipping, False),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_an_unrolled_network(name, tmp_path, monkeypatch):
    network, is_rolled = NETWORKS[name]

    def function(x):
        return network(tf.unstack(x, axis=1))

    monkeypatch.setenv("HEADRACE_GUARD", "after")
    signature = serving(tmp_path, function, x=floats(None, STEPS, 3))
    signature._session.settings.keep_programs = True
    for rows in 2, 5:
        assert_close(signature(x=(x := normal(rows, STEPS, 3)))["out"], function(x))
    assert {reroll(program) is not program for program in signature._log.programs} == {is_rolled}


def test_equal_layers_share_their_kernels(tmp_path, monkeypatch):
    def function(x):
        for seed in range(8):
            x = tf.nn.softmax(x @ normal(64, 64, seed=seed)) + x
        return x

    made, make = [], kernels.matmul_kernel
    monkeypatch.setattr(kernels, "matmul_kernel", lambda *x: made.append(1) or make(*x))
    signature = serving(tmp_path, function, x=floats(20, 64))
    assert_close(signature(x=(x := normal(20, 64)))["out"], function(x))
    assert len(made) <= 2
