"""Loops to LLVM text, and that to machine code."""
