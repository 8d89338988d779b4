"""A TF2 model's traced functions, held against what `tf.saved_model.load` makes of them."""

import collections
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf

import headrace

Pair = collections.namedtuple("Pair", "low high")
ROWS = tf.TensorSpec([None, 3])
X = np.float32([[1, 0, 1], [0, 2, 0]])


def traced(*specs):
    return tf.function(input_signature=specs or None, autograph=False)


class Encoder(tf.Module):
    def __init__(self, vocabulary):
        self.file = tf.saved_model.Asset(vocabulary)
        whole, line = tf.lookup.TextFileIndex.WHOLE_LINE, tf.lookup.TextFileIndex.LINE_NUMBER
        words = tf.lookup.TextFileInitializer(vocabulary, tf.string, whole, tf.int64, line)
        self.words = tf.lookup.StaticHashTable(words, -1)
        self.seen = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, 0)
        self.seen.insert("old", 7)

    @traced(tf.TensorSpec([None], tf.string))
    def tokenize(self, text):
        return tf.ragged.map_flat_values(self.words.lookup, tf.strings.split(text))

    @traced(tf.TensorSpec([], tf.string))
    def count(self, word):
        self.seen.insert(word, self.seen.lookup(word) + 1)
        return self.seen.lookup(word)

    @traced()
    def listing(self):
        return tf.io.read_file(self.file)


class Network(tf.Module):
    def __init__(self, vocabulary):
        self.weights = tf.Variable([[1.0, 2], [3, 4], [5, 6]], name="weights")
        self.steps = tf.Variable(10, name="steps")
        self.offset = tf.constant(np.arange(300, dtype=np.float32))
        self.encoder = self.same_encoder = Encoder(vocabulary)
        self.layers = [tf.Module()]
        self.layers[0].double = traced(ROWS)(lambda x: x * 2)

    @traced()
    def __call__(self, x, training=False):
        return (-x if training else x) @ self.weights + self.offset[1]

    @traced()
    def which(self, x, k=2):
        """Tells which trace was taken."""
        kind = f"{x.dtype.name}{x.shape}" if tf.is_tensor(x) else repr(x)
        return tf.constant(f"{kind} {'tensor' if tf.is_tensor(k) else k}")

    @traced()
    def nests(self, pair, *rest, scale=1.0, **named):
        total = (pair.low + pair.high[0] + sum(rest) + named["extra"]) * scale
        return Pair(total, [None, {"b": total + 1, "a": (total + 2,)}])

    @traced(tf.SparseTensorSpec([None, 3]), tf.RaggedTensorSpec([None, None], tf.int32))
    def composites(self, sparse, ragged):
        return sparse.with_values(sparse.values * 2), ragged + 1

    @traced(ROWS, tf.TensorSpec([]))
    def scaled(self, x, scale=3.0):
        return x * scale

    @traced()
    def step(self):
        self.steps.assign_add(1)

    @traced()
    def never(self, x):
        return x


def save(folder, with_signature):
    (folder / "words.txt").write_text("a\nb\nc\n")
    network, one = Network(str(folder / "words.txt")), tf.TensorSpec([])
    for training in True, False:
        network.__call__.get_concrete_function(ROWS, training)
    for x in tf.TensorSpec([None], tf.int32), tf.TensorSpec([2]), tf.TensorSpec([]), 5, "five":
        network.which.get_concrete_function(x)
    network.which.get_concrete_function(tf.TensorSpec([None, None], tf.float64))
    network.which.get_concrete_function(tf.TensorSpec(None, tf.string))
    network.which.get_concrete_function(tf.TensorSpec([None], tf.bool))
    network.which.get_concrete_function(one, tf.TensorSpec([], tf.int32))
    network.nests.get_concrete_function(Pair(one, [one]), one, one, scale=2.0, extra=one)
    network.step.get_concrete_function()
    network.encoder.listing.get_concrete_function()
    network.concrete = network.__call__.get_concrete_function(ROWS, True)
    signatures = {"serving_default": network.scaled} if with_signature else {}
    tf.saved_model.save(network, str(folder / "model"), signatures)
    return folder / "model"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return save(tmp_path_factory.mktemp("functions"), with_signature=False)


