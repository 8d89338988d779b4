"""Lowering: from a graph to IR, by symbolic execution."""
