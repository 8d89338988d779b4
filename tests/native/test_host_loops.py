"""The loops of host kernels in generated code. The op cases hold them against TensorFlow too."""

import numpy as np
import pytest

from headrace.backends.native.host_loops import NativeRoutines
from headrace.ops.arrays import sorted_segments
from headrace.ops.host_arrays import coordinates_of

ROUTINES = NativeRoutines(None)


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
