import gzip
import json
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from manual import examples

import headrace

v1 = tf.compat.v1

X = np.arange(46, dtype=np.float32).reshape(23, 2) / 8
IDS = np.arange(23) % 2


def write_lines(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def read_lines(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def example(**features):
    message = tf.train.Example()
    for name, values in features.items():
        array, feature = np.ravel(values), message.features.feature[name]
        lists = {"f": feature.float_list, "i": feature.int64_list, "S": feature.bytes_list}
        lists[array.dtype.kind].value.extend(array.tolist())
    return message.SerializeToString()


def write_records(name, records, compression=""):
    with tf.io.TFRecordWriter(name, compression) as writer:
        for record in records:
            writer.write(record)


def write_rows(form, name, x=X, ids=IDS):
    if form.startswith("records"):
        records = (example(x=row, ids=i, label=1) for row, i in zip(x, ids))
        write_records(name, records, form.removeprefix("records"))
    elif form.startswith("lines"):
        write_lines(name, ({"x": r.tolist(), "ids": int(i), "label": 1} for r, i in zip(x, ids)))
        if form == "linesGZIP":
            Path(name).write_bytes(gzip.compress(Path(name).read_bytes()))
    else:
        with Path(name).open("wb") as file:
            save = np.savez_compressed if form == "arrays" else np.savez
            save(file, x=x if form == "arrays" else np.asfortranarray(x), ids=ids, label=[1])


FORMS = ["records", "recordsGZIP", "recordsZLIB", "lines", "linesGZIP", "arrays", "fortran"]


def test_every_form_gives_every_row_in_order(cli, saved):
    for number, form in enumerate(FORMS):
        write_rows(form, f"part-{number}", X + number)
    Path("part-empty").touch()
    x = np.concatenate([X + number for number in range(len(FORMS))])
    ids = np.tile(IDS, len(FORMS)).astype(np.int32)
    expected = tf.saved_model.load(saved).signatures["serving_default"](x=x, ids=ids)["y"]
    for out in "out.jsonl", "out.npz":
        report = cli("run", saved, "--batch", "part-*", "-o", out, "--batch-size", 5, "--json").json
        assert (report["rows"], report["files"]) == (len(x), len(FORMS) + 1)
    np.testing.assert_allclose([row["y"] for row in read_lines("out.jsonl")], expected, 1e-5)
    np.testing.assert_allclose(np.load("out.npz")["y"], expected, 1e-5, strict=True)
    np.testing.assert_array_equal(np.load("out.npz")["ids"], ids, strict=True)


@pytest.mark.parametrize(
    ("form", "noun"), [("records", "record"), ("lines", "line"), ("arrays", "row")]
)
def test_a_row_that_the_model_refuses_is_named_and_nothing_is_written(cli, saved, form, noun):
    write_rows(form, "good")
    write_rows(form, "bad", ids=np.where(np.arange(23) >= 17, 9, IDS))
    Path("out.jsonl").write_text("earlier")
    before = set(Path().iterdir())
    err = cli("run", saved, "--batch", "good", "bad", "-o", "out.jsonl", status=1).err
    assert err.startswith(f"InvalidArgumentError: bad, {noun} 18: ")
    assert set(Path().iterdir()) == before
    assert Path("out.jsonl").read_text() == "earlier"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"x": [1, 2], "ids": 0', "not valid JSON"),
        ('{"x": [1, 2]}', "no value for 'ids'"),
        ('{"x": [1, 2, 3], "ids": 0}', "must be float32[?, 2]"),
        ('{"x": [1, null], "ids": 0}', "null"),
        ('{"x": [1, 2], "ids": 0.5}', "cannot hold"),
        ("[1, 2]", "unnamed value"),
    ],
)
def test_a_bad_line(cli, saved, line, message):
    good = '{"x": [1, 2], "ids": 0}\n'
    Path("rows").write_text(f"{good}\n{good}{line}\n{good}")
    err = cli("run", saved, "--batch", "rows", "-o", "out.npz", status=1).err
    assert "rows, line 4: " in err
    assert message in err


