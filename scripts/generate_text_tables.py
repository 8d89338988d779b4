"""Rewrite ops/text/characters.npz, by asking TensorFlow Text about every character.

Run it where that library is installed.
"""

from __future__ import annotations

import functools
import itertools

import numpy as np
import tensorflow as tf
import tensorflow_text as text

from headrace.ops.text import characters
from headrace.ops.text import normalization as n

ALL = [chr(code) for code in range(characters.CODE_POINTS) if not 0xD800 <= code < 0xE000]
OVERLAY, ABOVE_RIGHT, IOTA_SUBSCRIPT = "\u0334", "\u0315", "\u0345"  # classes 1, 232 and 240


def normalized(form: str, strings: list[str]) -> list[str]:
    is_folded = form == n.CASE_FOLDED
    result = text.case_fold_utf8(strings) if is_folded else text.normalize_utf8(strings, form)
    return [each.decode() for each in result.numpy()]


@functools.cache
def changes(form: str) -> dict[str, str]:
    return {c: result for c, result in zip(ALL, normalized(form, ALL)) if result != c}


def is_syllable(c: str) -> bool:
    return 0 <= ord(c) - n.SYLLABLE < n.SYLLABLES


def mapping(form: str) -> dict[str, str]:
    """Each character that the form replaces, with its replacement fully decomposed."""
    found = changes("NFKD" if "K" in form else "NFD")
    if form == n.CASE_FOLDED:
        keys = [*(found | changes(form))]
        found = dict(zip(keys, normalized("NFD", normalized(form, keys))))
    return {c: result for c, result in found.items() if not is_syllable(c)}


def ranks() -> dict[str, int]:
    """The order of the combining classes, which is all that matters of them."""
    plain = [c for c in ALL if c not in changes("NFD")]
    probes = [IOTA_SUBSCRIPT + c + OVERLAY for c in plain]
    marks = [c for c, probe, got in zip(plain, probes, normalized("NFD", probes)) if got != probe]
    (ordered,) = normalized("NFD", ["".join(marks)])
    swapped = [second + first for first, second in itertools.pairwise(ordered)]
    rises = [got != pair for pair, got in zip(swapped, normalized("NFD", swapped))]
    return dict(zip(ordered, itertools.accumulate(rises, initial=1)))


def compositions() -> list[tuple[str, str, str]]:
    whole = {c: parts for c, parts in mapping("NFD").items() if c not in changes("NFC")}
    firsts = normalized("NFC", [parts[:-1] for parts in whole.values()])
    return sorted((first, parts[-1], c) for first, (c, parts) in zip(firsts, whole.items()))


def segment_ends(form: str) -> set[str]:
    """Marks out of order make a change. The offsets show whether the character is part of it."""
    _, maps = text.normalize_utf8_with_offsets_map([c + ABOVE_RIGHT + OVERLAY for c in ALL], form)
    lengths = [len(changes(form).get(c, c).encode()) for c in ALL]
    offsets = tf.RaggedTensor.from_row_starts(np.array(lengths), np.arange(len(ALL)))
    sources = text.find_source_offsets(maps, offsets).flat_values.numpy()
    return {c for c, source in zip(ALL, sources) if source == len(c.encode())}


def in_blocks(entries: list[int]) -> np.ndarray:
    """As `characters.entry_of` reads it. Surrogates are like unassigned code points."""
    full = np.full(characters.CODE_POINTS, entries[-1])
    full[[*map(ord, ALL)]] = entries
    blocks, which = np.unique(
        full.reshape(-1, 1 << characters.BLOCK_BITS), return_inverse=True, axis=0
    )
    positions = len(which) + which.ravel() * blocks.shape[1]
    return np.concatenate([positions, blocks.ravel()]).astype(np.int32)


def normalization_tables() -> dict[str, np.ndarray]:
    rank, triples = ranks(), compositions()
    jamo = [*range(n.VOWEL, n.VOWEL + n.VOWELS), *range(n.TRAIL + 1, n.TRAIL + n.TRAILS)]
    combining = {second for _, second, _ in triples} | {*map(chr, jamo)}
    items, positions, tables = [], {}, {}

    def fields(c: str) -> int:
        return rank.get(c, 0) | n.COMBINES_BACK * (c in combining)

    for form in (*n.FORMS, n.CASE_FOLDED):
        composes, mapped, entries = not form.endswith("D"), mapping(form), []
        ends = set() if form == n.CASE_FOLDED else segment_ends(form)
        for c in ALL:
            parts, entry = mapped.get(c, c), fields(c)
            if c in mapped:
                if parts not in positions:
                    positions[parts] = len(items)
                    items += [ord(part) << n.ITEM_BITS | fields(part) for part in parts]
                entry = n.IS_MAPPED | len(parts) << n.LENGTH_SHIFT
                entry |= positions[parts] << n.POSITION_SHIFT
            starts = parts and not (fields(parts[0]) if composes else parts[0] in rank)
            entry |= n.STARTS_SEGMENT * bool(starts) | n.ENDS_SEGMENT * (c in ends)
            entries.append(entry | n.IS_NORMAL * (c not in changes(form)))
        tables[form] = in_blocks(entries)
    assert max(rank.values()) < n.RANK and len(items) < 1 << 31 - n.POSITION_SHIFT
    words = [functools.reduce(lambda x, c: x << n.CODE_BITS | ord(c), t, 0) for t in triples]
    return tables | {"mappings": np.array(items, np.int32), "compositions": np.array(words)}


def kinds() -> np.ndarray:
    """Between two letters, a space gives two pieces and punctuation three."""
    tokenizer = text.FastWordpieceTokenizer(["a", "[UNK]"])
    counts = tokenizer.tokenize([f"a{c}a" for c in ALL]).row_lengths().numpy()
    by_count = {1: characters.ORDINARY, 2: characters.SPACE, 3: characters.PUNCTUATION}
    return in_blocks([by_count[count] for count in counts])


if __name__ == "__main__":
    np.savez_compressed(characters.TABLES, kinds=kinds(), **normalization_tables())
    print(f"Wrote {characters.TABLES} from tensorflow_text {text.__version__}")
