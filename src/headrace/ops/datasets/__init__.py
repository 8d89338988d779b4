"""Datasets and their iterators. Elements travel in chunks, so that little is done for each one."""
