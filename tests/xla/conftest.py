import numpy as np
import pytest
import tensorflow as tf


@pytest.fixture(scope="session")
def module():
    module = tf.Module()
    module.weights = tf.Variable(np.float32([[1, -2], [0.5, 3]]), name="weights")
    module.total = tf.Variable(np.zeros(2, np.float32), name="total")
    module.steps = tf.Variable(np.int64(1 << 40), name="steps")
    return module


@pytest.fixture(scope="session")
def functions(module):
    """By signature, a function and the types of its inputs."""

    def dense(x):
        return {"y": tf.tanh(x @ module.weights)}

    def lookup(ids):
        return {"rows": tf.gather(module.weights, ids), "far": ids + (1 << 40)}

    def scaled(x, ids):
        wide = tf.cast(x, tf.float64) * tf.cast(ids + (1 << 40), tf.float64) / 2.0**40
        return {"y": tf.cast(wide, tf.float32) * tf.gather(module.weights[0], ids)}

    def recurrent(x):
        step = lambda state, row: tf.tanh(tf.linalg.matvec(module.weights, state) + row)  # noqa: E731
        return {"y": tf.scan(step, x, tf.zeros(2))}

    def halve(x):
        return {"y": tf.while_loop(lambda x: x > 1, lambda x: [x / 2], [x])[0]}

    def checked(x):
        with tf.control_dependencies([module.steps.assign_add(1)]):
            check = tf.Assert(tf.reduce_all(x > 0), ["not positive"])
        with tf.control_dependencies([check]):
            return {"y": module.total.assign_add(x).read_value()}

    def store(x):
        module.total.assign(x)
        return {"steps": module.steps.read_value()}

    def spin(x):
        with tf.control_dependencies([tf.Assert(x > 0, ["would never end"])]):
            step = tf.identity(x)
        return {"y": tf.while_loop(lambda y: y < 1e7, lambda y: [y + step], [0.0])[0]}

    def unique(x):
        return {"y": tf.unique(x * 2, name="distinct").y + 1}

    def fill(n):
        return {"y": tf.fill([n], module.weights[0, 1])}

    def extremes(x):
        return {
            "zero": 1 / (x + 0.0),
            "absorbed": (x + 1e10) - 1e10,
            "scaled": x * 1e30 * 1e-30,
            "log": tf.math.log(tf.exp(x)),
            "root": tf.sqrt(x * x),
            "powers": tf.exp(x) * tf.exp(-x),
            "quotient": (x / x) / (x * 1e-30),
        }

    def spec(name, shape, dtype=tf.float32):
        return tf.TensorSpec(shape, dtype, name)

    rows, pair, ids = spec("x", [None, 2]), spec("x", [2]), spec("ids", [None], tf.int64)
    return {
        "serving_default": (dense, rows),
        "lookup": (lookup, ids),
        "scaled": (scaled, pair, ids),
        "recurrent": (recurrent, rows),
        "halve": (halve, spec("x", [])),
        "checked": (checked, pair),
        "store": (store, pair),
        "total": (lambda x: {"y": module.total * x}, pair),
        "spin": (spin, spec("x", [])),
        "unique": (unique, spec("x", [None])),
        "fill": (fill, spec("n", [], tf.int32)),
        "extremes": (extremes, spec("x", [None])),
        "divide": (lambda x: {"y": tf.floor(x / 41)}, spec("x", [None])),
        "special": (lambda x: {"y": tf.math.erf(x) + tf.math.erfc(tf.tan(x))}, pair),
    }


@pytest.fixture(scope="session")
def saved(module, functions, tmp_path_factory):
    signatures = {
        name: tf.function(function, autograph=False).get_concrete_function(*specs)
        for name, (function, *specs) in functions.items()
    }
    path = tmp_path_factory.mktemp("xla") / "model"
    tf.saved_model.save(module, str(path), signatures)
    return path
