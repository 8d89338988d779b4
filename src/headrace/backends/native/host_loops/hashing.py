"""Hashes of strings. Each function takes the strings, the result, the buckets and a key."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from headrace import hash_functions
from headrace.backends.native.llvm.assembler import Function, Reg
from headrace.backends.native.llvm.python import Builtin
from headrace.hash_functions import FARM_PATHS, Advance, Word


def _operator(op: str) -> Callable[[_Word, Word], _Word]:
    def apply(word: _Word, other: Word) -> _Word:
        f = word.register.f
        return _Word(f.binary(op, word.register, _register(f, other)))

    return apply


class _Word:
    """An unsigned register."""

    def __init__(self, register: Reg) -> None:
        self.register = register

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __xor__ = __rxor__ = _operator("xor")
    __and__, __or__, __sub__ = _operator("and"), _operator("or"), _operator("sub")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr")


def _register(f: Function, word: Word) -> Reg:
    return word.register if isinstance(word, _Word) else f.const(word)


class _Text:
    def __init__(self, f: Builtin, data: Reg, length: Reg, path_length: int) -> None:
        self._f, self._data = f, data
        self.length: Word = _Word(length)
        self.path_length = path_length

    def read(self, start: Word, width: Word = 8) -> Word:
        f = self._f
        first = f.at(self._data, "i8", _register(f, start))
        if isinstance(width, int):
            return _Word(f.cast("zext", f.load(first, f"i{8 * width}"), "i64"))
        with f.loop(0, width.register, carried=[f.const(0)]) as each:
            byte = f.cast("zext", f.get(first, "i8", each.index), "i64")
            each.values = [each.values[0] | byte << each.index * 8]
        return _Word(each.values[0])

    def blocks(self, step: int, spare: int, state: list[Word], advance: Advance) -> list[Word]:
        f = self._f
        with f.loop(
            0, self.length.register - spare, step, [_register(f, x) for x in state]
        ) as each:
            advanced = advance(_Word(each.index), [*map(_Word, each.values)])
            each.values = [_register(f, x) for x in advanced]
        return [*map(_Word, each.values)]


def _hash_each(f: Builtin, function: Callable[[_Text], Word], paths: Sequence[int] = ()) -> int:
    texts, out, buckets = f.elements(0), f.elements(1), f.integer(2)
    with f.loop(0, f.size(0)) as each:
        data, length = f.content(f.get(texts, "ptr", each.index))
        for shorter, longest in zip([-1, *paths], [*paths, 1 << 62]):
            with f.when((length > shorter) & (length <= longest)):
                f.put(out, each.index, _register(f, function(_Text(f, data, length, longest))))
        with f.when(f.compare("ne", buckets, 0)):
            f.put(out, each.index, f.binary("urem", f.get(out, "i64", each.index), buckets))
    return 0


def farm(f: Builtin) -> int:
    return _hash_each(f, hash_functions.farm, FARM_PATHS)


def murmur(f: Builtin) -> int:
    return _hash_each(f, hash_functions.murmur)


def sip(f: Builtin) -> int:
    key = _Word(f.integer(3)), _Word(f.integer(4))
    return _hash_each(f, lambda text: hash_functions.sip(text, *key))


def combine(f: Builtin) -> int:
    """Takes two vectors of hashes, and the result."""
    first, second, out = map(f.elements, range(3))
    with f.loop(0, f.size(2)) as each:
        pair = (_Word(f.get(x, "i64", each.index)) for x in (first, second))
        f.put(out, each.index, hash_functions.combine_fingerprints(*pair).register)
    return 0
