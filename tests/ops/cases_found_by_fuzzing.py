"""One case for each kind of fault that random graphs have shown."""

import numpy as np
import tensorflow as tf
from arrays import normal
from op_cases import Case, Program, Refused, i32, integers

UNIT = [1, 1, 1, 1]

CASES = [
    *(
        Case("Cast", f"{dtype}_to_bool", x=np.array([1j, 1, 0, 2 - 1j] * 5, dtype), DstT="bool")
        for dtype in ("complex64", "complex128")
    ),
    Case(
        "UnsortedSegmentMax",
        "wild_id_of_empty_row",
        data=normal(2, 0),
        segment_ids=i32([0, 9]),
        num_segments=3,
    ),
    Case("Mean", "of_no_complex_numbers", input=normal(2, 0, dtype=np.complex64), axis=[1]),
    Case(
        "Conv2D",
        "input_without_channels",
        input=normal(2, 4, 5, 0),
        filter=normal(3, 3, 2, 4),
        strides=UNIT,
        padding="SAME",
    ),
    Refused(
        "Conv3D",
        "input_without_channels",
        input=normal(2, 3, 4, 5, 0),
        filter=normal(2, 2, 2, 1, 4),
        strides=[1] * 5,
        padding="SAME",
    ),
    Program(
        "Pad",
        "by_data_of_a_size_that_only_guards_keep_positive",
        lambda x, n: tf.pad(tf.reshape(x[7:, 3:], [-1]), [[tf.reduce_max(n), 1]]),
        [(normal(9, 6), np.array([2, 1], np.int32))],
    ),
    Program(
        "RFFT",
        "of_a_length_that_depends_on_data",
        lambda x: tf.raw_ops.RFFT(input=tf.boolean_mask(x, x > 0), fft_length=[4]),
        [(np.float32([1, 2, -1, 3, 4, 5]),), (np.float32([1, -2, -1, 3, 4, 5]),)],
    ),
    Program(
        "Einsum",
        "depths_that_only_a_guard_makes_equal",
        lambda x: tf.einsum("ab,aby->ay", x[:, ::2], integers(-3, 4, 2, 3, 5)),
        [(integers(-3, 4, 2, 6),), (integers(-3, 4, 2, 5),)],
    ),
    *(
        Refused(f"Resize{kind}", "no_channels", images=normal(1, 2, 2, 0), size=[3, 3])
        for kind in ("Area", "Bicubic", "Bilinear", "NearestNeighbor")
    ),
]
