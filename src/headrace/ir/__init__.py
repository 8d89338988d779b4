"""Typed SSA primitives with regions. Nothing here knows a TensorFlow op."""
