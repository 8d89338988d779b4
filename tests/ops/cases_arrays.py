"""Shapes, joins, slices, pads, ranges and reorderings."""

import numpy as np
import tensorflow as tf
from op_cases import Case, Program, Refused, f32, i32, i64, integers, normal, strings

from headrace.dtypes import bfloat16

raw = tf.raw_ops
CUBE, MATRIX, NOTHING = normal(4, 3, 5), normal(3, 5), normal(0, 3)
WORDS = strings([["a", "", "ccc"], ["dd", "e", "f"]])
COMPLEX = normal(2, 3, dtype=np.complex64)


def in_a_loop(step):
    """Folds `step(total, x, i)` over the rows of x."""

    def build(x):
        def body(i, total):
            return i + 1, tf.ensure_shape(step(total, x, i), total.shape)

        return tf.while_loop(lambda i, _: i < tf.shape(x)[0], body, (0, tf.zeros_like(x)))[1]

    return build


def variants_moved(x):
    one, two = (raw.TensorListFromTensor(tensor=t, element_shape=-1) for t in (x, x + 1))
    grid = tf.tile(tf.stack([one, two])[:, None], [1, 3])
    flat = tf.split(tf.roll(tf.reshape(grid, [-1]), 1, 0), 2)[1]
    chosen = [*tf.unstack(tf.gather(flat, [2, 0]), 2), tf.gather_nd(grid, [1, 2])]
    chosen += [tf.broadcast_to(one, [2])[1], tf.fill([1], two)[0]]
    return tf.shape(grid), [
        raw.TensorListStack(input_handle=item, element_shape=-1, element_dtype=x.dtype)
        for item in chosen
    ]


SHAPES = [
    Case("Shape", "cube", input=CUBE),
    Case("Shape", "scalar", input=f32(1), out_type=tf.int64),
    Case("Shape", "strings", input=WORDS),
    Case("ShapeN", "mixed", input=[CUBE, NOTHING, f32(1)], out_type=tf.int64),
    Case("Size", "cube", input=CUBE),
    Case("Size", "empty", input=NOTHING, out_type=tf.int64),
    Case("Rank", "cube", input=CUBE),
    Case("Rank", "scalar", input=strings("a")),
    Case("EnsureShape", "partial", input=CUBE, shape=[None, 3, 5]),
    Case("EnsureShape", "unknown", input=CUBE, shape=None),
    Refused("EnsureShape", "size", input=CUBE, shape=[None, 3, 4]),
    Refused("EnsureShape", "rank", input=CUBE, shape=[None, 3]),
    Case("Reshape", "rest", tensor=CUBE, shape=[-1, 5]),
    Case("Reshape", "fed", tensor=WORDS, shape=i64([3, -1, 1])),
    Case("Reshape", "to_scalar", tensor=f32([[2]]), shape=i32([])),
    Case("Reshape", "empty_rest", tensor=NOTHING, shape=i32([0, -1])),
    Refused("Reshape", "count", tensor=CUBE, shape=i32([7, -1])),
    Refused("Reshape", "two_rests", tensor=CUBE, shape=i32([-1, -1])),
    Case("ExpandDims", "last", input=MATRIX, axis=-1),
    Case("ExpandDims", "fed", input=f32(1), axis=i64([0])),
    Refused("ExpandDims", "axis", input=MATRIX, axis=i32(3)),
    Case("Squeeze", "all", input=normal(3, 1, 2, 1)),
    Case("Squeeze", "chosen", input=normal(1, 2, 1), axis=[-1, 2]),
    Refused("Squeeze", "not_one", input=MATRIX, axis=[0]),
    Case("Transpose", "cube", x=CUBE, perm=[2, 0, 1]),
    Case("Transpose", "negative", x=WORDS, perm=i64([-1, 0])),
    Refused("Transpose", "repeated", x=CUBE, perm=i32([0, 1, 1])),
    Case("ConjugateTranspose", "complex", x=COMPLEX, perm=[1, 0]),
    Case("ConjugateTranspose", "real", x=MATRIX, perm=[1, 0]),
    Case("BroadcastTo", "grows", input=normal(3, 1), shape=i32([2, 3, 4])),
    Case("BroadcastTo", "to_empty", input=strings(["a"]), shape=i64([2, 0])),
    Refused("BroadcastTo", "shrinks", input=MATRIX, shape=i32([1, 5])),
    Case("Tile", "cube", input=CUBE, multiples=[2, 1, 3]),
    Case("Tile", "fed", input=WORDS, multiples=i64([1, 2])),
    Case("Tile", "none", input=MATRIX > 0, multiples=i32([0, 2])),
    Refused("Tile", "negative", input=MATRIX, multiples=i32([-1, 2])),
    Case("BroadcastArgs", "ranks", s0=i32([4, 1, 3]), s1=i32([0, 1])),
    Refused("BroadcastArgs", "clash", s0=i64([2]), s1=i64([3])),
    Case("BroadcastGradientArgs", "both", s0=i32([4, 1, 1, 3]), s1=i32([2, 1, 1])),
    Case("BroadcastGradientArgs", "alike", s0=i64([1, 2]), s1=i64([1, 2])),
    Case("BroadcastGradientArgs", "scalar", s0=i32([]), s1=i32([1, 2])),
    Refused("BroadcastGradientArgs", "clash", s0=i32([2]), s1=i32([3])),
    Case("UnravelIndex", "vector", indices=i32([22, 41, 0, 37]), dims=i32([7, 2, 3])),
    Case("UnravelIndex", "scalar", indices=i64(5), dims=i64([2, 3])),
    Refused("UnravelIndex", "too_large", indices=i32([6]), dims=i32([2, 3])),
    Refused("UnravelIndex", "zero_size", indices=i32([0]), dims=i32([2, 0])),
    Program("Tile GatherV2 Pack", "variants", variants_moved, [(MATRIX,)], host=True),
]

