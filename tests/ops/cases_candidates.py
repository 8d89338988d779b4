import numpy as np
import tensorflow as tf
from op_cases import Case, Program, Refused, i64, integers, normal, scratch_file

TRUE = integers(0, 40, 5, 2, dtype=np.int64)
COUNTS = [float(1 + i * i % 17) for i in range(40)]
VOCABULARY = scratch_file("counts.csv", "".join(f"w,{n}\n" for n in COUNTS).encode()).item()


def sampler(kind, label, options=None, **arguments):
    """Three calls, which show how far each moves the stream, and what is learned."""
    usual = {"true_classes": TRUE, "num_true": 2, "num_sampled": 12, "unique": True}
    case = Case(
        f"{kind}CandidateSampler", label, seed=3, seed2=8, options=options, **usual | arguments
    )
    case.calls *= 3
    return case


def sampled_softmax(x, labels):
    weights, biases = tf.constant(normal(40, 3)), tf.constant(normal(40))
    return tf.nn.sampled_softmax_loss(weights, biases, labels, x, 20, 40, num_true=2, seed=5)


CASES = [
    *(
        sampler(kind, "unique" if unique else "repeating", unique=unique, range_max=40)
        for kind in ("Uniform", "LogUniform", "LearnedUnigram")
        for unique in (True, False)
    ),
    sampler("ThreadUnsafeUnigram", "unique", range_max=40),
    sampler("Uniform", "vast", range_max=2**50 + 3),
    sampler("Uniform", "too_few", {"error": True}, range_max=40, num_sampled=41),
    sampler("LogUniform", "columns", {"error": True}, range_max=40, num_true=3),
    sampler("LogUniform", "out_of_range", {"error": True}, range_max=20),
    sampler("FixedUnigram", "listed", range_max=40, unigrams=COUNTS, distortion=0.75),
    sampler("FixedUnigram", "reserved", range_max=43, unigrams=COUNTS, num_reserved_ids=3),
    sampler("FixedUnigram", "shard", range_max=40, unigrams=COUNTS * 2, num_shards=2, shard=1),
    sampler("FixedUnigram", "file", {"host": True}, range_max=40, vocab_file=VOCABULARY),
    sampler("FixedUnigram", "miscounted", {"error": True}, range_max=41, unigrams=COUNTS),
    sampler("All", "plain", num_sampled=40),
    Case(
        "ComputeAccidentalHits",
        "some",
        true_classes=TRUE,
        sampled_candidates=TRUE.ravel()[[7, 2, 7, 0]],
        num_true=2,
    ),
    Case(
        "ComputeAccidentalHits", "none", true_classes=TRUE, sampled_candidates=i64([-1]), num_true=2
    ),
    Refused(
        "ComputeAccidentalHits", "matrix", true_classes=TRUE, sampled_candidates=TRUE, num_true=2
    ),
    Program(
        "LogUniformCandidateSampler ComputeAccidentalHits",
        "softmax",
        sampled_softmax,
        [(normal(5, 3), TRUE)],
    ),
]
