import json
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from headrace.invocation import json_tensors

v1 = tf.compat.v1

X, IDS = [[0.5, -1.0], [2.0, 0.0]], [1, 0]
Y = np.log1p(np.exp(np.add(X, [[3, 4], [1, 2]]) + 1)) * 2 - 1
ROWS = [{"x": x, "ids": i} for x, i in zip(X, IDS)]


def answer(cli, model, request, *options):
    Path("in.json").write_text(json.dumps(request))
    cli("run", model, "-i", "in.json", "-o", "out.json", *options)
    return json.loads(Path("out.json").read_text())


def test_classifies_the_example(cli, digits):
    shown = cli("run", digits / "model", "-i", digits / "held_out.npz", "-o", "out.npz").out
    assert "probabilities: float32[200, 10]" in shown
    assert (np.load("out.npz")["digit"] == np.load(digits / "held_out_labels.npy")).sum() == 196


@pytest.mark.parametrize(
    "request_",
    [
        {"x": X, "ids": IDS},
        {"inputs": {"x": X, "ids": IDS}},
        {"instances": ROWS, "signature_name": "serving_default"},
        {"instances": ROWS, "signature_name": "", "parameters": {}},
        {"inputs": {"x": X, "ids": IDS, "key": [7]}, "id": "request 1"},
        {"serving_default_x:0": X, "ids": [1.0, 0.0]},
    ],
)
def test_json_forms(cli, saved, request_):
    np.testing.assert_allclose(answer(cli, saved, request_, "--backend=reference")["y"], Y, 1e-6)


@pytest.mark.parametrize("text", ["YWI", "YWI=", "YW I."])
def test_base_64_needs_no_padding(cli, saved, text):
    request = {"signature_name": "words", "instances": [{"b64": text}]}
    assert answer(cli, saved, request, "--backend=reference")["loud"] == ["AB"]


def test_servings_spellings_of_numbers():
    found = json_tensors.parse(rb'[Inf, -Inf, Infinity, "\"Inf", -NaN, 1e3, true]')
    assert repr(found) == repr([np.inf, -np.inf, np.inf, '"Inf', np.nan, 1e3, True])


def test_a_request_of_examples(cli, write_graph):
    def build():
        kinds = {"n": tf.int64, "f": tf.float32, "s": tf.string}
        features = {key: tf.io.FixedLenFeature([], kind) for key, kind in kinds.items()}
        records = tf.compat.v1.placeholder(tf.string, [None], "examples")
        for key, value in tf.io.parse_example(records, features).items():
            tf.identity(value, key)

    rows = [{"n": 1, "s": "é"}, {"n": True, "s": {"b64": "YQ"}, "f": [2.5]}]
    request, graph = {"context": {"f": 0.5}, "examples": rows}, write_graph(build)
    assert answer(cli, graph, request) == {"n": [1, 1], "f": [0.5, 2.5], "s": ["é", "a"]}
    Path("in.json").write_text('{"examples": [{"n": [1, "a"]}]}')
    assert "feature 'n' must be" in cli("run", graph, "-i", "in.json", status=1).err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(cli, saved, encoding):
    request = {"signature_name": "words", "instances": ["né", {"b64": "/2E="}]}
    text = json.dumps(request, indent=1, ensure_ascii=False)
    Path("in.json").write_text(text, encoding, newline="\r\n")
    outputs = cli("run", saved, "-i", "in.json", "--json").json["outputs"]
    assert outputs["loud"]["first"] == ["Né", {"b64": "/0E="}]
    assert outputs["root"]["max"] == pytest.approx(3**0.5)


def test_numpy_files(cli, saved):
    np.save("x.npy", np.array(X, ">f8"))
    np.savez("ids.npz", ids=IDS)
    cli("run", saved, "-i", "x=x.npy", "-i", "ids.npz", "-o", "out.npz", "--outputs", "y")
    assert list(np.load("out.npz")) == ["y"]
    np.testing.assert_allclose(np.load("out.npz")["y"], Y, 1e-6)


def test_strings_are_saved_without_pickles(cli, saved):
    np.save("text.npy", np.array(["a", "bc"]))
    cli("run", saved, "--signature", "words", "-i", "text.npy", "-o", "out.npz")
    assert np.load("out.npz", allow_pickle=False)["loud"].tolist() == [b"A", b"BC"]


def test_a_failed_save_keeps_the_old_file(cli, saved):
    Path("out.npz").write_text("old")
    Path("in.json").write_text('["a\\u0000"]')
    failed = cli("run", saved, "--signature=words", "-i", "in.json", "-o", "out.npz", status=1)
    assert "save it as .json" in failed.err
    assert Path("out.npz").read_text() == "old"
    assert sorted(path.name for path in Path().iterdir()) == ["in.json", "out.npz"]


def test_large_integers_stay_exact(cli, saved):
    assert answer(cli, saved, [2**53 + 1, 1.0], "--signature=echo") == {"file": [2**53 + 1, 1]}
    cli("run", saved, "--signature=echo", "-i", "in.json", "-o", "out.npz")
    assert np.load("out.npz")["file"].tolist() == [2**53 + 1, 1]


def test_complex_numbers(cli, saved):
    got = answer(cli, saved, {"real": [1, 2], "imag": [3, -4]}, "--signature=conj")
    assert got == {"z": {"real": [1, 2], "imag": [-3, 4]}}


def test_the_json_report_is_strict_about_nan(cli, saved):
    Path("in.json").write_text('{"x": [[NaN, Infinity]], "ids": [0]}')
    y = cli("run", saved, "-i", "in.json", "--json").json["outputs"]["y"]
    assert (y["first"], y["not_finite"]) == (["nan", "inf"], 2)


