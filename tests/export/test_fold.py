"""Folding, shape inference and dead branches."""

import tracemalloc

import numpy as np
import pytest
import tensorflow as tf
from export.optimised import FAILED

v1, raw = tf.compat.v1, tf.raw_ops


def test_several_outputs_and_strings(optimised):
    values, positions = tf.unique([3, 1, 3])
    first, second = tf.split(tf.range(4.0), 2)
    text = tf.strings.upper(tf.strings.join(["a", tf.as_string(123456789)]))
    model = optimised(values + 1, positions * 2, first * second, text)
    assert model.ops == {}
    assert model.run()[3] == b"A123456789"


def test_a_quantized_constant_keeps_its_type(optimised):
    codes = tf.reshape(tf.quantization.quantize([0.0, 0.5], 0.0, 1.0, tf.quint8)[0], [2, 1])
    model = optimised(tf.quantization.dequantize(codes, v1.placeholder(tf.float32, [], "low"), 1.0))
    assert model.ops == {"Dequantize": 1}
    model.run({"low:0": 0}, tolerance=1e-6)


def test_a_fetched_node_keeps_all_its_outputs(optimised):
    parts = tf.split(tf.range(4.0), 2)
    model = optimised(parts[0].op.name)
    assert model.ops == {"IdentityN": 1}
    model.run(fetches=parts)


def test_control_inputs_pass_to_the_constant_once(optimised):
    x = v1.placeholder(tf.bool, [], "x")
    checks = [raw.Assert(condition=x, data=[k], name=f"check{k}") for k in range(2)]
    with tf.control_dependencies(checks[:1]):
        a, b = tf.constant(2), tf.constant(3)
    with tf.control_dependencies(checks):
        y = tf.add(a, b, "y")
    model = optimised(y)
    assert sorted(model.nodes["y"].input) == ["^check0", "^check1"]
    assert model.run({x: True}) == [5]
    assert model.run({x: False}) is FAILED


def test_fed_constants_and_stateful_ops_stay(optimised):
    fed = tf.constant(2.0)
    draws = [raw.RandomUniform(shape=[4], dtype=tf.float32) for _ in range(2)]
    model = optimised(fed * 3 + 1, tf.reduce_any(tf.not_equal(*draws)), inputs=[fed])
    assert model.ops["RandomUniform"] == 2
    assert model.run({fed: 5.0}) == [16, True]
    assert model.run() == [7, True]


def test_a_fed_tensor_needs_none_of_its_inputs(optimised):
    middle = v1.placeholder(tf.float32, [2]) + 1
    model = optimised(raw.Shape(input=middle), tf.where(True, [1.0, 2.0], middle), inputs=[middle])
    assert model.run({middle: [0, 0]}) is not FAILED


def test_a_failing_node_fails_when_it_runs(optimised):
    bad, good = tf.constant(1) // 0, tf.constant(1) + 1
    model = optimised(bad, good)
    assert model.run(fetches=[bad]) is FAILED
    assert model.run(fetches=[good]) == [2]


def test_a_shape_error_that_folding_uncovers_does_not_stop_the_import(optimised):
    flag = v1.placeholder(tf.bool, [])
    hidden = v1.placeholder_with_default([1.0, 2.0], None)
    y = tf.cond(flag, lambda: tf.reduce_sum(hidden + [1.0, 2.0, 3.0]), lambda: 1.0)  # noqa: RUF005
    model = optimised(y, inputs=[flag])
    assert model.run({flag: False}) == [1]
    assert model.run({flag: True}) is FAILED


