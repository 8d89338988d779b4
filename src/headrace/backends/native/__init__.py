"""IR to machine code: `passes` rewrite the IR, `plan` makes loops of it, `llvm` emits them."""
