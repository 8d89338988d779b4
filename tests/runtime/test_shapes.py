"""One program for every size."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from saved_models import assert_close, floats, ints, normal, serving

import headrace
from headrace.runtime import dispatcher

layers = keras.layers


def transformer():
    keras.utils.set_random_seed(0)
    words, places = layers.Embedding(50, 32), tf.Variable(normal(64, 32))
    blocks = [
        (
            layers.MultiHeadAttention(2, 16),
            layers.Dense(48, "gelu"),
            layers.Dense(32),
            layers.LayerNormalization(),
        )
        for _ in range(2)
    ]

    def encode(ids, mask):
        x = words(ids) + places[: tf.shape(ids)[1]]
        for attend, widen, narrow, norm in blocks:
            x = norm(x + attend(x, x, attention_mask=mask[:, None] > 0, use_causal_mask=True))
            x += narrow(widen(x))
        return tf.concat([x[:, 0], tf.reduce_mean(x, 1)], -1)

    encode(np.ones((1, 2), np.int32), np.ones((1, 2), np.int32))
    return encode


def test_a_transformer_serves_forty_shapes_with_three_compiles(tmp_path):
    encode, rng = transformer(), np.random.default_rng(0)
    signature = serving(tmp_path, encode, ids=ints(None, None), mask=ints(None, None))
    others = [(batch, length) for batch in range(1, 10) for length in range(2, 65)]
    shapes = [(1, 16), (1, 1), (5, 5), (3, 1), (2, 64), *rng.permutation(others)[:35].tolist()]
    for shape in shapes:
        ids, mask = rng.integers(0, 50, shape, np.int32), np.int32(rng.random(shape) < 0.8)
        mask[:, 0] = 1
        assert_close(signature(ids=ids, mask=mask)["out"], encode(ids, mask))
    assert len(signature.compilations) <= 3


def test_a_convolutional_network_serves_twenty_image_sizes_with_three_compiles(tmp_path):
    keras.utils.set_random_seed(0)
    network = keras.Sequential(
        [
            keras.Input((None, None, 3)),
            layers.Conv2D(64, 3, 2, "same"),
            layers.BatchNormalization(),
            layers.ReLU(6),
            layers.Conv2D(64, 3, padding="same", activation="relu"),
            layers.MaxPool2D(3, 2, "same"),
            layers.DepthwiseConv2D(3, padding="same", activation="swish"),
            layers.Conv2DTranspose(10, 3, 2, "same"),
            layers.AveragePooling2D(2),
        ]
    )
    signature = serving(tmp_path, lambda x: network(x), x=floats(None, None, None, 3))
    for i in range(20):
        x = normal(1 + i % 3, 64 - 3 * i, 1 + 7 * i % 50, 3)
        assert_close(signature(x=x)["out"], network(x))
    assert len(signature.compilations) <= 3


def test_sizes_of_zero_and_one_still_broadcast(tmp_path):
    def spread(x, y):
        return {"sum": x + y, "mean": tf.reduce_mean(x * y, 0)}

    signature = serving(tmp_path, spread, x=floats(None, None), y=floats(None, None))
    pairs = [
        (2, 3, 2, 3),
        (4, 5, 4, 5),
        (1, 1, 1, 1),
        (1, 5, 4, 5),
        (4, 5, 4, 1),
        (0, 3, 1, 3),
        (1, 0, 3, 1),
    ]
    for a, b, c, d in pairs * 2:
        x, y = normal(a, b), normal(c, d, seed=1)
        for key, want in spread(x, y).items():
            np.testing.assert_allclose(signature(x=x, y=y)[key], want, atol=1e-6, strict=True)
    with pytest.raises(headrace.InvalidArgumentError, match="broadcast"):
        signature(x=normal(2, 3), y=normal(3, 3))


def test_after_compile_no_size_compiles(tmp_path):
    def cut(x, y):
        return tf.tanh(x[:10]) + tf.reduce_sum(x + y, 0)

    signature = serving(tmp_path, cut, x=floats(None, 4), y=floats(None, 4))
    signature.compile(x=[None, 4])
    built = signature.compilations
    assert built[0].symbols == ("axis 0 of serving_default_x:0", "axis 0 of serving_default_y:0")
    for rows, others in (1, 1), (7, 7), (0, 0), (30, 30), (1, 5), (12, 1), (0, 1):
        x, y = normal(rows, 4), normal(others, 4, seed=1)
        assert_close(signature(x=x, y=y)["out"], cut(x, y))
    with pytest.raises(headrace.InvalidArgumentError, match="cannot broadcast size 3 to 2"):
        signature(x=normal(2, 4), y=normal(3, 4))
    assert signature.compilations == built
    with pytest.raises(headrace.InvalidArgumentError, match=r"float32\[\?, 4\]"):
        signature.compile(x=[None, 5])


def test_a_guard_that_fails_is_named_and_fails_only_once(tmp_path):
    signature = serving(tmp_path, lambda x: tf.tanh(x[:10][2:]), x=floats(None, 4))
    for rows in 3, 7, 30, 0, 1, 10, 2:
        assert_close(signature(x=normal(rows, 4))["out"], np.tanh(normal(rows, 4)[:10][2:]))
    _, _, last = signature.compilations
    assert "strided_slice" in last.reason
    assert "axis 0 of serving_default_x:0" in last.reason


def test_compile_leaves_variables_as_they_were(tmp_path):
    count = tf.Variable(0)

    def positives(x):
        return tf.boolean_mask(x, x >= 0) * tf.cast(count.assign_add(1), x.dtype)

    signature = serving(tmp_path, positives, x=floats(None))
    signature.compile()
    before = len(signature.compilations)
    np.testing.assert_array_equal(signature(x=[-1, 2, 3])["out"], [2, 3])
    assert len(signature.compilations) == before


def test_growing_loop_state_gets_one_program_for_all_its_sizes(tmp_path):
    def grow(x, n):
        def step(rows):
            return [tf.concat([rows, tf.tanh(tf.reduce_sum(rows, 0, True))], 0)]

        return tf.while_loop(
            lambda rows: tf.shape(rows)[0] < n, step, [x], [tf.TensorShape([None, 8])]
        )[0]

    signature = serving(tmp_path, grow, x=floats(1, 8), n=ints())
    for n in 30, 5, 60:
        assert_close(signature(x=normal(1, 8), n=n)["out"], grow(normal(1, 8), n))
    assert len(signature.compilations) == 1


def test_an_axis_that_keeps_changing_stops_causing_compiles(tmp_path):
    def turn(x, order):
        return tf.exp(tf.transpose(x * 2, order))

    signature, x = (
        serving(tmp_path, turn, x=floats(2, 2, 2, 2, 2), order=ints(5)),
        normal(2, 2, 2, 2, 2),
    )
    rng, counts = np.random.default_rng(0), []
    for _ in range(40):
        order = np.int32(rng.permutation(5))
        assert_close(signature(x=x, order=order)["out"], turn(x, order))
        counts.append(len(signature.compilations))
    assert counts[10] == counts[-1] < 10


def test_the_programs_held_are_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(dispatcher, "MAX_PROGRAMS", 3)
    signature = serving(tmp_path, lambda x: x + 1, x=tf.TensorSpec(None))
    for rank in 1, 2, 3, 4, 4, 3, 1:
        assert_close(signature(x=normal(*[2] * rank))["out"], normal(*[2] * rank) + 1)
    assert len(signature.compilations) == 5  # rank 1 had to go, and came back


def test_programs_share_their_packed_weights(tmp_path):
    w = tf.Variable(normal(200, 100))
    signature = serving(tmp_path, lambda x: x @ w, x=floats(None, 200))
    for rows in 1, 50:
        assert_close(signature(x=normal(rows, 200))["out"], normal(rows, 200) @ w.numpy())
    assert len(signature.compilations) == 2
    assert len(signature._session.backend.weights._in_use) == 1
