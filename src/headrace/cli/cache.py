"""`headrace cache`: shows or clears the disk cache."""

from __future__ import annotations

import click

from headrace.artifact.cache.folder import Usage, configured_folder
from headrace.cli.options import json_option
from headrace.cli.output import byte_size, counted, say, say_json, say_table
from headrace.errors import PermissionDeniedError

_KINDS = {
    "file": "copies of models' files",
    "weights": "packed weights",
    "plan": "plans with their code",
    "code": "object code",
    "model": "models' signatures",
    "source": "digests of headrace itself",
    "match": "notes of which file has which copy",
}


@click.command("cache")
@click.option("--clear", is_flag=True, help="Remove every entry.")
@json_option
def command(clear: bool, as_json: bool) -> None:
    folder = configured_folder()
    removed = folder.clear() if folder and clear else []
    held = folder.usage() if folder else []
    if folder and clear and not removed and held:
        raise PermissionDeniedError(f"the entries in {folder.path} cannot be removed")
    kinds = {kind: _totals([each for each in held if each.kind == kind]) for kind in _KINDS}
    if as_json:
        report = {"folder": folder and str(folder.root), "limit": folder and folder.limit}
        say_json(report | _totals(held) | {"kinds": kinds, "removed": _totals(removed)})
    elif folder is None:
        say("The cache is off.")
    elif clear:
        say(f"Removed {_summary(removed)} from {folder.root}")
    else:
        say(f"{folder.root}: {_summary(held)} of at most {byte_size(folder.limit)}")
        say_table(
            (_KINDS[kind], totals["files"], byte_size(totals["bytes"]))
            for kind, totals in kinds.items()
            if totals["files"]
        )


def _totals(files: list[Usage]) -> dict[str, int]:
    return {"files": len(files), "bytes": sum(each.size for each in files)}


def _summary(files: list[Usage]) -> str:
    return f"{counted(len(files), 'file')}, {byte_size(_totals(files)['bytes'])}"
