"""`jax.grad` of `to_jax` gives TensorFlow's gradient, or raises."""

import jax
import numpy as np
import pytest
import tensorflow as tf

import headrace

X = np.float32([0, 0, 1, -1, 1.3, 6, -6.5, 0.25, 100, -100])
fake = tf.quantization


@tf.custom_gradient
def rounded(x):
    return tf.cast(tf.cast(x, tf.int32), x.dtype), lambda gradient: gradient * 7


def overridden(name):
    def sign(x):
        with tf.compat.v1.get_default_graph().gradient_override_map({"Sign": name}):
            return tf.sign(x)

    return sign


def in_a_loop(x):
    return tf.while_loop(lambda n, _: n < 2, lambda n, y: (n + 1, tf.stop_gradient(y) * x), (0, x))[
        1
    ]


@tf.function(autograph=False)
def callee(x):
    return x * tf.stop_gradient(x)


SAME = {
    "stop": lambda x: x * tf.stop_gradient(x),
    "straight": lambda x: x + tf.stop_gradient(tf.round(x) - x),
    "loop": in_a_loop,
    "calls": lambda x: callee(x) + callee(2 * x),
    "branch": lambda x: tf.cond(x[2] > 0, lambda: callee(x), lambda: x),
    "fake_args": lambda x: fake.fake_quant_with_min_max_args(x, -6, 6),
    "fake_vars": lambda x: fake.fake_quant_with_min_max_vars(x, x[3], x[4]),
    "fake_channels": lambda x: fake.fake_quant_with_min_max_vars_per_channel(
        x, x[::-1] - 200, x * x
    ),
    "round_trip_2": lambda x: tf.raw_ops.QuantizeAndDequantizeV2(input=x, input_min=0, input_max=0),
    "round_trip_4": lambda x: fake.quantize_and_dequantize_v2(x, -2, 2, range_given=True),
    "override": overridden("Identity"),
    "stopped_custom": lambda x: x * tf.stop_gradient(rounded(x)),
    "maximum": lambda x: tf.maximum(x, 1) + 3 * tf.maximum(0.0, x),
    "minimum": lambda x: tf.minimum(x, 1) + 3 * tf.minimum(0.0, x),
    "clip": lambda x: tf.clip_by_value(x, 0, 1),
    "divide": lambda x: tf.math.divide_no_nan(x[::-1], x),
    "largest": lambda x: x + tf.reduce_max(x[:2]),
    "pool": lambda x: tf.tile(tf.nn.max_pool1d(x[None, :, None], 2, 2, "VALID")[0, :, 0], [2]),
    "cross_entropy": lambda x: tf.nn.sigmoid_cross_entropy_with_logits(tf.ones_like(x) / 4, x),
    **{f.__name__: f for f in (tf.nn.relu, tf.nn.relu6, tf.nn.leaky_relu, tf.nn.elu, tf.nn.selu)},
    **{f.__name__: f for f in (tf.nn.softplus, tf.nn.softsign, tf.nn.silu, tf.abs, tf.sigmoid)},
}
REFUSED = {
    "custom": rounded,
    "prevented": lambda x: tf.raw_ops.PreventGradient(input=x),
    "other_override": overridden("Snapshot"),
}


@pytest.fixture(scope="module")
def function(tmp_path_factory):
    def signature(f):
        return tf.function(lambda x: {"y": f(x)}, [tf.TensorSpec(X.shape)], autograph=False)

    path, module = tmp_path_factory.mktemp("gradients"), tf.Module()
    signatures = {name: signature(f) for name, f in (SAME | REFUSED).items()}
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(module, str(path), signatures, options)
    model = headrace.load(path)

    def function(name):
        f = model.signatures[name].to_jax()
        return lambda x: f(x=x)["y"]

    return function


@pytest.mark.parametrize("name", SAME)
def test_it_is_tensorflows(function, name):
    weights, f = np.arange(1, 11, dtype=np.float32), function(name)

    @tf.function(autograph=False)
    def original(x):
        y = SAME[name](x)
        return y, tf.gradients(y * weights, x)[0]

    y, gradient = original(X)
    got, backwards = jax.vjp(f, X)
    np.testing.assert_allclose(got, y, rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(backwards(weights)[0], gradient, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", REFUSED)
def test_a_gradient_that_is_unknown_raises_only_when_it_is_needed(function, name):
    f = function(name)
    expected = tf.function(REFUSED[name], autograph=False)(X)
    np.testing.assert_array_equal(jax.jit(jax.vmap(f))(X[None])[0], expected)
    np.testing.assert_allclose(jax.grad(lambda scale: (scale * f(X)).sum())(1.0), sum(expected))
    with pytest.raises(headrace.UnimplementedError, match="cannot differentiate"):
        jax.grad(lambda x: f(x).sum())(X)
