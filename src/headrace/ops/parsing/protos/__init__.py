"""Protocol buffers of any type, as `tf.io.decode_proto` and `tf.io.encode_proto` take them."""
