import numpy as np
import tensorflow as tf
from op_cases import Case, Program, Refused, f32, i32, i64, normal, strings

v1, raw = tf.compat.v1, tf.raw_ops
SHAPE = i32([3, 7])
SEED = {"seed": i32([5, -6])}
KEY = {"key": np.uint64([2**63 + 9]), "counter": np.uint64([2**64 - 2, 4]), "alg": i32(1)}
ALPHAS = f32([0.2, 0.9, 1, 1.5, 4, 30, 1000])
RATES = f32([0, 0.3, 4, 9.9, 10, 55, 4000])
TRIALS = {"counts": f32([0, 5, 9, 40, 40, 900, 7]), "probs": f32([0.5, 0.3, 1, 0.4, 0.9, 0.7, 0])}
LOGITS = f32([[0, 1, -np.inf, 2, np.nan], [50, 49, 48, 47, -3]])


def seeded(op, label, options=None, **arguments):
    """Two calls, as the second shows how far the first moved the stream."""
    case = Case(op, label, seed=11, seed2=-3, options=options, **arguments)
    case.calls *= 2
    return case


def alike_in_distribution(got, want):
    """The quartiles of each kind of sample agree to well within their spread."""
    assert (got[0].shape, got[0].dtype) == (want[0].shape, want[0].dtype)
    samples = tuple(range(max(want[0].ndim - 1, 1)))
    ours, theirs = (np.quantile(x[0], [0.25, 0.5, 0.75], axis=samples) for x in (got, want))
    assert (np.abs(ours - theirs) < 0.15 * want[0].std(samples)).all()


def unrelated(got, want):
    first, second = got
    assert (first != second).mean() > 0.9 and (first != want[0]).mean() > 0.9
    alike_in_distribution([first.astype(float)], [want[0].astype(float)])


def unseeded(op, dtype):
    def build(shape):
        return [getattr(raw, op)(shape=shape, dtype=dtype) for _ in range(2)]

    return Program(op, "unseeded", build, [(i32([20000]),)], compare=unrelated)


def bounds(mean, spread, low, high, name="stdevs"):
    return {"means": f32(mean), name: f32(spread), "minvals": f32(low), "maxvals": f32(high)}


BOXES = {"image_size": i32([90, 120, 3]), "bounding_boxes": f32([[[0.1, 0.2, 0.6, 0.7]]])}
ON_HOST = {"host": True}

SEEDED = [
    *(
        seeded(op, dtype, shape=SHAPE, dtype=dtype)
        for op in ("RandomUniform", "RandomStandardNormal", "TruncatedNormal")
        for dtype in ("float32", "float64", "float16")
    ),
    seeded("RandomUniform", "bfloat16_scalar", shape=i64([]), dtype=tf.bfloat16),
    seeded("TruncatedNormal", "empty", shape=i32([0, 2]), dtype=tf.float32),
    Refused("RandomUniform", "negative", shape=i32([-1]), dtype=tf.float32),
    unseeded("RandomUniform", tf.float32),
    unseeded("NonDeterministicInts", tf.int64),
    seeded("RandomUniformInt", "int32", shape=SHAPE, minval=i32(-(2**31)), maxval=i32(2**30)),
    seeded("RandomUniformInt", "int64", shape=SHAPE, minval=i64(-5), maxval=i64(2**40)),
    seeded("RandomUniformInt", "empty", shape=i32([0]), minval=i32(0), maxval=i32(0)),
    Refused("RandomUniformInt", "no_range", shape=SHAPE, minval=i32(3), maxval=i32(3)),
    seeded("RandomShuffle", "rows", value=normal(10, 2)),
    seeded("RandomShuffle", "strings", value=strings(list("abcdef"))),
    seeded("RandomShuffle", "scalar", value=f32(1)),
    seeded("Multinomial", "not_finite", logits=LOGITS, num_samples=i32(9)),
    seeded("Multinomial", "one", logits=normal(1, 99), num_samples=i32(1), output_dtype=tf.int32),
    Refused("Multinomial", "no_classes", logits=normal(2, 0), num_samples=i32(1)),
    seeded("RandomGamma", "all_regimes", shape=i32([20]), alpha=ALPHAS),
    seeded("RandomPoissonV2", "all_regimes", shape=i32([20]), rate=RATES),
    seeded("RandomPoisson", "retired", {"producer": 24}, shape=i32([2]), rate=RATES),
    *(
        seeded("ParameterizedTruncatedNormal", label, shape=SHAPE, **bounds(*parameters))
        for label, parameters in {
            "wide": (1, 2, -3, 4),
            "narrow": (0, 1, 0.5, 0.9),
            "tail": (0, 1, -np.inf, -2),
        }.items()
    ),
    Refused("ParameterizedTruncatedNormal", "no_range", shape=SHAPE, **bounds(0, 1, 2, 1)),
    seeded("SampleDistortedBoundingBox", "plain", ON_HOST, **BOXES, min_object_covered=0.9),
    seeded("SampleDistortedBoundingBoxV2", "plain", ON_HOST, **BOXES, min_object_covered=f32(0.5)),
    Refused(
        "SampleDistortedBoundingBox", "no_boxes", **BOXES | {"bounding_boxes": normal(1, 0, 4)}
    ),
]

