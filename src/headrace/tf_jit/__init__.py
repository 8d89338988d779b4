"""`headrace.jit`: runs a function that lives in TensorFlow."""
