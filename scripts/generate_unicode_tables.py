"""Rewrite the tables of scripts and character sets in ops/strings/, by asking TensorFlow.

Only the encodings' names come from elsewhere: `uconv -l`, which is part of ICU.
"""

from __future__ import annotations

import json
import subprocess
import zipfile
from collections import defaultdict

import numpy as np
import tensorflow as tf

from headrace.ops.strings import charsets, scripts

# Those with modes or too many characters for a table, as Python calls them.
CODECS = {
    "UTF-8": "utf-8",
    "UTF-7": "utf-7",
    **{f"UTF-{bits}": f"utf-{bits}" for bits in (16, 32)},
    **{
        f"UTF-{bits}{end}": f"utf-{bits}-{end.lower()}" for bits in (16, 32) for end in ("BE", "LE")
    },
    **{f"UTF{bits}_PlatformEndian": f"utf-{bits}-le" for bits in (16, 32)},
    **{f"UTF{bits}_OppositeEndian": f"utf-{bits}-be" for bits in (16, 32)},
    "HZ": "hz",
    "ISO_2022,locale=ja,version=0": "iso2022_jp",
    "ISO_2022,locale=ja,version=1": "iso2022_jp_1",
    "ISO_2022,locale=ja,version=2": "iso2022_jp_2",
    "ISO_2022,locale=ko,version=0": "iso2022_kr",
}
NO_TABLE = "gb18030", "UTF", "CESU", "SCSU", "BOCU", "IMAP", "ISO_2022", "ISCII", "LMBCS", "x11"
MARK = 0x10FFFF
BYTES = [bytes([byte]) for byte in range(256)]
RNG = np.random.default_rng(0)
NOISE = [RNG.integers(low, 256, 30, np.uint8).tobytes() for low in (0, 0x80, 0xA1) * 300]


def decoded(texts: list[bytes], name: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Row splits, code points and offsets."""
    splits, points, starts = tf.raw_ops.UnicodeDecodeWithOffsets(
        input=texts, input_encoding=name, replacement_char=MARK
    )
    return splits.numpy(), np.where(points == MARK, charsets.MALFORMED, points), starts.numpy()


def first_characters(texts: list[bytes], name: str) -> tuple[np.ndarray, np.ndarray]:
    """Each one's code point, and its length in bytes."""
    splits, points, starts = decoded(texts, name)
    second = starts.take(splits[:-1] + 1, mode="clip")
    lengths = np.where(np.diff(splits) > 1, second, list(map(len, texts)))
    return points.take(splits[:-1], mode="clip"), lengths


def table_of(name: str) -> np.ndarray:
    """As `charsets.Table` describes it."""
    levels, prefixes, states = [], [b""], 1
    while prefixes:
        texts = [prefix + byte for prefix in prefixes for byte in BYTES]
        points, lengths = first_characters(texts, name)
        entries = np.where(points < 0, -lengths, points)
        unsure = np.flatnonzero(entries == -len(texts[0]))
        goes_on = np.zeros(len(unsure), bool)
        for byte in (b"A", b"\xa1") if len(unsure) else ():
            goes_on |= first_characters([texts[i] + byte for i in unsure], name)[1] > len(texts[0])
        prefixes = [texts[i] for i in unsure[goes_on]]
        entries[unsure[goes_on]] = charsets.FIRST_STATE + states + np.arange(len(prefixes))
        states += len(prefixes)
        levels.append(entries)
    return np.concatenate(levels)


def agree(these: tuple[np.ndarray, ...], those: tuple[np.ndarray, ...]) -> bool:
    return all(map(np.array_equal, these, those))


def gb18030_revisions() -> list[list[int]]:
    """Python's code point and TensorFlow's, where they differ."""
    points = np.r_[0x80:0xD800, 0xE000:0x10000]
    theirs, _ = first_characters([chr(point).encode("gb18030") for point in points], "gb18030")
    return np.column_stack([points, theirs])[points != theirs].tolist()


def write_charsets() -> None:
    listing = subprocess.run(["uconv", "-l"], capture_output=True, text=True, check=True).stdout
    candidates = defaultdict(list)
    with zipfile.ZipFile(charsets.TABLES, "w") as archive:

        def add(name: str, data: bytes) -> None:
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_LZMA)

        for name, *aliases in map(str.split, listing.splitlines()):
            try:
                want = decoded(NOISE, name)
            except tf.errors.InvalidArgumentError:
                continue
            for alias in (name, *aliases):
                candidates[charsets.normalized(alias)].append(name)
            if name not in CODECS and not name.startswith(NO_TABLE):
                table = table_of(name)
                if agree(charsets.Table(table).decode(NOISE), want):
                    add(name, np.diff(table, prepend=0).astype("<i4").tobytes())
                else:
                    print(f"No table can describe {name}")
        probes = [
            *BYTES,
            *NOISE,
            *(lead + trail for lead in BYTES[0x80:] for trail in BYTES[0x40:]),
        ]
        names = {}
        for alias, found in sorted(candidates.items()):
            if len(set(found)) > 1:
                want = decoded(probes, alias)
                found = [name for name in found if agree(decoded(probes, name), want)]
            names[alias] = found[0]
        index = {"names": names, "codecs": CODECS, "gb18030_revisions": gb18030_revisions()}
        add(charsets.INDEX, json.dumps(index).encode())


def write_scripts() -> None:
    codes = tf.raw_ops.UnicodeScript(input=np.arange(0x110001, dtype=np.int32)).numpy()
    starts = np.flatnonzero(np.diff(codes, prepend=-1))
    scripts.TABLE.write_text("".join(f"{start:X} {codes[start]}\n" for start in starts))


if __name__ == "__main__":
    write_scripts()
    write_charsets()
    print(f"Wrote {scripts.TABLE} and {charsets.TABLES}")
