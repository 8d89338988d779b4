"""Reads StableHLO's portable artifacts: MLIR bytecode in the versioned dialect, VHLO."""
