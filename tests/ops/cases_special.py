import numpy as np
from op_cases import Case, Refused, f32, normal

EDGES = np.array([0, 1, -1, -2, 0.5, -2.5, 1e-20, 100, -100, 1e20, np.inf, -np.inf, np.nan])
SWEEP = np.concatenate([np.linspace(-11.9, 12, 61), np.geomspace(1e-3, 60, 40)])
SHARES = np.concatenate([np.linspace(0, 1, 21), np.geomspace(1e-30, 0.1, 12), [-1, 2, np.nan]])
SHAPES = np.array([0.01, 0.5, 1, 2, 3.7, 11, 40])[:, None]
POINTS = np.array([0, 0.003, 0.4, 1, 2.5, 9, 14, 45])
OUTSIDE = np.array([0, -1, 2, np.nan])

BESSEL = [f"Bessel{kind}" for kind in ("I0", "I1", "J0", "J1", "K0", "K1", "Y0", "Y1")]
SCALED_BESSEL = ["BesselI0e", "BesselI1e", "BesselK0e", "BesselK1e"]
OTHERS = ["Lgamma", "Digamma", "Dawsn", "Expint", "FresnelCos", "FresnelSin", "Spence"]

CASES = [
    *(
        case
        for op in (*BESSEL, *SCALED_BESSEL, *OTHERS)
        for case in (
            Case(op, "sweep", x=SWEEP),
            Case(op, "edges", x=EDGES),
            Case(op, "single", x=2 * abs(normal(3, 7))),
        )
    ),
    *(Case(op, "half", x=normal(9, dtype=np.float16)) for op in ("Lgamma", "BesselI0e")),
    Case("BesselI0", "overflow", x=f32([80, 100])),
    Case("Ndtri", "double", x=np.concatenate([SHARES, [1e-100, 1e-300]])),
    Case("Ndtri", "single", x=f32(SHARES)),
    Case("Erfinv", "double", x=np.concatenate([np.linspace(-1, 1, 41), [1 - 1e-4, 2, np.nan]])),
    Case("Erfinv", "single", x=f32([*SHARES, *-SHARES, 0.999999])),
    *(
        case
        for op, first, second in (
            ("Igamma", "a", "x"),
            ("Igammac", "a", "x"),
            ("IgammaGradA", "a", "x"),
            ("RandomGammaGrad", "alpha", "sample"),
        )
        for case in (
            Case(op, "grid", **{first: SHAPES, second: POINTS}),
            Case(op, "single", **{first: f32(SHAPES[1:5]), second: f32(POINTS[:6])}),
            Case(op, "outside", **{first: OUTSIDE[:, None], second: np.append(OUTSIDE, np.inf)}),
        )
    ),
    Case("IgammaGradA", "tiny_shape", a=np.float64(1e-20), x=POINTS),
    Case("Zeta", "grid", x=1 + SHAPES, q=POINTS),
    Case(
        "Zeta", "negative", x=np.array([[2], [3], [2.5], [1], [0.5]]), q=np.array([-0.3, -12.2, -2])
    ),
    Case("Zeta", "single", x=f32([2, 3.5, 20]), q=f32(1.5)),
    Case("Polygamma", "grid", a=np.array([[0], [1], [2], [7], [1.5], [-1]]), x=POINTS),
    Case("Polygamma", "single", a=f32(1), x=f32([0.1, 3, -1.3, 200])),
    Case(
        "Betainc", "grid", **dict(zip("abx", np.meshgrid(SHAPES, SHAPES, [0, 0.02, 0.4, 0.9, 1])))
    ),
    Case("Betainc", "scalars", a=f32(2), b=f32(0.5), x=f32([0.1, 0.5, 0.95])),
    Case("Betainc", "outside", **dict(zip("abx", np.meshgrid(OUTSIDE, OUTSIDE, [0, 0.5, 2])))),
    Refused("Betainc", "no_broadcast", a=f32([1, 2]), b=f32([[1], [2]]), x=f32(0.5)),
]
