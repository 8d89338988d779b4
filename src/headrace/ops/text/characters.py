"""What Unicode says of each character, in tables that scripts/generate_text_tables.py makes.

A table starts with the position of each block of code points. Alike blocks share their entries.
"""

from __future__ import annotations

import functools
from pathlib import Path

import numpy as np

from headrace.dtypes import Array
from headrace.ir.routine import Span, int32

TABLES = Path(__file__).with_name("characters.npz")
CODE_POINTS, BLOCK_BITS = 0x110000, 7

ORDINARY, SPACE, PUNCTUATION = range(3)
"""The entries of the table "kinds". Chinese characters count as punctuation, as in BERT."""


@functools.cache
def load(name: str) -> Array:
    with np.load(TABLES) as archive:
        array: Array = archive[name]
    return array


def entry_of(table: Span[int32], code: int) -> int:
    """For routines. What is no character has the entry of the last one, which is unassigned."""
    code = code if 0 <= code < CODE_POINTS else CODE_POINTS - 1
    return table[table[code >> BLOCK_BITS] + (code & (1 << BLOCK_BITS) - 1)]


def claimed_length(lead: int) -> int:
    """For routines: of the UTF-8 character with this first byte, whatever follows it."""
    return 1 if lead < 0xC0 else 2 if lead < 0xE0 else 3 if lead < 0xF0 else 4
