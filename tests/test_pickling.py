import pickle
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

import headrace

v1 = tf.compat.v1


@pytest.fixture
def saved(tmp_path):
    module = tf.Module()
    module.total = tf.Variable(np.zeros(2, np.float32), name="total")
    module.table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)

    @tf.function(input_signature=[tf.TensorSpec([], tf.string, "word")], autograph=False)
    def count(word):
        before = module.table.lookup(word)
        module.table.insert(word, before + 1)
        return {"before": before, "total": module.total.assign_add([1, 2]).read_value()}

    tf.saved_model.save(module, str(tmp_path / "model"), count)
    return tmp_path / "model"


@pytest.mark.parametrize("backend", ["native", "xla"])
def test_a_copy_has_the_state_and_the_options_and_goes_its_own_way(saved, backend):
    model = headrace.load(saved, backend=backend, threads=1, timeout=60, exact=True)
    for _ in range(2):
        model(word="a")
    copy = pickle.loads(pickle.dumps(model))
    for each in copy, model:
        outputs = each(word="a")
        assert (outputs["before"], outputs["total"].tolist()) == (1, [3, 6])
    settings = copy._session.settings
    assert (settings.backend, settings.threads, settings.timeout) == (backend, 1, 60)
    assert settings.exact


def test_in_another_process_and_folder(saved, monkeypatch):
    monkeypatch.chdir(saved.parent)
    model = headrace.load("model")
    model.variables["total"] = [10, 20]
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer)(word='a')['total'].tolist())"
    done = subprocess.run(
        [sys.executable, "-c", script], input=pickle.dumps(model), cwd=saved, capture_output=True
    )
    assert done.stdout.strip() == b"[11.0, 22.0]", done.stderr


def test_a_bare_graph_that_the_user_initialised_and_then_replaced(tmp_path):
    with tf.Graph().as_default() as graph:
        variable = v1.Variable(3, name="v", use_resource=False)
        v1.Variable(4, name="never_initialised")
        tf.negative(variable, "y")
    (path := tmp_path / "graph.pb").write_bytes(graph.as_graph_def().SerializeToString())
    model = headrace.load(path)
    model.run([], targets=[variable.initializer.name])
    pickled = pickle.dumps(model)
    assert pickle.loads(pickled).run(["y"]) == [-3]
    path.write_bytes(path.read_bytes().replace(b"Neg", b"Abs"))
    with pytest.raises(headrace.FailedPreconditionError, match="has changed"):
        pickle.loads(pickled)
