"""XLA's ops: StableHLO modules, and the graph ops that share their lowerings."""
