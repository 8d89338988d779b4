"""Batching inside a graph."""

import tensorflow as tf
from op_cases import Program, normal, strings


def batched(function):
    return tf.nondifferentiable_batch_function(1, 8, 0, allowed_batch_sizes=[4, 8])(function)


def with_a_variable(x, y):
    weights = tf.Variable(normal(3, 2))
    return batched(lambda x, y: (x @ weights, tf.tanh(y)))(x, y)


def changing_a_variable(x):
    """The second call must see what the first assigned."""
    weights = tf.Variable(normal(3, 2))
    with tf.control_dependencies([weights.assign_add(tf.ones((3, 2)))]):
        return batched(lambda x: x @ weights)(x)


X = normal(2, 3)

CASES = [
    Program("BatchFunction", "variable", with_a_variable, [(X, X), (normal(5, 3), normal(5, 1))]),
    Program("BatchFunction", "changing_variable", changing_a_variable, [(X,), (X,)]),
    Program("BatchFunction", "on_host", batched(tf.strings.length), [(strings(["ab"]),)]),
    Program("BatchFunction", "rows_differ", with_a_variable, [(X, normal(3, 1))], error=True),
    Program("BatchFunction", "loses_rows", batched(lambda x: x[:1]), [(X,)], error=True),
]
