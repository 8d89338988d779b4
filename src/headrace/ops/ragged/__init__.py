"""Ops on ragged tensors, each given as row partitions and flat values."""
