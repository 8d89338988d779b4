import numpy as np
from op_cases import SPECIAL, Case, Refused, const, f32, i32, i64, integers, normal, strings

from headrace import dtypes

BFLOAT16 = dtypes.bfloat16()
COMPLEX = 2 * normal(3, 5, dtype=np.complex64)
OTHER_COMPLEX = normal(3, 5, dtype=np.complex64, seed=1)
ON_BRANCH_CUTS = np.array(
    [complex(*z) for far in (3, -3) for zero in (0.0, -0.0) for z in ((far, zero), (zero, far))]
)
ORDINARY = f32([0.0, -0.0, 1, -1, 0.5, -2.5, 3, np.inf, -np.inf, np.nan])
ROWS, COLUMNS = ORDINARY[:, None], ORDINARY[None]
DIVIDENDS, DIVISORS = i32([[7], [-7], [0], [6]]), i32([2, -2, 3, -1, 9])

ALSO_COMPLEX = "Neg Square Sqrt Rsqrt Reciprocal Exp Expm1 Log Log1p Sigmoid Sign"
TRIGONOMETRY = "Sin Cos Tan Sinh Cosh Tanh Asin Acos Atan Asinh Acosh Atanh"
REAL_ONLY = "Abs Floor Ceil Round Rint Erf Erfc IsNan IsInf IsFinite"

UNARY = [
    *(
        case
        for op in f"{ALSO_COMPLEX} {TRIGONOMETRY} {REAL_ONLY}".split()
        for case in (
            Case(op, "special", x=np.concatenate([SPECIAL, 2 * normal(23)])),
            Case(op, "double", x=2 * normal(3, 7, dtype=np.float64)),
        )
    ),
    *(Case(op, "complex", x=COMPLEX) for op in f"{ALSO_COMPLEX} {TRIGONOMETRY} Inv".split()),
    *(
        Case(op, "branch_cuts", x=ON_BRANCH_CUTS)
        for op in ("Sqrt", "Log", "Asin", "Acos", "Atan", "Asinh", "Acosh", "Atanh")
    ),
    *(
        Case(op, "integers", x=integers(-9, 9, 11, dtype=np.int64))
        for op in ("Abs", "Neg", "Square", "Sign", "Round")
    ),
    *(Case(op, "half", x=normal(9, dtype=np.float16)) for op in ("Rsqrt", "Sinh", "Sign", "Inv")),
    *(Case(op, "near_overflow", x=f32([89, -89, 90, 1e-6])) for op in ("Sinh", "Cosh")),
    *(Case(op, "ties", x=f32([0.5, 1.5, 2.5, -0.5, -1.5])) for op in ("Round", "Rint")),
    Case("Tanh", "bfloat16", x=normal(9, dtype=BFLOAT16)),
    Case("Tanh", "complex_far_out", x=np.complex64([100 + 1j, -100 - 2j])),
    Case("Exp", "scalar", x=f32(2)),
    Case("Log", "empty", x=normal(0, 3)),
]

