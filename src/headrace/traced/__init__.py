"""A TF2 model's traced functions, as the user calls them."""
