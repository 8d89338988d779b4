"""Shape inference on graphs, and the rewrites that need it in front of the compiler."""
