"""Turns a model's names and types into C identifiers, types and comments."""

from __future__ import annotations

import re
from collections.abc import Iterable

from headrace import dtypes
from headrace.dtypes import DType

# The keywords of C and C++, and the lower-case macros of compilers and the usual headers.
_RESERVED = """
alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t
char32_t class co_await co_return co_yield compl complex concept const const_cast consteval
constexpr constinit continue decltype default delete do double dynamic_cast else enum errno
explicit export extern false float for friend goto if imaginary inline int linux long
math_errhandling mutable namespace new noexcept noreturn not not_eq nullptr operator or or_eq
private protected public register reinterpret_cast requires restrict return short signed sizeof
static static_assert static_cast stderr stdin stdout struct switch template this thread_local throw
true try typedef typeid typename typeof typeof_unqual union unix unsigned using virtual void
volatile wchar_t while xor xor_eq
"""


def identifiers(names: Iterable[str]) -> list[str]:
    """Distinct, and in lower case, which keeps them clear of macros such as `EOF` and `I`."""
    taken: dict[str, None] = {}
    for name in names:
        stem = re.sub("[^a-z0-9]+", "_", name.lower()).strip("_")
        if not stem[:1].isalpha():
            stem = f"t{stem}"
        if stem in _RESERVED.split() or stem.endswith("_t"):
            stem += "_"
        identifier, count = stem, 1
        while identifier in taken:
            count += 1
            identifier = f"{stem.rstrip('_')}_{count}"
        taken[identifier] = None
    return list(taken)


def quoted(text: str) -> str:
    """A string literal that can also stand in a comment: it has no `*` and no trigraph."""
    content = text.encode(errors="backslashreplace")
    is_plain = re.compile(rb"[\w .,:;/+=<>()\[\]-]").fullmatch
    return '"' + "".join(chr(x) if is_plain(bytes([x])) else f"\\{x:03o}" for x in content) + '"'


def element_type(dtype: DType, library: str) -> str:
    """Half types are their bits, and a complex number is two reals."""
    if dtype == dtypes.STRING:
        return f"{library}_string"
    if dtypes.is_half(dtype):
        return "uint16_t"
    if dtype.kind in "fc":
        return "float" if dtypes.real_part(dtype) == dtypes.FLOAT32 else "double"
    return "bool" if dtype == dtypes.BOOL else f"{dtype.name}_t"