STATELESS = [
    *(
        Case(f"Stateless{name}{version}", dtype, shape=SHAPE, dtype=dtype, **source)
        for version, source in (("", SEED), ("V2", KEY))
        for name, dtype in (
            ("RandomUniform", "float32"),
            ("RandomNormal", "float64"),
            ("TruncatedNormal", "float32"),
            ("RandomUniformFullInt", "int64" if version else "uint32"),
        )
    ),
    Refused("StatelessRandomUniform", "long_seed", shape=SHAPE, seed=i32([1, 2, 3])),
    Refused("StatelessRandomUniformV2", "threefry", shape=SHAPE, **KEY | {"alg": i32(2)}),
    Refused("StatelessRandomUniformV2", "no_algorithm", shape=SHAPE, **KEY | {"alg": i32(7)}),
    Case("StatelessRandomUniformInt", "int32", shape=SHAPE, **SEED, minval=i32(-4), maxval=i32(9)),
    Case("StatelessRandomUniformIntV2", "int64", shape=SHAPE, **KEY, minval=i64(1), maxval=i64(99)),
    Case("StatelessRandomGetAlg", "philox"),
    Case("StatelessRandomGetKeyCounter", "int64", seed=i64([2**40, -1])),
    Case("StatelessRandomGetKeyCounterAlg", "int32", **SEED),
    Case("StatelessShuffle", "rows", value=normal(9, 2), **KEY),
    Case("StatelessShuffle", "empty", value=normal(0, 2), **KEY),
    Case("StatelessMultinomial", "plain", logits=LOGITS, num_samples=i32(5), **SEED),
    Case("StatelessRandomGammaV2", "all_regimes", shape=SHAPE, alpha=ALPHAS, **SEED),
    Case("StatelessRandomGammaV3", "float64", shape=SHAPE, alpha=ALPHAS.astype(float), **KEY),
    Refused("StatelessRandomGammaV2", "misfit", shape=i32([3, 2]), alpha=ALPHAS, **SEED),
    Case("StatelessRandomPoisson", "all_regimes", shape=SHAPE, lam=RATES, dtype=tf.int32, **SEED),
    Case("StatelessRandomBinomial", "all_regimes", shape=i32([20, 7]), **TRIALS, **SEED),
    Case(
        "StatelessParameterizedTruncatedNormal",
        "one_batch",
        shape=SHAPE,
        **SEED,
        **bounds(1, 2, 0, 9, "stddevs"),
    ),
    Case(
        "StatelessParameterizedTruncatedNormal",
        "few_batches",
        shape=i32([5, 3]),
        **SEED,
        **bounds(0, [1, 2, 3], [-2, 1, 9], [3, 2, np.inf], "stddevs"),
    ),
    # With many batches, TensorFlow's stream depends on how many threads it has.
    Case(
        "StatelessParameterizedTruncatedNormal",
        "many_batches",
        shape=i32([100, 40, 3]),
        **SEED,
        **bounds(np.zeros((40, 1)), [1, 2, 3], [-2, 1, 9], [3, 2, np.inf], "stddevs"),
        options={"compare": alike_in_distribution, "resize": False},
    ),
    Case(
        "StatelessSampleDistortedBoundingBox",
        "whole_image",
        **BOXES | {"bounding_boxes": normal(1, 0, 4)},
        min_object_covered=f32(0.3),
        use_image_if_no_bounding_boxes=True,
        **SEED,
        options=ON_HOST,
    ),
]


def generator(op, label="plain", state=(-300, 7, 42), options=None, **arguments):
    """The op's result and the state that it leaves, twice. The low counter word soon overflows."""

    def build():
        # TensorFlow's binomial loses its update if the variable shares a constant's buffer.
        variable = v1.Variable(tf.constant(i64(state)) + 0, use_resource=True)
        result = getattr(raw, op)(resource=variable.handle, **arguments)
        with tf.control_dependencies([result]):
            return result, variable.read_value()

    return Program(op, label, build, [(), ()], **(options or {}))


PHILOX = {"algorithm": 1, "shape": SHAPE}
GENERATORS = [
    generator("RngSkip", algorithm=1, delta=5),
    generator("RngReadAndSkip", alg=1, delta=2**50),
    generator("RngReadAndSkip", "short_state", (1, 2), {"error": True}, alg=1, delta=1),
    generator("StatefulUniform", **PHILOX),
    generator("StatefulUniformFullInt", **PHILOX),
    generator("StatefulUniformInt", **PHILOX, minval=i64(-3), maxval=i64(50)),
    generator("StatefulStandardNormal", state=(1, 5, 6, 7), options={"producer": 28}, shape=SHAPE),
    generator("StatefulStandardNormalV2", **PHILOX),
    generator("StatefulTruncatedNormal", **PHILOX),
    generator("StatefulRandomBinomial", **PHILOX, **TRIALS),
]

INDEX_SHUFFLES = [
    case("RandomIndexShuffle", label, index=index, seed=seed, max_index=last, rounds=rounds)
    for case, label, index, seed, last, rounds in [
        (Case, "whole", np.arange(500, dtype=np.int32), i64([1, -2, 3]), np.int32(499), 4),
        (Case, "scalar", np.uint64(7), i64([9, 2**40, 5]), np.uint64(2**64 - 1), 40),
        (Case, "rows", i64(5), i64([[1, 2, 3], [4, 5, 6]]), i64([2**16 + 1, 2**35]), 8),
    ]
]

CASES = INDEX_SHUFFLES + SEEDED + STATELESS + GENERATORS
