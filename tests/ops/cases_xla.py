"""XLA's own ops as nodes of a graph. TensorFlow runs them in a compiled function."""

import numpy as np
import tensorflow as tf
from op_cases import Program, f32, i32, integers, normal
from tensorflow.compiler.tf2xla.ops import gen_xla_ops as raw
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.compiler.xla import xla_data_pb2 as data

F, I = tf.TensorSpec([], tf.float32), tf.TensorSpec([], tf.int32)  # noqa: E741


def case(ops, label, build, *inputs, **options):
    def compiled(*placeholders):
        fixed = map(tf.ensure_shape, placeholders, map(np.shape, inputs))
        return tf.function(build, jit_compile=True, autograph=False)(*fixed)

    return Program(ops, label, compiled, [inputs], resize=False, **options)


def region(function, *specs):
    traced = tf.function(function, autograph=False).get_concrete_function(*specs)
    traced.add_to_graph()
    return traced


def wire(numbers):
    return numbers.SerializeToString()


DOT = data.DotDimensionNumbers(
    lhs_contracting_dimensions=[0],
    rhs_contracting_dimensions=[2],
    lhs_batch_dimensions=[1],
    rhs_batch_dimensions=[0],
)
CHANNELS_FIRST = data.ConvolutionDimensionNumbers(
    input_feature_dimension=1,
    input_spatial_dimensions=[2, 3],
    kernel_input_feature_dimension=1,
    kernel_spatial_dimensions=[3, 2],
    output_feature_dimension=3,
    output_spatial_dimensions=[1, 2],
)
GATHER = data.GatherDimensionNumbers(
    offset_dims=[0], collapsed_slice_dims=[0], start_index_map=[1, 0], index_vector_dim=1
)
SCATTER = data.ScatterDimensionNumbers(
    update_window_dims=[1],
    inserted_window_dims=[0],
    scatter_dims_to_operand_dims=[0, 1],
    index_vector_dim=1,
)
STARTS = i32([[0, 1], [4, 2], [-1, 0], [0, 1], [2, 9]])
STATE = np.uint64([3, 2**63 + 5])


def convolution(op, **attrs):
    layout = {"dimension_numbers": wire(CHANNELS_FIRST), "precision_config": b""}
    return lambda x, w: op(x, w, [2, 1], [[1, -1], [2, 2]], [1, 2], [2, 1], 2, **layout, **attrs)


def arg_max(op):
    def larger(x, i, y, j):
        return tf.where(x >= y, x, y), tf.where(x >= y, i, j)

    return lambda x, i: op([x, i], [-np.inf, 0], [1], region(larger, F, I, F, I))


def sums_and_products(x, y):
    reducer = region(lambda a, b, c, d: (a + c, b * d), F, F, F, F)
    return raw.xla_variadic_reduce([x, y], [0.0, 1.0], [0], reducer)


def loop(x):
    specs = I, tf.TensorSpec([3])
    test, body = region(lambda i, _: i < 4, *specs), region(lambda i, y: (i + 1, y * y), *specs)
    return xla.while_loop([0, x], test, body)


def branch(x):
    first, second = (region(f, tf.TensorSpec([3])) for f in (tf.exp, tf.negative))
    return raw.xla_if(x[0] > 0, [x], first, second, [tf.float32])


def rebuilt_from_eigenvectors(x):
    values, vectors = xla.self_adjoint_eig(x + tf.transpose(x), True, 100, 1e-7)
    return values, vectors * values @ tf.transpose(vectors)


def rebuilt_from_svd(x):
    s, u, v = xla.svd(x, 100, 1e-7)
    return s, u[:, :3] * s @ tf.transpose(v)


def bounded(x, n):
    part = xla.set_dynamic_dimension_size(x, 0, xla.set_bound(n, 5))
    return tf.reduce_sum(part), xla.remove_dynamic_dimension_size(part, 0)[:3]


def marked(x):
    y = xla.spmd_full_to_shard_shape(xla.sharding(x), manual_sharding=b"")
    y = xla.spmd_shard_to_full_shape(y + 1, manual_sharding=b"", full_shape=x.shape)
    return xla.optimization_barrier(y, xla.replica_id())


def on_one_device(x):
    return raw.xla_all_reduce(x, [[0]], "Add", "CrossReplica"), raw.xla_reduce_scatter(
        x, [[0]], 0, "Max"
    )


def annotated(x):
    first = raw.xla_custom_call([x], "Sharding", "", tf.float32, [3])
    return first, raw.xla_custom_call_v2([x], "Sharding", "", False, [tf.float32], [[3]])


def in_tiles(x):
    grid = {"num_splits": [2, 2], "paddings": [1, 0]}
    parts = tf.raw_ops.XlaSplitND(input=x, N=4, **grid)
    return parts, tf.raw_ops.XlaConcatND(inputs=parts[::-1], num_concats=[2, 2], paddings=[0, 1])


def variable_in_tiles(x):
    handle = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[3, 4], shared_name="tiled")
    with tf.control_dependencies([tf.raw_ops.AssignVariableOp(resource=handle, value=x)]):
        parts = tf.raw_ops.ReadVariableXlaSplitND(
            resource=handle, T=tf.float32, N=2, num_splits=[1, 2]
        )
    swap = tf.raw_ops.AssignVariableXlaConcatND(
        resource=handle, inputs=parts[::-1], num_concats=[1, 2]
    )
    with tf.control_dependencies([swap]):
        return tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32)


def like(ops, build, equivalent, x):
    """For what TensorFlow does not compile for one CPU."""
    fixed = lambda y: build(tf.ensure_shape(y, x.shape))  # noqa: E731
    return Program(ops, "equivalent", fixed, [(x,)], resize=False, equivalent=equivalent)


