"""Splits a graph into compiled regions and host kernels, runs it, and owns its state."""
