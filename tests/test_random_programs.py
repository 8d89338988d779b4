"""Random programs give TensorFlow's results, errors and final state on every back end.

HEADRACE_RANDOM_PROGRAMS=1000 tries that many of each style, in place of a few.
"""

import os

import numpy as np
import pytest
import tensorflow as tf
from oracle import plain_session
from random_programs import random_program

import headrace

SEEDS = range(int(os.environ.get("HEADRACE_RANDOM_PROGRAMS", "3")))
FAILED = "the call failed"


def observe(program, run, failure):
    """What each call returns, followed by the variables after it."""
    observed = []
    run([], {}, ["init"])
    for feeds in program.feeds:
        try:
            observed.append(run(program.fetches, feeds, []))
        except failure:
            observed.append(FAILED)
        observed.append(run(program.state, {}, []))
    return observed


def observe_tensorflow(program):
    with plain_session(program.graph) as session:

        def run(fetches, feeds, targets):
            return session.run((fetches, targets), feeds)[0]

        return observe(program, run, tf.errors.InvalidArgumentError)


def assert_same(actual, expected, where):
    for step, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        message = f"{where}: {'state after' if step % 2 else 'results of'} call {step // 2}"
        assert (got is FAILED) == (wanted is FAILED), message
        if wanted is not FAILED:
            for a, b in zip(got, wanted, strict=True):
                np.testing.assert_allclose(a, b, rtol=1e-5, strict=True, err_msg=message)


@pytest.mark.parametrize("style", ["tf1", "tf2"])
@pytest.mark.parametrize("seed", SEEDS)
def test_matches_tensorflow(seed, style, tmp_path, monkeypatch):
    program = random_program(seed, style)
    expected = observe_tensorflow(program)
    path = tmp_path / "graph.pb"
    path.write_bytes(program.graph.as_graph_def().SerializeToString())
    on_xla = seed < 2 or "HEADRACE_RANDOM_PROGRAMS" in os.environ  # XLA compiles slowly
    for backend in ("reference", "native", "xla") if on_xla else ("reference", "native"):
        model = headrace.load(path, backend=backend)
        actual = observe(program, model.run, headrace.InvalidArgumentError)
        assert_same(actual, expected, backend)
