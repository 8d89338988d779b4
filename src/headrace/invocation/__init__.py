"""Turns a command's arguments (a model, a signature, files) into a call and its output files."""
