"""The choices that `headrace.load` and the environment make."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path

from headrace.backends.interface import Backend
from headrace.backends.xla import require_jax
from headrace.cache.packs import Packs
from headrace.errors import InvalidArgumentError


def absolute_paths(paths: Iterable[str | os.PathLike[str]]) -> tuple[Path, ...]:
    return tuple(Path(os.path.normpath(Path(path).absolute())) for path in paths)


@dataclass
class Settings:
    backend: str = "native"
    threads: int | None = None
    timeout: float | None = None
    exact: bool = False
    readable: tuple[Path, ...] = ()
    """Files and folders that the model may read."""
    always_compile: bool = field(
        default_factory=lambda: os.environ.get("HEADRACE_COMPILE") == "always"
    )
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
        if self.threads is not None and (not isinstance(self.threads, int) or self.threads < 1):
            raise InvalidArgumentError(f"threads must be a positive integer, not {self.threads!r}")
        if self.timeout is not None and not (isinstance(self.timeout, Real) and self.timeout > 0):
            raise InvalidArgumentError(f"timeout must be positive seconds, not {self.timeout!r}")

    def make_backend(self, packs: Packs | None = None) -> Backend:
        if self.backend == "reference":
            from headrace.backends.reference import ReferenceBackend

            return ReferenceBackend()
        if self.backend == "xla":
            from headrace.backends.xla.backend import XlaBackend

            return XlaBackend()
        if self.guard:
            from headrace.backends.native.guard_pages import GuardedBackend

            return GuardedBackend(self.guard, self.threads, exact=self.exact)
        from headrace.backends.native.backend import NativeBackend

        return NativeBackend(threads=self.threads, exact=self.exact, packs=packs)
