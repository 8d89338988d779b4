"""Native Fourier transforms against NumPy's in float64, for every kind of length."""

import numpy as np
import pytest
from native_programs import run

# Direct, each radix, a small and a large prime factor, primes, and odd real lengths.
LENGTHS = [1, 2, 30, 33, 64, 66, 105, 128, 200, 286, 343, 400, 512, 401, 802, 1155, 4096]
EXACT = {"forward": np.fft.fftn, "backward": np.fft.ifftn, "from_real": np.fft.rfftn}


def check(kind, shape, axes, dtype=np.complex64):
    lengths = [shape[axis] for axis in axes]
    if kind == "to_real":
        shape = [n // 2 + 1 if axis == axes[-1] else n for axis, n in enumerate(shape)]
    real, imag = np.random.default_rng(0).standard_normal((2, *shape))
    x = (real + 1j * imag).astype(dtype)
    x = x.real.copy() if kind == "from_real" else x
    want = EXACT.get(kind, np.fft.irfftn)(x.astype(np.result_type(x, np.float64)), lengths, axes)
    (got,) = run(lambda b, x: b.fourier(kind, x, axes, lengths[-1]), [x])
    assert got.shape == want.shape
    assert np.abs(got - want).max() <= 12 * np.finfo(dtype).eps * np.abs(want).max()


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("kind", ["forward", "from_real", "to_real"])
def test_rows(kind, length):
    check(kind, (3, length), [1])


@pytest.mark.parametrize("kind", ["backward", "from_real", "to_real"])
@pytest.mark.parametrize(
    ("shape", "axes"), [((2, 26, 70), [1, 2]), ((72, 9, 6), [2, 0]), ((12, 40, 3), [1])]
)
def test_other_axes_in_float64(kind, shape, axes):
    check(kind, shape, axes, np.complex128)


def test_many_rows_go_slab_by_slab():
    check("from_real", (333, 512), [1])
