import numpy as np
import tensorflow as tf

import headrace


def test_seeded_numbers_are_those_of_one_thread():
    """With more, TensorFlow starts each thread's rows at another place in the stream."""

    def draw(logits):
        return tf.raw_ops.Multinomial(logits=logits, num_samples=50, seed=1, seed2=2)

    logits, options = tf.zeros([64, 1000]), tf.data.Options()
    options.threading.max_intra_op_parallelism = 1
    (want,) = tf.data.Dataset.from_tensors(logits).map(draw).with_options(options)
    np.testing.assert_array_equal(headrace.jit(draw)(logits), want)
