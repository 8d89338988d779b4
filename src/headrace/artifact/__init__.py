"""The format of compiled executables, and the disk cache that stores them."""
