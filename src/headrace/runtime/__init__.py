"""Chooses the program for a call, runs it, and owns the state of a loaded graph."""
