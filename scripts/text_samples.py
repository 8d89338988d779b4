"""Seeded text that is hard on tokenisers: many scripts, emoji, marks, odd spaces and bad UTF-8."""

from __future__ import annotations

import itertools
import random


def _characters(ranges: str) -> list[str]:
    """From hexadecimal code points and inclusive ranges."""
    bounds = [[int(code, 16) for code in each.split("-")] for each in ranges.split()]
    return [chr(code) for pair in bounds for code in range(pair[0], pair[-1] + 1)]


_SCRIPTS = [
    *map(
        _characters, ["61-7A", "61-7A", "61-7A 41-5A", "61-6F 30-39", "61-7A C0-17F", "1E00-1EFF"]
    ),
    *map(_characters, ["391-3C9", "1F00-1FFF", "410-451", "531-586", "5B0-5EA", "621-655"]),
    *map(_characters, ["901-970", "985-9DF", "B85-BCD", "D85-DDF", "E01-E4E", "F40-FB9"]),
    *map(_characters, ["10A0-10FA", "13A0-13F5", "3041-30FF", "4E00-4E80", "AC00-AD00"]),
]
_MARKS = _characters("300-36F 591-5C7 93C 94D F71-F84 1AB0-1ACE 1DC0-1DFF 20D0-20F0 3099-309A")
_JAMO = _characters("1100-1104 1161-1165 11A7-11AB AC00-AC02 3131-3134 314F-3151 FFA1 FFC2 301")
_COMPATIBLE = _characters(
    "A0-BF 130-133 1C4-1CC 1E9E 2100-218B 2460-24FF 3200-33FF F900-F910 FB00-FB4F FDF0-FDFC"
    " FF01-FFEE 1D15E-1D164 1D400-1D433 2F800-2F810"
)
_COMPOSING_TWICE = _characters(
    "CC2 CC6 CCA CD5 113B8 113C2 113C5-113C9 1611E-16129 16D63 16D67-16D6A"
)
_SPACES = _characters(
    "9-D 1C-1F 85 A0 1680 2000-200F 2028-202F 205F-2064 2581 3000 FEFF FFFD AD 7F"
)
_EMOJI = _characters("1F600-1F64F 1F3FB-1F3FF 1F1E6-1F1FF 2764 200D 200D FE0F FE0F 1FAE0-1FAE9")
_PUNCTUATION = _characters("21-2F 3A-40 5B-60 7B-7E 2010-2027 3001-3011 2E4F-2E5D")
_SPECIAL = [
    "##",
    "###",
    "##a",
    "[UNK]",
    "[CLS]",
    "<unk>",
    "<sep>",
    "<|end|>",
    "'s",
    "'ll",
    "\0",
    "६",
]
_MALFORMED = [
    *(bytes([byte]) for byte in b"\x80\xbf\xc0\xc2\xe0\xe2\xf0\xf5\xff"),
    *map(bytes.fromhex, ["c080", "e282", "e08080", "eda080", "f09f98", "f0808080", "f4908080"]),
]


def _lexicon() -> list[str]:
    rng = random.Random(0)
    scripts = [_SCRIPTS[0]] * 300 + rng.choices(_SCRIPTS, k=2700)
    return ["".join(rng.choices(script, k=rng.randint(1, 9))) for script in scripts]


LEXICON = _lexicon()
"""From the most frequent word to the least."""
_WEIGHTS = [*itertools.accumulate(1 / rank for rank in range(5, len(LEXICON) + 5))]


def _fragment(rng: random.Random) -> bytes:
    def some(characters: list[str], most: int) -> str:
        return "".join(rng.choices(characters, k=rng.randint(1, most)))

    kind = rng.randrange(26)
    if kind == 0:
        return rng.choice(_MALFORMED)
    if kind < 9:
        sets = _MARKS, _JAMO, _COMPATIBLE, _COMPOSING_TWICE, _SPACES, _EMOJI, _PUNCTUATION, _SPECIAL
        text = some(sets[kind - 1], 4)
    elif kind == 9:
        text = chr(rng.randrange(rng.choice([0x3400, 0x20000, 0x110000])))
    elif kind == 10:
        text = some(rng.choice([*_SCRIPTS, _COMPATIBLE]), 2) + some(_MARKS, 3)
    elif kind == 11:
        text = some(rng.choice(_SCRIPTS), rng.choice([5, 5, 120]))
    else:
        text = rng.choices(LEXICON, cum_weights=_WEIGHTS)[0]
    return text.encode(errors="surrogatepass")


def samples(count: int, seed: int) -> list[bytes]:
    rng, gaps = random.Random(seed), [b" ", b" ", b" ", b"", b"", b"  ", b", "]
    return [
        b"".join(rng.choice(gaps) + _fragment(rng) for _ in range(rng.randrange(14)))
        + rng.choice(gaps)
        for _ in range(count)
    ]
