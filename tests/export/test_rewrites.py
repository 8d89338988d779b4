"""Algebra, moves, scales and dilation."""

import numpy as np
import pytest
import tensorflow as tf
from arrays import normal
from export.optimised import FAILED

v1, raw = tf.compat.v1, tf.raw_ops

EXTREMES = np.float32([0.0, -0.0, 1.0, 7.0, 1e-10, 3e38, np.inf, -np.inf, np.nan])


@pytest.mark.parametrize(
    "build",
    [
        lambda x: x + 0.0,
        lambda x: x - (-0.0),
        lambda x: 0.0 - x,
        lambda x: x * 0.0,
        lambda x: x / 3.0,
        lambda x: (x + 1e8) + -1e8,
        lambda x: (x * 4.0) * 0.25,
        lambda x: tf.math.log(1.0 + x),
        lambda x: x * np.ones([2, 1], np.float32),
        lambda x: tf.cast(tf.cast(x, tf.float16), tf.float32),
    ],
)
def test_unsafe_identities_are_not_used(build, graph, optimised):
    y = build(v1.placeholder(tf.float32, [None]))
    count = sum(op.type not in ("Const", "Placeholder") for op in graph.get_operations())
    assert optimised(y).ops.total() == count


@pytest.mark.parametrize(
    "build",
    [
        lambda x: 1.0 * x / 1.0 - 0.0,
        lambda x: x + -0.0,
        lambda x: tf.negative(-x),
        lambda x: tf.where(True, x, -x),
        lambda x: tf.transpose(tf.transpose(x[None], [1, 0]), [1, 0])[0],
        lambda x: tf.squeeze(tf.reshape(x, [1, -1, 1]), [0, 2]),
        lambda x: tf.tile(tf.pad(x[:], [[0, 0]]), [1]),
    ],
)
def test_safe_identities(build, optimised):
    x = v1.placeholder(tf.float32, [None])
    model = optimised(tf.sign(build(x)) * 2, tf.nn.relu(-build(x)))
    assert model.ops.keys() <= {"Sign", "Mul", "Neg", "Relu", "StridedSlice"}
    assert model.ops["Mul"] == 1
    model.run({x: EXTREMES[:-1]})


def test_a_move_that_checks_something_stays(optimised):
    x = v1.placeholder(tf.float32)
    transposed = tf.transpose(tf.transpose(x, [1, 0]), [1, 0])
    y = v1.placeholder(tf.float32, [None])
    model = optimised(transposed, tf.reshape(tf.reshape(y, [-1, 2]), [-1]))
    assert model.run({x: np.ones([2, 3, 4]), y: np.ones(4)}) is FAILED
    assert model.run({x: np.ones([2, 3]), y: np.ones(3)}) is FAILED
    model.run({x: normal(2, 3), y: normal(4)})


def test_transposes_cancel_around_an_activation_and_join_a_product(optimised):
    x = v1.placeholder(tf.float32, [None, 3, 4])
    y = tf.transpose(tf.nn.relu(tf.transpose(x, [0, 2, 1])), [0, 2, 1])
    model = optimised(tf.matmul(tf.transpose(tf.reduce_max(y, 0)), normal(3, 2)))
    assert model.ops == {"Relu": 1, "Max": 1, "MatMul": 1}
    model.run({x: normal(2, 3, 4)}, tolerance=1e-6)


def test_a_copy_of_a_reference_variable_stays_a_copy(optimised):
    variable = raw.VariableV2(shape=[], dtype=tf.float32)
    before = tf.identity(variable) * 1.0
    with tf.control_dependencies([before]):
        added = raw.AssignAdd(ref=variable, value=1.0)
    with tf.control_dependencies([added]):
        y = before + 10.0
    reset = raw.Assign(ref=variable, value=1.0).op
    model = optimised(y, reset)
    model.run(fetches=[], targets=[reset])
    assert model.run(fetches=[y]) == [11]


def test_duplicates_and_control_edges(optimised):
    x = v1.placeholder(tf.float32, [2])
    a, b = tf.sin(x * 2), tf.sin(2 * x)
    with tf.control_dependencies([a, tf.group(tf.identity(b)), tf.constant(1)]):
        y = tf.subtract(tf.cos(a), b, "y")
    model = optimised(y)
    assert model.ops == {"Mul": 1, "Sin": 1, "Cos": 1, "Sub": 1}
    assert not any(name[0] == "^" for node in model.nodes.values() for name in node.input)


