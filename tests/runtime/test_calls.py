"""Calling a model: inputs, outputs, errors, and where its nodes run."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from saved_models import assert_close, floats, ints, normal, save, serving

import headrace
from headrace.ir import evaluate
from headrace.lower.builder import ProgramBuilder
from headrace.runtime.profile import profile

DIGITS = Path(__file__).parents[2] / "examples" / "digits"


@pytest.fixture(scope="module")
def adder(tmp_path_factory):
    def add(x, n):
        return {"sum": x + tf.cast(n, x.dtype), "same": tf.identity(x), "one": tf.ones([2])}

    return serving(tmp_path_factory.mktemp("adder"), add, x=floats(None, 2), n=ints())


@pytest.mark.parametrize(
    "x",
    [
        [[1, 2]],
        np.float64([[1, 2]]),
        np.array([[1, 2]], ">f4"),
        np.float32([[1, 0, 2]])[:, ::2],
        np.frombuffer(b"\0" + np.float32([1, 2]).tobytes(), np.float32, offset=1).reshape(1, 2),
        tf.constant([[1.0, 2.0]]),
    ],
)
def test_inputs_come_in_many_forms(adder, x):
    assert_close(adder(n=1.0, x=x)["sum"], np.float32([[2, 3]]))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x": [[1, 2]], "m": 1}, r"no input 'm'; it takes n: int32\[\], x: float32\[\?, 2\]"),
        ({"x": [[1, 2]]}, "was not given 'n'"),
        ({"x": [1, 2], "n": 1}, r"'x' must be float32\[\?, 2\]: got shape \[2\]"),
        ({"x": [["a", "b"]], "n": 1}, "got strings"),
        ({"x": [[1, 2], [3]], "n": 1}, "'x' must be"),
        ({"x": [[1, 2]], "n": 1.5}, "cannot hold"),
        ({"x": [[1, 2]], "n": 2**40}, "cannot hold"),
        ({"x": [[1, 2]], "n": None}, "'n' must be"),
    ],
)
def test_a_wrong_input_says_what_was_expected(adder, inputs, message):
    with pytest.raises(headrace.InvalidArgumentError, match=message):
        adder(**inputs)


def test_results_belong_to_the_caller(adder):
    x = np.float32([[1, 2]])
    for _ in range(3):
        results = adder(x=x, n=np.int32(1))
        assert {k: v.tolist() for k, v in results.items()} == {
            "sum": [[2, 3]],
            "same": [[1, 2]],
            "one": [1, 1],
        }
        for result in results.values():
            result[...] = 9


def test_a_repeated_call_still_checks_its_inputs(tmp_path):
    signature = serving(tmp_path, lambda x: x * 2, x=floats(2))
    first, second = (signature(x=np.float32([i, i]))["out"] for i in (1, 2))
    assert (first.tolist(), second.tolist()) == ([2, 2], [4, 4])
    assert signature(x=np.int32([3, 3]))["out"].tolist() == [6, 6]
    for inputs in {"x": normal(3)}, {"y": normal(2)}, {"x": normal(2), "y": normal(2)}:
        with pytest.raises(headrace.InvalidArgumentError):
            signature(**inputs)


def test_an_input_may_have_any_name(tmp_path):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session, tf.device("/GPU:0"):
        inputs = {name: v1.placeholder(tf.float32, []) for name in ("self", "a b")}
        rows = v1.sparse_placeholder(tf.float32, [None, 2])
        outputs = {"y": inputs["self"] - inputs["a b"], "rows": rows * 2}
        v1.saved_model.simple_save(session, str(tmp_path / "m"), inputs | {"rows": rows}, outputs)
    sparse = headrace.SparseArray([[0, 1]], [4], [1, 2])
    results = headrace.load(tmp_path / "m")(**{"self": 3, "a b": 1, "rows": sparse})
    assert results["y"] == 2
    assert [part.tolist() for part in results["rows"]] == [[[0, 1]], [8], [1, 2]]


def test_a_ragged_output_keeps_its_rows(tmp_path):
    signature = serving(tmp_path, lambda n: {"rows": tf.ragged.range(n)}, n=ints(None))
    rows = signature(n=[2, 0, 1])["rows"]
    assert (rows.values.tolist(), rows.row_splits.tolist()) == ([0, 1, 0], [0, 2, 2, 3])


def test_unsupported_ops_are_listed_at_once_and_only_if_needed(tmp_path):
    def python(x):
        return tf.py_function(np.negative, [x], x.dtype) + tf.numpy_function(np.abs, [x], x.dtype)

    def rarely(x):
        return tf.cond(x > 0, lambda: python(x), lambda: x * 2)

    inputs = {"x": floats()}
    model = headrace.load(save(tmp_path, always=(python, inputs), rarely=(rarely, inputs)))
    assert model.signatures["rarely"](x=-1)["out"] == -2
    for name in model.signatures:
        with pytest.raises(headrace.UnimplementedError, match=r"(?s)2 ops.*EagerPyFunc.*PyFunc"):
            model.signatures[name](x=1)
    with pytest.raises(headrace.NotFoundError, match="always"):
        model(x=1)


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_a_timeout_stops_an_endless_loop_and_the_model_lives_on(tmp_path, backend):
    def count_down(n):
        return tf.while_loop(lambda n: tf.not_equal(n, 0), lambda n: [n - 2], [n])[0]

    signature = serving(tmp_path, count_down, {"timeout": 0.2, "backend": backend}, n=ints())
    with pytest.raises(headrace.DeadlineExceededError):
        signature(n=1)
    signature._session.settings.timeout = 600  # so that no stall of the machine counts
    assert signature(n=4)["out"] == 0


def test_a_failed_check_names_its_node_and_its_values(tmp_path):
    table = tf.constant(normal(5, 3))
    signature = serving(tmp_path, lambda i: tf.gather(table, i, name="pick"), i=ints(2))
    with pytest.raises(headrace.InvalidArgumentError, match=r"pick.*GatherV2.*7"):
        signature(i=[1, 7])


def test_a_callee_is_lowered_once_for_each_kind_of_arguments(tmp_path, monkeypatch):
    @tf.function(input_signature=[floats(None), ints()], autograph=False)
    def head(x, n):
        return tf.tanh(x[:n]), n + 1

    def calls(x):
        (a, n), (b, _) = head(x, 2), head(x * 2, 2)
        return tf.concat([a, b, head(x, n)[0], head(x + 1, n)[0]], 0)

    lowered, call = [], ProgramBuilder.call
    monkeypatch.setattr(
        ProgramBuilder, "call", lambda *all: lowered.append(all[1].name) or call(*all)
    )
    signature = serving(tmp_path, calls, x=floats(4))
    assert_close(signature(x=normal(4))["out"], calls(normal(4)))
    assert len(lowered) == 2
    assert len(signature.compilations) == 1


def test_a_native_call_computes_nothing_in_numpy(tmp_path, monkeypatch):
    w = tf.Variable(normal(8, 8) / 3)

    def recur(xs):
        return tf.nn.softmax(tf.scan(lambda h, x: tf.tanh(h @ w + x), xs))

    signature = serving(tmp_path, recur, xs=floats(20, 2, 8))
    signature(xs=normal(20, 2, 8))
    monkeypatch.setattr(evaluate, "_RULES", {})
    assert_close(signature(xs=normal(20, 2, 8, seed=1))["out"], recur(normal(20, 2, 8, seed=1)))


def test_a_model_runs_without_importing_tensorflow():
    script = f"""
