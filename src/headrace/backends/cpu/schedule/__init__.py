"""Scheduling: from IR to loop nests over buffers."""