@pytest.fixture(scope="module")
def original(path):
    return tf.saved_model.load(str(path))


@pytest.fixture(params=["native", "reference"])
def model(path, request):
    return headrace.load(path, backend=request.param)


def test_the_model_is_called_as_in_tensorflow(model, original):
    for args, kwargs in [((X,), {}), ((X, True), {}), ((), {"x": X.tolist(), "training": True})]:
        expected = original(*args, **kwargs) if args else original(X, True)
        np.testing.assert_array_equal(model(*args, **kwargs), expected, strict=True)
    np.testing.assert_array_equal(model.functions["concrete"](X), original(X, True))


def test_the_trace_is_tensorflows_choice(path, original):
    which = headrace.load(path, backend="reference").functions["which"]
    values = [5, 5.0, 6, 6.5, "five", "six", ["a"], np.float32(5), np.int32([1, 2]), [1, 2]]
    values += [[1.5, 2], X[0, :2], X.astype(float), [[1]], [[1.5]], [True], np.array([True])]
    for args in [*((x,) for x in values), (1.5, 2), (1.5, 3), (1.5, np.int32(3))]:
        assert which(*args).item() == original.which(*args).numpy(), args


def test_arguments_and_results_nest(model):
    low, (nothing, named) = result = model.functions["nests"](
        Pair(1.0, [2.0]), 3.0, 4.0, extra=5.0, scale=2.0
    )
    assert result._fields == ("low", "high")
    assert (low, nothing, named) == (30, None, {"b": 31, "a": (32,)})
    assert pickle.loads(pickle.dumps(result)) == result


def test_sparse_and_ragged_arguments(model):
    sparse = headrace.SparseArray(np.array([[0, 1]]), np.float32([2]), np.array([1, 3]))
    doubled, ragged = model.functions["composites"](sparse, tf.ragged.constant([[1], [], [2, 3]]))
    assert (doubled.values.tolist(), doubled.indices.tolist()) == ([4], [[0, 1]])
    assert (ragged.values.tolist(), ragged.row_splits.tolist()) == ([2, 3, 4], [0, 1, 1, 3])


def test_tables_and_assets_that_no_signature_uses(model):
    assert model.functions["encoder.tokenize"](["c x", "a"]).values.tolist() == [2, -1, 0]
    count = model.functions["same_encoder.count"]
    assert [count("old"), count("old"), count("new")] == [8, 9, 1]
    assert model.functions["encoder.listing"]() == b"a\nb\nc\n"


def test_the_listing(path):
    functions = headrace.load(path).functions
    assert {"__call__", "encoder.tokenize", "layers.0.double"} <= functions.keys()
    assert not [name for name in functions if "_create_resource" in name or "signatures" in name]
    assert functions.get("nothing") is None
    with pytest.raises(headrace.NotFoundError, match=r"no function 'wich'.*'which'"):
        functions["wich"]


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("__call__", (X[:, :2],), r"no trace for \(x=float32\[2, 2\].*\n.*x=float32\[\?, 3\]"),
        ("__call__", (X, None), "training=None"),
        ("__call__", (), "missing a required argument: 'x'"),
        ("__call__", (X, True, 1), "too many"),
        ("scaled", (["a"],), "no trace"),
    ],
)
def test_a_call_that_no_trace_takes(path, name, args, message):
    with pytest.raises(headrace.InvalidArgumentError, match=message):
        headrace.load(path).functions[name](*args)


def test_a_function_that_was_never_traced(path):
    with pytest.raises(headrace.FailedPreconditionError, match="before it had been traced"):
        headrace.load(path).functions["never"](X)


