"""The error of each function, in units in the last place, against a wider type."""

import math

import numpy as np
import pytest
from native_programs import run

TINY = np.finfo(np.float32).tiny

FUNCTIONS = {
    "exp": (np.exp, 1.5),
    "expm1": (np.expm1, 2),
    "log": (np.log, 1.5),
    "log1p": (np.log1p, 2),
    "tanh": (np.tanh, 3),
    "logistic": (lambda x: 1 / (1 + np.exp(-x)), 4),
    "erf": (np.vectorize(math.erf), 7),
    "erfc": (np.vectorize(math.erfc), 7),
    "sin": (np.sin, 2.5),
    "cos": (np.cos, 2.5),
}
SPECIAL = [0.0, -0.0, 1.0, -1.0, 2.0, -2.0, 0.5, -3.0, 88.72, -87.3, 1e30, np.inf, -np.inf, np.nan]


def samples(seed):
    """Every exponent, and densely where the functions bend."""
    rng = np.random.default_rng(seed)
    anywhere = rng.integers(0, 1 << 32, 60_000, np.uint32).view(np.float32)
    near = [rng.uniform(-limit, limit, 30_000) for limit in (1.5, 10, 100, 1e5)]
    x = np.concatenate([anywhere, np.float32([*SPECIAL, *np.concatenate(near)])])
    return x[~((np.abs(x) < TINY) & (x != 0))]


def assert_within(got, exact, ulps):
    want, tiny = exact.astype(got.dtype), np.finfo(got.dtype).tiny
    is_normal = np.isfinite(want) & (np.abs(want) >= 2 * tiny)
    error = np.abs(got[is_normal] - exact[is_normal]) / np.spacing(np.abs(want[is_normal]))
    assert error.max() <= ulps
    np.testing.assert_allclose(got[~is_normal], want[~is_normal], rtol=0, atol=2 * tiny)
    is_zero = exact == 0
    np.testing.assert_array_equal(got[is_zero], 0)
    np.testing.assert_array_equal(np.signbit(got[is_zero]), np.signbit(exact[is_zero]))


@pytest.mark.parametrize("target", ["host", "baseline"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_unary(name, target, monkeypatch):
    monkeypatch.setenv("HEADRACE_TARGET", target)
    x, (exact, ulps) = samples(0), FUNCTIONS[name]
    (got,) = run(lambda b, x: b.elementwise(name, x), [x])
    with np.errstate(all="ignore"):
        assert_within(got, exact(x.astype(np.float64)), ulps)


@pytest.mark.parametrize(
    ("name", "exact", "ulps"), [("pow", np.power, 2), ("atan2", np.arctan2, 3)]
)
def test_binary(name, exact, ulps):
    rng = np.random.default_rng(1)
    grid = np.float32(np.meshgrid(SPECIAL, SPECIAL)).reshape(2, -1)
    moderate = np.float32([rng.uniform(0, 4, 50_000), rng.uniform(-60, 60, 50_000)])
    wild = [rng.permutation(samples(seed))[:100_000] for seed in (2, 3)]
    x, y = np.concatenate([grid, moderate, wild], 1)
    (got,) = run(lambda b, x, y: b.elementwise(name, x, y), [x, y])
    with np.errstate(all="ignore"):
        assert_within(got, exact(x.astype(np.float64), y.astype(np.float64)), ulps)


def test_every_float16_converts_exactly():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        between = (halves[:-1].astype(np.float32) + halves[1:]) / 2  # the ties
        wide = np.concatenate([between, np.nextafter(between, 0), samples(4)])
        want = halves.astype(np.float32), wide.astype(np.float16)
    got = run(lambda b, h, x: (b.convert(h, x.dtype), b.convert(x, h.dtype)), [halves, wide])
    for ours, theirs in zip(got, want):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def test_a_long_sum_does_not_drift():
    x = np.full(3_000_017, 0.1, np.float32)
    (total,) = run(lambda b, x: b.sum(x), [x])
    assert total == pytest.approx(x.sum(dtype=np.float64), rel=2e-5)


@pytest.mark.skipif(np.finfo(np.longdouble).nmant <= 52, reason="needs a type wider than float64")
@pytest.mark.parametrize(
    ("name", "ulps"), [("exp", 1.5), ("log", 1.5), ("tanh", 3), ("logistic", 3)]
)
def test_float64(name, ulps):
    rng = np.random.default_rng(5)
    anywhere = rng.integers(0, 1 << 64, 50_000, np.uint64).view(np.float64)
    near = [rng.uniform(-limit, limit, 50_000) for limit in (2, 30, 750)]
    x = np.concatenate([SPECIAL, anywhere[~(np.abs(anywhere) < 1e-307)], *near])
    (got,) = run(lambda b, x: b.elementwise(name, x), [x])
    with np.errstate(all="ignore"):
        assert_within(got, FUNCTIONS[name][0](x.astype(np.longdouble)), ulps)


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_sines_of_huge_arguments(name):
    rng = np.random.default_rng(0)
    x = np.float32(rng.choice([-1, 1], 200_000) * 2 ** rng.uniform(19, 127.99, 200_000))
    x[:2] = 16367173 * 2.0**72, np.finfo(np.float32).max  # the nearest to a multiple of pi / 2
    (got,) = run(lambda b, x: getattr(b, name)(x), [x])
    want = np.array([*map(getattr(math, name), x.tolist())])
    assert np.max(np.abs(got - want) / np.spacing(np.float32(np.abs(want)))) <= 2.5
