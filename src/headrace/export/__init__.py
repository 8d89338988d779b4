"""`headrace optimize`: a smaller model that TensorFlow loads."""
