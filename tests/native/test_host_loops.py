"""The loops of host kernels in generated code. The op cases hold them against TensorFlow too."""

import numpy as np
import pytest

from headrace.backends.native.host_loops import NativeRoutines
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
