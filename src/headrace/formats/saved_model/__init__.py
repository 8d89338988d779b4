"""SavedModels and GraphDefs."""
