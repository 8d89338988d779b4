"""From what a user names (a model, a signature, input files) to a call and its output files."""
