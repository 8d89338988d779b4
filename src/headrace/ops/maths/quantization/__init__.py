"""Quantisation: simulated in floats, by ranges, and by scales and zero points."""
