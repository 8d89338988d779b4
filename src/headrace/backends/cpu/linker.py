"""A small ELF linker, which loads object code into this process.

Loading LLVM takes longer than all the rest of a warm start, so the few relocations that x86-64 code
needs are applied here. Any other object goes to LLVM's linker.
"""

from __future__ import annotations

import ctypes
import mmap
import struct
from collections.abc import Sequence
from itertools import starmap
from typing import NamedTuple, Protocol

from headrace.errors import PermissionDeniedError, ResourceExhaustedError
from headrace.platforms import system

_ELF_64_LITTLE_ENDIAN, _X86_64 = b"\x7fELF\x02\x01", 62
_SYMBOL_TABLE, _RELOCATIONS, _NO_BITS, _UNWIND = 2, 4, 8, 0x70000001  # types of section
_WRITE, _ALLOCATE = 1, 2  # a section's flags
_ABSOLUTE_64, _RELATIVE_32, _CALL, _THROUGH_TABLE = 1, 2, 4, (9, 41, 42)  # types of relocation

# For each symbol: its address, and then a jump to that address.
_STUB, _JUMP, _JUMP_AT = struct.Struct("<Q6sxx"), b"\xff\x25\xf2\xff\xff\xff", 8


class Library(Protocol):
    """Linked code. It is unloaded when this object goes."""

    def address(self, name: str) -> int: ...


def link(code: bytes, exports: Sequence[str]) -> Library:
    try:
        return Image(code)
    except NotImplementedError:
        if system.NAME == "windows":  # where LLVM's linker would end the process
            raise
        from headrace.backends.cpu.codegen import toolchain

        # LLVM's own error would not say what to do.
        _make_executable(system.new_pages(mmap.PAGESIZE), mmap.PAGESIZE)
        return toolchain.Library(code, exports)


class _Section(NamedTuple):
    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int

    def content(self, code: bytes) -> bytes:
        return code[self.offset : self.offset + self.size]


class Image:
    def __init__(self, code: bytes) -> None:
        if not code.startswith(_ELF_64_LITTLE_ENDIAN) or code[18] != _X86_64:
            raise NotImplementedError
        start, count = struct.unpack_from("<Q12xH", code, 40)
        headers = struct.iter_unpack("<IIQQQQIIQQ", code[start : start + 64 * count])
        self._code, self._sections = code, list(starmap(_Section, headers))
        table = next(section for section in self._sections if section.type == _SYMBOL_TABLE)

        self._starts: dict[int, int] = {}
        self._stubs = self._place(0, writable=False)
        protected = _round_up(self._stubs + _STUB.size * table.size // table.entry_size)
        pages = system.new_pages(_round_up(self._place(protected, writable=True)))
        self._memory, self._base = memoryview(pages).cast("B"), ctypes.addressof(pages)
        for index, at in self._starts.items():
            if (section := self._sections[index]).type != _NO_BITS:
                self._memory[at : at + section.size] = section.content(code)

        self._addresses: dict[str, int] = {}
        symbols = self._resolve(table)
        for section in self._sections:
            if section.type == _RELOCATIONS and section.info in self._starts:
                self._relocate(section, symbols)
        _make_executable(pages, protected)

    def address(self, name: str) -> int:
        return self._addresses[name]

    def _place(self, end: int, *, writable: bool) -> int:
        for index, section in enumerate(self._sections):
            is_wanted = section.flags & _ALLOCATE and section.type != _UNWIND
            if is_wanted and bool(section.flags & _WRITE) == writable:
                self._starts[index] = _round_up(end, max(section.alignment, 64))
                end = self._starts[index] + section.size
        return _round_up(end, _STUB.size)

    def _resolve(self, table: _Section) -> list[int | None]:
        """Each symbol's address, which also goes in its stub."""
        names = self._sections[table.link].content(self._code)
        symbols: list[int | None] = []
        for at, section, value in struct.iter_unpack("<I2xHQ8x", table.content(self._code)):
            name, address = names[at : names.index(0, at)].decode(), None
            if section in self._starts:
                address = self._addresses[name] = self._base + self._starts[section] + value
            elif name and not section and (function := system.c_function(name)):
                address = ctypes.cast(function, ctypes.c_void_p).value
            stub = self._stubs + _STUB.size * len(symbols)
            _STUB.pack_into(self._memory, stub, address or 0, _JUMP)
            symbols.append(address)
        return symbols

    def _relocate(self, relocations: _Section, symbols: list[int | None]) -> None:
        start, memory = self._starts[relocations.info], self._memory
        entries = struct.iter_unpack("<QIIq", relocations.content(self._code))
        for offset, kind, symbol, addend in entries:
            at, stub = start + offset, self._stubs + _STUB.size * symbol
            if (address := symbols[symbol]) is None:
                raise NotImplementedError
            inside = address - self._base
            if kind in (_RELATIVE_32, _CALL) and 0 <= inside <= len(memory):
                struct.pack_into("<i", memory, at, inside + addend - at)
            elif kind in (_RELATIVE_32, _CALL):  # only functions are outside, so a stub will do
                struct.pack_into("<i", memory, at, stub + _JUMP_AT + addend - at)
            elif kind in _THROUGH_TABLE:
                struct.pack_into("<i", memory, at, stub + addend - at)
            elif kind == _ABSOLUTE_64:
                struct.pack_into("<Q", memory, at, address + addend)
            else:
                raise NotImplementedError


def _make_executable(pages: ctypes.Array[ctypes.c_ubyte], size: int) -> None:
    try:
        system.protect(ctypes.addressof(pages), size, system.EXECUTABLE)
    except MemoryError:
        raise ResourceExhaustedError("out of memory: the process can map no more code") from None
    except PermissionError:
        raise PermissionDeniedError(
            "this process may not make memory executable, so it cannot run compiled code. Lift the "
            "ban (systemd's MemoryDenyWriteExecute, SELinux's execmem), or use "
            'backend="reference", which is much slower'
        ) from None


def _round_up(size: int, multiple: int = mmap.PAGESIZE) -> int:
    return -(-size // multiple) * multiple
