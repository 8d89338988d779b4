"""TFRecord files and tf.Example."""
