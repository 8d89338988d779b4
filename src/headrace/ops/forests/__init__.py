"""Decision forests: the `SimpleML*` ops of TF-DF and YDF."""
