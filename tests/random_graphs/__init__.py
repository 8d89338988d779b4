"""Random TensorFlow graphs, for `scripts/fuzz_graphs.py`."""
