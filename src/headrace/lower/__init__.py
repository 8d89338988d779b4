"""Graph to IR, by symbolic execution."""
