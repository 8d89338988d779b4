"""Calls, loops, branches and the values that they carry."""