PRODUCTS = {
    "Conv2D": lambda x: tf.nn.conv2d(x, normal(3, 3, 4, 8), 1, "SAME"),
    "DepthwiseConv2dNative": lambda x: tf.nn.depthwise_conv2d(
        x, normal(3, 3, 4, 2), [1] * 4, "SAME"
    ),
    "MatMul": lambda x: tf.matmul(tf.reshape(x, [-1, 4]), normal(8, 4), transpose_b=True),
}


@pytest.mark.parametrize("op", PRODUCTS)
def test_batch_norm_folds_into_weights(op, optimised):
    x = v1.placeholder(tf.float32, [None, 5, 5, 4])
    y = tf.nn.bias_add(PRODUCTS[op](tf.nn.relu6(x)), normal(8))
    scale, offset, mean, variance = normal(4, 8)
    if op == "MatMul":
        y = tf.nn.batch_normalization(y, mean, abs(variance), offset, scale, 1e-3)
    else:
        y = v1.nn.fused_batch_norm(y, scale, offset, mean, abs(variance), is_training=False)[0]
    model = optimised(tf.nn.relu(y))
    assert model.ops.keys() - {"Reshape"} == {"Relu6", op, "BiasAdd", "Relu"}
    assert model.ops["BiasAdd"] == 1
    model.run({x: normal(2, 5, 5, 4)}, tolerance=1e-4)


@pytest.mark.parametrize(
    ("before", "is_bounded"),
    [
        (lambda x: x, False),
        (tf.nn.relu, False),
        (lambda x: tf.minimum(x, 1), False),
        (lambda x: tf.tanh(x) + x, False),
        (lambda x: tf.tanh(x) * 3e38, False),
        (lambda x: 1 / tf.sigmoid(x), False),
        (lambda x: tf.concat([tf.tanh(x), x], 0), False),
        (lambda x: tf.matmul(tf.tanh(x), np.float32([[np.inf]])), False),
        (lambda x: tf.clip_by_value(x, -5, 5), True),
        (lambda x: tf.cast(x > 0, tf.float32) / 255 - 0.5, True),
        (lambda x: tf.nn.relu(tf.matmul(tf.tanh(x), np.float32([[3]])) + 1), True),
    ],
)
def test_a_scale_is_folded_only_where_no_infinity_can_move(before, is_bounded, optimised):
    x = v1.placeholder(tf.float32, [None, 1])
    y = tf.matmul(before(x), np.float32([[2, 1e-30, 1]])) * np.float32([0.125, 1e-30, 3])
    model = optimised(y)
    assert (model.nodes[y.op.name].op == "MatMul") == is_bounded
    model.run({x: EXTREMES[:, None]}, tolerance=1e-6)


@pytest.mark.parametrize(
    "finish",
    [
        lambda y: y * -2.0,
        lambda y: y * np.inf,
        lambda y: (y + 1e8) * 2.0 - 2e8,
        lambda y: y * normal(3, 1),
    ],
)
def test_scales_that_would_change_an_answer_stay(finish, optimised):
    x = v1.placeholder(tf.float32, [3, 4])
    model = optimised(finish(tf.matmul(tf.tanh(x), normal(4, 3))))
    assert model.ops.total() > 2
    for value in (0, 1e-3):
        model.run({x: np.eye(3, 4) * value})


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
@pytest.mark.parametrize("shape", [[None, 9, 10, 2], [None, None, None, 2], [None, None, 2]])
def test_space_to_batch_becomes_dilation(shape, padding, optimised):
    x, rank = v1.placeholder(tf.float32, shape), len(shape) - 2
    filters = normal(*[3, 2][:rank], 2, 4)

    def convolve(x, *_):
        return tf.nn.convolution(x, filters, padding="VALID")

    y = tf.nn.with_space_to_batch(x, [3, 2][:rank], padding, convolve, filters.shape)
    model = optimised(y)
    assert model.ops.keys() <= {"Conv2D", "ExpandDims", "Squeeze"}
    for sizes in [(9, 10)] if shape[1] else [(9, 10), (8, 7), (7, 3)]:
        assert model.run({x: normal(2, *sizes[:rank], 2)}, tolerance=1e-5) is not FAILED


@pytest.mark.parametrize("convolve", [tf.nn.conv2d, tf.nn.depthwise_conv2d])
def test_blocks_that_may_not_divide_still_fail(convolve, optimised):
    x, nothing = v1.placeholder(tf.float32, [1, None, None, 2]), [[0, 0], [0, 0]]
    y = convolve(tf.space_to_batch(x, [2, 2], nothing), normal(2, 2, 2, 1), [1] * 4, "VALID")
    model = optimised(tf.batch_to_space(y, [2, 2], nothing))
    assert model.run({x: normal(1, 6, 8, 2)}, tolerance=1e-5) is not FAILED
    assert model.run({x: normal(1, 7, 8, 2)}) is FAILED
