"""Resolves the path that a user gives, through archives and numbered versions, to a model."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

from headrace.errors import Error, InvalidArgumentError, NotFoundError
from headrace.formats.filesystem.files import translate_os_errors
from headrace.formats.filesystem.locate import EXPECTED

_ARCHIVE = re.compile(
    rb"(?s)PK\x03\x04|\x1f\x8b|BZh[1-9]1AY&SY|\xfd7zXZ\0|.{257}ustar(\x0000|  \0)"
)
_SAVED_MODEL = re.compile(r"saved_model\.(pb|pbtxt|cpb)")
_VERSION = re.compile(r"[0-9]+")


class Origin:
    """An archive stays unpacked for as long as this object lives."""

    def __init__(self, path: Path) -> None:
        self.unpacked: Path | None = None
        with translate_os_errors(path):
            self.model = self._unpack(path) if _is_archive(path) else _newest_version(path)
        self.path = path.absolute() if self.unpacked else self.model.absolute()
        """Leads to the same model at any time, and in any process."""

    def _unpack(self, archive: Path) -> Path:
        from headrace.formats.filesystem.archive import unpack
        from headrace.formats.filesystem.temporary import TemporaryFolder

        self._folder = folder = TemporaryFolder()
        try:
            model = _model_among(unpack(archive, folder.path), archive)
        except BaseException:
            folder.release()
            raise
        self.unpacked = folder.path
        return folder.path / model

    def shown(self, text: object) -> str:
        """With the archive's name in place of its temporary folder's."""
        return str(text).replace(str(self.unpacked), str(self.path)) if self.unpacked else str(text)

    @contextlib.contextmanager
    def reading(self) -> Iterator[Path]:
        try:
            yield self.model
        except Error as error:
            if self.unpacked:
                error.args = (self.shown(error),)
            raise


def _is_archive(path: Path) -> bool:
    if path.suffix.lower() == ".keras" or not path.is_file():  # that has a message of its own
        return False
    with path.open("rb") as file:
        return bool(_ARCHIVE.match(file.read(512)))


def _newest_version(path: Path) -> Path:
    """As TensorFlow Serving chooses. A newest one that is broken is an error, not passed over."""
    versions = numbered_versions(path)
    return versions[max(versions)] if versions else path


def numbered_versions(path: Path) -> dict[int, Path] | None:
    """None unless it is a folder that is no model itself."""
    if not path.is_dir() or (path / "saved_model.pb").exists():
        return None
    children = sorted(path.iterdir(), reverse=True)
    if any(_SAVED_MODEL.fullmatch(each.name) for each in children):
        return None
    return {int(x.name): x for x in children if _VERSION.fullmatch(x.name) and x.is_dir()}


def _model_among(files: Iterable[PurePosixPath], archive: Path) -> PurePosixPath:
    files = _least_hidden(files)
    folders = {each.parent for each in files if _SAVED_MODEL.fullmatch(each.name)}
    found = sorted(each for each in folders if folders.isdisjoint(each.parents))
    if len({x.parent for x in found}) == 1 and all(_VERSION.fullmatch(x.name) for x in found):
        return max(found, key=lambda each: int(each.name))
    for suffix in ".pb", ".meta", ".pbtxt":
        found = found or [each for each in files if each.suffix == suffix]
    if len(found) > 1:
        problem = f"{archive} holds several models: {_listed(found)}"
        raise InvalidArgumentError(f"{problem}. Unpack it and pass one of them.")
    if not found and len(files) != 1:  # of a single file, the reader can say what it is
        raise NotFoundError(f"{archive} holds no model, but {_listed(files)}. {EXPECTED}")
    return (found or files)[0]


def _least_hidden(files: Iterable[PurePosixPath]) -> list[PurePosixPath]:
    """Hidden files are clutter, unless the whole archive was packed from a hidden folder."""
    depths = {x: sum(part.startswith((".", "__MACOSX")) for part in x.parts) for x in files}
    least = min(depths.values(), default=0)
    return sorted(x for x, depth in depths.items() if depth == least)


def _listed(paths: list[PurePosixPath]) -> str:
    more = f" and {len(paths) - 5} more" * (len(paths) > 5)
    return ", ".join(repr(str(each)) for each in paths[:5]) + more or "nothing"