ARITHMETIC = [
    *(
        Case(op, "special", x=ROWS, y=COLUMNS)
        for names in (
            "Add AddV2 Sub Mul MulNoNan Div RealDiv DivNoNan FloorDiv TruncateDiv FloorMod Mod",
            "TruncateMod Pow Maximum Minimum SquaredDifference Atan2 Xlogy Xlog1py Xdivy",
            "Equal NotEqual Less LessEqual Greater GreaterEqual",
        )
        for op in names.split()
    ),
    *(
        Case(op, "integers", x=DIVIDENDS, y=DIVISORS)
        for names in (
            "AddV2 Sub Mul Div FloorDiv TruncateDiv FloorMod Mod TruncateMod",
            "Maximum Minimum SquaredDifference Equal Less GreaterEqual",
        )
        for op in names.split()
    ),
    *(
        Case(op, "complex", x=COMPLEX, y=OTHER_COMPLEX)
        for names in (
            "AddV2 Sub Mul MulNoNan RealDiv DivNoNan Pow",
            "SquaredDifference Xlogy Xlog1py Xdivy NotEqual",
        )
        for op in names.split()
    ),
    *(
        Case(op, "half", x=normal(9, dtype=np.float16), y=normal(9, dtype=np.float16, seed=1))
        for op in ("AddV2", "RealDiv", "FloorMod", "Maximum", "Greater")
    ),
    *(
        Refused(op, "by_zero", x=i32([1, 2]), y=i32([1, 0]))
        for op in ("Div", "FloorDiv", "TruncateDiv", "FloorMod", "Mod", "TruncateMod")
    ),
    Case("FloorDiv", "nothing_by_zero", x=i32([]), y=i32(0)),
    Case("FloorDiv", "uint8", x=np.uint8([200, 7, 255]), y=np.uint8(6)),
    Case("Add", "strings", x=strings([["a"], ["bc"]]), y=strings(["", "d"])),
    Case("Mul", "wraps", x=np.int8([100, -128]), y=np.int8(3)),
    Refused("AddV2", "no_broadcast", x=normal(2, 3), y=normal(2)),
    Case("Pow", "integers", x=i64([[3], [-2], [0]]), y=i64([0, 1, 5, 62])),
    Case("Pow", "constant_exponents", x=i32([[3], [-2], [0]]), y=const(i32([0, 2, 7]))),
    Case("Pow", "square_root", x=SPECIAL, y=const(f32(0.5))),
    Case("Pow", "complex_zero", x=np.complex64([0, 2j]), y=np.complex64([2, 0])),
    Refused("Pow", "negative_exponent", x=i32([2, 3]), y=i32([1, -1])),
    Case("AddN", "three", inputs=[normal(2, 5, seed=seed) for seed in range(3)]),
    Case("AddN", "one", inputs=[i64([1, 2])]),
    Case("AddN", "complex", inputs=[COMPLEX, OTHER_COMPLEX]),
    Refused("AddN", "no_broadcast", inputs=[normal(2, 5), normal(5)]),
    Case(
        "AccumulateNV2",
        "two",
        inputs=[normal(2, 5), normal(2, 5, seed=1)],
        shape=[2, 5],
        options={"resize": False},
    ),
    Case("NextAfter", "special", x1=ROWS[2:], x2=COLUMNS, options={"rtol": 0}),
    Case("NextAfter", "double", x1=normal(9, dtype=float), x2=np.float64(0), options={"rtol": 0}),
    Case("ClipByValue", "scalars", t=SPECIAL, clip_value_min=f32(-1), clip_value_max=f32(2)),
    Case("ClipByValue", "nan_bound", t=SPECIAL, clip_value_min=f32(np.nan), clip_value_max=f32(2)),
    Case(
        "ClipByValue", "crossed", t=i32([0, 5]), clip_value_min=i32([3, 1]), clip_value_max=i32(2)
    ),
    Case(
        "ClipByValue",
        "complex",
        t=COMPLEX,
        clip_value_min=np.complex64(-1 - 1j),
        clip_value_max=np.complex64(1 + 2j),
    ),
    Refused("ClipByValue", "rows", t=normal(2, 3), clip_value_min=normal(3), clip_value_max=f32(1)),
]

GRADIENTS = [
    case
    for op in ("TanhGrad", "SigmoidGrad", "SqrtGrad", "RsqrtGrad", "ReciprocalGrad", "InvGrad")
    for case in (
        Case(op, "special", y=np.repeat(ORDINARY, 3), dy=np.tile(f32([0, 2, -1]), 10)),
        Case(op, "complex", y=COMPLEX, dy=OTHER_COMPLEX),
        Refused(op, "sizes_differ", y=normal(3), dy=normal(4)),
    )
]

TRUTHS = np.array([True, False, True])

