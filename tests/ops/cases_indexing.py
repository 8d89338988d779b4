"""Gathers, scatters, segments, selections, sorting and counting."""

import numpy as np
import tensorflow as tf
from op_cases import Case, Program, Refused, f32, i32, i64, integers, normal, strings

from headrace.dtypes import bfloat16

raw = tf.raw_ops
CUBE, MATRIX, NOTHING = normal(4, 3, 5), normal(4, 3), normal(0, 3)
WORDS = strings(["b", "", "a", "b", "a\0", "a"])
COMPLEX = normal(4, 2, dtype=np.complex64)
NAN, INF = np.nan, np.inf

GATHERS = [
    Case("Gather", "rows", params=CUBE, indices=i32([[3, 0], [3, 1]])),
    Refused("Gather", "negative", params=CUBE, indices=i64([0, -1])),
    Case("GatherV2", "last", params=CUBE, indices=i64([[4], [0]]), axis=-1),
    Case("GatherV2", "scalar", params=WORDS, indices=np.int16(2), axis=i32(0)),
    Case("GatherV2", "no_indices", params=NOTHING, indices=i32([]), axis=0),
    Case("GatherV2", "empty_rows", params=NOTHING, indices=i32([7]), axis=1),
    Case("GatherV2", "batch", params=CUBE, indices=integers(0, 5, 4, 2), axis=2, batch_dims=1),
    Case("GatherV2", "along", params=CUBE, indices=integers(0, 5, 4, 3, 2), axis=2, batch_dims=-1),
    Refused("GatherV2", "too_large", params=CUBE, indices=i32([3]), axis=1),
    Refused("GatherV2", "batch_size", params=CUBE, indices=i32([[0]]), axis=1, batch_dims=1),
    Case("GatherNd", "rows", params=CUBE, indices=i32([[[3, 2]], [[0, 1]]])),
    Case("GatherNd", "element", params=COMPLEX, indices=i64([3, 1])),
    Case("GatherNd", "no_coordinates", params=WORDS, indices=integers(0, 1, 2, 0)),
    Case(
        "GatherNd",
        "ignored",
        params=CUBE,
        indices=i32([[1, 3], [1, 2], [-1, 0]]),
        bad_indices_policy="IGNORE",
    ),
    Refused("GatherNd", "second_axis", params=CUBE, indices=i32([[0, 3]])),
    Refused("GatherNd", "too_deep", params=MATRIX, indices=i32([[0, 0, 0]])),
]

ROWS = i32([[3], [0], [3]])
SCATTERS = [
    Case("ScatterNd", "repeats_add", indices=ROWS, updates=normal(3, 2), shape=i32([5, 2])),
    Case("ScatterNd", "elements", indices=i64([[[1, 0]]]), updates=COMPLEX[:1, :1], shape=[2, 2]),
    Case("ScatterNd", "bool", indices=ROWS, updates=np.array([True, True, False]), shape=[4]),
    Case("ScatterNd", "strings", indices=ROWS, updates=WORDS[2:5], shape=[4]),
    Case("ScatterNd", "nothing", indices=ROWS[:0], updates=NOTHING, shape=[2, 3]),
    Refused("ScatterNd", "too_large", indices=ROWS, updates=normal(3), shape=[3]),
    Refused("ScatterNd", "shape", indices=ROWS, updates=normal(3, 2), shape=[4, 3]),
    *(
        Case(f"TensorScatter{word}", "rows", tensor=MATRIX, indices=ROWS, updates=normal(3, 3))
        for word in ("Update", "Add", "Sub", "Max", "Min")
    ),
    Case("TensorScatterUpdate", "strings", tensor=WORDS, indices=ROWS[:2], updates=WORDS[1:3]),
    Case(
        "TensorScatterMax", "nan", tensor=f32([1, NAN]), indices=[[0], [1]], updates=f32([NAN, 1])
    ),
    Case(
        "TensorScatterAdd",
        "ignored",
        tensor=MATRIX,
        indices=i64([[0, 3], [1, 1], [-1, 0]]),
        updates=normal(3),
        bad_indices_policy="IGNORE",
    ),
    Refused("TensorScatterUpdate", "negative", tensor=MATRIX, indices=-ROWS, updates=normal(3, 3)),
    Case(
        "ScatterNdNonAliasingAdd", "vector", input=MATRIX, indices=i32([1, 1]), updates=MATRIX[:2]
    ),
    # TensorFlow changes `x` itself, so it gets a copy.
    *(
        Program(
            op,
            "wraps",
            lambda x, i, v, op=op: getattr(raw, op)(x=raw.DeepCopy(x=x), i=i, v=v),
            [(MATRIX, i32([-1, 5]), normal(2, 3))],
        )
        for op in ("InplaceUpdate", "InplaceAdd", "InplaceSub")
    ),
    Refused("InplaceAdd", "shape", x=MATRIX, i=i32([0]), v=normal(2, 3)),
]


