"""Print the coefficients in backends/cpu/codegen/vector_math.py, lowest power first.

Each is a near-minimax fit in relative error, by Lawson's reweighted least squares.
"""

import math

import numpy as np


def points(low, high):
    return (low + high) / 2 + (high - low) / 2 * np.cos(np.linspace(0, np.pi, 2000))


def fit(name, x, y, scale, numerator, denominator=0):
    """Minimise `scale * (P(x) / Q(x) - y)`, with Q(0) = 1."""
    top = np.vander(x, numerator + 1, increasing=True)
    bottom = np.vander(x, denominator + 1, increasing=True)[:, 1:]
    weights, q = np.ones_like(x), np.ones_like(x)
    for _ in range(300):
        rows = np.sqrt(weights) * scale / q
        system = np.hstack([top, -y[:, None] * bottom]) * rows[:, None]
        solution = np.linalg.lstsq(system, y * rows, rcond=None)[0]
        q = 1 + bottom @ solution[numerator + 1 :]
        error = np.abs(scale * (top @ solution[: numerator + 1] / q - y))
        weights *= error / (weights * error).mean()
    print(f"# relative error {error.max():.1e}")
    print(f"{name} = {_listed(solution[: numerator + 1])}")
    if denominator:
        print(f"{name}_DENOMINATOR = {_listed([1, *solution[numerator + 1 :]])}")


def _listed(values):
    return "(" + ", ".join(str(np.float32(value)) for value in values) + ")"


def main():
    r = points(-math.log(2) / 2, math.log(2) / 2)
    fit("_EXP", r, (np.expm1(r) - r) / r**2, r**2 / np.expm1(r), 4)
    fit("_QUICK_EXP", r, np.expm1(r) / r, r / np.exp(r), 4)
    f = points(math.sqrt(0.5) - 1, math.sqrt(2) - 1)
    fit("_LOG", f, (np.log1p(f) - f) / f**2, f**2 / np.log1p(f), 8)
    x = points(1e-6, 3.92)
    erf = np.vectorize(math.erf)(x)
    fit("_ERF", x * x, erf / x, x / erf, 5, 5)
    t = points(1 / (1 + 9.3 / 2), 1)
    x = 2 / t - 2
    scaled = np.vectorize(math.erfc)(x) * np.exp(x * x) / t
    fit("_ERFC", t - 0.5, scaled, 1 / scaled, 9)
    r = points(1e-6, math.pi / 2)
    fit("_SIN", r * r, (np.sin(r) - r) / r**3, r**3 / np.sin(r), 4)
    r = points(1e-3, 1)
    fit("_ATAN", r * r, (np.arctan(r) - r) / r**3, r**3 / np.arctan(r), 7)


if __name__ == "__main__":
    main()
