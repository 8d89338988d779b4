"""Products of narrow operands, on each instruction set that this machine can run."""

import numpy as np
import pytest
from native_programs import normal, program_of, run

from headrace.backends.cpu.backend import NativeBackend
from headrace.backends.cpu.codegen import toolchain
from headrace.backends.cpu.guard_pages import GuardedBackend
from headrace.backends.cpu.target import Target, host_target
from headrace.backends.interface import Numerics
from headrace.backends.reference import ReferenceBackend
from headrace.dtypes import FLOAT16, FLOAT32, INT8, INT32, INT64, UINT8, bfloat16

BFLOAT16 = bfloat16()
AVX2 = "avx,avx2,fma,f16c"
AVX512 = f"{AVX2},avx512f,avx512bw,avx512dq,avx512vl"
FEATURES = {"baseline": "", "avx2": AVX2, "avx_vnni": f"{AVX2},avxvnni", "avx512": AVX512}


@pytest.fixture(params=["host", *FEATURES])
def backend(request, monkeypatch):
    target = host_target()
    if request.param != "host":
        wanted = FEATURES[request.param].split(",") if FEATURES[request.param] else []
        if not all(map(target.has, wanted)):
            pytest.skip(f"this processor lacks {request.param}")
        target = Target.of(target.triple, "generic", ",".join(f"+{x}" for x in wanted))
    monkeypatch.setattr(NativeBackend, "target", target)
    return GuardedBackend("after")


def whole_range(dtype, *shape):
    """With runs of the extremes, whose pairs would saturate 16 bits."""
    limits, rng = np.iinfo(dtype), np.random.default_rng(shape)
    x = rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    x[0], x[..., 0], x[-1], x[..., -1] = limits.min, limits.min, limits.max, limits.max
    return x


def stored_bytes(build, inputs, weights, backend=None):
    compiled = (backend or NativeBackend()).compile(program_of(build, inputs, weights))
    return sum(x.compute(x.sources(weights)).nbytes for x in compiled.binary.transforms)


def agree(build, inputs, weights, backend, tolerance=0.0):
    (want,) = run(build, inputs, weights, ReferenceBackend())
    (got,) = run(build, inputs, weights, backend)
    assert got.dtype == want.dtype
    np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * np.abs(want).max())


@pytest.mark.parametrize(
    ("left", "right", "sums", "rows", "terms", "columns"),
    [
        (INT8, INT8, INT32, 19, 131, 70),
        (UINT8, INT8, FLOAT32, 1, 256, 48),
        (UINT8, UINT8, INT64, 5, 1301, 9),
        (INT8, UINT8, INT32, 40, 3, 33),
    ],
)
def test_bytes_multiply_exactly(backend, left, right, sums, rows, terms, columns):
    def build(b, x, w):
        return b.dot(b.convert(x, sums), b.convert(w, sums))

    x, w = whole_range(left, rows, terms), whole_range(right, terms, columns)
    agree(build, [x], [w], backend)


def test_batches_of_bytes_that_are_both_inputs(backend):
    def build(b, x, y):
        return b.dot(b.convert(x, INT32), b.transpose(b.convert(y, INT32), (0, 2, 1)), batch=1)

    agree(build, [whole_range(INT8, 3, 7, 22), whole_range(INT8, 3, 18, 22)], [], backend)


def test_a_padded_convolution_of_bytes(backend):
    def build(b, x, w):
        padded = b.pad(b.convert(x, INT32), [0, 1, 1, 0], [0, 1, 1, 0], 0)
        return b.conv(padded, b.convert(w, INT32), [2, 1], [1, 1])

    agree(build, [whole_range(INT8, 2, 9, 8, 3)], [whole_range(INT8, 3, 3, 3, 20)], backend)


def test_int32_products_wrap(backend):
    x, w = whole_range(INT32, 9, 40), whole_range(INT32, 40, 21)
    agree(lambda b, x, w: b.dot(x, w), [x], [w], backend)


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16, INT8, UINT8])
def test_narrow_weights_give_the_widened_ones_answer(backend, dtype):
    def build(b, x, w):
        return b.dot(x, b.transpose(b.convert(w, FLOAT32), (1, 0)))

    w = whole_range(dtype, 50, 1100) if dtype.kind in "iu" else normal(50, 1100).astype(dtype)
    agree(build, [normal(11, 1100)], [w], backend, 1e-6)


