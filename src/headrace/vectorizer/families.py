"""Sets of ops that behave alike."""

from __future__ import annotations


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


UNARY = names("""
    Identity Snapshot StopGradient PreventGradient Cast ZerosLike OnesLike Abs Neg Sign Square Sqrt
    Rsqrt Reciprocal Inv Exp Expm1 Log Log1p Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh
    Atanh Erf Erfc Erfinv Ndtri Lgamma Digamma BesselI0 BesselI0e BesselI1 BesselI1e Floor Ceil
    Round Rint IsNan IsInf IsFinite LogicalNot Invert PopulationCount Sigmoid Relu Relu6 LeakyRelu
    Elu Selu Softplus Softsign Real Imag Conj Angle ComplexAbs Bucketize FakeQuantWithMinMaxArgs
    StringLower StringUpper StringStrip StringLength StringToHashBucket StringToHashBucketFast
    StringToHashBucketStrong StaticRegexReplace StaticRegexFullMatch EncodeBase64 UnicodeScript
""")
"""Each number or string of the result depends on the one at its place, and none is refused."""

UNARY_CHECKED = names("""
    StringToNumber AsString DecodeBase64 DecodeCompressed DecodeJSONExample UnicodeTranscode
    CheckNumerics
""")

BROADCASTING = names("""
    Add AddV2 Sub Mul MulNoNan Div RealDiv DivNoNan FloorDiv TruncateDiv Mod FloorMod TruncateMod
    Pow Maximum Minimum SquaredDifference Atan2 Xdivy Xlogy Xlog1py Igamma Igammac Zeta Polygamma
    NextAfter Complex Equal NotEqual Less LessEqual Greater GreaterEqual LogicalAnd LogicalOr
    BitwiseAnd BitwiseOr BitwiseXor LeftShift RightShift SelectV2
""")

REDUCTIONS = names("Sum Mean Prod Max Min All Any EuclideanNorm")

SLICE_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")
"""The attrs of StridedSlice."""
