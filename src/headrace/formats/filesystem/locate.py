"""Find the files of the model at a path, without reading any."""

from __future__ import annotations

import glob
import re
from pathlib import Path

from headrace.errors import InvalidArgumentError, NotFoundError, UnimplementedError

EXPECTED = (
    "Expected a SavedModel folder (with saved_model.pb), a GraphDef (.pb or .pbtxt) "
    "or a MetaGraph (.meta)."
)

_PART = re.compile(r"|\.index|(\.data)?-\d{5,}-of-\d{5,}")
"""What follows a checkpoint's prefix in the names of its files."""


def find_model_file(path: Path) -> Path:
    # People name a checkpoint by its prefix.
    is_model = path.is_dir() or path.suffix in (".pb", ".pbtxt")
    if not is_model and (meta := Path(f"{path}.meta")).is_file():
        return meta
    if path.is_file():
        return path
    if Path(f"{path}.index").is_file():
        raise InvalidArgumentError(f"{path} is {no_graph(path)}")
    if not path.is_dir():
        problem = "is not a regular file" if path.exists() else "does not exist"
        raise NotFoundError(f"{path} {problem}. {EXPECTED}")
    for name in ("saved_model.pb", "saved_model.pbtxt"):
        if (path / name).is_file():
            return path / name
    if (path / "saved_model.cpb").exists():
        raise UnimplementedError(f"{path} is a chunked SavedModel, which headrace cannot read")
    patterns = ("*.pb", "*.pbtxt", "*.meta", "*/saved_model.pb", "*/saved_model.pbtxt")
    nearby = sorted(str(found) for pattern in patterns for found in path.glob(pattern))
    if not nearby and (index := min(path.glob("*.index"), default=None)):
        raise NotFoundError(f"the folder {path} has only {no_graph(index.with_suffix(''))}")
    hint = f" Did you mean {' or '.join(nearby[:3])}?" if nearby else ""
    raise NotFoundError(f"the folder {path} has no saved_model.pb. {EXPECTED}{hint}")


def no_graph(prefix: Path) -> str:
    """Says what to do about a checkpoint."""
    what = "a checkpoint, which holds weights but no graph."
    if (meta := Path(f"{prefix}.meta")).is_file():
        return f"{what} Pass {meta}."
    if ((folder := prefix.absolute().parent.parent) / "saved_model.pb").is_file():
        return f"{what} Pass the SavedModel's folder, {folder}."
    return f"{what} Restore it into its model in TensorFlow, and call tf.saved_model.save."


def checkpoint_prefixes(file: Path) -> tuple[Path, Path]:
    """Where the checkpoint is if `file` holds a SavedModel, and where if a MetaGraph."""
    return file.parent / "variables" / "variables", file.parent / file.stem


def companion_files(file: Path) -> list[Path]:
    """All that may bear on loading `file`, of whatever kind it is, apart from its assets."""
    folder, found = file.parent, []
    for prefix in checkpoint_prefixes(file):
        for each in prefix.parent.glob(f"{glob.escape(prefix.name)}*"):
            if _PART.fullmatch(each.name, len(prefix.name)):
                found.append(each)
    found.append(folder / "tfhub_module.pb")
    return sorted({each for each in found if each != file and each.is_file()})
