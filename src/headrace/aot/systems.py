"""How a C library's files are named and linked on each operating system."""

from __future__ import annotations

from typing import NamedTuple


class System(NamedTuple):
    """`{name}` stands for the library's name, and `{machine}` for the architecture."""

    title: str
    object_file: str
    shared_library: str
    libraries: tuple[str, ...]
    """What the C compiler must be told to link with."""
    sharing: tuple[str, ...]
    """Its options for a shared library."""
    cross_compilers: tuple[str, ...]


SYSTEMS = {
    "linux": System(
        "Linux",
        "{name}.o",
        "lib{name}.so",
        ("-lm", "-pthread"),
        ("-shared", "-Wl,-soname,lib{name}.so"),
        ("{machine}-linux-gnu-gcc",),
    ),
    "windows": System(
        "Windows",
        "{name}.obj",
        "{name}.dll",
        (),
        ("-shared",),
        ("{machine}-w64-mingw32-gcc",),
    ),
    "macos": System(
        "macOS",
        "{name}.o",
        "lib{name}.dylib",
        (),
        ("-dynamiclib", "-install_name", "@rpath/lib{name}.dylib"),
        (),
    ),
}
