"""Both ways to sort give NumPy's stable order."""

import numpy as np
import pytest
from native_programs import run

DTYPES = [np.float32, np.float64, np.float16, np.int8, np.uint8, np.int16, np.uint32, np.int64]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("length", "count"), [(9, 9), (700, 3), (700, 200), (700, 700)])
def test_order(dtype, length, count):
    rng = np.random.default_rng(0)
    if np.issubdtype(dtype, np.floating):
        special = [0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf] * 8
        values = np.array([*special, *rng.standard_normal(300)], dtype)
    else:
        limits = np.iinfo(dtype)
        values = rng.integers(limits.min, limits.max, 300, dtype, endpoint=True)
    x = rng.choice(values, (5, length))
    (got,) = run(lambda b, x: b.argsort(x, count), [x])
    np.testing.assert_array_equal(got, np.argsort(x, kind="stable")[:, :count])


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int8, np.uint16, np.int64])
def test_the_first_few_of_a_long_row_are_those_of_a_stable_sort(dtype):
    rng = np.random.default_rng(0)
    keys = rng.integers(-100, 100, (4, 1003)).astype(dtype)
    keys[1] = np.sort(keys[1])[::-1]
    if keys.dtype.kind == "f":
        keys[2, :500], keys[3, 3:] = np.nan, np.nan
    (order,) = run(lambda b, x: b.argsort(x, 7), [keys])
    np.testing.assert_array_equal(order, np.argsort(keys, kind="stable")[:, :7])