def Dense(label, indices, shape, values, default, case=Case, **attrs):
    sparse = {"sparse_indices": indices, "sparse_values": values, "default_value": default}
    return case("SparseToDense", label, output_shape=shape, **sparse, **attrs)


SCATTERS += [
    Dense("matrix", i64([[0, 2], [1, 0]]), i64([2, 3]), f32([1, 2]), f32(-1)),
    Dense("strings", i32([1, 3]), [5], strings("x"), strings("-")),
    Dense("scalar", i32(1), [3], i32(7), i32(0)),
    Dense("nothing", integers(0, 1, 0, 2), i32([2, 0]), f32([]), f32(1)),
    Dense("unordered", i32([2, 0, 2]), [3], f32([1, 2, 3]), f32(0), validate_indices=False),
    Dense("repeated", i32([1, 1]), [3], f32(1), f32(0), Refused),
    Dense("outside", i32([[0, 3]]), [2, 3], f32(1), f32(0), Refused, validate_indices=False),
]

COMBINATIONS = "Sum", "Prod", "Max", "Min"
SORTED_IDS = i32([1, 1, 1, 3])


def Unsorted(word, label, data, ids, count, case=Case):
    return case(f"UnsortedSegment{word}", label, data=data, segment_ids=ids, num_segments=count)


def under_xla(op, **attrs):
    """For ops that have no kernel outside XLA."""
    return tf.function(lambda **inputs: getattr(raw, op)(**inputs, **attrs), jit_compile=True)


def sparse_segment_cases(word):
    op = f"SparseSegment{word}"
    pairs = {"indices": i32([3, 0, 3, 1]), "segment_ids": SORTED_IDS}
    wide = {"indices": i64([0, 2, 2]), "segment_ids": i64([0, 0, 2])}
    return [
        Case(op, "gaps", data=CUBE, **pairs),
        Case(op, "half", data=normal(3, dtype=np.float16), **wide),
        Case(f"{op}WithNumSegments", "gaps", data=CUBE, **pairs, num_segments=i32(6)),
        Case(f"{op}Grad", "gaps", grad=MATRIX, **pairs, output_dim0=i32(5)),
        Case(f"{op}GradV2", "gaps", grad=MATRIX, **pairs, dense_output_dim0=i32(5)),
    ]


NO_PAIRS = {"indices": i32([]), "segment_ids": i32([])}
UNSORTED_PAIRS = {"indices": i32([0, 1, 2]), "segment_ids": i32([1, 0, 1])}
OUTSIDE_PAIRS = {"indices": i32([4]), "segment_ids": i32([0])}