JOINS = [
    Case("Pack", "last", values=[MATRIX, -MATRIX], axis=-1),
    Case("Pack", "scalars", values=[strings("a"), strings("b")]),
    Refused("Pack", "shapes", values=[MATRIX, normal(2, 5)]),
    Case("Unpack", "middle", value=CUBE, num=3, axis=-2),
    Case("Unpack", "strings", value=WORDS[0], num=3),
    Refused("Unpack", "count", value=CUBE, num=3),
    Case("ConcatV2", "last", values=[MATRIX, normal(3, 0), normal(3, 2)], axis=-1),
    Case("ConcatV2", "strings", values=[WORDS, WORDS[:1]], axis=i64(0)),
    Case("ConcatV2", "complex", values=[COMPLEX, COMPLEX], axis=0),
    Refused("ConcatV2", "shapes", values=[MATRIX, normal(2, 2)], axis=0),
    Refused("ConcatV2", "scalars", values=[f32(1), f32(2)], axis=0),
    Case("Concat", "first", concat_dim=0, values=[MATRIX, normal(1, 5)]),
    Case("ConcatOffset", "three", concat_dim=-1, shape=[i32([2, 3]), i32([2, 0]), i32([2, 5])]),
    Refused("ConcatOffset", "shapes", concat_dim=0, shape=[i32([2, 3]), i32([2, 4])]),
    Program(
        "ParallelConcat",
        "rows",
        lambda *rows: tf.parallel_stack([tf.ensure_shape(row, [5]) for row in rows]),
        [(MATRIX[0], MATRIX[1])],
    ),
    Case("Split", "even", axis=0, value=CUBE, num_split=2),
    Case("Split", "strings", axis=i32(-1), value=WORDS, num_split=3),
    Refused("Split", "uneven", axis=1, value=CUBE, num_split=2),
    Case("SplitV", "rest", value=CUBE, size_splits=[1, -1, 0], axis=0, num_split=3),
    Case("SplitV", "fed", value=CUBE, size_splits=i32([2, 3]), axis=-1, num_split=2),
    Refused("SplitV", "total", value=CUBE, size_splits=i64([2, 1]), axis=0, num_split=2),
    Refused("SplitV", "two_rests", value=CUBE, size_splits=i64([-1, -1]), axis=0, num_split=2),
    Case("DynamicStitch", "later_wins", indices=[[[2, 0, 1]], 0], data=[CUBE[:1], MATRIX[0]]),
    Refused("ConcatV2", "no_axis", values=[MATRIX, MATRIX], axis=i32([])),
    Refused("ConcatOffset", "short", concat_dim=1, shape=[i32([2, 3]), i32([2])]),
    Case("DynamicStitch", "gap", indices=[i32([3, 0])], data=[WORDS]),
    Case("DynamicStitch", "empty", indices=[i32([])], data=[NOTHING]),
    Case(
        "DynamicStitch", "many", indices=[integers(0, 60, 70), i32(90)], data=[normal(70), f32(1)]
    ),
    Refused("DynamicStitch", "negative", indices=[i32([0, -1])], data=[f32([1, 2])]),
    Case("ParallelDynamicStitch", "two", indices=[[1], [2, 0]], data=[i32([7]), i32([8, 9])]),
    Program(
        "DynamicStitch",
        "gradient_of_mean",
        lambda x: tf.gradients(tf.reduce_mean(x * x, [1]), x),
        [(CUBE,)],
    ),
]


