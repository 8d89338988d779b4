"""The loops of host kernels in generated code. The op cases hold them against TensorFlow too."""

import sys

import numpy as np
import pytest
import tensorflow as tf

from headrace.backends.native.host_loops import NativeRoutines
from headrace.dtypes import FLOAT32, INT64, STRING
from headrace.formats import example
from headrace.ops.arrays import sorted_segments
from headrace.ops.host_arrays import coordinates_of, vector
from headrace.ops.parsing.examples import feature_in

ROUTINES = NativeRoutines(None)
TYPES = {b"text": STRING, b"float": FLOAT32, b"int": INT64, b"absent": INT64}


def random_record(rng):
    record = tf.train.Example()
    features = record.features.feature
    values = {
        "text": ("bytes_list", lambda: rng.bytes(rng.choice([0, 3, 200]))),
        "float": ("float_list", rng.normal),
        "int": ("int64_list", lambda: int(rng.integers(-(2**63), 2**63)) >> int(rng.integers(64))),
        "unwanted": ("float_list", rng.normal),
    }
    for key, (kind, value) in values.items():
        if (count := rng.integers(-2, 4)) >= 0:
            getattr(features[key], kind).value.extend(value() for _ in range(count))
        elif count == -1:
            features.get_or_create(key)
    return record.SerializeToString(deterministic=True)


def assert_as_protobuf_reads(features, records):
    parsed = example.parse_examples(records)
    for (key, dtype), got in zip(TYPES.items(), features, strict=True):
        np.testing.assert_equal(got, feature_in(parsed, key.decode(), dtype))


def test_examples_are_read_as_protobuf_reads_them():
    rng = np.random.default_rng(0)
    records = [random_record(rng) for _ in range(100)]
    filled = [x for x in records if all(example.parse_examples([x])[0].values())]
    records += map(bytes.__add__, records[:20], filled)  # they merge, and the last key wins
    assert_as_protobuf_reads(ROUTINES.example_features(vector(records), TYPES), records)


def test_a_blank_feature_after_a_filled_one_is_left_to_numpy():
    filled, blank = tf.train.Example(), tf.train.Example()
    filled.features.feature["int"].int64_list.value.append(5)
    blank.features.feature.get_or_create("int")
    record = filled.SerializeToString() + blank.SerializeToString()
    assert ROUTINES.example_features(vector([record]), TYPES) is None


def test_a_damaged_example_is_refused_or_read_as_protobuf_reads_it():
    rng, refusals = np.random.default_rng(1), []
    for _ in range(2000):
        record = bytearray(random_record(rng) or b"\n")
        at = rng.integers(len(record))
        record[at : at + rng.choice([1, 1, 999])] = [rng.integers(128)] * rng.integers(2)
        features = ROUTINES.example_features(vector([bytes(record)]), TYPES)
        refusals.append(features is None)
        if features:
            assert_as_protobuf_reads(features, [bytes(record)])
    assert 100 < sum(refusals) < 1900


def test_a_parsed_string_belongs_to_its_array_alone():
    record = tf.train.Example()
    record.features.feature["text"].bytes_list.value.append(b"some words")
    parsed = ROUTINES.example_features(vector([record.SerializeToString()]), TYPES)[0][0]
    made = vector([b" ".join([b"some", b"words"])])
    counts = [sys.getrefcount(x.item()) for x in (parsed, made)]
    assert counts[0] == counts[1]


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.float32, np.float64])
def test_look_up(dtype):
    values, default = np.array([5, 6, 7], dtype), np.array(-1, dtype)
    for known, keys in [
        ({b"": 2, b"a\0": 0}, np.array([[b"a\0", b"a"], [b"", b"b"]], object)),
        ({-(2**31): 2, 1000: 0}, np.int32([[1000, 0], [-(2**31), 2]])),
        ({2**63 - 1: 2, -1: 0}, np.int64([[-1, 1], [2**63 - 1, 2**31]])),
    ]:
        found = ROUTINES.look_up(known, values, keys.T, default)
        np.testing.assert_equal(found, np.array([[5, 7], [-1, -1]], dtype), strict=True)


@pytest.mark.parametrize("size", [0, 1, 2, 63, 64, 5000])
def test_index_loops_give_what_numpy_does(size):
    rng = np.random.default_rng(size)
    small = rng.integers(0, 4, size)
    np.testing.assert_equal(ROUTINES.coordinates(small), coordinates_of(small, None))


@pytest.mark.parametrize("word", ["Sum", "Mean", "SqrtN"])
@pytest.mark.parametrize("row", [(), (0,), (8,), (3, 7)])
def test_sums_of_segments(word, row):
    data = np.random.default_rng(0).integers(-9, 9, (5, *row)).astype(np.float32)
    indices, ids = np.int32([4, 0, 0, 2, 3, 1]), np.int64([1, 1, 1, 4, 5, 5])
    want = sorted_segments.reduce_sparse_segments(word, data, indices, ids, routines=None)
    np.testing.assert_equal(ROUTINES.sum_segments(data, indices, ids, word), want, strict=True)
    for wrong in (indices + 1, ids), (indices - 1, ids), (indices, ids[::-1]), (indices, ids - 2):
        assert ROUTINES.sum_segments(data, *wrong, word) is None


def test_a_long_segment_does_not_drift():
    data, zeros = np.float32([0.1]), np.zeros(100_000, np.int64)
    sums = sorted_segments.reduce_sparse_segments("Sum", data, zeros, zeros, routines=ROUTINES)
    np.testing.assert_allclose(sums, [1e4], 1e-6)
