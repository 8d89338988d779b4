"""Decision forests, as YDF and TF-DF store them among a SavedModel's assets."""
