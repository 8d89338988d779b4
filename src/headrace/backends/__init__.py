"""Ways to run IR. They know no graph and no op."""