def test_both_operands_in_bfloat16(backend):
    x, w = normal(9, 1203).astype(BFLOAT16), normal(1203, 20).astype(BFLOAT16)
    agree(lambda b, x, w: b.dot(b.widen(x), b.widen(w)), [x], [w], backend, 1e-6)


def dequantized(b, x, w, scales):
    return b.dot(x, b.transpose(b.convert(w, FLOAT32) * scales[:, None], (1, 0)))


def looked_up(b, x, w, scales):
    return b.gather(b.convert(w, FLOAT32) * scales[:, None], b.convert(x[0] * 10, INT32))


@pytest.mark.parametrize("build", [dequantized, looked_up])
def test_int8_weights_with_scales_stay_narrow(build):
    weights = [whole_range(INT8, 96, 128), normal(96) / 1000]
    agree(build, [normal(3, 128)], weights, NativeBackend(), 1e-6)
    assert stored_bytes(build, [normal(3, 128)], weights) < 1.1 * weights[0].nbytes


def test_sums_before_their_scales_do_not_overflow():
    weights = [whole_range(INT8, 96, 128), normal(96) * 1e-6]
    agree(dequantized, [normal(3, 128) * 1e37], weights, NativeBackend(), 1e-6)


def test_bfloat16_weights_stay_narrow():
    x, w = normal(3, 128).astype(BFLOAT16), normal(128, 96).astype(BFLOAT16)
    assert stored_bytes(lambda b, x, w: b.dot(x, w), [x], [w]) == w.nbytes


def test_arm_takes_its_dot_product(monkeypatch):
    target = Target.of("aarch64-unknown-linux-gnu", "generic", "+neon,+dotprod")
    monkeypatch.setattr(NativeBackend, "target", target)
    program = program_of(
        lambda b, x, w: b.dot(b.convert(x, INT32), b.convert(w, INT32)),
        [whole_range(UINT8, 8, 64)],
        [whole_range(INT8, 64, 32)],
    )
    assert "sdot" in toolchain.assembly(NativeBackend().generate(program).text, target)


def layer(b, x, w):
    return b.dot(x, w) if w.rank == 2 else b.conv(x, w, [2, 2], [1, 1])


@pytest.mark.parametrize(("precision", "error"), [("bfloat16", 2**-8), ("int8", 2**-6)])
@pytest.mark.parametrize(
    ("x", "w"),
    [((5, 130), (130, 200)), ((2, 7, 9, 128), (1, 1, 128, 130)), ((2, 9, 9, 30), (3, 3, 30, 64))],
)
def test_a_lower_precision_costs_its_rounding_only(backend, precision, error, x, w):
    """Rows and columns differ widely in size, so each needs its own scale."""
    by_row, by_column = np.logspace(-9, 9, x[0], dtype="f"), np.logspace(-6, 6, w[-1], dtype="f")
    by_row = by_row.reshape(-1, *[1] * (len(x) - 1))
    inputs, weights = [normal(*x) * by_row], [normal(*w) * by_column]
    backend.numerics = Numerics(precision=precision)
    (want,), (got,) = (run(layer, inputs, weights, each) for each in (ReferenceBackend(), backend))
    want, got = (each / by_row / by_column for each in (want, got))
    assert np.linalg.norm(got - want) < error * np.linalg.norm(want)


@pytest.mark.parametrize(("precision", "share"), [("bfloat16", 0.5), ("int8", 0.27)])
def test_a_lower_precision_shrinks_large_weights_only(precision, share):
    backend = NativeBackend(numerics=Numerics(precision=precision))
    large, small = normal(256, 192), normal(32, 48)
    assert stored_bytes(layer, [normal(2, 256)], [large], backend) <= share * large.nbytes
    assert stored_bytes(layer, [normal(2, 32)], [small], backend) == small.nbytes


def test_in_int8_a_row_of_zeros_or_with_a_nan_keeps_to_itself():
    backend, x, w = (
        NativeBackend(numerics=Numerics(precision="int8")),
        normal(4, 128),
        normal(128, 128),
    )
    (alone,) = run(layer, [x[:1]], [w], backend)
    x[1], x[2, 5], x[3, 7] = 0, np.nan, np.inf
    (got,) = run(layer, [x], [w], backend)
    np.testing.assert_array_equal(got[:2], [alone[0], np.zeros(128)])
    assert np.isnan(got[2:]).all()
