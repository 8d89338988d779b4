"""Runs the examples of a page under docs/, in a folder that has the project's examples."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parent.parent


def examples(page, folder):
    """The arguments of each command, and each block of Python."""
    (folder / "examples").symlink_to(ROOT / "examples")
    text = (ROOT / "docs" / page).read_text("utf-8")
    commands = [shlex.split(line) for line in re.findall(r"^headrace (\w+ .*)", text, re.M)]
    return commands, re.findall(r"```python\n(.*?)```", text, re.S)
