"""The IR: typed SSA primitives with nested blocks. It knows no TensorFlow op."""
