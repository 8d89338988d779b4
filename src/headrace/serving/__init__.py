"""`headrace serve`: TensorFlow Serving's protocol, flags and config files, over our runtime."""
