"""What earlier calls and warm-ups must not do to later calls."""

import numpy as np
import pytest
import tensorflow as tf
from saved_models import assert_close, floats, ints, normal, save, serving

import headrace
from headrace.runtime import warm_up

ANONYMOUS = "cd2c89b7-88b7-44c8-ad83-06c2a9158347"


@pytest.mark.parametrize(
    "bound",
    [lambda n: n * n, lambda n: tf.cast(tf.cast(n, tf.int64) * 2**16 + 2, tf.int32)],
    ids=["product", "cast"],
)
def test_a_size_from_an_input_wraps_around_as_its_dtype_does(tmp_path, bound):
    signature = serving(tmp_path, lambda x, n: x[: bound(n)], x=floats(9), n=ints())
    x = normal(9)
    for n in 1, 2, 2**16, 3, 2**31 - 1:
        assert_close(signature(x=x, n=n)["out"], x[: bound(tf.constant(n)).numpy()])


def test_a_growing_variable_stops_causing_compiles(tmp_path):
    log = tf.Variable(tf.zeros([0]), shape=[None])
    add = (lambda x: tf.reduce_sum(log.assign(tf.concat([log, x * 2], 0)))), {"x": floats(None)}
    get = (lambda x: log * x), {"x": floats()}
    signatures = headrace.load(save(tmp_path, add=add, get=get)).signatures
    counts = []
    for n in range(1, 13):
        assert signatures["add"](x=[n])["out"] == n * (n + 1)
        assert signatures["get"](x=0.5)["out"].tolist() == list(range(1, n + 1))
        counts.append(sum(len(signature.compilations) for signature in signatures.values()))
    assert counts[-1] == counts[7]


def test_an_anonymous_variable_is_new_in_each_call_and_causes_no_compile(tmp_path):
    def function(x):
        handle = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[], shared_name=ANONYMOUS)
        was_there = tf.raw_ops.VarIsInitializedOp(resource=handle)
        tf.raw_ops.AssignVariableOp(resource=handle, value=x)
        tf.raw_ops.AssignAddVariableOp(resource=handle, value=x * x)
        value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32)
        return {"was_there": was_there, "out": value + 1}

    signature = serving(tmp_path, function, x=floats())
    counts = set()
    for x in range(4):
        assert signature(x=x) == {"was_there": False, "out": x * x + x + 1}
        counts.add(len(signature.compilations))
    assert len(counts) == 1


def test_compile_gives_up_on_a_loop_that_never_ends_on_zeros(tmp_path, monkeypatch):
    monkeypatch.setattr(warm_up, "PATIENCE_SECONDS", 0.05)

    def double(x):
        start = [tf.unique(x)[0]]
        return tf.while_loop(lambda s: tf.reduce_sum(s) < 100, lambda s: [s * 2], start)[0]

    signature = serving(tmp_path, double, x=floats(None))
    signature.compile()
    assert signature(x=[1, 1, 2])["out"].tolist() == [64, 128]


def test_compile_serves_a_random_op_behind_a_host_node(tmp_path):
    def draw(x):
        return tf.random.uniform(tf.shape(tf.unique(x)[0]), seed=1)

    signature = serving(tmp_path, draw, x=floats(None))
    signature.compile(x=np.array([4]))
    signature.compile()
    before = signature.compilations
    assert_close(signature(x=[1, 1, 1, 1])["out"], headrace.load(tmp_path)(x=[1])["out"])
    assert signature.compilations == before


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_arguments_of_the_wrong_type_are_refused_plainly(tmp_path):
    signature = serving(tmp_path, tf.negative, {"timeout": float("inf")}, x=floats(None))
    assert signature(x=[1])["out"] == -1
    model = headrace.load(tmp_path)
    for misuse in (
        lambda: signature.compile(x=5),
        lambda: signature.compile(x=[1.5]),
        lambda: model.run([1]),
        lambda: model.run(None),
        lambda: model.run([], [1]),
        lambda: model.run([], {1: 2, "a": 3}),
        lambda: model.run([], {}, [["a"]]),
        lambda: headrace.load(tmp_path, timeout="2"),
    ):
        with pytest.raises(headrace.InvalidArgumentError):
            misuse()
    with pytest.raises(headrace.ResourceExhaustedError):
        signature.compile(x=[2**60])


def test_arithmetic_on_a_shape_wraps_around(tmp_path):
    def function(x):
        return x[: (tf.size(x) * 1103515245 + 12345) % 7]

    signature = serving(tmp_path, function, x=floats(None))
    for x in map(normal, (0, 1, 9, 10, 11)):
        assert_close(signature(x=x)["out"], function(tf.constant(x)))


def test_a_size_that_has_grown_huge_does_no_harm_where_it_is_not_reached(tmp_path):
    def function(n, times):
        def total(start):
            return tf.reduce_sum(tf.cumsum(tf.fill([n, n], start)))

        loop = tf.while_loop(lambda i, _: i < times, lambda i, s: (i + 1, total(s)), [0, 1.0])
        return {"branch": tf.cond(times > 0, lambda: total(2.0), lambda: 0.0), "loop": loop[1]}

    signature = serving(tmp_path, function, n=ints(), times=ints())
    for n, times in (2, 1), (3, 2), (10**7, 0), (4, 1):
        want = function(tf.constant(n), tf.constant(times))
        assert signature(n=n, times=times) == {key: float(x) for key, x in want.items()}


@pytest.mark.parametrize("joined", [False, True], ids=["alone", "equal to another size"])
def test_a_scale_folds_into_a_product_whose_size_only_a_guard_keeps_positive(tmp_path, joined):
    weights, bias, scale = normal(4, 4), normal(4), normal(4, seed=1)

    def function(x, y):
        x = tf.concat([y, x], 0) if joined else x
        rest = tf.slice(x, [0, 2, 0], [-1, tf.shape(x)[1] - 2, 4])
        return (rest @ weights + bias) * scale

    signature = serving(tmp_path, function, x=floats(None, None, 4), y=floats(None, None, 4))
    for x in normal(2, 5, 4), normal(1, 7, 4), normal(3, 4, 4):
        assert_close(signature(x=x, y=x)["out"], function(x, x))