@pytest.mark.parametrize(
    ("kind", "given", "doubled"),
    [
        (
            "sparse",
            {"indices": [[1, 2]], "values": [4], "dense_shape": [2, 3]},
            {"indices": [[1, 2]], "values": [8], "dense_shape": [2, 3]},
        ),
        (
            "sparse",
            {"indices": [], "values": [], "dense_shape": [2, 3]},
            {"indices": [], "values": [], "dense_shape": [2, 3]},
        ),
        ("ragged", [[1, 2], [], [3]], {"values": [2, 4, 6], "row_splits": [0, 2, 2, 3]}),
    ],
)
def test_sparse_and_ragged_go_round(cli, composite, kind, given, doubled):
    call = "run", composite, "--signature", kind, "--backend=reference"
    assert answer(cli, composite, {"inputs": given}, *call[2:]) == {"x": doubled}
    cli(*call, "-i", "in.json", "-o", "out.npz")
    for again in ("out.json", "out.npz"):
        cli(*call, "-i", again, "-o", "again.npz")
        assert np.load("again.npz")["x/values"].tolist() == [2 * x for x in doubled["values"]]
    assert cli(*call, "--shape", "x=4,3", "--json").json["outputs"]["x/values"]["shape"][0] > 0


def test_random_inputs_are_seeded_indices_of_agreeing_sizes(cli, saved):
    first, again, other = (
        cli("run", saved, "--shape", "x=50,2", "--seed", seed, "--json").json for seed in (1, 1, 2)
    )
    ids = first["outputs"]["ids"]
    assert (ids["shape"], ids["min"], ids["max"]) == ([50], 0, 1)
    assert first == again != other


def test_tensors_by_name(cli, write_graph):
    def build():
        doubled = tf.multiply(v1.placeholder(tf.float32, name="x"), 2, name="doubled")
        tf.add(doubled, v1.placeholder(tf.float32, [], name="z"), name="sum")

    graph = write_graph(build)
    assert answer(cli, graph, {"x": 3, "z:0": 1}) == {"sum": 7}
    assert answer(cli, graph, [3], "--outputs", "doubled:0") == {"doubled:0": [6]}
    assert answer(cli, graph, {"doubled": 10, "z": 1}, "--outputs", "sum") == {"sum": 11}
    assert "--shape x=1,2" in cli("run", graph, "--random", status=1).err
    assert "did you mean 'doubled'" in cli("run", graph, "--outputs", "dubled", status=1).err


def test_allow_files(cli, write_graph, tmp_path_factory):
    secret = tmp_path_factory.mktemp("elsewhere") / "note.txt"
    secret.write_text("hello")
    graph = write_graph(lambda: tf.io.read_file(str(secret)))
    assert "use --allow-files" in cli("run", graph, status=1).err
    assert "'hello'" in cli("run", graph, "--allow-files", secret).out


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("1,2", "not valid JSON"),
        ('{"x": [1,\n]}', "line 2"),
        ("[" * 100_000, "nests too deeply"),
        ('{"x": 1, "x": 2}', "'x' appears twice"),
        ('{"x": {"b64": "!"}}', "not Base64"),
        ('{"z": 1}', "no input 'z'; the call takes ids: int32[?], x: float32[?, 2]"),
        ('{"ids": [0]}', "no value for 'x' (float32[?, 2])"),
        ("[1]", "say which of ['ids', 'x']"),
        ('{"x": [[1, 2, 3]]}', "must be float32[?, 2]: got shape [1, 3]"),
        ('{"x": [[1, 2], [3]]}', "[1] has shape [1], but [0] has [2]"),
        ('{"x": [[1, null]]}', "got null at [0][1]"),
        ('{"x": [[1, "2,5"]]}', 'got "2,5" at [0][1]'),
        ('{"ids": [0.5]}', "values that it cannot hold"),
        ('{"ids": [4294967296]}', "values that it cannot hold"),
        ('{"instances": []}', "one or more instances"),
        ('{"instances": [{"ids": 0}, {"x": [1, 2]}]}', "instance 1 has ['x']"),
        ('{"instances": [1], "inputs": [1]}', "not both"),
        ('{"x": [[1, 2]], "ids": [7]}', "Gather"),
        ('{"signature_name": "nope"}', "no signature 'nope'"),
    ],
    ids=lambda text: text[:30],
)
def test_bad_json(cli, saved, text, message):
    Path("in.json").write_text(text)
    said = cli("run", saved, "-i", "in.json", "--backend=reference", status=1).err
    assert message in said


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-i missing.npy", "missing.npy: No such file"),
        ("-i x=pickled.npy", "pickled objects"),
        ("-i x=cut.npy", "cut.npy cannot be read"),
        ("-i cut.npz", "cut.npz cannot be read"),
        ("-i x=x.npy -i x=x.npy", "given twice"),
        ("-i x=x.npy --shape x=1,2", "has a value"),
        ("--shape x=1,3", "cannot be [1, 3]"),
        ("--shape x=a", "NAME=1,2"),
        ("--shape x=99999999999,2", "too large"),
        ("--random -o nowhere/out.npz", "its folder does not exist"),
        ("--random --backend gpu", "not 'gpu'"),
        ("--random --threads 0", "positive"),
        ("--random --tags train", "['serve']"),
        ("", "--input or --random"),
    ],
)
def test_bad_arguments(cli, saved, arguments, message):
    np.save("pickled.npy", np.array([None]))
    np.save("x.npy", X)
    np.savez("x.npz", x=X)
    for suffix in ("npy", "npz"):
        Path(f"cut.{suffix}").write_bytes(Path(f"x.{suffix}").read_bytes()[:-9])
    assert message in cli("run", saved, *arguments.split(), status=1).err
