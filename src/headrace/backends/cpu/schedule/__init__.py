"""IR to loop nests over buffers."""
