"""A bug, planted in each layer in turn, is an InternalError: no bad input and no slower path."""

import dataclasses
import pickle

import numpy as np
import pytest
import tensorflow as tf

import headrace
from headrace.artifact.cache.entry import Writer
from headrace.backends.cpu import compiler
from headrace.errors import OpInternalError
from headrace.export.whole_model import Request, optimize_model
from headrace.formats.saved_model.model_file import read_model
from headrace.graph.passes import bodies
from headrace.ops.registry import definitions
from headrace.vectorizer import registry, rules  # noqa: F401

v1 = tf.compat.v1
X = np.float32([1, 2, 3])


@pytest.fixture(params=[TypeError, ValueError, IndexError, KeyError, headrace.InternalError])
def bug(request):
    def trip(*_, **__):
        raise request.param("planted")

    return trip


@pytest.fixture
def plant():
    """Replaces what defines an op."""
    originals = {}

    def replace(op, function):
        found = definitions()[op]
        originals[op] = list(found)
        found[:] = [dataclasses.replace(each, function=function) for each in found]

    yield replace
    for op, original in originals.items():
        definitions()[op][:] = original


def is_reported(where=""):
    return pytest.raises(headrace.InternalError, match=f"{where}.*planted")


def written(folder, build):
    with tf.Graph().as_default() as graph:
        tf.identity(build(v1.placeholder(tf.float32, [3], "x")), "y")
    (path := folder / "graph.pb").write_bytes(graph.as_graph_def().SerializeToString())
    return path


def run(path):
    return headrace.load(path).run(["y"], {"x": X})


def in_a_call(x):
    square = tf.function(tf.square)
    return square(square(x))


def in_a_loop(x):
    weights = tf.constant(np.ones(100, np.float32))
    return tf.while_loop(lambda y: y[0] < 9, lambda y: [tf.square(y) + weights[:3]], [x])[0]


@pytest.mark.parametrize("build", [tf.square, in_a_call, in_a_loop])
def test_in_a_lowering_that_works_on_the_host(build, bug, plant, tmp_path):
    plant("Square", lambda b, x: x * x if b.eager else bug())
    with is_reported(r"\(Square\)"):
        run(written(tmp_path, build))


def test_in_a_host_kernel(bug, plant, tmp_path):
    plant("SerializeTensor", bug)
    with is_reported(r"\(SerializeTensor\)"):
        run(written(tmp_path, tf.io.serialize_tensor))


def test_in_a_pass_before_lowering(bug, monkeypatch, tmp_path):
    monkeypatch.setattr(bodies, "first_argument", bug)
    with is_reported():
        run(written(tmp_path, in_a_loop))


def test_in_the_back_end(bug, monkeypatch, tmp_path):
    monkeypatch.setattr(compiler, "generate", bug)
    with is_reported():
        run(written(tmp_path, tf.square))


def test_in_writing_the_cache(bug, monkeypatch, tmp_path):
    monkeypatch.setattr(Writer, "finish", bug)
    with is_reported():
        run(written(tmp_path, tf.square))


def test_in_compiling_ahead(bug, plant, tmp_path):
    module, spec = tf.Module(), tf.TensorSpec([3], tf.string, "x")
    function = tf.function(lambda x: tf.square(tf.strings.to_number(x + "1")), [spec])
    tf.saved_model.save(module, str(tmp_path), function)
    plant("Square", bug)
    with is_reported(r"\(Square\)"):
        headrace.load(tmp_path).signatures["serving_default"].compile()


@pytest.mark.parametrize("is_folding", [False, True], ids=["shape inference", "folding"])
def test_in_the_optimiser(is_folding, bug, plant, tmp_path):
    plant("Square", lambda b, x: bug() if b.eager == is_folding else x * x)
    path = written(tmp_path, lambda x: x + tf.square(X))
    with is_reported(r"\(Square\)"):
        optimize_model(read_model(path), tmp_path / "optimised.pb", Request(None, ["y"]))


def squares():
    return tf.data.Dataset.from_tensor_slices(X).map(tf.square)


@pytest.mark.parametrize("convert", ["vectorize", "from_tensorflow"])
def test_in_the_vectoriser(convert, bug, monkeypatch):
    monkeypatch.setitem(registry.RULES, "Square", bug)
    with is_reported():
        list(getattr(headrace.data, convert)(squares().batch(3)))


def test_ignore_errors_does_not_hide_it(bug, plant):
    plant("Square", bug)
    with is_reported(r"\(Square\)"):
        list(headrace.data.from_tensorflow(squares().ignore_errors()))


def test_what_tensorflow_calls_internal_is_no_bug():
    def no_rows(count):
        with tf.init_scope():
            row = tf.function(tf.sin).get_concrete_function(tf.TensorSpec([None]))
        shapes = {"output_types": [tf.float32], "output_shapes": [[None]]}
        rows = tf.ones([count, 2])
        return tf.size(tf.raw_ops.MapDefun(arguments=[rows], captured_inputs=[], f=row, **shapes))

    dataset = tf.data.Dataset.range(3).map(no_rows)
    assert list(headrace.data.from_tensorflow(dataset.ignore_errors())) == [2, 4]
    with pytest.raises(OpInternalError) as raised:
        list(headrace.data.from_tensorflow(dataset))
    assert type(pickle.loads(pickle.dumps(raised.value))).__name__ == "InternalError"
