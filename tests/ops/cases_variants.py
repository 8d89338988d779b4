"""CSR matrices, composite tensors in variants, and the gradients that a graph holds."""

from functools import partial

import numpy as np
import tensorflow as tf
from op_cases import Program, f32, i32, i64, normal
from tensorflow.python.framework import function
from tensorflow.python.ops import composite_tensor_ops

raw = tf.raw_ops


def thin(*shape, seed=0, dtype=np.float32):
    """Over half of it is zero."""
    x = normal(*shape, seed=seed) * (normal(*shape, seed=seed + 9) > 0.2)
    return (x + 1j * x * x if np.dtype(dtype).kind == "c" else x).astype(dtype)


def csr(x):
    return raw.DenseToCSRSparseMatrix(dense_input=x, indices=tf.where(tf.not_equal(x, 0)))


def parts(matrix, like):
    return raw.CSRSparseMatrixToSparseTensor(sparse_matrix=matrix, type=like.dtype)


def dense(matrix, like):
    return raw.CSRSparseMatrixToDense(sparse_input=matrix, type=like.dtype)


def case(ops, label, build, *inputs, **options):
    return Program(ops, label, build, [inputs], **options)


def conversions(rank, indices, values, shape):
    indices, shape = tf.ensure_shape(indices, [None, rank]), tf.ensure_shape(shape, [rank])
    x = raw.SparseTensorToCSRSparseMatrix(indices=indices, values=values, dense_shape=shape)
    last = raw.CSRSparseMatrixComponents(
        csr_sparse_matrix=x, index=tf.size(shape) - 2, type=values.dtype
    )
    return parts(x, values), dense(x, values), raw.SparseMatrixNNZ(sparse_matrix=x), last


def converting(label, indices, shape, **options):
    ops = "SparseTensorToCSRSparseMatrix CSRSparseMatrixToSparseTensor CSRSparseMatrixToDense"
    ops += " CSRSparseMatrixComponents SparseMatrixNNZ"
    indices = i64(indices).reshape(-1, len(shape))
    return case(
        ops,
        label,
        partial(conversions, len(shape)),
        indices,
        normal(len(indices)),
        i64(shape),
        resize=False,
        **options,
    )


def times_dense(label, x, y, error=False, **attrs):
    def build(x, y):
        return raw.SparseMatrixMatMul(a=csr(x), b=y, **attrs)

    return case("SparseMatrixMatMul DenseToCSRSparseMatrix", label, build, x, y, error=error)


def times_sparse(label, x, y, error=False, **attrs):
    def build(x, y):
        return parts(raw.SparseMatrixSparseMatMul(a=csr(x), b=csr(y), type=x.dtype, **attrs), x)

    return case("SparseMatrixSparseMatMul", label, build, x, y, error=error)


def transposed(x):
    return parts(raw.SparseMatrixTranspose(input=csr(x), type=x.dtype, conjugate=True), x)


def propagating(x, y):
    def body(i, matrix, y):
        matrix = raw.SparseMatrixTranspose(input=matrix, type=tf.float32)
        return i + 1, matrix, tf.reshape(raw.SparseMatrixMatMul(a=matrix, b=y), tf.shape(y))

    return tf.while_loop(lambda i, *_: i < 3, body, [0, csr(x), y])[2]


def softmax(x):
    return raw.SparseMatrixSoftmax(logits=csr(x), type=x.dtype)


def dense_softmax(x):
    powers = tf.exp(x) * tf.cast(tf.not_equal(x, 0), x.dtype)
    return tf.math.divide_no_nan(powers, tf.reduce_sum(powers, -1, True))


def softmax_gradient(x, d):
    return dense(
        raw.SparseMatrixSoftmaxGrad(softmax=softmax(x), grad_softmax=csr(d), type=x.dtype), x
    )


def positive(*shape, dtype=np.float64):
    x = thin(*shape, dtype=dtype) * (normal(*shape, seed=3) > 0)
    return x + x.conj().swapaxes(-1, -2) + 30 * np.eye(shape[-1], dtype=dtype)


def factoring(label, x, order, **options):
    def build(x, order):
        return parts(
            raw.SparseMatrixSparseCholesky(input=csr(x), permutation=order, type=x.dtype), x
        )

    return case("SparseMatrixSparseCholesky", label, build, x, i32(order), resize=False, **options)


def entries_when_ordered(x):
    """Any good order leaves the factor of an arrow with no new entries."""
    order = raw.SparseMatrixOrderingAMD(input=csr(x))
    factor = raw.SparseMatrixSparseCholesky(input=csr(x), permutation=order, type=x.dtype)
    return tf.sort(order), raw.SparseMatrixNNZ(sparse_matrix=factor)


ARROW = np.eye(6) * 9
ARROW[0, 1:] = ARROW[1:, 0] = 1
COMPLEX = {"dtype": np.complex64}
X, Y = thin(2, 4, 5), thin(2, 4, 5, seed=1)

