"""What compiling gives, and the disk cache that keeps it."""
