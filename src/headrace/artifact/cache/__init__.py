"""The disk cache: its folder, the format of its entries, and what goes into their names."""
