"""Windows. `posix.py` and `linux.py` say what each name is for."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import re
import shutil
import signal
import struct
import sys
import time
import weakref
from collections.abc import Callable, Iterable
from ctypes import c_size_t, c_void_p
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import platformdirs

assert sys.platform == "win32"

P = ParamSpec("P")
T = TypeVar("T")

NAME = "windows"

_runtime = ctypes.PyDLL("ucrtbase")
_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel.VirtualAlloc.restype = _kernel.CreateFileW.restype = c_void_p

# Processes

STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGBREAK


def register_at_fork(**handlers: Callable[[], object]) -> None:
    """Windows does not fork."""


def is_quotable(word: str) -> bool:
    """cmd.exe and PowerShell agree on no way to escape these."""
    return word.isascii() and word.isprintable() and not re.search('["%!$`]', word)


def shell_line(program: str, arguments: Iterable[str]) -> str:
    return " ".join([f"{program}.exe", *(f'"{word}"' for word in arguments)])


# Native code


def c_function(name: str) -> Any:
    # ntdll has the probe that a function with a large frame calls.
    for library in ctypes.pythonapi, _runtime, _kernel, ctypes.windll.ntdll:
        with contextlib.suppress(AttributeError):
            return library[name]
    return None


_SUBNORMALS, _FLUSH = 0x0300_0000, 0x0100_0000  # _MCW_DN and _DN_FLUSH
_control = _runtime._controlfp


def in_float_mode(function: Callable[P, T], *, flushes: bool) -> Callable[P, T]:
    def in_mode(*arguments: P.args, **keywords: P.kwargs) -> T:
        before = _control(0, 0)
        try:
            _control(_FLUSH * flushes, _SUBNORMALS)
            return function(*arguments, **keywords)
        finally:
            _control(before, _SUBNORMALS)

    return in_mode


def processor() -> str:
    return os.environ.get("PROCESSOR_IDENTIFIER", "")


_CACHE_RECORD = struct.Struct("<8xI4xB3xII4x")  # SYSTEM_LOGICAL_PROCESSOR_INFORMATION
_IS_CACHE, _FOR_INSTRUCTIONS = 2, 1


def cache_sizes() -> tuple[int, int]:
    records, length = ctypes.create_string_buffer(1 << 16), ctypes.c_uint32(1 << 16)
    if not _kernel.GetLogicalProcessorInformation(records, ctypes.byref(length)):
        return 0, 0
    sizes = {
        level: size
        for relation, level, size, kind in _CACHE_RECORD.iter_unpack(records.raw[: length.value])
        if relation == _IS_CACHE and kind != _FOR_INSTRUCTIONS
    }
    return sizes.get(1, 0), sizes.get(2, 0)


# Memory

PRIVATE_ACCESS = mmap.ACCESS_WRITE
NO_ACCESS, READ_ONLY, WRITABLE, EXECUTABLE = 1, 2, 4, 0x20

_RESERVE_AND_COMMIT, _RELEASE = 0x3000, 0x8000
_NOT_ENOUGH_MEMORY = 8


def new_pages(size: int) -> ctypes.Array[ctypes.c_ubyte]:
    """An `mmap` cannot be made executable here."""
    if not (address := _kernel.VirtualAlloc(None, c_size_t(size), _RESERVE_AND_COMMIT, WRITABLE)):
        raise ctypes.WinError(ctypes.get_last_error())
    pages = (ctypes.c_ubyte * size).from_address(address)
    whole = c_void_p(address), c_size_t(0)
    weakref.finalize(pages, _kernel.VirtualFree, *whole, _RELEASE).atexit = False
    return pages


def protect(address: int, size: int, access: int) -> None:
    before = ctypes.byref(ctypes.c_uint32())
    if not _kernel.VirtualProtect(c_void_p(address), c_size_t(size), access, before):
        raise MemoryError if ctypes.get_last_error() == _NOT_ENOUGH_MEMORY else PermissionError


def memory_limit() -> int:
    status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, which starts with its size
    _kernel.GlobalMemoryStatusEx(status)
    return int(status[1])


def peak_memory() -> int | None:
    counters = (ctypes.c_uint64 * 9)()  # PROCESS_MEMORY_COUNTERS
    _kernel.K32GetProcessMemoryInfo(c_void_p(-1), counters, ctypes.sizeof(counters))
    return int(counters[1])


# Files

SEALED_MODE = 0o600  # a read-only file could not be removed
CAN_SWAP_LINKS = False

_SPECIAL = re.compile(
    r'[\x00-\x1f\\:*?"<>|]|[. ]$|^(CON|PRN|AUX|NUL|CON(IN|OUT)\$|(COM|LPT)[1-9¹²³]) *(\.|$)',
    re.IGNORECASE,
)
_ACCESS_LIST = 4
_WRITE, _OPEN_ALWAYS, _DELETE_ON_CLOSE = 0x4000_0000, 4, 0x0400_0000
_IN_USE = 32


def cache_folder() -> Path:
    return platformdirs.user_cache_path("headrace", appauthor=False)


def is_plain_name(part: str) -> bool:
    """It could name a drive, a stream, a device, or the same file as another name does."""
    return not _SPECIAL.search(part)


def is_trusted(status: os.stat_result) -> bool:
    """A status names no owner here. The user's own folders are private by their access lists."""
    return True


def copy_permissions(old: Path, new: Path) -> None:
    security, room = ctypes.windll.advapi32, 1 << 17
    descriptor, size = ctypes.create_string_buffer(room), ctypes.byref(ctypes.c_uint32())
    if security.GetFileSecurityW(str(old), _ACCESS_LIST, descriptor, room, size):  # FAT has none
        security.SetFileSecurityW(str(new), _ACCESS_LIST, descriptor)


def hold_folder(path: Path, *, with_forks: bool) -> Callable[[], None]:
    """The folder inherits its parent's access list, which the files made in it have to keep."""
    refusals = 0
    while True:
        try:
            release = _lock(path)
            break
        except PermissionError as problem:
            refusals += problem.winerror != _IN_USE  # for a moment, a file that is being deleted
            if refusals > 20:
                raise
            time.sleep(0.01)
    with contextlib.ExitStack() as unless_made:
        unless_made.callback(release)
        path.mkdir(exist_ok=True)
        unless_made.pop_all()
    return release


def _lock(folder: Path) -> Callable[[], None]:
    """Opens a file beside the folder for this process alone. It goes when it is closed."""
    name = f"{folder}.lock"
    handle = _kernel.CreateFileW(name, _WRITE, 0, None, _OPEN_ALWAYS, _DELETE_ON_CLOSE, None)
    if handle == c_void_p(-1).value:
        raise ctypes.WinError(ctypes.get_last_error())
    return functools.partial(_kernel.CloseHandle, c_void_p(handle))


def remove_unless_held(path: Path) -> None:
    release = _lock(path)
    try:
        shutil.rmtree(path)
    finally:
        release()
