"""The object code that all programs share: the thread pool's, and the watch for signals."""

from __future__ import annotations

from collections.abc import Callable

from headrace.backends.native.llvm.assembler import Module
from headrace.backends.native.target import host_target
from headrace.cache.folder import Folder
from headrace.cache.keys import environment


def support_code(
    kind: str, emit: Callable[[Module], None], folder: Folder | None, *, thorough: bool = False
) -> bytes:
    name = f"code-{kind}-{environment()}"
    code: bytes | None = folder.get(name) if folder else None
    if code is None:
        from headrace.backends.native.llvm import toolchain

        module = Module(host_target())
        emit(module)
        code = toolchain.object_code(module.text(), host_target(), thorough=thorough)
        if folder:
            folder.put(name, code)
    return code
