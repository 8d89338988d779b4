"""Ahead-of-time compilation: from a model's signatures to a folder with a C library."""
