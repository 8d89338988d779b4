"""What a pickled model carries: where it came from, and the state that its files do not have."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import numpy as np

from headrace.dtypes import DType
from headrace.errors import FailedPreconditionError
from headrace.formats.files import translate_os_errors
from headrace.ops.tables.storage import Table
from headrace.runtime.session import Session

VERSION = 1


def digest_of(path: Path) -> str:
    with translate_os_errors(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def require_same(version: int, path: Path, digest: str) -> None:
    if version != VERSION:
        raise FailedPreconditionError(f"the model was pickled in form {version}, not {VERSION}")
    if digest_of(path) != digest:
        raise FailedPreconditionError(f"{path} has changed since the model was pickled")


def state_of(session: Session, unpacked: Path | None) -> dict[str, Any]:
    """Random ops keep their counters in unnamed variables, which a copy must not share.

    A copy unpacks an archive anew, so it keeps its own paths of the assets.
    """
    with session.store.lock:
        variables: dict[Hashable, tuple[str, DType, Any]] = {
            key: (x.name, x.dtype, None if x.content is None else x.read())
            for key, x in list(session.variables.items())
            if x.name and not (unpacked and _is_path_in(unpacked, x.content))
        }
    resources = list(session.resources.items())
    return {"variables": variables, "tables": {k: x for k, x in resources if isinstance(x, Table)}}


def _is_path_in(folder: Path, content: Any) -> bool:
    is_string = isinstance(content, np.ndarray) and content.dtype.hasobject and not content.ndim
    return is_string and content.item().startswith(bytes(folder))


def put_state(session: Session, state: dict[str, Any]) -> None:
    for key, (name, dtype, content) in state["variables"].items():
        session.variable(key, name, dtype).assign(content)
    session.resources.update(state["tables"])
