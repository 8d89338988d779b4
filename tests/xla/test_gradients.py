"""`jax.grad` of `to_jax` gives TensorFlow's gradient, or raises."""

import jax
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework.function import Defun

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
    "x_div_y": lambda x: tf.math.xdivy(x, x * x),
    "x_log_y": lambda x: tf.math.xlogy(x, x * x + 2) + tf.math.xlog1py(x, x * x),
    "multiply": lambda x: tf.math.multiply_no_nan(x[::-1], x),
    "gammas": lambda x: tf.math.lgamma(x * x + 0.5) + tf.math.digamma(x * x + 0.5),
    "quantiles": lambda x: tf.math.erfinv(x / 200) + tf.math.ndtri(x / 400 + 0.5),
    "magnitude": lambda x: tf.abs(tf.complex(x, x * x)),
    "cholesky": lambda x: x + tf.linalg.cholesky(tf.reshape(x[1:5], [2, 2]) + 3 * tf.eye(2))[1, 1],
    "flat": lambda x: tf.sign(x) + tf.asinh(x),
    "largest": lambda x: x + tf.reduce_max(x[:2]),
    "pool": lambda x: tf.tile(tf.nn.max_pool1d(x[None, :, None], 2, 2, "VALID")[0, :, 0], [2]),
    "cross_entropy": lambda x: tf.nn.sigmoid_cross_entropy_with_logits(tf.ones_like(x) / 4, x),
    **{f.__name__: f for f in (tf.nn.relu, tf.nn.relu6, tf.nn.leaky_relu, tf.nn.elu, tf.nn.selu)},
    **{f.__name__: f for f in (tf.nn.softplus, tf.nn.softsign, tf.nn.silu, tf.abs, tf.sigmoid)},
}
REFUSED = {
    "custom": rounded,
    "prevented": lambda x: tf.raw_ops.PreventGradient(input=x),
    "special": lambda x: tf.math.bessel_i0e(x * 0),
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


def test_a_tf1_function_with_its_own_gradient_raises(tmp_path):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        backwards = Defun(tf.float32, tf.float32, func_name="backwards")(
            lambda x, gradient: gradient
        )
        x = v1.placeholder(tf.float32, [])
        y = Defun(tf.float32, grad_func=backwards, func_name="rounded")(lambda x: tf.round(x))(x)
        v1.saved_model.simple_save(session, str(tmp_path / "m"), {"x": x}, {"y": y})
    f = headrace.load(tmp_path / "m").signatures["serving_default"].to_jax()
    assert f(x=1.25)["y"] == 1
    with pytest.raises(headrace.UnimplementedError, match="custom gradient"):
        jax.grad(lambda x: f(x=x)["y"])(1.25)
