"""State that lasts between calls."""
