"""The commands on a model that has traced functions and no signature."""

import json
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf


@pytest.fixture(scope="module")
def reusable(tmp_path_factory):
    module, rows = tf.Module(), tf.TensorSpec([None, 2])
    module.w = tf.Variable([1.0, 10.0])

    def call(x, training=False):
        return tf.reduce_sum(x * tf.cast(module.w, x.dtype), -1) * (-1 if training else 1)

    module.__call__ = tf.function(call, autograph=False)
    for spec in rows, tf.TensorSpec([None, 2], tf.int64), tf.TensorSpec([2]):
        for training in True, False:
            module.__call__.get_concrete_function(spec, training)
    module.head = tf.Module()
    module.head.shift = tf.function(lambda parts, by=1.0: (parts["a"] + by, {"b": parts["b"]}))
    module.head.shift.get_concrete_function({"a": rows, "b": rows}, tf.TensorSpec([]))
    module.power = tf.function(lambda x, n: x**n)
    for n in 2, 3:
        module.power.get_concrete_function(rows, n)
    path = tmp_path_factory.mktemp("cli") / "reusable"
    tf.saved_model.save(module, str(path))
    return path


def run(cli, model, inputs, *options, **expected):
    Path("in.json").write_text(json.dumps(inputs))
    outcome = cli("run", model, "-i", "in.json", "-o", "out.json", *options, **expected)
    return outcome.err if expected else json.loads(Path("out.json").read_text())


def test_show_lists_the_traces_and_not_the_saver(cli, reusable):
    shown = cli("show", reusable).out
    assert "Function head.shift\n  1. (parts={'a': float32[?, 2], 'b': " in shown
    assert "(x=int64[?, 2], training=False) -> int64[?]" in shown
    assert "inputs by name: parts/a, parts/b, by" in shown
    assert "saver" not in shown
    report = cli("show", reusable, "--json").json
    assert report["functions"]["power"]["traces"][0]["ops"]["Pow"] == 1
    assert "graph" not in report


def test_the_inputs_choose_the_trace(cli, reusable):
    assert run(cli, reusable, [[1.5, 2]]) == {"output_0": [21.5]}
    assert run(cli, reusable, {"x": [1.5, 2], "training": True}) == {"output_0": -21.5}
    np.save("ids.npy", np.array([[1, 2]]))
    output = cli("run", reusable, "-i", "ids.npy", "--json").json["outputs"]["output_0"]
    assert (output["dtype"], output["first"]) == ("int64", [21])
    assert (
        cli("run", reusable, "--shape", "x=2", "--json").json["outputs"]["output_0"]["shape"] == []
    )
    assert "no trace for these inputs" in run(cli, reusable, [[1, 2, 3]], status=1)


def test_nests_go_by_name_and_defaults_hold(cli, reusable):
    inputs = {"parts/a": [[1, 2]], "parts/b": [[3, 4]]}
    outputs = run(cli, reusable, inputs, "--signature", "head.shift")
    assert outputs == {"output_0": [[2, 3]], "output_1/b": [[3, 4]]}


def test_a_constant_with_no_default_must_be_chosen(cli, reusable):
    assert "--signature power:1" in run(cli, reusable, [[2, 2]], "--signature", "power", status=1)
    assert run(cli, reusable, {"x": [[2, 2]], "n": 3}, "--signature", "power")["output_0"] == [
        [8, 8]
    ]
    assert run(cli, reusable, [[2, 2]], "--signature", "power:1")["output_0"] == [[4, 4]]
    assert "no trace 3" in run(cli, reusable, [[2, 2]], "--signature", "power:3", status=1)
    assert "'head.shift'" in run(cli, reusable, [[2, 2]], "--signature", "shift", status=1)


def test_the_other_commands(cli, reusable):
    names = "--signature", "__call__", "--signature", "head.shift"
    compiled = cli("compile", reusable, "-o", "out", *names, "--json").json["signatures"]
    assert list(compiled["head.shift"]["inputs"]) == ["parts/a", "parts/b", "by"]
    assert compiled["__call__"]["inputs"]["x"]["dtype"] == "float32"
    assert "Pow" in cli("explain", reusable, "--signature", "power:2").out
    Path("rows.jsonl").write_text("[1, 2]\n[3, 4]\n")
    cli("run", reusable, "--batch", "rows.jsonl", "-o", "out.npz")
    assert np.load("out.npz")["output_0"].tolist() == [21, 43]
