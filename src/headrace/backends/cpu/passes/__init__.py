"""IR to IR, towards the forms that run fastest on a CPU."""
