"""Checkpoints, in the current format and the one before it."""
