"""Turns programs into an object file with a C interface, which needs no Python."""