def test_damaged_files(cli, saved):
    def error():
        return cli("run", saved, "--batch", "rows", "-o", "out.npz", status=1).err

    write_rows("records", "rows")
    Path("rows").write_bytes(Path("rows").read_bytes()[:-6])
    assert "DataLossError: rows, record 23: " in error()
    write_records("rows", [example(x=X[0], ids=0), example(x=X[:2], ids=0)])
    assert "record 2: input 'x' must be float32[?, 2]: got shape [1, 4]" in error()
    write_records("rows", [b"\xff"])
    assert "record 1: a record is not a serialised tf.Example" in error()
    write_rows("arrays", "rows", ids=IDS[1:])
    assert "differ in their numbers of rows" in error()
    Path("rows").write_bytes(Path("rows").read_bytes()[:-40])
    assert "DataLossError: rows is damaged" in error()


def test_strings_as_records_features_and_lines(cli, saved):
    write_records("whole", [b"a", b"\xffbc"])
    write_records("features", [example(text=b"de")])
    write_lines("lines", ["f", {"b64": "Z2hpag=="}])
    options = "--signature", "words", "--batch-size", 1
    cli("run", saved, *options, "--batch", "whole", "lines", "-o", "out.npz")
    assert np.load("out.npz")["loud"].tolist() == [b"A", b"\xffBC", b"F", b"GHIJ"]
    cli("run", saved, *options, "--batch", "features", "-o", "out.jsonl")
    assert read_lines("out.jsonl")[0]["loud"] == "DE"


def test_a_model_that_parses_gets_whole_records(cli, write_graph):
    def build():
        records = v1.placeholder(tf.string, [None], "n")
        tf.negative(
            tf.io.parse_example(records, {"n": tf.io.FixedLenFeature([], tf.int64)})["n"], "y"
        )

    write_records("rows", [example(n=3), example(n=4)])
    cli("run", write_graph(build), "--outputs", "y", "--batch", "rows", "-o", "out.jsonl")
    assert read_lines("out.jsonl") == [{"y": -3}, {"y": -4}]


def test_rows_of_several_lengths_and_a_shared_input(cli, write_graph):
    def build():
        x, scale = v1.placeholder(tf.int32, [None, None], "x"), v1.placeholder(tf.int32, [], "k")
        tf.multiply(x, scale, "y")

    rows = [[1, 2], [3, 4], [5], [], [6, 7, 8]]
    write_lines("rows", rows)
    Path("k").write_text("10")
    run = "run", write_graph(build), "--batch", "rows", "-o"
    assert "'k' has no rows" in cli(*run, "out.jsonl", status=1).err
    cli(*run, "out.jsonl", "--input", "k=k")
    assert read_lines("out.jsonl") == [{"y": [10 * n for n in row]} for row in rows]
    assert "line 3: a row of output 'y'" in cli(*run, "out.npz", "-i", "k=k", status=1).err


@pytest.mark.parametrize("shape", [[], [1], [4]])
def test_a_model_with_a_fixed_batch_or_none(cli, write_graph, shape):
    graph = write_graph(lambda: tf.negative(v1.placeholder(tf.int64, shape, "x"), "y"))
    np.save("rows.npy", np.arange(6))
    cli("run", graph, "--batch", "rows.npy", "-o", "out.npz")
    assert np.load("out.npz")["y"].tolist() == [0, -1, -2, -3, -4, -5]


def test_an_output_without_rows(cli, write_graph):
    graph = write_graph(lambda: tf.reduce_sum(v1.placeholder(tf.int64, [None], "x"), name="y"))
    write_lines("rows", [1, 2])
    assert "one row for each" in cli("run", graph, "--batch", "rows", "-o", "o.npz", status=1).err


@pytest.mark.parametrize("form", ["records", "lines", "arrays"])
def test_memory_is_flat(cli, write_graph, form):
    graph = write_graph(lambda: tf.identity(v1.placeholder(tf.string, [None], "x"), "y"))
    rows = [b"a" * 10_000] * 3000
    if form == "arrays":
        np.savez("rows.npz", x=rows)
    elif form == "records":
        write_records("rows.npz", rows)
    else:
        write_lines("rows.npz", map(bytes.decode, rows))
    Path("first").write_text('"imports happen here"')
    cli("run", graph, "--batch", "first", "-o", "out.npz")
    tracemalloc.start()
    try:
        cli("run", graph, "--batch", "rows.npz", "-o", "out.npz", "--batch-size", 16)
        assert tracemalloc.get_traced_memory()[1] < sum(map(len, rows)) / 5
    finally:
        tracemalloc.stop()
    assert np.load("out.npz")["y"].tolist() == rows