CASES = [
    case(
        "XlaDot",
        "batched",
        lambda x, y: raw.xla_dot(x, y, wire(DOT), b""),
        *(normal(5, 2, 3), normal(2, 4, 5)),
    ),
    case(
        "XlaDotV2",
        "widened",
        lambda x, y: xla.dot_general(x, y, DOT, preferred_element_type=tf.int32, use_v2=True),
        *(integers(-128, 128, *shape, dtype=np.int8) for shape in [(5, 2, 3), (2, 4, 5)]),
    ),
    case("XlaConv", "dilated", convolution(raw.xla_conv), normal(2, 4, 9, 5), normal(6, 2, 3, 2)),
    case(
        "XlaConvV2",
        "dilated",
        convolution(raw.xla_conv_v2, preferred_element_type=tf.float32),
        *(normal(1, 4, 8, 6), normal(2, 2, 2, 3)),
    ),
    case(
        "XlaEinsum", "plain", lambda x, y: xla.einsum(x, y, "ab,cb->ca"), normal(2, 3), normal(4, 3)
    ),
    case(
        "XlaGather", "clamped", lambda x, i: xla.gather(x, i, GATHER, [1, 2]), normal(4, 5), STARTS
    ),
    case(
        "XlaScatter",
        "some_outside",
        lambda x, i, y: xla.scatter(x, i, y, region(tf.add, F, F), SCATTER),
        *(normal(5, 4), STARTS, normal(5, 2)),
    ),
    case("XlaPad", "inside", lambda x: xla.pad(x, 7.0, [1, -1], [-1, 2], [0, 2]), normal(3, 4)),
    case(
        "XlaReduce",
        "unusual",
        lambda x: xla.reduce(x, 0.0, [0, 2], region(lambda a, b: abs(a) + abs(b), F, F)),
        normal(3, 4, 5),
    ),
    case("XlaVariadicReduce", "pair", sums_and_products, normal(4, 3), normal(4, 3, seed=1)),
    case(
        "XlaVariadicReduceV2",
        "arg_max",
        arg_max(xla.variadic_reduce),
        *(normal(3, 7), integers(0, 99, 3, 7)),
    ),
    case(
        "XlaReduceWindow",
        "dilated",
        lambda x: xla.reduce_window(
            x, -np.inf, region(tf.maximum, F, F), [2, 3], [1, 2], [2, 1], [1, 2], [[1, 0], [2, 2]]
        ),
        normal(4, 7),
    ),
    case(
        "XlaSelectAndScatter",
        "overlapping",
        lambda x, y: xla.select_and_scatter(
            x, [3], [2], [[1, 1]], y, 0.0, region(tf.greater_equal, F, F), region(tf.add, F, F)
        ),
        *(normal(9), normal(5)),
    ),
    case("XlaSort", "special", xla.sort, f32([[3, np.inf, -1, -np.inf, 0.5], [2, 2, 1, 0, 9]])),
    case("XlaKeyValueSort", "rows", xla.key_value_sort, normal(2, 6), integers(0, 99, 2, 6)),
    case(
        "XlaVariadicSort",
        "two_keys",
        lambda i, x: xla.variadic_sort(
            [i, x], 0, region(lambda a, b, c, d: (a > b) | ((a == b) & (c < d)), I, I, F, F), True
        ),
        *(integers(0, 3, 9, 2), normal(9, 2)),
    ),
    *(
        case(
            "XlaRngBitGenerator",
            f"{algorithm.name}_{dtype.name}",
            lambda s, a=algorithm, t=dtype: xla.rng_bit_generator(a, s, [3, 5], t),
            STATE,
        )
        for algorithm in (tf.random.Algorithm.PHILOX, tf.random.Algorithm.THREEFRY)
        for dtype in (tf.uint32, tf.uint64)
    ),
    case("XlaReducePrecision", "half", lambda x: xla.reduce_precision(x, 5, 7), normal(40) ** 9),
    case("XlaWhile", "squares", loop, normal(3)),
    like("XlaIf", branch, lambda x: tf.where(x[0] > 0, tf.exp(x), -x), normal(3)),
    case("XlaSelfAdjointEig", "rebuilt", rebuilt_from_eigenvectors, normal(4, 4), rtol=1e-5),
    case("XlaSvd", "rebuilt", rebuilt_from_svd, normal(5, 3), rtol=1e-5),
    case(
        "XlaBroadcastHelper",
        "middle",
        lambda x, y: raw.xla_broadcast_helper(x, y, [1]),
        *(normal(2, 3, 4), normal(3)),
    ),
    case(
        "XlaDequantize",
        "bytes",
        lambda x: raw.xla_dequantize(x, -1.0, 3.0, "MIN_COMBINED", True),
        integers(0, 2**32, 2, 3, dtype=np.uint32),
    ),
    case(
        "XlaSetBound XlaSetDynamicDimensionSize XlaRemoveDynamicDimensionSize",
        "part",
        bounded,
        *(normal(5), i32(3)),
    ),
    like(
        "XlaSharding XlaSpmdFullToShardShape XlaSpmdShardToFullShape XlaOptimizationBarrier"
        " XlaReplicaId",
        marked,
        lambda x: (x + 1, tf.constant(0)),
        normal(2, 3),
    ),
    like("XlaAllReduce XlaReduceScatter", on_one_device, lambda x: (x + 0, x + 0), normal(4)),
    like("XlaCustomCall XlaCustomCallV2", annotated, lambda x: (x + 0, x + 0), normal(3)),
    case("XlaSplitND XlaConcatND", "padded", in_tiles, normal(3, 4)),
    like(
        "ReadVariableXlaSplitND AssignVariableXlaConcatND",
        variable_in_tiles,
        lambda x: tf.roll(x, 2, 1),
        normal(3, 4),
    ),
]
