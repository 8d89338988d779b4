import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from headrace.cli import main
from headrace.graph import custom


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in this process, in an empty folder, and asserts its exit status."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        outcome = Outcome(stop.value.code, *capsys.readouterr())
        assert outcome.status == status, outcome
        assert "InternalError" not in outcome.err
        return outcome

    return run


@pytest.fixture(autouse=True)
def no_custom_ops(monkeypatch):
    monkeypatch.setattr(custom, "REGISTERED", {})


@pytest.fixture
def digits():
    return Path(__file__).parents[2] / "examples" / "digits"


@pytest.fixture
def write_graph(tmp_path):
    """Saves the TF1 graph that a function builds."""

    def write(build):
        with tf.Graph().as_default() as graph:
            build()
        (tmp_path / "graph.pb").write_bytes(graph.as_graph_def().SerializeToString())
        return tmp_path / "graph.pb"

    return write


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """A SavedModel with a signature for each kind of input."""
    module = tf.Module()
    module.table = tf.Variable(np.float32([[1, 2], [3, 4]]))

    @tf.function
    def activate(x):
        return tf.nn.softplus(x + 1, name="soft") * 2

    def score(x, ids):
        return {"y": activate(x + tf.gather(module.table, ids)) - 1, "ids": ids}

    def words(text):
        length = tf.cast(tf.strings.length(text), tf.float32)
        return {"loud": tf.strings.upper(text), "root": tf.sqrt(length)}

    def checked(x):
        with tf.control_dependencies([tf.Assert(x > 5, ["too small"])]):
            return {"y": x * 2}

    def signature(function, *specs):
        return tf.function(function, autograph=False).get_concrete_function(*specs)

    signatures = {
        "serving_default": signature(
            score, tf.TensorSpec([None, 2], name="x"), tf.TensorSpec([None], tf.int32, "ids")
        ),
        "words": signature(words, tf.TensorSpec([None], tf.string, "text")),
        "checked": signature(checked, tf.TensorSpec([], name="x")),
        "echo": signature(lambda n: {"file": n}, tf.TensorSpec([None], tf.int64, "n")),
        "conj": signature(lambda z: {"z": tf.math.conj(z)}, tf.TensorSpec([2], tf.complex64, "z")),
    }
    path = tmp_path_factory.mktemp("cli") / "mödel folder"
    tf.saved_model.save(module, str(path), signatures)
    return path


@pytest.fixture(scope="session")
def composite(tmp_path_factory):
    """Doubles a sparse input, or a ragged one."""
    v1, path = tf.compat.v1, tmp_path_factory.mktemp("cli") / "composite"
    with tf.Graph().as_default(), v1.Session() as session:
        sparse = v1.sparse_placeholder(tf.float32, [None, 3])
        ragged = v1.ragged.placeholder(tf.float32, 1, [])
        info = v1.saved_model.build_tensor_info
        signatures = {
            name: v1.saved_model.build_signature_def({"x": info(x)}, {"x": info(y)}, "double")
            for name, x, y in [
                ("sparse", sparse, sparse.with_values(sparse.values * 2)),
                ("ragged", ragged, ragged * 2),
            ]
        }
        builder = v1.saved_model.Builder(str(path))
        builder.add_meta_graph_and_variables(session, ["serve"], signatures)
        builder.save()
    return path
