"""What lasts between calls: variables and tables."""
