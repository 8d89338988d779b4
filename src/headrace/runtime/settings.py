"""The choices that `headrace.load` and the environment make."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from headrace.artifact.cache.packs import Packs
from headrace.backends.interface import PRECISIONS, Backend, Numerics
from headrace.backends.xla import require_jax
from headrace.errors import InvalidArgumentError
from headrace.formats.filesystem.origin import Origin


def as_path(given: object, what: str = "path") -> Path:
    text = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(text, str):
        kind = type(text).__name__
        raise InvalidArgumentError(f"{what} must be a str or a pathlib.Path, not {kind}")
    if not text or "\0" in text:
        raise InvalidArgumentError(f"{what} must name a file or a folder, not {text!r}")
    return Path(text)


def absolute_paths(paths: object) -> tuple[Path, ...]:
    """Of one path or several."""
    several = (
        paths if isinstance(paths, Iterable) and not isinstance(paths, str | bytes) else [paths]
    )
    return tuple(Path(os.path.normpath(as_path(x, "an allowed file").absolute())) for x in several)


def _is_positive(number: Any, kind: type) -> bool:
    return issubclass(type(number), kind) and number is not True and bool(number > 0)


@dataclass
class Settings:
    """The options of one loaded model."""

    backend: str = "native"
    threads: int | None = None
    timeout: float | None = None
    exact: bool = False
    readable: tuple[Path, ...] = ()
    """Files and folders that the model may read."""
    precision: str = "float32"
    origin: Origin | None = None
    """Keeps the files of an archive for as long as the model may read them."""
    destination: Path | None = None
    """The file that a command will replace, which the model therefore must not read."""
    guard: str = field(default_factory=lambda: os.environ.get("HEADRACE_GUARD", ""))
    """The side of native code's buffers that has guard pages, if any."""
    keep_programs: bool = False
    """Whether the log holds on to each program's IR, to show it."""
    on_progress: Callable[[str], None] | None = None
    """Told what a slow first call is busy with."""

    def __post_init__(self) -> None:
        if self.backend == "xla":
            require_jax("the xla back end")
        elif self.backend not in ("native", "reference"):
            known = "'native', 'reference' or 'xla'"
            raise InvalidArgumentError(f"backend is {known}, not {self.backend!r}")
        if self.guard not in ("", "after", "before"):
            raise InvalidArgumentError(f"HEADRACE_GUARD is 'after' or 'before', not {self.guard!r}")
        if self.threads is not None and not _is_positive(self.threads, Integral):
            raise InvalidArgumentError(f"threads must be a positive integer, not {self.threads!r}")
        if self.timeout is not None and not _is_positive(self.timeout, Real):
            raise InvalidArgumentError(f"timeout must be positive seconds, not {self.timeout!r}")
        if self.exact not in (False, True):
            raise InvalidArgumentError(f"exact must be True or False, not {self.exact!r}")
        if self.precision not in PRECISIONS:
            known = "'float32', 'bfloat16' or 'int8'"
            raise InvalidArgumentError(f"precision is {known}, not {self.precision!r}")
        if self.precision != "float32" and (self.exact or self.backend != "native"):
            other = "exact" if self.exact else f"the {self.backend} back end"
            raise InvalidArgumentError(f"precision {self.precision!r} does not go with {other}")
        self.threads = self.threads and int(self.threads)
        self.timeout, self.exact = self.timeout and float(self.timeout), bool(self.exact)

    @property
    def numerics(self) -> Numerics:
        return Numerics(self.exact, self.precision)

    def make_backend(self, packs: Packs | None = None) -> Backend:
        if self.backend == "reference":
            from headrace.backends.reference import ReferenceBackend

            return ReferenceBackend()
        if self.backend == "xla":
            from headrace.backends.xla.backend import XlaBackend

            return XlaBackend()
        if self.guard:
            from headrace.backends.cpu.guard_pages import GuardedBackend

            return GuardedBackend(self.guard, self.threads, self.numerics)
        from headrace.backends.cpu.backend import NativeBackend

        return NativeBackend(self.threads, self.numerics, packs)
