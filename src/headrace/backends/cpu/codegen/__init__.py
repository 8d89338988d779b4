"""Code generation: from loop nests to LLVM text, and from that to machine code."""
