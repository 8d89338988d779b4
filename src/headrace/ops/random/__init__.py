"""Random ops, which draw from the same Philox streams as TensorFlow's CPU kernels."""