def test_a_terminal_gets_a_bar(cli, saved, monkeypatch):
    monkeypatch.setattr(type(sys.stderr), "isatty", lambda _: True, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    write_rows("lines", "rows")
    assert "%  23 rows" in cli("run", saved, "--batch", "rows", "-o", "out.npz").err


def test_mistakes_in_the_arguments(cli, saved):
    write_rows("lines", "rows.jsonl")
    assert "need --batch" in cli("run", saved, "rows.jsonl", status=2).err
    assert "need --batch" in cli("run", saved, "--ray", status=2).err
    assert ".jsonl or .npz" in cli("run", saved, "--batch", "rows.jsonl", status=2).err
    assert (
        "also an input"
        in cli("run", saved, "--batch", "rows.jsonl", "-o", "rows.jsonl", status=2).err
    )
    assert "does not exist" in cli("run", saved, "--batch", "no-*", "-o", "o.npz", status=1).err


def test_the_manual(cli, tmp_path, digits):
    commands, [script] = examples("batch.md", tmp_path)
    for command in commands:
        if "--ray" not in command:  # test_ray.py runs that
            cli(*command)
    exec(script, names := {})
    assert isinstance(names["copy"], headrace.Model)
    expected = names["copy"](**np.load(digits / "held_out.npz"))["digit"].tolist()
    assert [row["digit"] for row in read_lines("digits.jsonl")] == expected
    assert np.load("digits.npz")["digit"].tolist() == expected


@pytest.fixture(scope="module")
def weighted(tmp_path_factory):
    specs = tf.TensorSpec([None], name="x"), tf.TensorSpec([None], name="weight")
    one, zero = tf.constant([1.0]), tf.constant(0.0)

    @tf.function(input_signature=[*specs, tf.TensorSpec([], name="bias")], autograph=False)
    def signature(x, weight=one, bias=zero):
        return {"y": x * weight + bias}

    tf.saved_model.save(tf.Module(), str(path := tmp_path_factory.mktemp("weighted")), signature)
    return path


def scores(cli, model, *options):
    cli("run", model, "--batch", "in", "-o", "out.jsonl", "--backend=reference", *options)
    return [row["y"] for row in read_lines("out.jsonl")]


@pytest.mark.parametrize("form", ["lines", "records"])
def test_a_rows_value_beats_a_default(cli, weighted, form):
    rows = [{"x": 2.0, "weight": 10.0}, {"x": 3.0, "weight": 100.0}, {"x": 4.0}]
    rows += [{"x": 5.0, "bias": 0.5}, {"x": 6.0, "bias": 0.25}]
    if form == "lines":
        write_lines("in", rows)
    else:
        write_records("in", [example(**row) for row in rows])
    assert scores(cli, weighted) == [20, 300, 4, 5.5, 6.25]


@pytest.mark.parametrize(
    ("arrays", "expected"),
    [
        ({}, [2, 3]),
        ({"weight": [10, 100]}, [20, 300]),
        ({"bias": 1}, [3, 4]),
        ({"bias": [1, 2]}, [3, 5]),
    ],
)
def test_an_array_beats_a_default(cli, weighted, arrays, expected):
    with Path("in").open("wb") as file:
        np.savez(file, x=[2, 3], **arrays)
    assert scores(cli, weighted) == expected


def test_a_row_beats_a_placeholders_default(cli, write_graph):
    def build():
        scale = v1.placeholder_with_default(2.0, [], "scale")
        tf.multiply(v1.placeholder(tf.float32, [None], "x"), scale, "y")

    write_lines("in", [{"x": 1}, {"x": 1, "scale": 5}])
    assert scores(cli, write_graph(build)) == [2, 5]


def test_a_row_must_not_contradict_the_command(cli, weighted):
    Path("bias.json").write_text("1")
    write_lines("in", [2, 3])
    assert scores(cli, weighted, "-i", "bias=bias.json") == [3, 4]
    write_lines("in", [{"x": 2, "bias": 1}, {"x": 2, "bias": 7}])
    call = "run", weighted, "--batch", "in", "-o", "out.jsonl", "-i", "bias=bias.json"
    assert "line 2: it has a value for 'bias'" in cli(*call, status=1).err
