"""Atomic writes: a kill at any step leaves the old result or the new one, and all other files.

A result is made in a hidden, private folder on the destination's file system. The next write to
the same destination removes such a folder if its process has died.
"""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from headrace.errors import AlreadyExistsError, InvalidArgumentError
from headrace.formats.filesystem.files import translate_os_errors
from headrace.formats.filesystem.switch import HIDDEN, Switch, files_in
from headrace.formats.filesystem.temporary import TemporaryFolder, sweep
from headrace.platforms import system


def input_among(outputs: Iterable[Path], inputs: Iterable[Path | int]) -> Path | None:
    """An output that is an input under any name. An integer is a file descriptor."""
    written = {identity: path for path in outputs if (identity := _identity(path))}
    return next(filter(None, map(written.get, map(_identity, inputs))), None)


def protect_model(outputs: Iterable[Path], model_files: Iterable[Path]) -> None:
    if path := input_among(outputs, model_files):
        raise InvalidArgumentError(f"writing {path} would change the model that is read")


def _identity(file: Path | int) -> tuple[int, ...]:
    try:
        status = os.stat(file)  # noqa: PTH116 - it also takes a descriptor
    except OSError:
        return ()
    return status.st_dev, status.st_ino


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path`, or of what it links to, if the block succeeds."""
    with translate_os_errors(path):
        target = Path(os.path.realpath(path))
        if os.path.lexists(target) and not target.is_file():
            raise AlreadyExistsError(f"{path} exists and is not a file")
        with _draft(target, target.parent) as draft:
            with draft.open("xb") as file:
                yield file
            _sync(draft)
            if target.exists():
                system.copy_permissions(target, draft)
            draft.replace(target)


def write_file(content: bytes, path: Path) -> None:
    with replacing(path) as file:
        file.write(content)


@contextlib.contextmanager
def replacing_in(
    folder: Path,
    inputs: Iterable[Path] = (),
    is_obsolete: Callable[[Path], bool] = lambda name: False,
) -> Iterator[Path]:
    """An empty folder. If the block succeeds, its files appear in `folder` all at once.

    At that moment the files go whose relative names are obsolete. No other file changes.
    """
    with translate_os_errors(folder):
        target = Path(os.path.realpath(folder))
        is_new = not os.path.lexists(target)
        if not is_new and not target.is_dir():
            raise AlreadyExistsError(f"{folder} exists and is not a folder")
        if not is_new:
            sweep(target.parent, _prefix(target))
        with _draft(target, target.parent if is_new else target) as draft:
            draft.mkdir()
            yield draft
            for name in files_in(draft):
                _sync(draft / name)
            if is_new and _rename_unless_taken(draft, target):
                return
            with Switch(target) as switch:
                written = files_in(draft)
                obsolete = set(filter(is_obsolete, _neighbours(draft, target))) - set(written)
                protect_model((folder / name for name in (*written, *obsolete)), inputs)
                switch.replace(draft, obsolete)


def holds_files(folder: Path) -> bool:
    """Other than those that a killed write has left."""
    children = (each for each in folder.iterdir() if not each.name.startswith(HIDDEN))
    return any(
        holds_files(x) if x.is_dir() and not x.is_symlink() else x.exists() for x in children
    )


def _prefix(target: Path) -> str:
    """Drafts for other names stay: on a network, their locks may be another machine's."""
    return f"{HIDDEN}{zlib.crc32(os.fsencode(target.name)):08x}-"


@contextlib.contextmanager
def _draft(target: Path, parent: Path) -> Iterator[Path]:
    parent.mkdir(parents=True, exist_ok=True)
    # What lies in the destination itself is ours by any name, also after it has been renamed.
    folder = TemporaryFolder(parent, f"{HIDDEN}draft-" if parent == target else _prefix(target))
    try:
        yield folder.path / "draft"
    finally:
        shutil.rmtree(folder.path, ignore_errors=True)  # a child forked meanwhile has the lock too
        folder.release()


def _neighbours(draft: Path, target: Path) -> Iterator[Path]:
    """The files of the destination's folders that the draft has too."""
    for folder, _, _ in os.walk(draft):
        if (twin := target / Path(folder).relative_to(draft)).is_dir():
            yield from (each.relative_to(target) for each in twin.iterdir() if not each.is_dir())


def _rename_unless_taken(draft: Path, target: Path) -> bool:
    try:
        draft.rename(target)
    except OSError as error:
        if error.errno not in (errno.EEXIST, errno.ENOTEMPTY):
            raise
        return False
    return True


def _sync(path: Path) -> None:
    with path.open("r+b") as file:  # Windows syncs only what is open for writing
        os.fsync(file.fileno())
