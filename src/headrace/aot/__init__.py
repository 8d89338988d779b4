"""Ahead of time: signatures to a folder with a C library."""