def Sliced(label, x, begin, end, strides, case=Case, **masks):
    return case("StridedSlice", label, input=x, begin=begin, end=end, strides=strides, **masks)


def Updated(label, x, value, begin, end, strides, case=Case, **masks):
    bounds = {"begin": begin, "end": end, "strides": strides}
    return case("TensorStridedSliceUpdate", label, input=x, value=value, **bounds, **masks)


def gradient_of(part):
    return lambda x, *rest: tf.gradients(tf.square(part(x, *rest)), x)


def row_replaced(total, x, i):
    return raw.TensorStridedSliceUpdate(
        input=total, begin=[i], end=[i + 1], strides=[1], value=x[-1 - i], shrink_axis_mask=1
    )


SLICES = [
    Sliced("steps", CUBE, [3, -9, 1], [0, 9, -1], [-2, 1, 2]),
    Sliced("fed", CUBE, i64([1, -1]), i64([3, -9]), i64([1, -1])),
    Sliced("masks", CUBE, [9, 1, 0], [2, 0, 0], [-1, 1, -3], begin_mask=5, end_mask=6),
    Sliced("ellipsis", CUBE, [0, 0, 0, -2], [0] * 4, [1] * 4, ellipsis_mask=2, new_axis_mask=5),
    Sliced("single", WORDS, i32([-1, 2]), i32([0, 3]), [1, 1], shrink_axis_mask=3),
    Sliced("crossed", MATRIX, [2], [1], [1]),
    Sliced("scalar", f32(1), [0], [0], [1], new_axis_mask=1),
    Sliced("out_of_range", MATRIX, i32([3]), i32([4]), [1], Refused, shrink_axis_mask=1),
    Sliced("known_out_of_range", MATRIX, [-4], [0], [1], Refused, shrink_axis_mask=1),
    Sliced("zero_stride", MATRIX, i32([0]), i32([1]), i32([0]), Refused),
    Sliced("too_many", f32([1]), [0, 0], [1, 1], [1, 1], Refused),
    Program(
        "StridedSlice",
        "run_time_index",
        lambda x, i: (x[i], x[:, i], x[1:, ::-1, i], x[..., None, i, ::2]),
        [(CUBE, i32(i)) for i in (0, 2, -3)],
    ),
    Program(
        "StridedSlice",
        "by_sizes",
        lambda x, y: (x[:, : tf.shape(y)[0]], x[-1:], x[1:], x[tf.shape(x)[0] - 1]),
        [(CUBE, normal(2)), (CUBE[:1], normal(7)), (CUBE, normal(0))],
    ),
    Program("StridedSlice", "loop", in_a_loop(lambda t, x, i: t * 0.5 + x[i]), [(MATRIX,)]),
    Case("Slice", "fed", input=CUBE, begin=i32([1, 0, 2]), size=i32([2, -1, 3])),
    Case("Slice", "at_the_end", input=WORDS, begin=i64([2, 1]), size=i64([0, -1])),
    Case("Slice", "scalar", input=f32(1), begin=i32([]), size=i32([])),
    Refused("Slice", "past_the_end", input=MATRIX, begin=i32([2, 0]), size=[2, 1]),
    Refused("Slice", "negative", input=MATRIX, begin=i32([-1, 0]), size=[1, 1]),
    Refused("Slice", "known_past_the_end", input=MATRIX, begin=[0, 6], size=[1, -1]),
    Program(
        "Slice", "loop", in_a_loop(lambda t, x, i: t - tf.slice(x, [i, 0], [1, -1])), [(MATRIX,)]
    ),
    Program(
        "StridedSliceGrad",
        "steps",
        gradient_of(lambda x: x[::-2, None, 1:, 4:0:-3]),
        [(CUBE,), (CUBE[:0],)],
    ),
    Program(
        "StridedSliceGrad",
        "run_time_index",
        gradient_of(lambda x, i: x[::2, i]),
        [(CUBE, i32(1)), (CUBE, i32(-1))],
    ),
    Refused(
        "StridedSliceGrad", "shape", shape=i32([4]), begin=[0], end=[2], strides=[1], dy=normal(3)
    ),
    Updated("steps", CUBE, normal(2, 3, 2), [3, 0, 0], [0, 3, 5], [-2, 1, 3]),
    Updated("broadcast", CUBE, normal(1, 1, 1, 5), i32([1]), i32([3]), [1]),
    Updated("strings", WORDS, strings("z"), [0, 0], [2, 3], [1, 2]),
    Updated("empty", MATRIX, f32(1), [2], [1], [2]),
    Updated("shape", MATRIX, normal(2), [0], [1], [1], Refused),
    Program("TensorStridedSliceUpdate", "loop", in_a_loop(row_replaced), [(MATRIX,)]),
]

