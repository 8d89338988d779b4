"""Ops on strings, which are NumPy object arrays of bytes."""
