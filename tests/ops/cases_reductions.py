import numpy as np
from op_cases import Case, Refused, const, f32, i32, i64, integers, normal

CUBE = normal(3, 4, 19)
COMPLEX = normal(3, 5, dtype=np.complex64)
NONE = i32([])

CASES = [
    Case("Cumsum", "half_sticks_at_2048", x=np.ones(2200, np.float16), axis=0),
    Case("Cumsum", "half_empty", x=np.ones((2, 0), np.float16), axis=1, exclusive=True),
    Case("Cumprod", "half_drifts", x=np.full((2, 600), 1.001, np.float16), axis=1, reverse=True),
    Case("CumulativeLogsumexp", "half_sticks", x=np.zeros(900, np.float16), axis=0),
    *(
        case
        for op in ("Sum", "Mean", "Prod", "Max", "Min", "EuclideanNorm")
        for case in (
            Case(op, "two_axes", input=CUBE, axis=[0, -1]),
            Case(op, "fed_axis", input=CUBE, axis=i64(1), keep_dims=True),
            Case(op, "integers", input=integers(-9, 9, 4, 5), axis=1),
            Case(op, "nothing", input=normal(0, 3), axis=0),
            Case(op, "not_finite", input=f32([[1, np.nan, 3], [np.inf, 1, -2]]), axis=1),
            Case(op, "no_axes", input=normal(5), axis=const(NONE)),
        )
    ),
    *(
        Case(op, "complex", input=COMPLEX, axis=1)
        for op in ("Sum", "Mean", "Prod", "EuclideanNorm")
    ),
    Case("Prod", "complex_all", input=COMPLEX, axis=[0, 1], keep_dims=True),
    Case("Sum", "half_accumulates_wide", input=np.ones(5000, np.float16), axis=0),
    Case("Mean", "int8_accumulates_wide", input=np.int8([100, 100, 100]), axis=0),
    Case("Mean", "no_integers", input=NONE, axis=0),
    Refused("Sum", "axis_out_of_range", input=CUBE, axis=i32(3)),
    Refused("Sum", "repeated_axis", input=CUBE, axis=i32([1, -2])),
    Refused("Max", "scalar", input=f32(1), axis=i32(0)),
    *(
        case
        for op in ("All", "Any")
        for case in (
            Case(op, "rows", input=normal(9, 2) > 0, axis=1),
            Case(op, "whole", input=CUBE > -2, axis=[0, 1, 2], keep_dims=True),
            Case(op, "nothing", input=np.zeros((2, 0), bool), axis=-1),
        )
    ),
    Case("L2Loss", "cube", t=CUBE),
    Case("L2Loss", "half", t=normal(9, dtype=np.float16)),
    Case("L2Loss", "empty", t=normal(0)),
    *(
        case
        for op in ("ArgMax", "ArgMin")
        for case in (
            Case(op, "middle", input=CUBE, dimension=1),
            Case(op, "ties", input=integers(0, 3, 4, 21), dimension=-1, output_type="int32"),
            Case(op, "nan", input=f32([[1, np.nan, 3], [np.nan, 2, 1]]), dimension=1),
            Case(op, "bool", input=normal(5, 3) > 0, dimension=i32(0)),
            Refused(op, "empty_axis", input=normal(2, 0), dimension=1),
            Refused(op, "vector_axis", input=CUBE, dimension=i32([1])),
        )
    ),
    *(
        case
        for op in ("Cumsum", "Cumprod", "CumulativeLogsumexp")
        for case in (
            Case(op, "last", x=CUBE, axis=-1),
            Case(op, "exclusive", x=CUBE, axis=0, exclusive=True),
            Case(op, "both", x=CUBE.astype(float), axis=i32(1), exclusive=True, reverse=True),
            Case(op, "empty", x=normal(2, 0), axis=1, exclusive=True),
            Refused(op, "axis_out_of_range", x=CUBE, axis=i32(-4)),
        )
    ),
    *(Case(op, "complex", x=COMPLEX, axis=1, reverse=True) for op in ("Cumsum", "Cumprod")),
    *(Case(op, "integers", x=integers(-9, 9, 13), axis=0) for op in ("Cumsum", "Cumprod")),
    Case("CumulativeLogsumexp", "wide_range", x=f32([-np.inf, -np.inf, -900, 0, 900, 1]), axis=0),
]
