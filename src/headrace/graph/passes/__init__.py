"""Graph to graph passes that need no shapes: pruning, inlining and structured control flow."""
