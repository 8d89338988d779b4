"""Write a SavedModel folder, so that a reader sees all of it or none of it."""

from __future__ import annotations

import shutil
from collections.abc import Iterable
from pathlib import Path

from headrace.errors import AlreadyExistsError
from headrace.formats import schema
from headrace.formats.checkpoint import Entry, write_checkpoint
from headrace.formats.detect import StoredModel
from headrace.formats.drafts import hidden_sibling
from headrace.formats.files import translate_os_errors
from headrace.formats.snapshot import SnapshotPath

_GRAPH_FILES = ("saved_model.pb", "saved_model.pbtxt")
_COMPANIONS = ("assets", "assets.extra", "keras_metadata.pb", "tfhub_module.pb")
# The fingerprint covers the checkpoint, so an old one is dropped. TensorFlow loads without it.
_MODEL_PARTS = {*_GRAPH_FILES, *_COMPANIONS, "variables", "fingerprint.pb"}


def write(
    stored: StoredModel,
    source: SnapshotPath,
    destination: Path,
    entries: Iterable[Entry] | Path,
    companions: Iterable[str] = _COMPANIONS,
) -> None:
    """A path for `entries` is the prefix of a checkpoint to copy."""
    with translate_os_errors(destination):
        destination = destination.resolve()
        _check_replaceable(destination)
        destination.parent.mkdir(parents=True, exist_ok=True)
        staging = hidden_sibling(destination)
        staging.mkdir()
        try:
            _write_graph(stored, staging)
            for name in companions if stored.kind == "SavedModel" else ["assets"]:
                if (source / name).exists():
                    _copy(source / name, staging / name)
            (staging / "variables").mkdir()
            if isinstance(entries, Path):
                _copy_checkpoint(source / entries, staging / "variables" / "variables")
            elif entries := list(entries):
                write_checkpoint(staging / "variables" / "variables", entries)
            _replace(destination, staging)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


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
    if not is_model and any(destination.iterdir()):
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


def _replace(destination: Path, staging: Path) -> None:
    """Old files are unlinked and never overwritten, so arrays that map them stay valid."""
    if not destination.exists():
        staging.rename(destination)
        return
    retired = hidden_sibling(destination)
    destination.rename(retired)
    try:
        staging.rename(destination)
    except BaseException:
        retired.rename(destination)
        raise
    # A README or a licence beside the old model is not ours to delete.
    for child in retired.iterdir():
        if child.name not in _MODEL_PARTS:
            child.rename(destination / child.name)
    shutil.rmtree(retired, ignore_errors=True)
