import numpy as np
import tensorflow as tf
from op_cases import Case, Program, Refused, assert_matches, f32, normal

F64, C64, C128 = np.float64, np.complex64, np.complex128
LARGE = 70
SINGULAR = f32([[1, 2], [2, 4]])
NAN_FIRST, NAN_LAST = f32([[np.nan, 1], [1, 2]]), f32([[2, 1], [1, np.nan]])
COLUMN = f32([[1], [2]])


def adjoint(x):
    return x.swapaxes(-1, -2).conj()


def regular(*shape, dtype=np.float32):
    """Well conditioned, with its large elements off the diagonal so that rows get swapped."""
    n = shape[-1]
    return (normal(*shape, n, dtype=dtype) + n * np.roll(np.eye(n), 1, 0)).astype(dtype)


def dominant(*shape, dtype=np.float32):
    n = shape[-1]
    return (normal(*shape, n, dtype=dtype) + (n + 2) * np.eye(n)).astype(dtype)


def definite(*shape, dtype=np.float32):
    x = dominant(*shape, dtype=dtype)
    return x @ adjoint(x)


def same_after(canonical):
    """For results that are unique only up to signs, phases or order."""

    def compare(got, want):
        assert [(x.dtype, x.shape) for x in got] == [(x.dtype, x.shape) for x in want]
        for ours, theirs in zip(canonical(*got), canonical(*want), strict=True):
            assert_matches(ours, theirs)

    return {"compare": compare, "resize": False}


def by_real_part(values, vectors):
    order = np.lexsort([values.imag, values.real.round(3)])
    return np.take_along_axis(values, order, -1), np.take_along_axis(vectors, order[:, None], -1)


def eigenpairs(values, vectors):
    return values, vectors * vectors[..., :1, :].conj()


def singular_triples(values, u, v):
    k = values.shape[-1]
    return values, u[..., :k] @ (values[..., None] * adjoint(v[..., :k])), u @ adjoint(u) + 1


AS_GIVEN = {"resize": False}  # a repeated row makes a vector arbitrary
VALUES_ONLY = same_after(lambda values, *_: [values])
LOWER_ONLY = same_after(lambda x: [np.tril(x)])
BY_LAPACK = {"host": True}
FIXED = {"resize": False}  # a repeated row makes a matrix singular


def old(op, producer=12, options=FIXED, **arguments):
    return Case(op, "retired", options={**options, "producer": producer}, **arguments)


def kalman_gain(covariance, observation):
    innovation = observation @ covariance @ tf.linalg.matrix_transpose(observation) + tf.eye(2)
    return tf.linalg.cholesky_solve(tf.linalg.cholesky(innovation), observation @ covariance)


def diagonals(*shape, dtype=np.float32):
    return normal(*shape[:-1], 3, shape[-1], dtype=dtype) + np.array([[0], [4], [0]], dtype)


