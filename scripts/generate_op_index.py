"""Rewrite src/headrace/ops/index.txt, which says what module defines each op."""

from headrace.ops.registry import INDEX_PATH, current_index

if __name__ == "__main__":
    INDEX_PATH.write_text(current_index(), "ascii")
