"""The back ends, which run IR. They know nothing of graphs or TensorFlow's ops."""
