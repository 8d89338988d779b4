"""Optimisation passes from IR to IR, for the CPU."""