PADS = [
    Case("Pad", "cube", input=CUBE, paddings=[[1, 0], [0, 0], [2, 3]]),
    Case("Pad", "fed", input=NOTHING, paddings=i64([[1, 1], [0, 2]])),
    Case("Pad", "strings", input=WORDS, paddings=[[1, 0], [0, 1]]),
    Refused("Pad", "negative", input=MATRIX, paddings=i32([[0, -1], [0, 0]])),
    Refused("Pad", "rank", input=MATRIX, paddings=i32([[0, 1]])),
    Case("PadV2", "fill", input=MATRIX, paddings=[[1, 2], [3, 0]], constant_values=f32(np.nan)),
    Case("PadV2", "complex", input=COMPLEX, paddings=[[1, 0], [0, 1]], constant_values=2j),
    Case("MirrorPad", "reflect", input=CUBE, paddings=[[0, 0], [2, 1], [4, 0]], mode="REFLECT"),
    Case("MirrorPad", "symmetric", input=WORDS, paddings=i64([[2, 1], [0, 3]]), mode="SYMMETRIC"),
    Refused("MirrorPad", "too_wide", input=MATRIX, paddings=[[3, 0], [0, 0]], mode="REFLECT"),
    Case("MirrorPadGrad", "reflect", input=normal(7, 6), paddings=[[2, 2], [0, 2]], mode="REFLECT"),
    Case("MirrorPadGrad", "symmetric", input=MATRIX, paddings=[[1, 1], [2, 1]], mode="SYMMETRIC"),
    Refused("MirrorPadGrad", "too_wide", input=normal(4), paddings=[[2, 0]], mode="REFLECT"),
]


def OneHot(label, indices, depth, on=f32(1), off=f32(0), case=Case, **attrs):  # noqa: B008
    return case("OneHot", label, indices=indices, depth=depth, on_value=on, off_value=off, **attrs)


