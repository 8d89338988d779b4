"""The processor and the operating system that code is generated for."""

from __future__ import annotations

import functools
import os
from typing import NamedTuple

from headrace.dtypes import DType
from headrace.errors import InvalidArgumentError
from headrace.platforms import system


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int
    has_fma: bool
    caches: tuple[int, int] = 32 << 10, 512 << 10
    """The bytes of a core's first two data caches. Results do not depend on them."""

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def system(self) -> str:
        """As `platforms/` names it."""
        if "windows" in self.triple:
            return "windows"
        return "macos" if "apple" in self.triple else "linux"

    @property
    def has_float16(self) -> bool:
        """Whether one instruction widens it."""
        return self.is_arm or self.has("f16c")

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    def lanes(self, dtype: DType) -> int:
        """Narrow types get float32's count, since most loops mix them with it."""
        return max(self.vector_bytes // max(dtype.itemsize, 4), 1)

    @classmethod
    def of(cls, triple: str, cpu: str, features: str) -> Target:
        has = set(features.split(","))
        if triple.startswith(("aarch64", "arm64")):
            return cls(triple, cpu, features, 16, 32, True)
        if "+avx512f" in has:
            return cls(triple, cpu, features, 64, 32, True)
        if has >= {"+avx2", "+fma"}:
            return cls(triple, cpu, features, 32, 16, True)
        return cls(triple, cpu, features, 16, 16, False)


def host_target() -> Target:
    """`HEADRACE_TARGET=baseline` leaves out every optional instruction."""
    return _host_target(os.environ.get("HEADRACE_TARGET", "host"))


@functools.cache
def _host_target(choice: str) -> Target:
    import llvmlite.binding as llvm

    if choice not in ("host", "baseline"):
        raise InvalidArgumentError(f"HEADRACE_TARGET is 'host' or 'baseline', not {choice!r}")
    # ELF on Windows too, with its calling convention, so that one linker serves a warm start.
    triple = llvm.get_process_triple() + "-elf" * (system.NAME == "windows")
    if choice == "baseline":
        return Target.of(triple, "generic", "")
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # some systems do not tell
        features = ""
    target = Target.of(triple, llvm.get_host_cpu_name(), features)
    first, second = system.cache_sizes()
    return target._replace(caches=(first, second)) if 0 < first < second else target
