"""Saves TensorFlow functions as models, for tests that go through the public interface."""

import numpy as np
import tensorflow as tf
from arrays import normal as normal

import headrace


def save(folder, state=(), **signatures):
    """A signature is a function that gives a tensor or a dict, and its `TensorSpec`s by name."""
    module = tf.Module()
    module.state = list(state)
    concrete = {}
    for name, (function, specs) in signatures.items():
        named = {key: tf.TensorSpec(spec.shape, spec.dtype, key) for key, spec in specs.items()}

        def serve(function=function, **inputs):
            result = function(**inputs)
            return result if isinstance(result, dict) else {"out": result}

        concrete[name] = tf.function(serve, autograph=False).get_concrete_function(**named)
        module.state += [
            v for v in concrete[name].variables if not any(v is s for s in module.state)
        ]
    tf.saved_model.save(module, str(folder), concrete)
    return folder


def serving(folder, function, options=None, state=(), **specs):
    """The signature of a model that holds just `function`."""
    path = save(folder, state, serving_default=(function, specs))
    return headrace.load(path, **(options or {})).signatures["serving_default"]


def floats(*shape):
    return tf.TensorSpec(shape, tf.float32)


def ints(*shape):
    return tf.TensorSpec(shape, tf.int32)


def assert_close(got, want):
    """To rounding, by the scale of the whole result."""
    want = np.asarray(want)
    atol = 2e-5 * np.abs(want).max(initial=0)
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=atol, strict=True)
