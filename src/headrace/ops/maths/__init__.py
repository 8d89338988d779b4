"""Elementwise maths, special functions, reductions, matrix products and quantisation."""
