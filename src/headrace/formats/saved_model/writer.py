"""Write a SavedModel folder, so that a reader sees all of it or none of it."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from headrace.errors import AlreadyExistsError
from headrace.formats import schema
from headrace.formats.checkpoints.checkpoint import Entry, write_checkpoint
from headrace.formats.filesystem.drafts import holds_files, replacing_in
from headrace.formats.filesystem.files import translate_os_errors
from headrace.formats.filesystem.snapshot import SnapshotPath
from headrace.formats.filesystem.switch import files_in
from headrace.formats.saved_model.detect import StoredModel

_GRAPH_FILES = ("saved_model.pb", "saved_model.pbtxt")
_COMPANIONS = ("assets", "assets.extra", "keras_metadata.pb", "tfhub_module.pb")
# These would describe the old model. TensorFlow loads without a fingerprint.
_OF_THE_OLD_MODEL = re.compile(
    r"saved_model\.(pb|pbtxt|cpb)|(fingerprint|keras_metadata|tfhub_module)\.pb"
    r"|variables/variables(\.index|(\.data)?-\d{5}-of-\d{5})?"
)


def write(
    stored: StoredModel,
    source: SnapshotPath,
    destination: Path,
    entries: Iterable[Entry] | Path,
    companions: Iterable[str] = _COMPANIONS,
    inputs: Iterable[Path] = (),
    assets: Iterable[Path] = (),
) -> None:
    """A path for `entries` is the prefix of a checkpoint to copy. `inputs` are never replaced.

    `assets` are the files that the graph names.
    """
    with translate_os_errors(destination):
        _check_replaceable(destination)
    with replacing_in(destination, inputs, _is_of_the_old_model) as draft:
        _write_graph(stored, draft)
        for name in companions if stored.kind == "SavedModel" else ["assets"]:
            if (source / name).exists():
                _copy(source / name, draft / name)
        if destination.resolve() == source.path:
            _spare_the_users_files(draft, source.path, set(assets))
        (draft / "variables").mkdir()
        if isinstance(entries, Path):
            _copy_checkpoint(source / entries, draft / "variables" / "variables")
        elif entries := list(entries):
            write_checkpoint(draft / "variables" / "variables", entries)


def _spare_the_users_files(draft: Path, folder: Path, assets: set[Path]) -> None:
    """In the model's own folder, they may have been edited since it was loaded."""
    for name in files_in(draft):
        if len(name.parts) > 1 and folder / name not in assets and (folder / name).exists():
            (draft / name).unlink()


def _is_of_the_old_model(name: Path) -> bool:
    return bool(_OF_THE_OLD_MODEL.fullmatch(name.as_posix()))


def _copy_checkpoint(prefix: SnapshotPath, target: Path) -> None:
    for file in prefix.parent.iterdir():
        suffix = file.name.removeprefix(prefix.name)
        if suffix != file.name and suffix[:1] in ("", ".", "-") and suffix != ".meta":
            _copy(file, target.with_name(target.name + suffix))


def _check_replaceable(destination: Path) -> None:
    if not destination.exists():
        return
    if not destination.is_dir():
        raise AlreadyExistsError(f"{destination} is a file, but a SavedModel is a folder")
    is_model = any((destination / name).is_file() for name in _GRAPH_FILES)
    if not is_model and holds_files(destination):
        raise AlreadyExistsError(
            f"{destination} is not empty and holds no SavedModel. Choose another folder."
        )


def _write_graph(stored: StoredModel, folder: Path) -> None:
    message = stored.message
    if stored.kind == "MetaGraph":
        message = schema.new("SavedModel", saved_model_schema_version=1, meta_graphs=[message])
        tags = message.meta_graphs[0].meta_info_def.tags
        tags.extend([] if tags else ["serve"])
    elif stored.content is not None:  # parsing text has dropped the fields that we do not model
        (folder / f"saved_model.{'pbtxt' if stored.is_text else 'pb'}").write_bytes(stored.content)
        return
    (folder / "saved_model.pb").write_bytes(message.SerializeToString(deterministic=True))


def _copy(source: SnapshotPath, target: Path) -> None:
    if not source.is_dir():
        target.write_bytes(source.content())
        return
    target.mkdir()
    for child in source.iterdir():
        _copy(child, target / child.name)