CREATION = [
    Case("Fill", "fed", dims=i32([2, 3]), value=f32(-0.5)),
    Case("Fill", "strings", dims=i64([2]), value=strings("a")),
    Case("Fill", "scalar", dims=i32([]), value=np.bool_(True)),
    Refused("Fill", "negative", dims=i32([2, -1]), value=f32(0)),
    Case("Empty", "zeroed", shape=i32([2, 3]), dtype=tf.int64, init=True),
    Case("ZerosLike", "nan", x=f32([np.nan, 1])),
    Case("ZerosLike", "strings", x=WORDS),
    Case("OnesLike", "bool", x=MATRIX > 0),
    Case("OnesLike", "complex", x=COMPLEX),
    Case("OnesLike", "bfloat16", x=MATRIX.astype(bfloat16())),
    Case("Range", "up", start=i32(3), limit=i32(18), delta=i32(4)),
    Case("Range", "down", start=i64(2**40), limit=i64(2**40 - 7), delta=i64(-3)),
    Case("Range", "empty", start=i32(3), limit=i32(3), delta=i32(-1)),
    Case("Range", "float", start=f32(-1), limit=f32(9), delta=f32(0.1)),
    Refused("Range", "wrong_way", start=i32(3), limit=i32(1), delta=i32(1)),
    Refused("Range", "no_step", start=f32(0), limit=f32(1), delta=f32(0)),
    Program(
        "Range",
        "up_to_a_size",
        lambda x: [tf.range(tf.shape(x)[0], dtype=dtype) for dtype in (tf.int32, tf.float32)],
        [(CUBE,), (CUBE[:0],)],
    ),
    Program(
        "Range",
        "loop",
        in_a_loop(lambda t, x, i: t + tf.cast(tf.range(i, i + 5), x.dtype)),
        [(MATRIX,)],
    ),
    Case("LinSpace", "several", start=f32(-1), stop=f32(0.3), num=i32(7)),
    Case("LinSpace", "one", start=np.float64(2), stop=np.float64(5), num=i64(1)),
    Refused("LinSpace", "none", start=f32(0), stop=f32(1), num=i32(0)),
    OneHot("out_of_range", i32([[0, 2], [-1, 4]]), 4),
    OneHot("first_axis", integers(0, 256, 5, dtype=np.uint8), i32(300), i32(5), i32(-1), axis=0),
    OneHot("strings", i64(1), 3, strings("on"), strings("off")),
    OneHot("negative_depth", i32([0]), i32(-1), case=Refused),
]

REORDERINGS = [
    Case("ReverseV2", "two_axes", tensor=CUBE, axis=[-1, 0]),
    Case("ReverseV2", "strings", tensor=WORDS, axis=i64([1])),
    Case("ReverseV2", "empty", tensor=NOTHING, axis=[0]),
    Refused("ReverseV2", "repeated", tensor=CUBE, axis=i32([2, -1])),
    Case("Reverse", "flags", tensor=CUBE, dims=[True, False, True]),
    Refused("Reverse", "rank", tensor=CUBE, dims=[True]),
    Case("ReverseSequence", "rows", input=CUBE, seq_lengths=i64([3, 0, 2, 1]), seq_dim=1),
    Case(
        "ReverseSequence",
        "time_major",
        input=CUBE,
        seq_lengths=i32([4, 1, 2, 3, 0]),
        seq_dim=0,
        batch_dim=2,
    ),
    Refused("ReverseSequence", "too_long", input=MATRIX, seq_lengths=i32([1, 6, 1]), seq_dim=1),
    Case("Roll", "known", input=CUBE, shift=[1, -7, 2], axis=[0, -1, 0]),
    Case("Roll", "fed", input=CUBE, shift=i64(-4), axis=1),
    Case("Roll", "empty", input=NOTHING, shift=i32([1, 1]), axis=[0, 1]),
    Refused("Roll", "axis", input=MATRIX, shift=1, axis=2),
    Case("InvertPermutation", "five", x=i32([3, 4, 0, 2, 1])),
    Case("InvertPermutation", "empty", x=i64([])),
    Refused("InvertPermutation", "repeated", x=i32([0, 0])),
    Refused("InvertPermutation", "out_of_range", x=i64([0, 2])),
    Case("DataFormatDimMap", "default", x=i32([[-4, -1], [1, 3]])),
    Case("DataFormatDimMap", "five", x=i64([1, -1]), src_format="NDHWC", dst_format="NCDHW"),
    Case("DataFormatVecPermute", "pairs", x=integers(0, 9, 4, 2)),
    Case("DataFormatVecPermute", "spatial", x=i64([1, 2]), dst_format="NCWH"),
    Refused("DataFormatVecPermute", "length", x=i32([1, 2, 3])),
]


