"""The file that a pipeline is saved as: a ZIP archive of a manifest, a GraphDef and variables."""

from __future__ import annotations

import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from headrace.data.structure import Structure, assembler
from headrace.dtypes import Array
from headrace.errors import AlreadyExistsError, DataLossError, UnimplementedError
from headrace.formats.filesystem.drafts import replacing
from headrace.formats.filesystem.files import translate_os_errors
from headrace.formats.tensor_proto import parse_tensor, serialize_tensor

VERSION = 1

_MANIFEST, _GRAPH = "headrace_pipeline.json", "graph.pb"
_DAMAGE = (
    zipfile.BadZipFile,
    EOFError,
    LookupError,
    ValueError,
    TypeError,
    RuntimeError,
)


class Stored(NamedTuple):
    graph: bytes
    output: str
    """The tensor that is the dataset."""
    structure: Structure
    variables: Mapping[str, Array]
    """Values that replace those in the graph."""


def write(stored: Stored, path: Path) -> None:
    """All or nothing. Only another saved pipeline is overwritten."""
    manifest = {
        "version": VERSION,
        "output": stored.output,
        "structure": stored.structure,
        "variables": list(stored.variables),
    }
    with translate_os_errors(path):
        if path.exists() and not _is_pipeline(path):
            raise AlreadyExistsError(f"{path} exists and is not a saved pipeline")
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(_MANIFEST, json.dumps(manifest))
        archive.writestr(_GRAPH, stored.graph)
        for position, value in enumerate(stored.variables.values()):
            archive.writestr(f"variables/{position}.pb", serialize_tensor(value))


def _is_pipeline(path: Path) -> bool:
    if not path.is_file() or not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return _MANIFEST in archive.namelist()


def _require_plain(archive: zipfile.ZipFile, size: int) -> None:
    """As `write` leaves it, so that the file can hold no more than it takes."""
    members = archive.infolist()
    is_compressed = any(member.compress_type != zipfile.ZIP_STORED for member in members)
    if is_compressed or sum(member.compress_size for member in members) > size:
        raise zipfile.BadZipFile("its members are compressed, or overlap")


def read(path: Path) -> Stored:
    try:
        with translate_os_errors(path), zipfile.ZipFile(path) as archive:
            _require_plain(archive, path.stat().st_size)
            manifest = json.loads(archive.read(_MANIFEST))
            if manifest["version"] != VERSION:
                versions = f"version {manifest['version']}, but this headrace reads {VERSION}"
                raise UnimplementedError(f"{path} has format {versions}. Upgrade headrace.")
            assembler(manifest["structure"])
            variables = {
                name: parse_tensor(archive.read(f"variables/{position}.pb"))
                for position, name in enumerate(manifest["variables"])
            }
            return Stored(
                archive.read(_GRAPH), str(manifest["output"]), manifest["structure"], variables
            )
    except _DAMAGE as error:
        raise DataLossError(f"{path} is damaged, or is not a saved pipeline: {error}") from None