import sys, headrace
assert "numpy" not in sys.modules
signature = headrace.load({str(DIGITS / "model")!r}).signatures["serving_default"]
signature.compile()
assert signature.compilations and "tensorflow" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_very_long_chains_compile(tmp_path):
    def chains(x):
        y = z = x
        for i in range(600):
            y, z = y[1:], tf.abs(z - i % 3)
        return tf.concat([y + 1, z], 0)

    assert_close(
        serving(tmp_path, chains, x=floats(700))(x=normal(700))["out"], chains(normal(700))
    )


@pytest.mark.parametrize("form", ["map_fn", "MapDefun"])
def test_a_map_over_rows_is_a_parallel_loop(tmp_path, form):
    @tf.function(input_signature=[floats(8)], autograph=False)
    def shrink(row):
        return tf.while_loop(lambda x: tf.norm(x) > 0.01, lambda x: [x / 2], [row])[0]

    def mapped(rows):
        if form == "map_fn":
            return tf.map_fn(shrink, rows)
        result = {"output_types": [tf.float32], "output_shapes": [[8]]}
        body = shrink.get_concrete_function()
        return tf.raw_ops.MapDefun(arguments=[rows], captured_inputs=[], f=body, **result)[0]

    signature = serving(tmp_path, mapped, rows=floats(None, 8))
    for count in 3, 200:
        assert_close(signature(rows=normal(count, 8))["out"], tf.function(mapped)(normal(count, 8)))
    call = signature._call_for(("rows",))
    assert "map of 200" in [kernel.kind for kernel in profile(call, [normal(200, 8)], 0)]
