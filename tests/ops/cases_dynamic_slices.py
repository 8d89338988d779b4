"""XLA's slices, which TensorFlow runs through XLA even in a plain graph."""

import numpy as np
from op_cases import Program, i32, i64, integers, normal
from tensorflow.compiler.tf2xla.python import xla


def taken(label, x, size, *starts, **options):
    def build(x, start):
        return xla.dynamic_slice(x, start, np.array(size, start.dtype.as_numpy_dtype))

    calls = [(x, start) for start in starts]
    return Program("XlaDynamicSlice", label, build, calls, known_rank=False, **options)


def updated(label, x, update, *starts, **options):
    calls = [(x, update, start) for start in starts]
    build = xla.dynamic_update_slice
    return Program("XlaDynamicUpdateSlice", label, build, calls, known_rank=False, **options)


STARTS = [1, 2], [0, 0], [4, 30], [-1, -100], [2**31 - 1, -(2**31)]

CASES = [
    taken("clamped", normal(5, 20), [2, 17], *map(i32, STARTS)),
    taken("int64", integers(0, 9, 5, 20), [5, 1], i64([0, 3]), i64([2**40, -(2**40)])),
    taken("bool", normal(7) > 0, [3], i32([2])),
    taken("empty", normal(5, 4), [0, 4], i32([5, 0])),
    taken("too_long", normal(5, 4), [6, 4], i32([0, 0]), error=True),
    taken("negative_size", normal(5, 4), [-1, 4], i32([0, 0]), error=True),
    taken("too_few_starts", normal(5, 4), [1, 4], i32([0]), error=True),
    updated("clamped", normal(5, 20), normal(2, 17), *map(i32, STARTS)),
    updated("int64", integers(0, 9, 5, 3), integers(10, 19, 5, 1), i64([0, 2**40])),
    updated("whole", normal(3, 4), normal(3, 4, seed=1), i32([2, 2])),
    updated("empty", normal(3, 4), normal(0, 4), i32([1, 0])),
    updated("too_long", normal(3, 4), normal(3, 5), i32([0, 0]), error=True),
    updated("other_rank", normal(3, 4), normal(4), i32([0, 0]), error=True),
    updated("too_many_starts", normal(3, 4), normal(1, 4), i32([0, 0, 0]), error=True),
]
