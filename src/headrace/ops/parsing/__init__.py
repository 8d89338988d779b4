"""Ops that make tensors from serialised records."""