@pytest.mark.parametrize(
    "build",
    [
        lambda: tf.range(1 << 30),
        lambda: tf.tile([1.0, 2.0], [1 << 29]),
        lambda: tf.fill([1 << 15] * 3, 1.0),
        lambda: raw.SparseToDense(
            sparse_indices=[0], output_shape=[1 << 30], sparse_values=1.0, default_value=0.0
        ),
        lambda: raw.RaggedRange(starts=0, limits=1 << 30, deltas=1)[1],
    ],
)
def test_nothing_large_is_allocated(build, optimised):
    y = build()
    optimised(tf.constant(1) + 1)  # so that imports do not count
    tracemalloc.start()
    model = optimised(y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert model.ops == {y.op.type: 1}
    assert peak < 50 << 20


def test_large_weights_fold_if_they_do_not_grow(optimised):
    weights = tf.constant(np.arange(90000, dtype=np.float32).reshape(300, 300))
    model = optimised(tf.transpose(-weights), tf.cast(weights, tf.float64))
    assert model.ops == {"Cast": 1}
    model.run()


@pytest.mark.parametrize("value", [np.float32(-0.0), np.float16(1.5), np.int8(-3), 2 + 1j, True])
def test_splats_stay_small(value, optimised):
    model = optimised(tf.transpose(tf.fill([500, 400], value)))
    assert model.ops == {}
    assert model.path.stat().st_size < 200
    model.run()


def test_denormal_results_fold_to_zero_and_denormal_operands_stay(optimised):
    model = optimised(tf.constant(1e-30) * 1e-10, tf.sqrt(1e-40))
    assert model.ops == {"Sqrt": 1}
    model.run({})


def test_folding_stops_when_its_time_is_up(optimised):
    model = optimised(tf.sqrt(4.0), fold_seconds=0)
    assert model.ops == {"Sqrt": 1}
    assert "time for folding" in model.report.notes[0]


def test_known_parts_of_a_shape(optimised):
    x = v1.placeholder(tf.float32, [None, 8, 8, 3])
    y = tf.nn.max_pool2d(
        tf.nn.conv2d(x, np.ones([3, 3, 3, 4], np.float32), 1, "VALID"), 2, 2, "SAME"
    )
    shape = raw.Shape(input=y)
    flat = tf.reshape(y, [shape[0], shape[1] * shape[2] * shape[3]])
    model = optimised(flat, raw.Rank(input=y), shape[0] - raw.Shape(input=x)[0])
    assert model.ops == {"Conv2D": 1, "MaxPool": 1, "Reshape": 1}
    for batch in (0, 1, 3):
        model.run({x: np.ones([batch, 8, 8, 3])})


@pytest.mark.parametrize(
    "build",
    [
        lambda x, y: x + y,
        lambda x, y: x[:5],
        lambda x, y: x[-3:],
        lambda x, y: x[1:],
        lambda x, y: tf.squeeze(x),
        lambda x, y: tf.concat([x, y], 0)[2:],
        lambda x, y: tf.broadcast_to(x, raw.Shape(input=y)),
        lambda x, y: tf.reshape(x, [-1, 2]),
    ],
)
def test_no_size_is_taken_from_a_guess(build, optimised):
    x, y = (v1.placeholder(tf.float32, [None]) for _ in range(2))
    result = build(x, y)
    size = raw.Size(input=result)
    model = optimised(size - raw.Size(input=x), raw.Rank(input=result), size > 1, inputs=[x, y])
    for n, m in [(0, 0), (1, 1), (1, 4), (4, 1), (4, 4), (3, 4), (30, 30)]:
        model.run({x: np.ones(n), y: np.ones(m)})


def test_a_dead_output_stays_dead(optimised):
    x = v1.placeholder(tf.float32, [])
    dead, live = (side + 1 for side in raw.Switch(data=x, pred=True))
    value, index = raw.Merge(inputs=[dead * 2, live * 3])
    assert optimised(value + 0, index + 0).ops.keys() == {"AddV2", "Mul"}
    model = optimised(dead, value, index)
    assert model.run({x: 1}, [dead]) is FAILED
    assert model.run({x: 1}, [value, index]) == [6, 1]


def test_what_only_a_dead_branch_asks_for_still_runs(optimised):
    index = v1.placeholder(tf.int32, [])
    risky = tf.gather([1.0], index)
    model = optimised(tf.cond(tf.constant(1) > 2, lambda: risky * 2, lambda: 3.0) + 1)
    assert "Switch" not in model.ops
    assert model.run({index: 0}) == [4]
    assert model.run({index: 1}) is FAILED


def test_fractional_pooling_is_left_to_draw_its_numbers(optimised):
    image = np.arange(25, dtype=np.float32).reshape(1, 5, 5, 1)
    pooled, *_ = tf.raw_ops.FractionalMaxPool(
        value=image, pooling_ratio=[1, 1.5, 1.5, 1], deterministic=True, seed=1
    )
    model = optimised(pooled)
    assert model.ops["FractionalMaxPool"] == 1
    model.run()
