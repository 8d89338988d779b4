"""IR to machine code: `passes` rewrite the IR, `schedule` makes loops, `codegen` emits them."""
