"""Damaged records give TensorFlow's result or its error, compiled and under guard pages."""

import os
import random

import numpy as np
import pytest
import tensorflow as tf
from op_cases import assert_matches, strings
from oracle import plain_session
from records import example, sequence

import headrace

io = tf.io
TRIALS = int(os.environ.get("HEADRACE_DAMAGED_RECORDS", 600))
FEATURES = {
    "f": io.FixedLenFeature([2], tf.float32, [7, 8]),
    "i": io.FixedLenFeature([], tf.int64, -1),
    "s": io.FixedLenFeature([1], tf.string, ["none"]),
    "fs": io.VarLenFeature(tf.float32),
    "ss": io.VarLenFeature(tf.string),
    "is": io.RaggedFeature(tf.int64),
}
PADDED = {"p": io.FixedLenSequenceFeature([2], tf.int64, True, -3)}
LISTS = {
    "f": io.FixedLenSequenceFeature([2], tf.float32, True),
    "ss": io.VarLenFeature(tf.string),
    "is": io.RaggedFeature(tf.int64),
}


def values_for(rng, key):
    count = {"f": 2, "i": 1, "s": 1, "p": 2 * rng.randrange(3)}.get(key, rng.randrange(4))
    if key[0] == "f":
        return [rng.random() for _ in range(count)] or float
    if key[0] == "s":
        return [rng.randbytes(rng.choice([0, 1, 3, 130])) for _ in range(count)] or bytes
    return [rng.randrange(-(2**63), 2**63) >> rng.randrange(64) for _ in range(count)] or int


def some_features(rng):
    keys = rng.sample([*FEATURES, *PADDED, "unused"], rng.randrange(5))
    return {key: values_for(rng, key) if rng.random() < 0.9 else None for key in keys}


def field(number, content):
    return bytes([8 * number + 2, len(content)]) + content


def random_example(rng):
    """Also in the forms that few writers use: numbers that are not packed, and the value first."""
    unpacked = [field(2, b"\x0d\0\0\x80\x3f" * 2), field(3, b"\x08\x05\x08\x81\x01")]
    parts = [field(1, rng.choice([b"fs", b"is", b"p"])), field(2, rng.choice(unpacked))]
    odd = field(1, field(1, b"".join(rng.sample(parts, 2))))
    return example(**some_features(rng)) + rng.choice([b"", odd, example(**some_features(rng))])


def random_sequence(rng):
    keys = rng.sample([*LISTS, "unused"], rng.randrange(4))
    lists = {key: [values_for(rng, key) for _ in range(rng.randrange(3))] for key in keys}
    return sequence(some_features(rng), **lists)


def damaged(rng, record):
    at = rng.randrange(len(record) + 1)
    nearby = bytes((x + rng.choice([-2, -1, 1, 2, 4])) % 256 for x in record[at : at + 1])
    marks = [bytes([x]) for x in b'\0\n\x12\x1a",']
    new = rng.choice([b"", b"", b"\xff" * 11, rng.randbytes(1), nearby, nearby, *marks])
    return record[:at] + new + record[at + rng.choice([0, 1, 1, 1, 999]) :]


def load(folder, build, rank):
    with tf.Graph().as_default() as graph:
        parsed = build(tf.compat.v1.placeholder(tf.string, [None] * rank, "x"))
        fetches = [x.name for x in tf.nest.flatten(parsed, expand_composites=True)]
    (folder / "graph.pb").write_bytes(graph.as_graph_def().SerializeToString())
    return graph, headrace.load(folder / "graph.pb"), fetches


def random_line(rng):
    numbers = ["", "NA", "7", " -3 ", '"12"']
    texts = ["", "NA", "a b", '""', '"x,""y""\n"', "0"]
    return ",".join(map(rng.choice, [numbers, texts, numbers, texts, ["1.5", "2e3"]])).encode()


def parse_csv(x, **options):
    defaults = [[9], ["none"], [0.5], [""], tf.constant([], tf.float64)]
    defaults = [defaults[i] for i in options.get("select_cols", range(5))]
    return io.decode_csv(x, defaults, na_value="NA", **options)


KINDS = {
    "csv": (parse_csv, 1, random_line),
    "some_columns": (lambda x: parse_csv(x, select_cols=[1, 2]), 1, random_line),
    "raw": (lambda x: io.decode_raw(x, tf.int16, False), 1, lambda rng: rng.randbytes(6)),
    "examples": (lambda x: io.parse_example(x, FEATURES | PADDED), 1, random_example),
    "one_example": (lambda x: io.parse_single_example(x, FEATURES | PADDED), 0, random_example),
    "sequences": (lambda x: io.parse_sequence_example(x, FEATURES, LISTS), 1, random_sequence),
}


@pytest.mark.parametrize("side", ["after", "before"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_damaged_record_is_read_or_refused_as_in_tensorflow(kind, side, tmp_path, monkeypatch):
    monkeypatch.setenv("HEADRACE_GUARD", side)
    (build, rank, make), rng, refusals = KINDS[kind], random.Random(kind + side), 0
    graph, model, fetches = load(tmp_path, build, rank)
    with plain_session(graph) as session:
        for _ in range(TRIALS):
            records = [make(rng) for _ in range(1 + rank)]
            at = rng.randrange(len(records))
            for _ in range(rng.randrange(3)):
                records[at] = damaged(rng, records[at])
            feeds = {"x:0": strings(records if rank else records[0])}
            try:
                expected = session.run(fetches, feeds)
            except (tf.errors.InvalidArgumentError, UnicodeDecodeError):  # it quotes the record
                expected, refusals = None, refusals + 1
            try:
                compare(model, fetches, feeds, expected)
            except BaseException as failure:
                failure.add_note(f"for {records}")
                raise
    assert TRIALS / 10 < refusals < TRIALS * 9 / 10


def compare(model, fetches, feeds, expected):
    if expected is None:
        with pytest.raises(headrace.InvalidArgumentError, match=r"node '.*' \("):
            model.run(fetches, feeds)
    else:
        for got, want in zip(model.run(fetches, feeds), expected, strict=True):
            assert_matches(got, np.array(want, got.dtype), 0)


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize(
    ("record", "message"),
    [
        (example(f=[1.0]), "feature 'f' of record 1 has 1 values, not 2"),
        (example(fs=[1]), "feature 'fs' of record 1 is no float_list"),
        (
            field(1, field(1, field(1, b"fs") + field(2, b"\x12\6\n\xff\xff\xff\xff\x07"))),
            "1 is mal",
        ),
        (field(1, field(1, field(1, b"ss") + field(2, b"\n\6\n\xff\xff\xff\xff\x0f"))), "1 is mal"),
    ],
    ids=["count", "kind", "vast_floats", "vast_string"],
)
def test_an_error_names_the_feature_and_the_record(record, message, backend, tmp_path):
    *_, fetches = load(tmp_path, lambda x: io.parse_example(x, FEATURES), 1)
    with pytest.raises(headrace.InvalidArgumentError, match=message):
        headrace.load(tmp_path / "graph.pb", backend=backend).run(fetches, {"x:0": [b"", record]})