LOGIC = [
    *(
        case
        for op in ("Equal", "NotEqual")
        for case in (
            Case(op, "strings", x=strings(["a", "b", ""]), y=strings("b")),
            Case(op, "bool", x=TRUTHS, y=TRUTHS[:, None]),
            # Its rank depends on the sizes, so the generic program cannot compile it.
            Case(
                op,
                "clashing_shapes",
                x=normal(2),
                y=normal(3),
                incompatible_shape_error=False,
                options={"host": True},
            ),
            Refused(op, "no_broadcast", x=normal(2), y=normal(3)),
        )
    ),
    Case("LessEqual", "uint64", x=np.uint64([2**63, 1]), y=np.uint64(5)),
    Case("ApproximateEqual", "edge", x=f32([1, 1, np.nan]), y=f32([1.5, 2, 0]), tolerance=0.5),
    Refused("ApproximateEqual", "no_broadcast", x=normal(2), y=f32(0)),
    *(Case(op, "table", x=TRUTHS, y=TRUTHS[:, None]) for op in ("LogicalAnd", "LogicalOr")),
    Case("LogicalNot", "vector", x=TRUTHS),
    Case("Select", "elements", condition=TRUTHS, x=normal(3), y=normal(3, seed=1)),
    Case("Select", "rows", condition=TRUTHS, x=normal(3, 3), y=normal(3, 3, seed=1)),
    Case("Select", "scalar", condition=np.False_, x=strings(["a"]), y=strings(["b"])),
    Refused("Select", "columns", condition=TRUTHS, x=normal(2, 3), y=normal(2, 3)),
    Refused("Select", "no_broadcast", condition=TRUTHS, x=normal(3), y=f32(0)),
    Case("SelectV2", "broadcast", condition=TRUTHS, t=normal(2, 1), e=f32(np.nan)),
    Case("SelectV2", "complex", condition=TRUTHS[:, None], t=COMPLEX, e=OTHER_COMPLEX),
    Refused("SelectV2", "rows", condition=TRUTHS, t=normal(3, 2), e=normal(3, 2)),
    *(
        case
        for dtype in (np.int8, np.uint16, np.int32, np.uint64)
        for bits in [integers(-(2**40), 2**40, 4, 1, dtype=dtype)]
        for counts in [i32([0, 1, 7, 31, 32, 70, -1]).astype(dtype)]
        for case in (
            *(
                Case(op, dtype.__name__, x=bits, y=counts)
                for op in ("BitwiseAnd", "BitwiseOr", "BitwiseXor", "LeftShift", "RightShift")
            ),
            *(Case(op, dtype.__name__, x=bits) for op in ("Invert", "PopulationCount")),
        )
    ),
]


def exact_cast(label, x, dtype, **attrs):
    return Case("Cast", label, x=x, DstT=dtype, options={"rtol": 0}, **attrs)


CASTS = [
    *(exact_cast(f"special_to_{t}", SPECIAL, t) for t in ("int32", "int64", "bool", "float16")),
    exact_cast("to_uint8", f32([300, -1.5, 7.9]), "uint8"),
    exact_cast("narrower_integer", i64([2**40 + 5, -129]), "int8"),
    exact_cast("from_bool", TRUTHS, "float32"),
    exact_cast("to_complex", i32([1, -2]), "complex128"),
    exact_cast("from_complex", COMPLEX, "float64"),
    exact_cast("to_bfloat16", normal(19), "bfloat16"),
    *(exact_cast(f"truncate_to_{t}", normal(19), t, Truncate=True) for t in ("bfloat16", "half")),
    exact_cast("truncate_complex", normal(9, dtype=complex), "complex64", Truncate=True),
    Refused("Cast", "from_string", x=strings(["1"]), DstT="float32"),
    Case("Bitcast", "same_width", input=SPECIAL, type="int32"),
    Case("Bitcast", "narrower", input=normal(2, 3, dtype=np.float64), type="int16"),
    Case("Bitcast", "wider", input=integers(0, 99, 3, 4, dtype=np.uint8), type="float32"),
    Case("Bitcast", "half", input=normal(3, 2, dtype=np.float16), type="uint32"),
    Case("Bitcast", "from_complex", input=COMPLEX, type="int64"),
    Case("Bitcast", "to_complex", input=normal(3, 4), type="complex128"),
    Refused("Bitcast", "wrong_last_axis", input=np.uint8([1, 2, 3]), type="int32"),
    Case("Complex", "broadcast", real=ROWS, imag=normal(3)),
    Case("Complex", "double", real=np.float64(1), imag=normal(3, dtype=float), Tout="complex128"),
    *(Case(op, "single", input=COMPLEX) for op in ("Real", "Imag", "Angle", "Conj")),
    *(Case(op, "double", input=ON_BRANCH_CUTS, Tout="float64") for op in ("Real", "Imag", "Angle")),
    Case("ComplexAbs", "single", x=COMPLEX),
    Case("ComplexAbs", "extremes", x=np.complex64([0, 3e30 + 4e30j, 3e-30 + 4e-30j, np.inf])),
]

CASES = [*UNARY, *ARITHMETIC, *GRADIENTS, *LOGIC, *CASTS]