CASES = [
    Case("Cholesky", "batch", input=definite(2, 3, 5)),
    Case("Cholesky", "complex", input=definite(2, 4, dtype=C128)),
    Case("Cholesky", "reads_lower", input=f32([[4, np.nan], [1, 3]]), options=FIXED),
    Case("Cholesky", "indefinite", input=f32([SINGULAR, np.eye(2)]), options=LOWER_ONLY),
    Case("Cholesky", "large", input=definite(LARGE, dtype=F64), options=FIXED | BY_LAPACK),
    Case("Cholesky", "empty", input=normal(2, 0, 0)),
    Refused("Cholesky", "oblong", input=normal(2, 3)),
    Case("CholeskyGrad", "batch", l=dominant(2, 4), grad=normal(2, 4, 4)),
    Program(
        "Cholesky MatrixTriangularSolve",
        "kalman_gain",
        kalman_gain,
        [(definite(3, 4), normal(3, 2, 4))],
    ),
    Case("Lu", "batch", input=regular(2, 5)),
    Case("Lu", "complex", input=regular(2, 3, dtype=C128), output_idx_type=tf.int64),
    Case("Lu", "large", input=regular(LARGE, dtype=F64), options=FIXED | BY_LAPACK),
    Case("Lu", "empty", input=normal(0, 0)),
    Refused("Lu", "singular", input=SINGULAR),
    Case("MatrixInverse", "batch", input=regular(2, 3, 5)),
    Case("MatrixInverse", "adjoint", input=regular(2, 4, dtype=C64), adjoint=True),
    Case("MatrixInverse", "half", input=regular(2, 3, dtype=np.float16)),
    Case("MatrixInverse", "large", input=regular(LARGE, dtype=F64), options=FIXED | BY_LAPACK),
    Case("MatrixInverse", "no_matrices", input=normal(0, 3, 3)),
    Case("MatrixInverse", "nan_last", input=NAN_LAST, options=FIXED),
    Refused("MatrixInverse", "nan_first", input=NAN_FIRST),
    Refused("MatrixInverse", "singular", input=f32([np.eye(2), SINGULAR])),
    Refused("MatrixInverse", "vector", input=normal(3)),
    Case("MatrixSolve", "batch", matrix=regular(2, 5), rhs=normal(2, 5, 3)),
    Case(
        "MatrixSolve",
        "adjoint",
        matrix=regular(2, 3, dtype=C128),
        rhs=normal(2, 3, 1, dtype=C128),
        adjoint=True,
    ),
    Case("MatrixSolve", "no_columns", matrix=SINGULAR, rhs=normal(2, 0)),
    Refused("MatrixSolve", "singular", matrix=SINGULAR, rhs=COLUMN),
    Refused("MatrixSolve", "no_broadcast", matrix=regular(2, 3), rhs=normal(1, 3, 1)),
    *(
        Case(op, label, input=matrix, options=FIXED | {"host": label == "large"})
        for op in ("MatrixDeterminant", "LogMatrixDeterminant")
        for label, matrix in {
            "batch": normal(5, 4, 4, dtype=F64),
            "complex": regular(2, 3, dtype=C64),
            "special": f32([SINGULAR, NAN_FIRST, [[np.inf, 1], [1, 2]], np.zeros((2, 2))]),
            "empty": normal(2, 0, 0),
            "large": regular(LARGE, dtype=F64),
        }.items()
    ),
    *(
        Case(
            op,
            f"lower_{lower}_adjoint_{is_adjoint}",
            matrix=matrix,
            rhs=normal(3, 5, 4, dtype=C64),
            lower=lower,
            adjoint=is_adjoint,
        )
        for op, matrix in {
            "MatrixTriangularSolve": dominant(2, 1, 5, dtype=C64),
            "BandedTriangularSolve": normal(2, 1, 3, 5, dtype=C64) + 4,
        }.items()
        for lower in (False, True)
        for is_adjoint in (False, True)
    ),
    Case(
        "MatrixTriangularSolve", "singular", matrix=f32([[1, 0], [1, 0]]), rhs=COLUMN, options=FIXED
    ),
    Case("MatrixTriangularSolve", "empty", matrix=normal(0, 0), rhs=normal(0, 2)),
    Case(
        "MatrixTriangularSolve",
        "large",
        matrix=dominant(260, dtype=F64),
        rhs=normal(260, LARGE, dtype=F64),
        options=FIXED | BY_LAPACK,
    ),
    Refused("MatrixTriangularSolve", "rows_differ", matrix=dominant(3), rhs=COLUMN),
    Case("BandedTriangularSolve", "diagonal", matrix=f32([[2, 4]]), rhs=COLUMN),
    Case("BandedTriangularSolve", "spare_bands", matrix=normal(3, 2) + 4, rhs=COLUMN),
    Refused("BandedTriangularSolve", "singular", matrix=f32([[1, 0], [1, 1]]), rhs=COLUMN),
    Case("Qr", "tall", input=normal(2, 6, 3, dtype=F64)),
    Case("Qr", "tall_full", input=normal(2, 5, 3), full_matrices=True),
    Case("Qr", "wide_complex", input=normal(2, 3, 5, dtype=C128)),
    Case("Qr", "triangular", input=np.triu(normal(3, 3)), options=FIXED),
    Case("Qr", "large", input=normal(LARGE, 3, dtype=F64), options=BY_LAPACK),
    Case("Qr", "empty", input=normal(2, 0), full_matrices=True),
    Case(
        "TridiagonalMatMul",
        "batch",
        superdiag=normal(2, 1, 5),
        maindiag=normal(2, 1, 5, seed=1),
        subdiag=normal(2, 1, 5, seed=2),
        rhs=normal(2, 5, 3),
    ),
    Case(
        "TridiagonalMatMul",
        "corners_unused",
        superdiag=f32([[np.nan]]),
        maindiag=f32([[2]]),
        subdiag=f32([[np.nan]]),
        rhs=f32([[3, 4]]),
    ),
    Case(
        "TridiagonalSolve",
        "swaps",
        diagonals=normal(2, 3, 7, dtype=F64),
        rhs=normal(2, 7, 4, dtype=F64),
    ),
    Case(
        "TridiagonalSolve",
        "no_pivoting",
        diagonals=diagonals(2, 5, dtype=C64),
        rhs=normal(2, 5, 1, dtype=C64),
        partial_pivoting=False,
    ),
    Case("TridiagonalSolve", "one_row", diagonals=diagonals(2, 1), rhs=normal(2, 1, 3)),
    *(
        Case(
            "TridiagonalSolve",
            f"singular_perturbed_{perturb}",
            diagonals=f32([[2, 0], [1, 4], [0, 2]]),
            rhs=COLUMN,
            perturb_singular=perturb,
        )
        for perturb in (False, True)
    ),
    Refused("TridiagonalSolve", "two_diagonals", diagonals=normal(2, 2), rhs=COLUMN),
    Case(
        "SelfAdjointEigV2",
        "batch",
        input=normal(2, 4, 4, dtype=F64),
        options=same_after(eigenpairs),
    ),
    Case(
        "SelfAdjointEigV2", "complex", input=definite(3, dtype=C128), options=same_after(eigenpairs)
    ),
    Case("SelfAdjointEigV2", "values", input=definite(2, 3), compute_v=False, options=VALUES_ONLY),
    Refused("SelfAdjointEigV2", "nan", input=NAN_LAST),
    Case(
        "Eig",
        "batch",
        input=normal(2, 4, 4, dtype=F64),
        Tout=tf.complex128,
        options=same_after(lambda *pair: eigenpairs(*by_real_part(*pair))),
    ),
    Case(
        "Eig",
        "values",
        input=definite(2, 3),
        Tout=tf.complex64,
        compute_v=False,
        options=same_after(lambda values, _: [np.sort(values)]),
    ),
    Case(
        "Eig",
        "order",
        input=normal(3, 4, 4, dtype=F64),
        Tout=tf.complex128,
        options=same_after(eigenpairs),
    ),
    Case("Eig", "phases", input=normal(9, 2, 2, dtype=F64), Tout=tf.complex128),
    Case("SelfAdjointEigV2", "signs", input=normal(3, 4, 4, dtype=F64), options=AS_GIVEN),
    Case("SelfAdjointEigV2", "phases", input=definite(4, dtype=C128), options=AS_GIVEN),
    Case(
        "SelfAdjointEigV2", "large", input=definite(17, dtype=F64), options=same_after(eigenpairs)
    ),
    *(
        Case("Svd", f"signs_{m}_by_{n}", input=normal(7, m, n, dtype=F64), full_matrices=m > n)
        for m, n in [(4, 4), (6, 3), (2, 5), (1, 1)]
    ),
    Case("Svd", "large", input=normal(16, 17, dtype=F64), options=same_after(singular_triples)),
    Refused("Eig", "nan", input=NAN_LAST, Tout=tf.complex64),
    Case("Svd", "wide", input=normal(2, 3, 5, dtype=F64), options=same_after(singular_triples)),
    Case(
        "Svd",
        "full_complex",
        input=normal(3, 2, dtype=C128),
        full_matrices=True,
        options=same_after(lambda *triples: singular_triples(*triples)[:2]),
    ),
    Case("Svd", "nan", input=f32([NAN_LAST, np.eye(2)]), compute_uv=False, options=VALUES_ONLY),
    Case("Svd", "no_matrices", input=normal(0, 3, 2)),
    Case("Svd", "empty", input=normal(0, 2), full_matrices=True),
    *(
        Case(
            "MatrixSolveLs",
            f"{rows}_rows_fast_{fast}",
            matrix=normal(2, rows, 4, dtype=F64),
            rhs=normal(2, rows, 3, dtype=F64),
            l2_regularizer=F64(0.5),
            fast=fast,
        )
        for rows in (3, 6)
        for fast in (False, True)
    ),
    Case("MatrixSolveLs", "deficient", matrix=SINGULAR, rhs=COLUMN, l2_regularizer=0.0, fast=False),
    Refused(
        "MatrixSolveLs", "deficient_fast", matrix=normal(2, 2) * 0, rhs=COLUMN, l2_regularizer=0.0
    ),
    Case("MatrixSquareRoot", "batch", input=dominant(2, 5, dtype=F64)),
    Case("MatrixSquareRoot", "complex", input=normal(2, 4, 4, dtype=C128)),
    Case(
        "MatrixSquareRoot",
        "defective",
        input=f32([[[4, 1], [0, 4]], [[4, 0], [1, 4]]]),
        options=FIXED,
    ),
    Case("MatrixSquareRoot", "not_real", input=-np.eye(2), options=FIXED),
    Case("MatrixLogarithm", "batch", input=normal(2, 4, 4, dtype=C128)),
    Case("MatrixLogarithm", "defective", input=np.array([[3, 1], [-1, 5]], C128), options=FIXED),
    old("MatrixExponential", 26, input=normal(2, 3, 3, dtype=F64)),
    old("BatchCholesky", input=definite(2, 3)),
    old("BatchCholeskyGrad", l=dominant(2, 3), grad=normal(2, 3, 3)),
    old("BatchMatrixDeterminant", input=regular(2, 3)),
    old("BatchMatrixInverse", input=regular(2, 3)),
    old("BatchMatrixSolve", matrix=regular(2, 3), rhs=normal(2, 3, 1)),
    old("BatchMatrixSolveLs", matrix=regular(2, 3), rhs=normal(2, 3, 1), l2_regularizer=0.0),
    old("BatchMatrixTriangularSolve", matrix=dominant(2, 3), rhs=normal(2, 3, 1)),
    old("BatchSelfAdjointEigV2", input=definite(2, 3, dtype=F64), options=same_after(eigenpairs)),
    old("BatchSvd", input=normal(2, 3, 2, dtype=F64), options=same_after(singular_triples)),
    *(
        old(op, 10, same_after(lambda x: [np.abs(x)]), input=definite(3, dtype=F64))
        for op in ("SelfAdjointEig", "BatchSelfAdjointEig")
    ),
]
