"""The native back end: `passes` rewrite the IR, `schedule` makes loops, `codegen` emits LLVM."""
