"""Pickles a model as its path and the state that its files do not have."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from headrace.dtypes import DType
from headrace.errors import (
    DataLossError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
)
from headrace.runtime.session import Session

if TYPE_CHECKING:
    from headrace.runtime.model_source import ModelSource

VERSION = 3


def digest_of(source: ModelSource) -> tuple[str, bool]:
    """The checkpoint's content does not count, since the pickle's state takes its place."""
    return source.snapshot.digest_without_checkpoint(), source.restore is not None


def require_form(version: int) -> None:
    if version != VERSION:
        raise FailedPreconditionError(f"the model was pickled in form {version}, not {VERSION}")


@contextlib.contextmanager
def loading_again(path: str) -> Iterator[None]:
    try:
        yield
    except (NotFoundError, DataLossError, InvalidArgumentError) as error:
        problem = f"{path} has changed since the pickled model was loaded"
        raise FailedPreconditionError(f"{problem}: {error}") from None


def state_of(session: Session, unpacked: Path | None) -> dict[str, Any]:
    """Random ops keep their counters in unnamed variables, which a copy must not share.

    A copy unpacks an archive anew, so it keeps its own paths of the assets.
    """
    with session.store.lock:
        variables: dict[Hashable, tuple[str, DType, Any]] = {
            key: (x.name, x.dtype, None if x.content is None else x.read())
            for key, x in list(session.variables.items())
            if (x.name or _kind(key) in ("table", "forest"))
            and not (unpacked and _is_path_in(unpacked, x.content))
        }
    queues = {key: x for key, x in list(session.resources.items()) if _kind(key) == "queue"}
    return {"variables": variables, "queues": queues}


def _kind(key: Hashable) -> Hashable:
    return key[0] if isinstance(key, tuple) else None


def _is_path_in(folder: Path, content: Any) -> bool:
    is_string = isinstance(content, np.ndarray) and content.dtype.hasobject and not content.ndim
    return is_string and content.item().startswith(bytes(folder))


def put_state(session: Session, state: dict[str, Any]) -> None:
    for key, (name, dtype, content) in state["variables"].items():
        session.variable(key, name, dtype).assign(content)
    session.resources.update(state["queues"])
