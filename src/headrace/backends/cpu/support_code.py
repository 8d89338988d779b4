"""Compiles and caches the code that all programs share, such as the thread pool's."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from headrace.artifact.cache.folder import Folder
from headrace.artifact.cache.keys import environment
from headrace.backends.cpu.target import host_target

if TYPE_CHECKING:
    from headrace.backends.cpu.codegen.assembler import Module


def support_code(
    kind: str, emit: Callable[[Module], None], folder: Folder | None, *, thorough: bool = False
) -> bytes:
    name = f"code-{kind}-{environment()}"
    code: bytes | None = folder.get(name) if folder else None
    if code is None:
        from headrace.backends.cpu.codegen import toolchain
        from headrace.backends.cpu.codegen.assembler import Module

        module = Module(host_target())
        emit(module)
        code = toolchain.object_code(module.text(), host_target(), thorough=thorough)
        if folder:
            folder.put(name, code)
    return code