SEGMENTS = [
    *(Unsorted(word, "gaps", CUBE, i32([2, -1, 0, 2]), i32(4)) for word in COMBINATIONS),
    Unsorted("Sum", "matrix_ids", CUBE, integers(0, 3, 4, 3, dtype=np.int64), 3),
    Unsorted("Sum", "nothing", NOTHING, i32([]), 2),
    Unsorted("Prod", "complex", COMPLEX, i32([1, 1, -1, 1]), 2),
    Unsorted("Max", "not_finite", f32([1, NAN, -INF]), i32([0, 0, 1]), 2),
    Unsorted("Max", "bfloat16", MATRIX.astype(bfloat16()), SORTED_IDS, 4),
    Unsorted("Min", "integers", integers(0, 99, 4, dtype=np.uint8), SORTED_IDS, 4),
    Unsorted("Sum", "too_large", MATRIX, SORTED_IDS, 3, Refused),
    Unsorted("Sum", "shape", MATRIX, i32([0]), 3, Refused),
    *(
        Program(
            f"Segment{word}V2",
            "gaps",
            lambda x, ids, word=word: under_xla(f"Segment{word}V2", num_segments=5)(
                data=x, segment_ids=ids
            ),
            [(MATRIX, SORTED_IDS)],
        )
        for word in COMBINATIONS
    ),
    *(
        Case(f"Segment{word}", "gaps", data=CUBE, segment_ids=SORTED_IDS)
        for word in (*COMBINATIONS, "Mean")
    ),
    Case("SegmentSum", "nothing", data=NOTHING, segment_ids=i64([])),
    Case("SegmentMean", "truncates", data=i32([-1, -2, -2, 3]), segment_ids=SORTED_IDS),
    Case("SegmentMax", "not_finite", data=f32([1, NAN, 2, -INF]), segment_ids=SORTED_IDS),
    Case("SegmentSum", "long", data=np.full(9000, 0.1, "f"), segment_ids=np.zeros(9000, np.int32)),
    Refused("SegmentSum", "unsorted", data=MATRIX, segment_ids=i32([0, 2, 1, 2])),
    Refused("SegmentSum", "negative", data=MATRIX, segment_ids=i32([-1, 0, 0, 0])),
    *(case for word in ("Sum", "Mean", "SqrtN") for case in sparse_segment_cases(word)),
    Case("SparseSegmentMean", "nothing", data=MATRIX, **NO_PAIRS),
    Case("SparseSegmentMeanWithNumSegments", "nothing", data=MATRIX, **NO_PAIRS, num_segments=2),
    Refused("SparseSegmentSum", "index", data=MATRIX, **OUTSIDE_PAIRS),
    Refused(
        "SparseSegmentSumWithNumSegments", "index", data=MATRIX, **OUTSIDE_PAIRS, num_segments=1
    ),
    Refused(
        "SparseSegmentSumWithNumSegments", "unsorted", data=MATRIX, **UNSORTED_PAIRS, num_segments=2
    ),
    Case("SparseSegmentMeanGrad", "unsorted", grad=MATRIX, **UNSORTED_PAIRS, output_dim0=3),
    Refused("SparseSegmentSumGrad", "index", grad=MATRIX, **OUTSIDE_PAIRS, output_dim0=4),
]

