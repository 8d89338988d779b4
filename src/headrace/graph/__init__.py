"""TensorFlow graphs as plain Python objects: nodes, functions and op definitions."""
