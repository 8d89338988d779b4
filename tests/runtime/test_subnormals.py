"""Subnormals count as zero wherever a node runs, and the caller's own arithmetic is left alone."""

import numpy as np
import pytest
import tensorflow as tf

import headrace
from headrace.formats.saved_model.graph_def import parse_graph
from headrace.graph.traversal import parse_port
from headrace.runtime.call import Call
from headrace.runtime.session import Session
from headrace.runtime.settings import Settings

ARITHMETIC = {
    "AddV2": tf.add,
    "Mul": tf.multiply,
    "RealDiv": tf.divide,
    "Less": tf.less,
    "Pow": tf.pow,
    "Exp": lambda x, _: tf.exp(x),
    "Log": lambda x, _: tf.math.log(x),
    "Log1p": lambda x, _: tf.math.log1p(x),
    "Cast": lambda x, _: tf.cast(x, tf.bool),
    "MatMul": lambda x, y: x[:, None] @ y[None],
    "Where": lambda x, _: tf.where(x),
    "moved": lambda x, y: tf.concat([x[::-1], -y], 0),
}
# TensorFlow leaves these to libm, which takes some subnormals for zero and others not.
LIBM = {
    "Expm1": lambda x, _: tf.math.expm1(x),
    "Sin": lambda x, _: tf.sin(x),
    "Tan": lambda x, _: tf.tan(x),
    "Atan2": tf.atan2,
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("place", ["host", "folded", "reference", "native"])
def test_subnormals_are_zero(place, dtype):
    tiny = np.finfo(dtype).tiny
    numbers = [tiny / 4, -tiny / 4, 0, tiny, -1.5 * tiny, tiny**0.5 / 4, np.log(tiny) - 5, 2]
    pair = [x.ravel() for x in np.meshgrid(*[np.array(numbers, dtype)] * 2)]
    flushed = [np.where(abs(x) < tiny, np.copysign(dtype(0), x), x) for x in pair]
    with tf.Graph().as_default() as graph:
        fed = [] if place == "folded" else [tf.compat.v1.placeholder(dtype, [64]) for _ in pair]
        results = [f(*(fed or map(tf.constant, pair))) for f in (ARITHMETIC | LIBM).values()]
    settings = Settings("native" if place == "native" else "reference")
    session = Session(parse_graph(graph.as_graph_def().SerializeToString()), settings)
    feeds, fetches = ([parse_port(x.name) for x in side] for side in (fed, results))
    answers = Call(session, feeds, fetches, on_host=place == "host")(pair if fed else [])
    assert (pair[0] * 2).any(where=abs(pair[0]) < tiny)
    for (name, f), got in zip((ARITHMETIC | LIBM).items(), answers):
        want = f(*map(tf.constant, flushed if name in LIBM else pair)).numpy()
        np.testing.assert_allclose(got, want, 1e-4, err_msg=name, strict=True)


def test_an_answer_does_not_change_once_the_call_is_hot():
    @headrace.jit
    def f(text):
        return tf.strings.as_string(tf.math.log(tf.exp(tf.strings.to_number(text))))

    text = tf.constant(["-95"])
    assert {f(text).numpy()[0] for _ in range(2000)} == {b"-inf"}


def test_a_parser_keeps_subnormals():
    def parse(text):
        return tf.io.decode_csv(text, [[0.0]])[0]

    text = tf.constant(["1e-40"])
    assert headrace.jit(parse)(text).numpy() == parse(text).numpy() > 0