REPEATED_ROWS = i32([[1, 2, 1], [0, 5, 0], [1, 2, 1]])
ODD_FLOATS = f32([NAN, 1, -0.0, NAN, 0, 1, -0.0])
SELECTIONS = [
    Case("Where", "bool", condition=CUBE > 0),
    Case("Where", "numbers", condition=f32([0, -0.0, NAN, 2])),
    Refused("Where", "scalar", condition=np.bool_(True)),
    Case("Where", "empty", condition=NOTHING),
    Case("Unique", "integers", x=integers(-4, 4, 30), out_idx=tf.int64),
    Case("Unique", "floats", x=ODD_FLOATS),
    *(
        Case("UniqueWithCounts", np.dtype(t).name, x=integers(-9, 9, 200, dtype=t))
        for t in (np.int8, np.uint16, np.uint32, np.int64, np.uint64, np.float64)
    ),
    Case("Unique", "float16", x=ODD_FLOATS.astype(np.float16)),
    Case("Unique", "bfloat16", x=ODD_FLOATS.astype(tf.bfloat16.as_numpy_dtype)),
    Case("Unique", "subnormal", x=f32([0, 1e-40, 1, 2e-40])),
    Case("Unique", "strings", x=WORDS),
    Case("Unique", "prefixes", x=strings([b"\0" * n for n in integers(0, 40, 200)])),
    Case("Unique", "empty", x=i64([])),
    Refused("Unique", "matrix", x=MATRIX),
    Case("UniqueWithCounts", "strings", x=WORDS),
    Case("UniqueWithCounts", "bool", x=normal(9) > 0, out_idx=tf.int64),
    Case("UniqueV2", "rows", x=REPEATED_ROWS, axis=i32([0])),
    Case("UniqueV2", "no_axis", x=i32([2, 1, 2]), axis=i64([])),
    Case("UniqueWithCountsV2", "columns", x=REPEATED_ROWS, axis=i64([-1])),
    Case("UniqueWithCountsV2", "middle", x=integers(0, 2, 2, 40, 2), axis=i32([1])),
    Case("UniqueWithCountsV2", "empty_rows", x=normal(3, 0), axis=i32([0])),
    Case("UniqueWithCountsV2", "no_rows", x=normal(0, 3), axis=i32([0])),
    Case("UniqueV2", "float_rows", x=np.stack([ODD_FLOATS] * 2, 1), axis=i32([0])),
    Case(
        "UniqueV2",
        "bfloat16_rows",
        x=np.stack([ODD_FLOATS] * 2, 1).astype(tf.bfloat16.as_numpy_dtype),
        axis=i32([0]),
    ),
    Case("UniqueV2", "string_columns", x=strings(REPEATED_ROWS.astype(str)), axis=i32([1])),
    Refused("UniqueV2", "two_axes", x=REPEATED_ROWS, axis=i32([0, 1])),
    Refused("UniqueV2", "no_such_axis", x=REPEATED_ROWS, axis=i32([2])),
    Case("ListDiff", "nothing_known", x=i64([5, 1, 5]), y=i64([]), out_idx=tf.int64),
    Case("ListDiff", "all_known", x=i32([5, 1]), y=i32([1, 5, 1])),
    Case("ListDiff", "float16", x=ODD_FLOATS.astype(np.float16), y=np.float16([NAN, 0])),
    Refused("ListDiff", "matrix", x=REPEATED_ROWS, y=i32([1])),
    Case("ListDiff", "repeats", x=i32([5, 1, 5, 3, 2]), y=i32([3, 9, 1])),
    Case("ListDiff", "strings", x=WORDS, y=strings(["a"]), out_idx=tf.int64),
    Case("ListDiff", "nan", x=f32([NAN, 0, 1]), y=f32([NAN, -0.0])),
    Case("DynamicPartition", "rows", data=CUBE, partitions=i32([2, 0, 2, 0]), num_partitions=4),
    Case("DynamicPartition", "scalar", data=WORDS, partitions=i32(1), num_partitions=2),
    Case("DynamicPartition", "empty", data=NOTHING, partitions=i32([]), num_partitions=2),
    Refused("DynamicPartition", "outside", data=f32([1]), partitions=i32([2]), num_partitions=2),
]

SCORES = f32([[1, 2, 2], [1, INF, 0], [1, 2, 3], [1, 2, 3], [3, 2, 1], [0, 2, 1]])
EDGES = f32([[1, 2, 2, 2, INF], [-INF, 0, 0, 3, 4]])
SOUGHT = f32([[2, NAN, INF, 0], [0, -INF, 5, 3.5]])
LONG_ROWS = normal(2, 700)

