"""Finds the examples in a page of the manual."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"

BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.S | re.M)


def blocks(page):
    """The language and the text of each."""
    return BLOCK.findall(page.read_text("utf-8"))


def code(page, language):
    return [text for each, text in blocks(page) if each == language]


def commands(text):
    return [shlex.split(line, comments=True) for line in text.splitlines()]


def examples(page, folder):
    """The arguments of each headrace command, and each block of Python, to run in `folder`."""
    (folder / "examples").symlink_to(ROOT / "examples")
    lines = commands("".join(code(DOCS / page, "sh")))
    return [line[1:] for line in lines if line[:1] == ["headrace"]], code(DOCS / page, "python")
