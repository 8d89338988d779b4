"""Writes files so that a reader sees all of the new content or none of it."""

from __future__ import annotations

import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from headrace.errors import AlreadyExistsError
from headrace.formats.files import translate_os_errors


def hidden_sibling(path: Path) -> Path:
    return path.with_name(f".{path.name}.{secrets.token_hex(6)}.tmp")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` only if the block succeeds."""
    with translate_os_errors(path):
        target = path.resolve()
        if target.exists() and not target.is_file():
            raise AlreadyExistsError(f"{path} exists and is not a file")
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = hidden_sibling(target)
        try:
            with draft.open("xb") as file:
                yield file
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


def write_file(content: bytes, path: Path) -> None:
    with replacing(path) as file:
        file.write(content)


@contextmanager
def adding_to(folder: Path) -> Iterator[tuple[Path, list[Path]]]:
    """An empty folder whose files move to `folder` if the block succeeds, and their new paths."""
    moved: list[Path] = []
    with translate_os_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial", dir=folder) as draft:
            yield Path(draft), moved
            moved += (path.replace(folder / path.name) for path in sorted(Path(draft).iterdir()))