SORTING = [
    Case("TopKV2", "batch", input=CUBE, k=2),
    Case("TopKV2", "ties", input=integers(-2, 2, 2, 40), k=i64(9), index_type=tf.int64),
    Case("TopKV2", "extremes", input=np.array([0, 255, 7], np.uint8), k=3),
    Case("TopKV2", "half", input=normal(3, 6, dtype=np.float16), k=1),
    Case("TopKV2", "none", input=MATRIX, k=0),
    Refused("TopKV2", "too_many", input=MATRIX, k=i32(4)),
    *(
        Program("ApproxTopK", label, lambda x, op=op: op(input=x), [(x,)], resize=False)
        for label, x, op in [
            ("least", CUBE, under_xla("ApproxTopK", k=2, reduction_dimension=1, is_max_k=False)),
            ("candidates", LONG_ROWS, under_xla("ApproxTopK", k=9, aggregate_to_topk=False)),
        ]
    ),
    Case("NthElement", "least", input=CUBE, n=1),
    Case("NthElement", "greatest", input=integers(0, 5, 9), n=i32(3), reverse=True),
    Refused("NthElement", "too_large", input=MATRIX, n=i32(3)),
    Case("InTopK", "ties", predictions=SCORES, targets=i32([2, 0, 3, -1, 2, 2]), k=2),
    Case("InTopKV2", "fed", predictions=MATRIX, targets=i64([0, 1, 2, 0]), k=i64(1)),
    Refused("InTopKV2", "batch", predictions=MATRIX, targets=i32([0]), k=1),
    Case("LowerBound", "not_finite", sorted_inputs=EDGES, values=SOUGHT),
    Case("LowerBound", "empty_rows", sorted_inputs=EDGES[:, :0], values=SOUGHT),
    Refused("LowerBound", "batch", sorted_inputs=EDGES, values=SOUGHT[:1]),
    Case("UpperBound", "not_finite", sorted_inputs=EDGES, values=SOUGHT, out_type=tf.int64),
    Case(
        "UpperBound",
        "integers",
        sorted_inputs=np.sort(integers(0, 40, 3, 64)),
        values=integers(-1, 42, 3, 17),
    ),
    Case("Bucketize", "few", input=SOUGHT, boundaries=[0, 2, 2, 4]),
    Case("Bucketize", "many", input=integers(-9, 60, 30), boundaries=[n / 2 for n in range(99)]),
    Case("Bucketize", "double", input=np.float64(0.1), boundaries=[0.1]),
    Case("Bucketize", "none", input=i64([1]), boundaries=[]),
]

COUNTED = i32([[1, 5, 1], [0, 2, 2]])
COUNTING = [
    Case("Bincount", "plain", arr=COUNTED, size=i32(4), weights=i64([])),
    Case("Bincount", "weighted", arr=COUNTED, size=7, weights=normal(2, 3)),
    Refused("Bincount", "negative", arr=i32([-1]), size=2, weights=f32([])),
    Case("DenseBincount", "rows", input=COUNTED, size=i32(4), weights=normal(2, 3)),
    Case(
        "DenseBincount", "binary", input=i64([3, 3, 0]), size=5, weights=i32([]), binary_output=True
    ),
    Refused("DenseBincount", "weights", input=COUNTED, size=4, weights=normal(3)),
    Case("HistogramFixedWidth", "floats", values=CUBE, value_range=f32([-1, 1]), nbins=i32(5)),
    Case("HistogramFixedWidth", "infinite", values=EDGES, value_range=f32([0, 4]), nbins=4),
    Case(
        "HistogramFixedWidth",
        "integers",
        values=integers(-5, 30, 99),
        value_range=i32([1, 22]),
        nbins=7,
        dtype=tf.int64,
    ),
    Refused("HistogramFixedWidth", "nan", values=SOUGHT, value_range=f32([0, 1]), nbins=2),
    Refused("HistogramFixedWidth", "range", values=CUBE, value_range=f32([1, 1]), nbins=2),
]

CASES = [*GATHERS, *SCATTERS, *SEGMENTS, *SELECTIONS, *SORTING, *COUNTING]
