import numpy as np
import tensorflow as tf
from op_cases import Case, Program, Refused, const, integers, normal

from headrace import dtypes


def complex_normal(*shape):
    return normal(*shape, dtype=np.complex64)


def einsum(equation, *shapes, make=Case, dtype=np.float32):
    inputs = [normal(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]
    return make("Einsum", f"{equation}{np.dtype(dtype)}", inputs=inputs, equation=equation)


def fused_matmul(*fused_ops, error=False, **attrs):
    def build(*inputs):
        value = tf.compat.v1.AttrValue
        names = value.ListValue(s=[name.encode() for name in fused_ops])
        given = {name: value(f=x) for name, x in attrs.items()}
        given |= {"T": value(type=1), "num_args": value(i=1), "fused_ops": value(list=names)}
        graph = tf.compat.v1.get_default_graph()
        return graph.create_op(
            "_FusedMatMul", list(inputs), [tf.float32], name="fused", attrs=given
        ).outputs

    calls = [(normal(3, 5), normal(5, 7), normal(7))]
    return Program("_FusedMatMul", "_".join(fused_ops), build, calls, error=error)


CASES = [
    Case("MatMul", "plain", a=normal(5, 19), b=normal(19, 33)),
    Case(
        "MatMul", "transposed", a=normal(7, 5), b=normal(3, 7), transpose_a=True, transpose_b=True
    ),
    Case("MatMul", "constant_weights", a=normal(1, 9), b=const(normal(4, 9)), transpose_b=True),
    Case("MatMul", "integers", a=integers(-9, 9, 3, 4), b=integers(-9, 9, 4, 2)),
    Case("MatMul", "half", a=normal(3, 4, dtype=np.float16), b=normal(4, 2, dtype=np.float16)),
    Case("MatMul", "complex", a=complex_normal(4, 3), b=complex_normal(4, 2), transpose_a=True),
    Case("MatMul", "no_depth", a=normal(3, 0), b=normal(0, 2)),
    Refused("MatMul", "depths_differ", a=normal(3, 4), b=normal(5, 2)),
    Refused("MatMul", "rank_3", a=normal(2, 3, 4), b=normal(4, 2)),
    Case(
        "SparseMatMul", "hints", a=normal(3, 4), b=normal(5, 4), transpose_b=True, a_is_sparse=True
    ),
    Case("SparseMatMul", "bfloat16", a=normal(3, 4, dtype=dtypes.bfloat16()), b=normal(4, 2)),
    Case("BatchMatMul", "adjoint", x=normal(2, 4, 3), y=normal(2, 4, 5), adj_x=True),
    Refused("BatchMatMul", "no_broadcast", x=normal(2, 3, 4), y=normal(1, 4, 5)),
    Case("BatchMatMulV2", "broadcast", x=normal(2, 1, 3, 4), y=normal(6, 4, 5)),
    Case("BatchMatMulV2", "one_matrix", x=normal(2, 3, 4), y=normal(5, 4), adj_y=True),
    Case(
        "BatchMatMulV2",
        "conjugates",
        x=complex_normal(2, 4, 3),
        y=complex_normal(2, 5, 4),
        adj_x=True,
        adj_y=True,
    ),
    Case("BatchMatMulV2", "empty_batch", x=normal(0, 3, 4), y=normal(0, 4, 5)),
    Refused("BatchMatMulV2", "vector", x=normal(4), y=normal(4, 5)),
    Case("BatchMatMulV3", "float", x=normal(2, 3, 4), y=normal(2, 4, 5), Tout="float32"),
    Case(
        "BatchMatMulV3",
        "int8_to_int32",
        x=integers(-128, 128, 2, 3, 4, dtype=np.int8),
        y=integers(-128, 128, 4, 5, dtype=np.int8),
        Tout="int32",
    ),
    einsum("abc,cde->abde", (2, 3, 4), (4, 5, 6)),
    einsum("aecd,abcd->acbe", (2, 3, 4, 5), (2, 6, 4, 5)),
    einsum("...ij,...jk->...ik", (2, 1, 3, 4), (5, 4, 6)),
    einsum("i...,...->...i", (2, 3, 1), (4,)),
    einsum("ij,k->ki", (2, 3), (4,)),
    einsum("bi,bi->bi", (2, 3), (2, 3)),
    einsum("i,i->", (5,), (5,), dtype=np.complex64),
    einsum("ij,jk->ik", (2, 0), (0, 3)),
    einsum("iji,jk->ik", (3, 2, 3), (2, 4), dtype=np.float64),
    einsum("ii->", (4, 4)),
    einsum("ij->jii", (2, 3)),
    einsum("ijk->ki", (2, 3, 4), dtype=np.float16),
    einsum("ab,bc->ac", (2, 1), (3, 4), make=Refused),
    einsum("...i->i", (2, 3), make=Refused),
    einsum("ij->j", (2, 3, 4), make=Refused),
    Case("Cross", "batch", a=normal(2, 4, 3), b=normal(2, 4, 3, seed=1)),
    Case("Cross", "integers", a=integers(-9, 9, 3), b=integers(-9, 9, 3, seed=1)),
    Refused("Cross", "four_components", a=normal(4), b=normal(4)),
    Case("BiasAdd", "channels_last", value=normal(2, 3, 17), bias=normal(17)),
    Case("BiasAdd", "channels_first", value=normal(2, 3, 4, 5), bias=normal(3), data_format="NCHW"),
    Refused("BiasAdd", "no_broadcast", value=normal(2, 3), bias=normal(1)),
    Refused("BiasAdd", "vector", value=normal(3), bias=normal(3)),
    Case("BiasAddV1", "integers", value=integers(-9, 9, 2, 3), bias=integers(-9, 9, 3)),
    Case("BiasAddGrad", "channels_last", out_backprop=normal(2, 3, 17)),
    Case("BiasAddGrad", "channels_first", out_backprop=normal(2, 3, 4, 5), data_format="NCHW"),
    Case("BiasAddGrad", "empty", out_backprop=normal(0, 3)),
    fused_matmul("BiasAdd"),
    *(fused_matmul("BiasAdd", name) for name in ("Relu", "Relu6", "Elu", "Tanh", "Sigmoid")),
    fused_matmul("BiasAdd", "LeakyRelu", leakyrelu_alpha=0.3),
    fused_matmul("Relu", error=True),
]
