"""Replaces several files of a folder in one step, and leaves the folder itself in place.

A rename replaces one file. So each file first becomes a link through `current`, which leads to the
old files. One rename turns `current` to the new files, and then each link becomes a file again.

    folder/name -> .headrace-switch/current/name        current -> old, and then new

Any reader sees a whole result at each step. The next switch tidies up after one that was killed.

Without such links, as on Windows, the old files move aside and then the new ones move in. A reader
may then miss files for a moment, but never finds old and new together.
"""

from __future__ import annotations

import contextlib
import filecmp
import os
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Self

from headrace.errors import AlreadyExistsError, PermissionDeniedError
from headrace.platforms import system

HIDDEN = ".headrace-"
"""Starts the name of all that a write leaves if it is killed."""


class Switch:
    """Holding it keeps other writers out of the folder, whose path must be free of links."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder / f"{HIDDEN}switch"
        self._old, self._new, self._current = (self._path / x for x in ("old", "new", "current"))
        self._aside = self._path / "aside"

    def __enter__(self) -> Self:
        while True:
            self._let_go = system.hold_folder(self._path, with_forks=False)
            if not any(self._path.iterdir()):
                return self
            self.__exit__()

    def __exit__(self, *_: object) -> None:
        try:
            self._settle()
            shutil.rmtree(self._path)
        finally:
            self._let_go()

    def replace(self, draft: Path, obsolete: Collection[Path]) -> None:
        """Move the draft's files into the folder, and remove the obsolete ones."""
        self._drop_what_links_supply(draft, obsolete)
        names = [*files_in(draft), *sorted(obsolete)]
        subfolders = [Path(folder).relative_to(draft) for folder, _, _ in os.walk(draft)]
        self._check(names, subfolders)
        self._hand_down_permissions(draft, obsolete)
        draft.rename(self._new)
        for name in subfolders:
            for side in self._folder, self._old:
                (side / name).mkdir(exist_ok=True)
            for side in self._old, self._new:
                system.copy_permissions(self._folder / name, side / name)
        system.copy_permissions(self._folder, self._path)
        if not self._start_linking():
            self._replace_in_steps(names)
            return
        for name in names:
            self._keep(name)
            self._link(self._folder / name, self._route(name))
        self._link(self._current, Path(self._new.name))

    def _start_linking(self) -> bool:
        with contextlib.suppress(OSError):  # FAT and mounted buckets have no links
            if system.CAN_SWAP_LINKS:
                self._current.symlink_to(self._old.name)
        return self._current.is_symlink()

    def _replace_in_steps(self, names: Collection[Path]) -> None:
        """Until the last step, `_settle` puts the old files back."""
        self._old.rename(self._aside)
        for name in names:
            if os.path.lexists(self._folder / name):
                (self._folder / name).replace(self._aside / name)
        for name in files_in(self._new):
            self._take(self._new, name)
        self._aside.rename(self._old)

    def _drop_what_links_supply(self, draft: Path, obsolete: Collection[Path]) -> None:
        """Versions of a model may share their assets through a link, which can then stay."""
        for part in list(draft.iterdir()):
            link = self._folder / part.name
            if part.is_dir() and link.is_symlink() and link.is_dir():
                _, *differences = filecmp.cmpfiles(part, link, files_in(part), shallow=False)
                if not any(differences) and not any(x.is_relative_to(part.name) for x in obsolete):
                    shutil.rmtree(part)

    def _check(self, names: Collection[Path], subfolders: Collection[Path]) -> None:
        for path in (self._folder / name for name in subfolders):
            if path.is_symlink():
                shared = "so other files may depend on what it leads to"
                raise AlreadyExistsError(f"{path} is a link, {shared}. Remove the link first.")
            if path.exists() and not path.is_dir():
                raise AlreadyExistsError(f"{path} exists and is not a folder")
            if path.exists() and not os.access(path, os.W_OK):
                raise PermissionDeniedError(f"the folder {path} is read-only")
        for path in (self._folder / name for name in names):
            if path.exists() and not path.is_file():
                raise AlreadyExistsError(f"{path} exists and is not a file")

    def _hand_down_permissions(self, draft: Path, obsolete: Collection[Path]) -> None:
        """A file with a new name, such as a checkpoint's shard, succeeds one that goes."""
        for name in files_in(draft):
            earlier = (
                name,
                *sorted(x for x in obsolete if x.with_suffix("") == name.with_suffix("")),
            )
            if old := next(filter(Path.exists, (self._folder / x for x in earlier)), None):
                system.copy_permissions(old, draft / name)

    def _keep(self, name: Path) -> None:
        path, kept = self._folder / name, self._old / name
        if path.is_symlink():
            kept.symlink_to(path.parent / path.readlink())
        elif path.exists():
            try:
                kept.hardlink_to(path)
            except OSError:  # Linux lets nobody link to another user's read-only file
                shutil.copy2(path, kept)

    def _route(self, name: Path) -> Path:
        return Path(os.path.relpath(self._current / name, (self._folder / name).parent))

    def _link(self, path: Path, target: Path) -> None:
        (link := self._path / "link").symlink_to(target)
        link.replace(path)

    def _settle(self) -> None:
        """Turn each link through `current` into the file that it leads to, or into nothing."""
        for name in files_in(self._aside):
            if _is_plain((self._folder / name).parent) and _is_plain((self._aside / name).parent):
                self._take(self._aside, name)
        is_new = self._current.is_symlink() and self._current.readlink().name == self._new.name
        for name in {*files_in(self._old), *files_in(self._new)}:
            path = self._folder / name
            if (
                _is_plain(path.parent)
                and path.is_symlink()
                and path.readlink() == self._route(name)
            ):
                self._take(self._new if is_new else self._old, name)

    def _take(self, side: Path, name: Path) -> None:
        if _is_plain((side / name).parent) and os.path.lexists(side / name):
            (side / name).replace(self._folder / name)
        else:
            (self._folder / name).unlink()


def _is_plain(folder: Path) -> bool:
    """A downloaded model may come with a switch whose links lead anywhere."""
    return os.path.realpath(folder) == str(folder)


def files_in(folder: Path) -> list[Path]:
    """At any depth, by relative name."""
    walk = os.walk(folder)
    return sorted(
        Path(place, name).relative_to(folder) for place, _, names in walk for name in names
    )
