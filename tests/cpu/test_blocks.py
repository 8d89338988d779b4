"""Attention by blocks of queries, and convolutions by bands of rows."""

import numpy as np
import pytest
import tensorflow as tf
from native_programs import treat_small_as_large
from saved_models import floats, normal, serving

from headrace.backends.cpu.passes import bands
from headrace.backends.cpu.passes.attention import attend_in_blocks, put_rows_first
from headrace.backends.cpu.workspace import Workspaces

Q, K, V = (normal(6, 2, 3) for _ in range(3))


def heads(x, weights):
    return tf.einsum("btc,chd->bthd", x, weights)


def causal(x):
    positions = tf.range(tf.shape(x)[1])
    return tf.where(positions[:, None] >= positions, 0.0, -np.inf)


def as_keras(x, mask=0.0):
    scores = tf.einsum("aecd,abcd->acbe", heads(x, K), heads(x, Q)) + mask
    return tf.einsum("acbe,aecd->abcd", tf.nn.softmax(scores), heads(x, V))


def with_merged_heads(x):
    q, k, v = (
        tf.reshape(tf.transpose(heads(x, w), [0, 2, 1, 3]), [-1, tf.shape(x)[1], 3])
        for w in (Q, K, V)
    )
    scores = tf.reshape(q @ tf.transpose(k, [0, 2, 1]), [-1, 2, *tf.unstack(tf.shape(x))[1:2] * 2])
    weights = tf.nn.softmax(scores + x[:, None, None, :, 0])
    return tf.reshape(weights, tf.shape(q[:, :, :1] * x[:1, None, :, 0])) @ v


def with_a_stored_bias(x):
    return as_keras(x, tf.sort(x[0, :, :1] * x[0, :, 1]))


def with_the_weights_too(x):
    weights = tf.nn.softmax(x @ tf.transpose(x, [0, 2, 1]))
    return tf.concat([weights @ x, weights], -1)


def along_the_queries(x):
    weights = tf.exp(x[..., :3] @ tf.transpose(x[..., 3:], [0, 2, 1]) / 4)
    return weights / tf.reduce_sum(weights, 1, keepdims=True) @ x[..., :2]


@pytest.mark.parametrize(
    ("model", "is_blocked"),
    [
        (as_keras, True),
        (lambda x: as_keras(x, causal(x)), True),
        (with_merged_heads, True),
        (with_a_stored_bias, True),
        (with_the_weights_too, False),
        (along_the_queries, False),
    ],
)
def test_attention_at_any_length(tmp_path, monkeypatch, model, is_blocked):
    treat_small_as_large(monkeypatch)
    monkeypatch.setenv("HEADRACE_GUARD", "after")
    signature = serving(tmp_path, model, x=floats(None, None, 6))
    signature._session.settings.keep_programs = True
    for batch, length in (2, 23), (3, 16), (2, 2), (2, 31), (1, 1):
        x = normal(batch, length, 6) / 2
        np.testing.assert_allclose(signature(x=x)["out"], model(x), rtol=1e-4, atol=1e-5)
    exact, guarded = map(put_rows_first, signature._log.programs[:2])
    assert [attend_in_blocks(x) is not x for x in (exact, guarded)] == [is_blocked] * 2


def test_attention_takes_memory_in_proportion_to_the_length(tmp_path, monkeypatch):
    monkeypatch.setattr("headrace.backends.cpu.schedule.maps.MAX_THREADS", 2)
    arenas, fitting = [], Workspaces.fitting
    monkeypatch.setattr(
        Workspaces,
        "fitting",
        lambda self, needs, old: arenas.append(needs.arena) or fitting(self, needs, old),
    )
    model = lambda x: as_keras(x, causal(x))  # noqa: E731
    signature = serving(tmp_path, model, x=floats(1, None, 6), options={"threads": 2})
    for length in 5, 7, 2048, 8192:
        signature(x=normal(1, length, 6))
    assert arenas[-1] < 5 * arenas[-2]
    assert arenas[-1] < 8192 * 8192 // 2


def test_a_large_batch_of_short_texts_is_admitted(tmp_path):
    """The blocks' sizes divide by other sizes. A loose bound on those runs to terabytes."""

    def model(x):
        return tf.nn.softmax(x @ tf.linalg.matrix_transpose(x) / 64) @ x

    signature = serving(tmp_path, model, x=floats(None, 12, None, 64))
    signature._session.settings.keep_programs = True
    for batch, length in (2, 5), (3, 7), (64, 9), (2, 300):
        x = normal(batch, 12, length, 64)
        np.testing.assert_allclose(signature(x=x)["out"], model(x), rtol=1e-4, atol=1e-5)
    assert attend_in_blocks(program := signature._log.programs[1]) is not program


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(("size", "padding"), [(3, "SAME"), (5, "SAME"), (5, "VALID")])
def test_a_mobile_block_in_bands(tmp_path, monkeypatch, stride, size, padding):
    wide, depthwise, narrow = normal(1, 1, 4, 24), normal(size, size, 24, 1), normal(1, 1, 24, 4)
    shift = normal(24)

    def block(x):
        y = tf.nn.silu(tf.nn.conv2d(x, wide, 1, "SAME") + shift)
        y = tf.nn.relu6(tf.nn.depthwise_conv2d(y, depthwise, [1, stride, stride, 1], padding))
        y = tf.nn.conv2d(y, narrow, 1, "SAME")
        return y + x if y.shape[1:] == x.shape[1:] else y

    treat_small_as_large(monkeypatch)
    monkeypatch.setenv("HEADRACE_GUARD", "after")
    signature = serving(tmp_path, block, x=floats(None, 20, 11, 4))
    signature._session.settings.keep_programs = True
    for batch in 1, 3, 2:
        x = normal(batch, 20, 11, 4)
        x[0, 0, 0, 0] = np.nan  # it must not reach the border through the rows that are redone
        np.testing.assert_allclose(signature(x=x)["out"], block(tf.constant(x)), 1e-4, 1e-4)
    assert all(bands.convolve_in_bands(x) is not x for x in signature._log.programs)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
@pytest.mark.parametrize("name", ["max", "min"])
def test_an_extreme_with_its_position(tmp_path, name, dtype, axis):
    def both(x):
        extreme, position = getattr(tf, f"reduce_{name}"), getattr(tf, f"arg{name}")
        return tf.stack([extreme(x, axis), tf.cast(position(x, axis), dtype)])

    x = (normal(37, 43) * 3).round()
    if dtype == np.float32:
        x[3, 5], x[7], x[:, 9], x[11, 40] = np.nan, -np.inf, -np.inf, np.inf
    x = x.astype(dtype)
    signature = serving(tmp_path, both, x=tf.TensorSpec(x.shape, dtype))
    np.testing.assert_array_equal(signature(x=x)["out"], both(x))


@pytest.mark.parametrize("axes", [None, 0])
def test_a_long_sum_of_any_length(tmp_path, monkeypatch, axes):
    treat_small_as_large(monkeypatch)
    monkeypatch.setenv("HEADRACE_GUARD", "after")
    total = lambda x: tf.reduce_sum(x * x + 1, axes)  # noqa: E731
    signature = serving(tmp_path, total, x=floats(None, 9))
    for rows in 101, 97, 0, 1, 400:
        x = (normal(rows, 9) * 3).round()
        np.testing.assert_array_equal(signature(x=x)["out"], total(x))
