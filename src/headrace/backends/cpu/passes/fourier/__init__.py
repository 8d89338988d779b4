"""Turns the `fourier` primitive into butterflies and small matmuls."""
