"""Encodings by ICU's names, decoded to the code points that ICU gives.

Python's codecs of the same names differ in many characters, so most encodings have a table of their
own, which scripts/generate_unicode_tables.py writes.
"""

from __future__ import annotations

import abc
import codecs
import functools
import itertools
import json
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from headrace.dtypes import INT32, INT64, Array
from headrace.errors import InvalidArgumentError, UnimplementedError
from headrace.ops.host_arrays import lengths_of, splits_of

TABLES, INDEX = Path(__file__).with_name("charsets.zip"), "index.json"
MALFORMED = -1
FIRST_STATE = 0x110000
_BYTE_ORDER_MARKS = {"utf-16": codecs.BOM_UTF16_LE, "utf-32": codecs.BOM_UTF32_LE}
# Two bytes; four, or the start of four at the end; or else one.
_GB18030_SEQUENCE = re.compile(
    rb"[\x81-\xfe](?:[\x40-\x7e\x80-\xff]|\d[\x81-\xfe]\d|\d[\x81-\xfe]?\Z)|.", re.DOTALL
)


class Charset(abc.ABC):
    @abc.abstractmethod
    def _characters(self, text: bytes) -> Iterator[tuple[int, int]]:
        """Each character's code point, or `MALFORMED`, and where it starts."""

    def _rows(self, texts: list[bytes]) -> Iterator[Iterable[tuple[int, int]]]:
        return map(self._characters, texts)

    def decode(self, texts: list[bytes]) -> tuple[Array, Array, Array]:
        """Row splits, code points and offsets."""
        rows = [list(row) for row in self._rows(texts)]
        pairs = np.array(list(itertools.chain.from_iterable(rows)), INT64).reshape(-1, 2)
        return splits_of(lengths_of(rows)), pairs[:, 0].astype(INT32), pairs[:, 1]


class Table(Charset):
    """For each state, an entry for each byte.

    That is a code point, or `FIRST_STATE` plus the next state, or minus the number of bytes that
    are malformed.
    """

    def __init__(self, entries: Array) -> None:
        self._entries: list[int] = entries.tolist()

    def _characters(self, text: bytes) -> Iterator[tuple[int, int]]:
        start = position = state = 0
        while position < len(text):
            entry = self._entries[state << 8 | text[position]]
            if entry >= FIRST_STATE:
                position, state = position + 1, entry - FIRST_STATE
                continue
            yield max(entry, MALFORMED), start
            start = position = start - entry if entry < 0 else position + 1
            state = 0
        if state:
            yield MALFORMED, start


class Codec(Charset):
    """One of Python's, after `skipped` bytes."""

    def __init__(self, name: str, skipped: int = 0) -> None:
        self._name, self._skipped = name, skipped

    def _characters(self, text: bytes) -> Iterator[tuple[int, int]]:
        start, position = 0, self._skipped
        decoder = codecs.getincrementaldecoder(self._name)()
        while position < len(text):
            position += 1
            try:
                decoded = decoder.decode(text[position - 1 : position], position == len(text))
            except UnicodeDecodeError as error:
                position -= len(error.object) - error.end
                decoder.reset()
                yield MALFORMED, start
            else:
                if not decoded:
                    continue
                yield from ((ord(character), start) for character in decoded)
            start = position


class Marked(Codec):
    """UTF-16 or UTF-32. As in TensorFlow, the first string's mark settles the order for all."""

    def _rows(self, texts: list[bytes]) -> Iterator[Iterable[tuple[int, int]]]:
        mark, rest = _BYTE_ORDER_MARKS[self._name], iter(texts)
        for text in rest:
            if len(text) >= len(mark):
                name = self._name + ("-le" if text.startswith(mark) else "-be")
                yield Codec(name, len(mark) * text.startswith((mark, mark[::-1])))._characters(text)
                yield from map(Codec(name)._characters, rest)
            else:
                yield [(MALFORMED, 0)] if text else []


class Gb18030(Charset):
    """Python has the standard of 2000. `revisions` are the code points that have moved since."""

    def __init__(self, revisions: Mapping[int, int]) -> None:
        self._revisions = revisions

    def _characters(self, text: bytes) -> Iterator[tuple[int, int]]:
        for found in _GB18030_SEQUENCE.finditer(text):
            try:
                code_point = ord(found[0].decode("gb18030"))
            except UnicodeDecodeError:
                code_point = ord("€") if found[0] == b"\x80" else MALFORMED
            yield self._revisions.get(code_point, code_point), found.start()


def normalized(name: str) -> str:
    """ICU ignores case, punctuation and the zeros that lead a number."""
    return re.sub(r"(?<![0-9])0+(?=[0-9])|[^a-z0-9]", "", name.lower())


@functools.lru_cache(maxsize=16)
def named(encoding: str) -> Charset:
    with zipfile.ZipFile(TABLES) as archive:
        index = json.loads(archive.read(INDEX))
        spellings = map(normalized, (encoding, encoding.removeprefix("x-")))
        if not (name := next(filter(None, map(index["names"].get, spellings)), None)):
            raise InvalidArgumentError(f"there is no encoding {encoding!r}")
        if name == "gb18030":
            return Gb18030(dict(index["gb18030_revisions"]))
        if codec := index["codecs"].get(name):
            return Marked(codec) if codec in _BYTE_ORDER_MARKS else Codec(codec)
        if name not in archive.namelist():
            raise UnimplementedError(f"headrace does not decode {encoding!r}")
        return Table(np.frombuffer(archive.read(name), "<i4").cumsum())
