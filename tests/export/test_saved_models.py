"""Freezing, the writer and the command."""

import json

import numpy as np
import pytest
import tensorflow as tf
from export.optimised import count_ops
from oracle import plain_session
from tensorflow.python.saved_model.loader_impl import parse_saved_model

import headrace
from headrace.cli import main
from headrace.export import whole_model
from headrace.export.whole_model import Request, optimize_model
from headrace.formats.saved_model import rewritten_model
from headrace.formats.saved_model.model_file import read_model

v1, raw = tf.compat.v1, tf.raw_ops

WEIGHTS = np.linspace(-1, 1, 400, dtype=np.float32).reshape(20, 20)
CALLS = [
    ("predict", {"ids": np.int32([1, 3]), "n": np.int32(2)}),
    ("count", {"word": np.array(b"b", object)}),
    ("count", {"word": np.array(b"b", object)}),
    ("count", {"word": np.array(b"?", object)}),
]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Weights read in a loop and a branch, a counter, a table from an asset and a mutable one."""
    folder = tmp_path_factory.mktemp("saved")
    (folder / "words.txt").write_text("a\nb\n")
    m = tf.Module()
    m.embedding, m.kernel, m.idle = (tf.Variable(WEIGHTS * k) for k in (1, 0.1, 3))
    m.total = tf.Variable(5, dtype=tf.int64)
    lines = tf.lookup.TextFileInitializer(str(folder / "words.txt"), tf.string, -2, tf.int64, -1)
    m.words = tf.lookup.StaticHashTable(lines, 7)
    m.seen = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, 0)
    m.seen.insert("b", 40)

    def predict(ids, n):
        def body(i, y):
            return i + 1, tf.cond(
                i > 0, lambda: y @ m.kernel, lambda: y + tf.gather(m.embedding, 0)
            )

        return {"y": tf.while_loop(lambda i, _: i < n, body, [0, tf.gather(m.embedding, ids)])[1]}

    def count(word):
        m.seen.insert(word, m.seen.lookup(word) + 1)
        return {"total": m.total.assign_add(m.words.lookup(word)) + 0, "seen": m.seen.lookup(word)}

    def signature(function, *specs):
        return tf.function(function, autograph=False).get_concrete_function(*specs)

    ids, n = tf.TensorSpec([None], tf.int32, "ids"), tf.TensorSpec([], tf.int32, "n")
    word = tf.TensorSpec([], tf.string, "word")
    signatures = {"predict": signature(predict, ids, n), "count": signature(count, word)}
    tf.saved_model.save(m, str(folder / "model"), signatures)
    (folder / "words.txt").unlink()
    return folder / "model"


def with_session(path):
    session = plain_session(tf.Graph())
    with session.graph.as_default():
        signatures = v1.saved_model.load(session, ["serve"], str(path)).signature_def

    def call(name, inputs):
        feeds = {signatures[name].inputs[key].name: x for key, x in inputs.items()}
        return session.run({key: x.name for key, x in signatures[name].outputs.items()}, feeds)

    return call


def with_objects(path):
    model = tf.saved_model.load(str(path))
    return lambda name, inputs: model.signatures[name](**tf.nest.map_structure(tf.constant, inputs))


def with_headrace(path):
    model = headrace.load(path, backend="reference")
    return lambda name, inputs: model.signatures[name](**inputs)


def assert_same_answers(original, path, load, calls=CALLS):
    before, after = with_session(original), load(path)
    for name, inputs in calls:
        expected, actual = before(name, inputs), after(name, inputs)
        assert actual.keys() == expected.keys()
        for key, value in expected.items():
            np.testing.assert_allclose(actual[key], value, 1e-5, 1e-6)


def optimise(source, path, **options):
    return optimize_model(read_model(source), path, Request(**options))


def checkpoint_keys(path):
    return [key for key, _ in tf.train.list_variables(str(path / "variables" / "variables"))]


@pytest.mark.parametrize("load", [with_session, with_objects, with_headrace])
def test_written_state_stays_and_the_rest_is_frozen(saved, tmp_path, load):
    report = optimise(saved, tmp_path / "out")
    assert report.frozen_variables == 2
    assert report.after < report.before / 2
    assert {key.split("/")[0] for key in checkpoint_keys(tmp_path / "out")} == {"seen", "total"}
    assert_same_answers(saved, tmp_path / "out", load)


def test_signatures_and_versions_are_kept(saved, tmp_path):
    optimise(saved, tmp_path / "out")
    before, after = (parse_saved_model(str(p)).meta_graphs[0] for p in (saved, tmp_path / "out"))
    assert dict(after.signature_def) == {key: before.signature_def[key] for key, _ in CALLS}
    assert after.graph_def.versions == before.graph_def.versions
    assert after.meta_info_def.tensorflow_version == before.meta_info_def.tensorflow_version


def test_the_result_can_be_saved_and_optimised_again(saved, tmp_path):
    first = optimise(saved, tmp_path / "once")
    model = headrace.load(tmp_path / "once", backend="reference")
    model.signatures["count"](word="b")
    model.save(tmp_path / "later")
    assert optimise(tmp_path / "later", tmp_path / "twice").after <= first.after
    assert with_session(tmp_path / "twice")(*CALLS[1]) == {"total": 7, "seen": 42}


def test_what_would_pass_the_size_limit_stays_a_variable(saved, tmp_path, monkeypatch):
    size = rewritten_model.graph_bytes(read_model(saved))
    monkeypatch.setattr(whole_model, "_SPARE_BYTES", 0)
    monkeypatch.setattr(rewritten_model, "MAX_GRAPH_BYTES", size + WEIGHTS.nbytes + 100)
    assert optimise(saved, tmp_path / "out").frozen_variables == 1
    assert_same_answers(saved, tmp_path / "out", with_session)


@pytest.mark.parametrize("passes", [[], ["freeze"], ["inline", "fold", "bodies", "unused"]])
def test_some_passes_alone(saved, tmp_path, passes):
    report = optimise(saved, tmp_path / "out", passes=passes)
    assert {change.name for change in report.changes} <= {"prune", *passes}
    assert_same_answers(saved, tmp_path / "out", with_session)


@pytest.mark.parametrize("use_resource", [False, True])
def test_tf1_variables_are_frozen_unless_a_kept_node_writes_them(use_resource, graph, tmp_path):
    x = v1.placeholder(tf.float32, [None, 20])
    seeded = v1.glorot_uniform_initializer(seed=0)
    with v1.variable_scope("", initializer=seeded, use_resource=use_resource):
        split = v1.fixed_size_partitioner(2)
        kernel = v1.get_variable("kernel", [20, 20], partitioner=split)
        bias = v1.get_variable("bias", [20])
    y = tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, y @ kernel + bias), [0, x])[1]
    tf.group(bias.assign_add(tf.ones(20)), name="step")
    with plain_session(graph) as session:
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(tmp_path / "model"), {"x": x}, {"y": y})
    calls = [("serving_default", {"x": WEIGHTS})]

    assert optimise(tmp_path / "model", tmp_path / "frozen").frozen_variables == 3
    assert not any((tmp_path / "frozen" / "variables").iterdir())
    assert_same_answers(tmp_path / "model", tmp_path / "frozen", with_session, calls)

    assert optimise(tmp_path / "model", tmp_path / "kept", keep=["step"]).frozen_variables == 2
    assert checkpoint_keys(tmp_path / "kept") == ["bias"]
    models = [headrace.load(tmp_path / name, backend="reference") for name in ("model", "kept")]
    for model in models:
        model.run([], targets=["step"])
    np.testing.assert_allclose(*(model(x=WEIGHTS)["y"] for model in models), 1e-5, 1e-6)


def test_a_variable_that_only_a_dead_branch_writes_is_frozen(tmp_path):
    m = tf.Module()
    m.training, m.mean = tf.Variable(False), tf.Variable(2.0)

    @tf.function(input_signature=[tf.TensorSpec([], name="x")], autograph=False)
    def centre(x):
        return {"y": x - tf.cond(m.training, lambda: m.mean.assign(x) + 0, lambda: m.mean + 0)}

    tf.saved_model.save(m, str(tmp_path / "model"), centre)
    assert optimise(tmp_path / "model", tmp_path / "out").frozen_variables == 2
    calls = [("serving_default", {"x": np.float32(5)})]
    assert_same_answers(tmp_path / "model", tmp_path / "out", with_objects, calls)


def test_a_meta_graph_becomes_a_saved_model(graph, tmp_path):
    x, scale = v1.placeholder(tf.float32, [], "x"), v1.Variable(3.0)
    tf.multiply(x, scale, "y")
    with plain_session(graph) as session:
        session.run(scale.initializer)
        v1.train.Saver().save(session, str(tmp_path / "step"))
    with pytest.raises(headrace.InvalidArgumentError, match="--keep"):
        optimise(tmp_path / "step", tmp_path / "out")
    for passes in ([], ["freeze"]):
        optimise(tmp_path / "step", tmp_path / "out", keep=["x", "y"], passes=passes)
        with plain_session(tf.Graph()) as session:
            v1.saved_model.load(session, ["serve"], str(tmp_path / "out"))
            assert session.run("y:0", {"x:0": 2}) == 6


def test_unknown_ops_pass_through(graph, tmp_path):
    x = tf.identity(v1.placeholder(tf.float32, name="x"), "copy")
    tf.identity(tf.function(lambda x: tf.sin(x) * 1.0, autograph=False)(x), "y")
    stored = graph.as_graph_def()
    (inner,) = (node for node in stored.library.function[0].node_def if node.op == "Sin")
    inner.op = "InnerMystery"
    node = stored.node.add(name="z", op="Mystery", input=["copy", "y"], device="/GPU:1")
    node.attr["knob"].list.f.append(1.5)
    stored.node.add(name="end", op="Mystery", input=["z:3"])
    (tmp_path / "in.pb").write_bytes(stored.SerializeToString())
    optimise(tmp_path / "in.pb", tmp_path / "out.pb")
    written = v1.GraphDef.FromString((tmp_path / "out.pb").read_bytes())
    nodes = {each.name: each for each in written.node}
    assert (nodes["z"].attr, nodes["z"].device, nodes["z"].input[0]) == (node.attr, "/GPU:1", "x")
    assert nodes["end"].input == ["z:3"]
    assert written.library.function == stored.library.function


def test_a_long_chain_needs_no_recursion(tmp_path):
    stored = v1.GraphDef()
    stored.node.add(name="n0", op="Placeholder").attr["dtype"].type = 1
    for i in range(1, 4000):
        op = ["Identity", "Sin", "Neg", "Neg"][i % 4]
        stored.node.add(name=f"n{i}", op=op, input=[f"n{i - 1}"]).attr["T"].type = 1
    (tmp_path / "in.pb").write_bytes(stored.SerializeToString())
    optimise(tmp_path / "in.pb", tmp_path / "out.pb")
    assert count_ops(v1.GraphDef.FromString((tmp_path / "out.pb").read_bytes())) == {"Sin": 1000}


def command(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(["optimize", *map(str, arguments)])
    return stop.value.code, *capsys.readouterr()


def test_the_command_reports_each_pass(saved, tmp_path, capsys):
    status, out, _ = command(capsys, saved, "-o", tmp_path / "out")
    assert status == 0
    assert out.split()[:5] == ["pass", "before", "after", "time", "prune"]
    assert "2 variables frozen" in out
    _, out, _ = command(capsys, saved, "-o", tmp_path / "out", "--skip", "freeze", "--json")
    report = json.loads(out)
    assert report["frozen_variables"] == 0
    counts = [report["before"], *(change["after"] for change in report["changes"])]
    assert [change["before"] for change in report["changes"]] == counts[:-1]


def test_the_command_refuses_bad_requests(saved, tmp_path, capsys):
    before = {path: path.read_bytes() for path in saved.rglob("*") if path.is_file()}
    (tmp_path / "link").symlink_to(saved)
    for target in (saved, saved / "variables", saved.parent, tmp_path / "link"):
        status, _, error = command(capsys, saved, "-o", target)
        assert status == 1
        assert "would change the model" in error
    assert "no pass 'flod'" in command(capsys, saved, "-o", tmp_path / "o", "--passes", "flod")[2]
    assert "no node 'absent'" in command(capsys, saved, "-o", tmp_path / "o", "--keep", "absent")[2]
    assert before == {path: path.read_bytes() for path in saved.rglob("*") if path.is_file()}
    assert [path.name for path in tmp_path.iterdir()] == ["link"]
