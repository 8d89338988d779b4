"""The optimiser's passes from graph to graph, one in each file."""
