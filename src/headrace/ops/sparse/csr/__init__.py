"""The matrices of `tf.linalg.sparse`, which are variants."""