def test_state_is_shared_saved_and_pickled(model, tmp_path):
    assert model.functions["step"]() is None
    model.functions["encoder.count"]("old")
    model.variables["weights"] = np.zeros((3, 2))
    model.save(tmp_path / "again")
    for copy in pickle.loads(pickle.dumps(model)), headrace.load(tmp_path / "again"):
        copy.functions["step"]()
        assert (copy.variables["steps"], copy.functions["encoder.count"]("old")) == (12, 9)
        assert copy(X).tolist() == [[1, 1], [1, 1]]
    assert tf.saved_model.load(str(tmp_path / "again")).steps.numpy() == 11


def test_closing(path):
    with headrace.load(path) as model:
        called, unused = model.functions["scaled"], model.functions["step"]
        assert called(X).tolist() == (X * 3).tolist()
    for call in lambda: called(X), unused, lambda: model(X):
        with pytest.raises(headrace.FailedPreconditionError, match="closed"):
            call()


def test_compiling_ahead(path):
    function = headrace.load(path).functions["__call__"]
    function.compile()
    count = len(function.compilations)
    function(X)
    assert len(function.compilations) == count > 0


def test_first_calls_from_several_threads(path):
    functions = headrace.load(path).functions
    names = ["scaled", "__call__", "concrete", "layers.0.double"] * 2
    with ThreadPoolExecutor(8) as pool:
        sums = list(pool.map(lambda name: functions[name](X).sum(), names))
    assert sums == [12, 32, -24, 8] * 2


def test_a_warm_start_reads_no_graph(tmp_path):
    module = tf.Module()
    module.w = tf.Variable(2.0)
    module.__call__ = traced(ROWS)(lambda x: Pair(x * module.w, x))
    tf.saved_model.save(module, str(tmp_path), {})
    headrace.load(tmp_path)(X)
    code = f"""import sys, headrace
model = headrace.load({str(tmp_path)!r})
assert model([[1, 0, 1], [0, 2, 0]]).low.sum() == 8
assert "google.protobuf" not in sys.modules and not model.functions["__call__"].compilations
assert model([[1, 1, 1]]).low.sum() == 6"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


def test_keywords_go_to_the_signature_and_positions_to_the_function(tmp_path):
    model = headrace.load(save(tmp_path, with_signature=True))
    assert model(x=X, scale=2)["output_0"].tolist() == (X * 2).tolist()
    assert model(X).tolist() == [[7, 9], [7, 9]]


def test_an_endpoint_of_keras_with_weights_of_its_own(tmp_path):
    keras.utils.set_random_seed(0)
    first, second = (keras.Sequential([keras.Input([3]), keras.layers.Dense(2)]) for _ in "ab")
    first.export(tmp_path / "one", verbose=False)
    np.testing.assert_allclose(
        headrace.load(tmp_path / "one").functions["serve"](X), first(X), atol=1e-6
    )
    module = tf.Module()
    module.both, module.weights = (first, second), [x.value for x in second.weights]
    module.second = traced(ROWS)(lambda x: second(x))
    tf.saved_model.save(module, str(tmp_path / "two"), traced(ROWS)(lambda x: first(x)))
    np.testing.assert_allclose(
        headrace.load(tmp_path / "two").functions["second"](X), second(X), atol=1e-6
    )


def test_a_symbolic_gradient_calls_the_stored_one(tmp_path):
    from tensorflow.python.framework.function import Defun

    with tf.Graph().as_default() as graph:
        gradient = Defun(tf.float32, tf.float32, func_name="Slope")(lambda x, dy: dy * x * 7)
        square = Defun(tf.float32, func_name="Square2", grad_func=gradient)(lambda x: x * x)
        x = tf.compat.v1.placeholder(tf.float32, [], "x")
        tf.identity(tf.gradients(square(x), x)[0], "slope")
    assert "SymbolicGradient" in {node.op for node in graph.as_graph_def().node}
    tf.io.write_graph(graph, str(tmp_path), "graph.pb", as_text=False)
    assert headrace.load(tmp_path / "graph.pb").run(["slope"], {"x": 3}) == [21]