MATRICES = [
    converting("single", [[0, 1], [0, 3], [2, 0]], [4, 5]),
    converting("batch", [[0, 1, 1], [1, 0, 2], [1, 2, 0]], [3, 3, 4]),
    converting("empty", [], [2, 3]),
    converting("out_of_order", [[2, 1], [0, 3], [1, 0]], [4, 5]),
    converting("outside", [[4, 0]], [4, 5], error=True),
    times_dense("plain", thin(6, 5), normal(5, 3)),
    times_dense(
        "batch", X, normal(2, 3, 4), transpose_a=True, transpose_b=True, transpose_output=True
    ),
    times_dense(
        "adjoint",
        thin(4, 5, **COMPLEX),
        thin(3, 4, **COMPLEX),
        adjoint_a=True,
        adjoint_b=True,
        conjugate_output=True,
    ),
    times_dense("misfit", thin(6, 5), normal(4, 3), error=True),
    times_sparse("plain", thin(6, 5), thin(5, 7)),
    times_sparse("cancelling", f32([[1, 1]]), f32([[1], [-1]])),
    times_sparse("batch", X, Y, transpose_b=True),
    times_sparse("broadcast", thin(1, 4, 3, **COMPLEX), thin(2, 4, 5, **COMPLEX), adjoint_a=True),
    times_sparse("misfit", X, Y, error=True),
    case("SparseMatrixTranspose", "batch", transposed, thin(2, 3, 4, **COMPLEX)),
    case("SparseMatrixMatMul", "in_a_loop", propagating, thin(5, 5), normal(5, 2)),
    case("Conj", "matrix", lambda x: parts(raw.Conj(input=csr(x)), x), thin(3, 4, **COMPLEX)),
    factoring("plain", positive(7, 7), [3, 0, 6, 1, 5, 2, 4]),
    factoring("batch", positive(2, 4, 4, dtype=np.complex128), [[1, 2, 3, 0], [0, 1, 2, 3]]),
    factoring("indefinite", -ARROW, range(6), error=True),
    case(
        "SparseMatrixOrderingAMD",
        "arrow",
        entries_when_ordered,
        np.stack([ARROW] * 2),
        resize=False,
    ),
    # TensorFlow has no CPU kernels for the rest.
    *(
        case(op, "matrices", build, X, Y, equivalent=equivalent)
        for op, build, equivalent in [
            (
                "SparseMatrixAdd",
                lambda x, y: dense(
                    raw.SparseMatrixAdd(a=csr(x), b=csr(y), alpha=2.0, beta=-0.5), x
                ),
                lambda x, y: 2 * x - y / 2,
            ),
            (
                "SparseMatrixMul",
                lambda x, y: dense(
                    raw.SparseMatrixMul(a=csr(x), b=tf.reshape(y[:, 0, 0] + 1, [-1, 1, 1])), x
                ),
                lambda x, y: x * (y[:, :1, :1] + 1),
            ),
            (
                "SparseMatrixZeros",
                lambda x, y: dense(
                    raw.SparseMatrixZeros(dense_shape=tf.shape(x, tf.int64), type=x.dtype), x
                ),
                lambda x, y: tf.zeros_like(x),
            ),
            (
                "AddN ZerosLike",
                lambda x, y: dense(raw.AddN(inputs=[csr(x), csr(y), raw.ZerosLike(x=csr(x))]), x),
                lambda x, y: x + y,
            ),
            (
                "SparseMatrixSoftmax",
                lambda x, y: dense(softmax(x), x),
                lambda x, y: dense_softmax(x),
            ),
            (
                "SparseMatrixSoftmaxGrad",
                softmax_gradient,
                lambda x, y: tf.gradients(dense_softmax(x), x, y),
            ),
        ]
    ),
]

PACKING = "CompositeTensorVariantFromComponents CompositeTensorVariantToComponents"
pack, unpack = (
    composite_tensor_ops.composite_tensor_to_variants,
    composite_tensor_ops.composite_tensor_from_variant,
)
RAGGED = tf.RaggedTensorSpec([None, None], tf.float32, 1)


def ragged(x):
    return tf.RaggedTensor.from_tensor(x, padding=0.0)


def packed_in_a_branch(x):
    packed = tf.cond(
        x[0, 0] > 0, lambda: pack(ragged(x), RAGGED), lambda: pack(ragged(2 * x[1:]), RAGGED)
    )
    return tf.nest.flatten(unpack(packed, RAGGED), expand_composites=True)


def packed_gradient(x):
    return tf.gradients(unpack(pack(ragged(x), RAGGED), RAGGED).values ** 2, x)


def unpacked_wrongly(x):
    return unpack(pack(ragged(x), RAGGED), tf.SparseTensorSpec([None], tf.float32)).values


COMPOSITES = [
    Program(PACKING, "in_a_branch", packed_in_a_branch, [(abs(X[0]) + 1,), (-abs(X[0]),)]),
    case(PACKING, "gradient", packed_gradient, X[0]),
    case(PACKING, "another_type", unpacked_wrongly, X[0], error=True),
]


def with_own_gradient(x, y):
    """The stated gradient is not the true one, so the result shows which was taken."""

    @function.Defun(*[tf.float32] * 3)
    def stated(x, y, d):
        return d * tf.cos(y), d + x

    @function.Defun(tf.float32, tf.float32, grad_func=stated)
    def product(x, y):
        return x * y

    @function.Defun(tf.float32, tf.float32)
    def inside(x, y):
        return tf.gradients(product(x, y), x)[0]

    return tf.gradients(product(x, y) ** 2, [x, y]), inside(y, x)


CASES = [*MATRICES, *COMPOSITES, case("SymbolicGradient", "held", with_own_gradient, X, Y)]
