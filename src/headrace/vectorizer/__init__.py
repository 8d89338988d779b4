"""Turns a function of one element into a function of a batch of them."""
