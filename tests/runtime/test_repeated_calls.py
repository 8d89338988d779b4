"""The quick ways that a call takes once it has been made before."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from saved_models import assert_close, floats, ints, normal, serving

import headrace
from headrace.ops.kernel import Kernel
from headrace.runtime.call import Call
from headrace.runtime.dispatcher import Dispatcher

TEXTS = tf.TensorSpec([None, 2], tf.string)


def forbid(monkeypatch, kind, name):
    monkeypatch.setattr(kind, name, lambda *_: pytest.fail(f"it went through {name}"))


def test_constants_inputs_and_repeats_come_back_as_new_arrays(tmp_path, monkeypatch):
    def f(x, n):
        y = x * tf.cast(n, x.dtype)
        return {"y": y, "again": y, "x": x, "ones": tf.ones([2])}

    signature = serving(tmp_path, f, x=floats(None, 2), n=ints())
    batches, n = [normal(2, 2), normal(3, 2), normal(5, 2)], np.array(2, np.int32)
    for x in batches * 2:
        signature(x=x, n=n)
    forbid(monkeypatch, Dispatcher, "choose")
    for x in batches * 2:
        for given in x.copy(), np.asfortranarray(x), x.tolist(), pickle.loads(pickle.dumps(x)):
            want = {"y": 2 * x, "again": 2 * x, "x": x, "ones": np.ones(2, "f")}
            for key, result in signature(x=given, n=n).items():
                assert_close(result, want[key])
                result[...] = 9
            assert_close(np.float32(given), x)


@pytest.fixture
def counter(tmp_path):
    module = tf.Module()
    module.total, module.scale = tf.Variable([0.0], name="total"), tf.Variable([1.0], name="scale")
    functions = {
        "add": lambda x: {"out": module.total.assign_add(x * module.scale)},
        "times": lambda x: {"out": x * module.scale},
    }
    signatures = {
        name: tf.function(f, autograph=False).get_concrete_function(floats(1))
        for name, f in functions.items()
    }
    tf.saved_model.save(module, str(tmp_path), signatures)
    return headrace.load(tmp_path)


def test_a_repeated_call_writes_and_sees_variables(counter, monkeypatch):
    add, times, x = counter.signatures["add"], counter.signatures["times"], np.float32([1])
    assert (add(x=x)["out"], times(x=x)["out"]) == (1, 1)
    forbid(monkeypatch, Call, "_in_context")
    counter.variables["scale"] = [3]
    assert (add(x=x)["out"], times(x=x)["out"]) == (4, 3)
    with ThreadPoolExecutor(4) as pool:
        totals = pool.map(lambda _: add(x=x)["out"].item(), range(200))
    assert sorted(totals) == list(range(7, 607, 3))


def test_run_repeats_a_call_only_for_the_same_names(tmp_path, monkeypatch):
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [2], "x")
        tf.negative(x, "minus"), tf.square(x, "square")
    (tmp_path / "graph.pb").write_bytes(graph.as_graph_def().SerializeToString())
    model, fetches = headrace.load(tmp_path / "graph.pb"), ["minus"]
    feeds = {"x": np.float32([2, 3])}
    model.run(fetches, feeds)
    fetches[0] = "square"
    assert model.run(fetches, feeds)[0].tolist() == [4, 9]
    assert model.run([], feeds, ["square"]) == []
    model.run(fetches, feeds)
    with pytest.raises(headrace.Error, match="'other'"):
        model.run(fetches, feeds | {"other": feeds["x"]})
    for tensor in feeds["x"], tf.constant(1.0):
        with pytest.raises(headrace.InvalidArgumentError, match="go by name"):
            model.run([tensor], feeds)
    forbid(monkeypatch, headrace.Model, "_call_for")
    assert model.run(("square",), feeds)[0].tolist() == [4, 9]


def test_ops_on_strings_compile_and_still_check(tmp_path, monkeypatch):
    def f(x, rows):
        picked = tf.gather(x[::-1, 1], rows)
        return {"out": tf.where(picked == "", "none", picked), "shape": tf.shape(x)}

    signature = serving(tmp_path, f, x=TEXTS, rows=ints(2))
    x = np.array([[b"a", b"b"], [b"c", b""], [b"e", b"f"]], object)
    for _ in range(5):
        signature(x=x, rows=[0, 0])
    forbid(monkeypatch, Kernel, "lower")
    forbid(monkeypatch, Kernel, "run")
    for rows, want in ([2, 1], [b"b", b"none"]), ([0, 2], [b"f", b"b"]):
        got = signature(x=x, rows=rows)
        assert (got["out"].tolist(), got["shape"].tolist()) == (want, [3, 2])
        got["shape"][...] = 0
    with pytest.raises(headrace.InvalidArgumentError, match=r"GatherV2.*3 is not in \[0, 3\)"):
        signature(x=x, rows=[0, 3])


def test_strings_follow_a_shape_that_is_fed(tmp_path):
    signature = serving(tmp_path, lambda x, shape: tf.reshape(x, shape), x=TEXTS, shape=ints(2))
    x = np.array([[b"a", b"b"], [b"c", b"d"]], object)
    for shape in [[1, 4]] * 5 + [[4, 1], [2, -1], [1, 4]] * 3:
        np.testing.assert_equal(signature(x=x, shape=shape)["out"], x.reshape(shape), strict=True)


def test_strings_that_are_not_bytes_are_converted_or_refused(tmp_path):
    signature = serving(tmp_path, lambda x: tf.strings.to_hash_bucket_fast(x, 99), x=TEXTS)
    want = tf.strings.to_hash_bucket_fast([["a", "é"]], 99)
    for last in "é".encode(), "é", np.bytes_("é".encode()):
        assert_close(signature(x=np.array([[b"a", last]], object))["out"], want)
    with pytest.raises(headrace.InvalidArgumentError, match="got NoneType"):
        signature(x=np.array([[b"a", None]], object))
