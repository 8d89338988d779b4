"""Fast algorithms change rounding alone: errors stay where their causes are, and grow slowly."""

import functools

import numpy as np
import pytest
from native_programs import everything_in, normal, planned, program_of, run

from headrace.backends.cpu.backend import NativeBackend
from headrace.backends.cpu.microkernels.epilogues import row_condition
from headrace.backends.cpu.passes import winograd
from headrace.backends.cpu.schedule.loops import Nest
from headrace.backends.interface import Deadline
from headrace.backends.reference import ReferenceBackend
from headrace.ir import sizes
from headrace.ir.builder import Builder

LOWEST = np.finfo(np.float32).min
SHAPES = {
    "3x3": ((2, 22, 19, 96), (3, 3, 96, 96)),
    "5x5": ((1, 20, 20, 96), (5, 5, 96, 80)),
    "1-d": ((2, 301, 160), (3, 160, 136)),
}


def convolve(b, x, w):
    margins = [0, *(int(taps) // 2 for taps in w.shape[:-2]), 0]
    return b.conv(b.pad(x, margins, margins), w, [1] * (x.rank - 2), [1] * (x.rank - 2))


def ordinary(kind):
    image, filters = SHAPES[kind]
    return np.maximum(normal(*image), 0), normal(*filters, seed=1) / 32


@functools.cache
def compiled(kind):
    x, w = ordinary(kind)
    program = program_of(convolve, [x], [w])
    assert any(step.op == "mix" for step in winograd.use_winograd(program).body.walk())
    return NativeBackend().compile(program)


def assert_local(kind, x, w):
    """Each output is right to the rounding of its own terms. One program serves all weights."""
    executable = compiled(kind)
    (got,) = executable.specialize({})(executable.prepare([w]), [x], Deadline(), None)
    want, reach = (
        run(convolve, [f(x.astype(float))], [f(w.astype(float))], ReferenceBackend())[0]
        for f in (np.positive, np.abs)
    )
    is_finite = np.isfinite(want)
    np.testing.assert_array_equal(got[~is_finite], want[~is_finite])
    assert (abs(got[is_finite] - want[is_finite]) <= 2e-5 * reach[is_finite]).all()


@pytest.mark.parametrize("kind", SHAPES)
@pytest.mark.parametrize("outlier", [300, -9999, 1e9, 1e30, np.nan, np.inf])
@pytest.mark.parametrize("channels", [slice(None), 7])
def test_an_extreme_pixel_stays_inside_its_windows(kind, outlier, channels):
    x, w = ordinary(kind)
    pixels = x.reshape(-1, x.shape[-1])
    pixels[[0, 131, 252, -1], channels] = outlier
    assert_local(kind, x, w)


@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_an_outlier_is_judged_by_its_neighbours(scale):
    x, w = ordinary("3x3")
    x[0, 9, 9] = 1e6
    x[1, :11] *= 1e6
    x[1, 15:] = 0
    assert_local("3x3", x * np.float32(scale), w)


def test_outliers_behind_a_filters_mask_are_not_felt():
    x, w = ordinary("3x3")
    x[:, 10:], w[2] = 1e9, 0
    assert_local("3x3", x, w)


def test_a_channel_in_large_units_hides_no_outlier():
    x, w = ordinary("3x3")
    x[..., 0], w[:, :, 0] = 1e5, w[:, :, 0] / 1e5
    x[0, 9, 9, 1] = -9999
    assert_local("3x3", x, w)


@pytest.mark.parametrize("outlier", [1e9, 1e36, np.nan, -np.inf])
@pytest.mark.parametrize("place", [(0, 0, 3, 5), (2, 2, ..., 5), (..., 3, 5), (1, 1)], ids=str)
def test_an_extreme_weight_reaches_only_the_outputs_that_use_it(outlier, place):
    x, w = ordinary("3x3")
    w[place] = outlier
    x[0, 4:9, 4:9] = 0
    assert_local("3x3", x, w)


def test_ordinary_data_need_no_direct_convolution():
    def spoiled(b, x, w):
        return winograd._spoiled(b, b.pad(x, [0, 1, 1, 0], [0, 1, 1, 0]), w, (6, 6), (4, 4))

    x, w = np.maximum(normal(1, 24, 24, 64) - 1, 0), normal(3, 3, 64, 64)
    w[abs(w) < 1.5] = 0
    assert not run(spoiled, [x], [w])[0].any()
    x[0, 9, 9] = np.nan
    assert run(spoiled, [x], [w])[0].sum() == 4 * 4


@pytest.mark.parametrize(
    "finish",
    [
        lambda b, y, x: b.maximum(y + 1, 0),
        lambda b, y, x: b.sum(y, [1, 2]),
        lambda b, y, x: y[:, ::2],
        lambda b, y, x: y + x @ b.const(normal(96, 96)),
        lambda b, y, x: x @ b.const(normal(96, 96)) + y,
    ],
)
def test_the_direct_convolution_is_skipped_whatever_follows(finish):
    x, w = ordinary("3x3")
    steps = planned(lambda b, x, w: finish(b, convolve(b, x, w), x), [x], [w])
    products = [x for x in everything_in(steps) if isinstance(x, Nest) and x.matmul]
    (direct,) = (x for x in products if len(x.matmul.contracted) == 3)
    assert row_condition(direct)


@pytest.mark.parametrize(
    ("x", "w", "scale"),
    [
        (np.inf, 1e-30, 1e-30),
        (LOWEST, 2, 0.125),
        (0, 1e30, 1e30),
        (1e-30, 1e20, 1e20),
        (1, 1, np.inf),
    ],
)
def test_a_scale_moves_no_nan_and_no_infinity(x, w, scale):
    left, right = np.zeros((8, 40), np.float32), np.zeros((40, 16), np.float32)
    left[:, 3], right[3], scales = x, w, np.full(16, scale, np.float32)
    (got,) = run(lambda b, x, w, s: (x @ w) * s, [left], [right, scales])
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(got, (left @ right) * scales, 1e-6)


LONG = 300_001
SUMS = {
    "matrices": (lambda b, x, y: x @ y, (5, LONG), (LONG, 4)),
    "matrix_vector": (lambda b, x, y: x @ y, (3, LONG), (LONG, 1)),
    "vector_matrix": (lambda b, x, y: x @ y, (1, LONG), (LONG, 8)),
    "convolution": (
        lambda b, x, y: b.conv(x, y, [1, 1], [1, 1]),
        (1, 301, 203, 5),
        (300, 201, 5, 4),
    ),
    "depthwise": (lambda b, x, y: b.conv(x, y, [1, 1], [1, 1]), (1, 201, 200, 2), (200, 200, 1, 2)),
    "columns": (lambda b, x: b.sum(x, [0]), (LONG, 8)),
    "apart": (lambda b, x: b.sum(x, [0, 2]), (127, 2, 8000)),
}


@pytest.mark.parametrize("name", SUMS)
@pytest.mark.parametrize("mode", ["reference", "fixed", "symbolic"])
def test_a_long_sum_does_not_drift(name, mode):
    """Equal terms all round the same way. Added in one chain, these are off by up to 3e-3."""
    build, *shapes = SUMS[name]
    inputs, b = [np.full(shape, 0.1, np.float32) for shape in shapes], Builder()
    long = {f"n{n}": n for shape in shapes for n in shape if n > 100 and mode == "symbolic"}
    opened = [
        tuple(sizes.symbol(f"n{n}", n) if f"n{n}" in long else n for n in shape) for shape in shapes
    ]
    program = b.finish([build(b, *(b.parameter(inputs[0].dtype, s) for s in opened))], list(long))
    executable = (ReferenceBackend() if mode == "reference" else NativeBackend()).compile(program)
    (got,) = executable.specialize(long)(executable.prepare([]), inputs, Deadline(), None)
    (want,) = run(build, [x.astype(float) for x in inputs], backend=ReferenceBackend())
    np.testing.assert_allclose(got, want, 1e-5)


@pytest.mark.parametrize("depth", [1025, 1536, 2050])
def test_a_product_in_blocks_takes_each_term_once(depth):
    x, w = (np.round(normal(*shape) * 4) for shape in [(11, depth), (depth, 37)])
    np.testing.assert_array_equal(run(lambda b, x, w: x @ w, [x], [w])[0], x @ w)