def MatrixDiag(label, diagonal, k, rows=-1, columns=-1, op="MatrixDiagV3", case=Case, **attrs):
    sizes = {"num_rows": rows, "num_cols": columns}
    return case(op, label, diagonal=diagonal, k=k, padding_value=f32(9), **sizes, **attrs)


OLD = {"producer": 13}
ALIGNMENTS = "LEFT_LEFT", "LEFT_RIGHT", "RIGHT_LEFT", "RIGHT_RIGHT"

DIAGONALS = [
    Case("Diag", "vector", diagonal=f32([1, np.inf, np.nan])),
    Case("Diag", "matrix", diagonal=COMPLEX),
    Refused("Diag", "scalar", diagonal=f32(1)),
    Case("DiagPart", "rank_four", input=normal(2, 3, 2, 3)),
    Refused("DiagPart", "not_square", input=MATRIX),
    Case("MatrixDiag", "batch", diagonal=MATRIX),
    Case("MatrixDiag", "bool", diagonal=MATRIX > 0),
    Case("BatchMatrixDiag", "old", options=OLD, diagonal=MATRIX),
    MatrixDiag("band", CUBE, [-1, 1], op="MatrixDiagV2"),
    MatrixDiag("above", MATRIX, 2),
    MatrixDiag("rows_given", MATRIX, i32(-1), i32(8)),
    *(MatrixDiag(align, CUBE, [-1, 1], 5, 5, align=align) for align in ALIGNMENTS[1:]),
    MatrixDiag("too_large", MATRIX, 0, i32(6), i32(7), case=Refused),
    Case("MatrixDiagPart", "wide", input=CUBE),
    Case("MatrixDiagPart", "empty", input=NOTHING),
    Case("BatchMatrixDiagPart", "old", options=OLD, input=CUBE),
    Case("MatrixDiagPartV2", "band", input=CUBE, k=i32([-2, 3]), padding_value=f32(9)),
    Case("MatrixDiagPartV3", "below", input=CUBE, k=-1, padding_value=f32(9)),
    *(
        Case("MatrixDiagPartV3", align, input=CUBE, k=[-2, 4], padding_value=f32(9), align=align)
        for align in ALIGNMENTS[1:]
    ),
    Refused("MatrixDiagPartV3", "outside", input=CUBE, k=i32(5), padding_value=f32(0)),
    Case("MatrixSetDiag", "wide", input=CUBE, diagonal=normal(4, 3)),
    Refused("MatrixSetDiag", "length", input=CUBE, diagonal=normal(4, 5)),
    Case("BatchMatrixSetDiag", "old", options=OLD, input=MATRIX, diagonal=normal(3)),
    Case("MatrixSetDiagV2", "above", input=CUBE, diagonal=normal(4, 2, 2), k=[3, 4]),
    Case("MatrixSetDiagV3", "band", input=CUBE, diagonal=normal(4, 6, 3), k=i32([-2, 3])),
    Case("MatrixBandPart", "lower", input=CUBE, num_lower=-1, num_upper=0),
    Case("MatrixBandPart", "fed", input=MATRIX > 0, num_lower=i32(1), num_upper=i32(2)),
    Refused("MatrixBandPart", "too_many", input=MATRIX, num_lower=i64(4), num_upper=i64(0)),
    Case("BatchMatrixBandPart", "old", options=OLD, input=CUBE, num_lower=0, num_upper=1),
]

CASES = [*SHAPES, *JOINS, *SLICES, *PADS, *CREATION, *REORDERINGS, *DIAGONALS]
