"""What each op means: a file per family, and the registry that finds them."""
