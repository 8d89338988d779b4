"""Lays a forest out as `layout` describes."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from headrace.dtypes import FLOAT32, INT32, UINT8, UINT64, Array
from headrace.errors import ResourceExhaustedError
from headrace.formats.forests.forest import MOST_WORDS, Contains, Feature, Forest, Higher, Oblique
from headrace.ir import spans
from headrace.ops.forests.layout import IF_FALSE, LOOKUP, SPLIT, THRESHOLD, Parts
from headrace.ops.host_arrays import vector

_BITS = 31  # of a word. The test would read the last as a sign.
_MOST_LEAVES = 64  # of a tree whose leaves are bits
_MOST_PADDING = 4
_LOWEST, _HIGHEST = -(1 << 31), (1 << 31) - 1


def laid_out(forest: Forest) -> Parts[Array]:
    encoding = _Encoding(forest)
    tests, roots = encoding.tests, np.array(forest.roots, INT32)
    leaf_counts = np.diff([*forest.first_leaves, len(forest.values)])
    most = leaf_counts.max(initial=1)
    is_even = most * len(roots) <= _MOST_PADDING * len(forest.values)
    if most <= _MOST_LEAVES and is_even and not len(encoding.terms):
        splits, roots, small_trees = tests[:0], roots[:0], _by_tree(forest, tests, leaf_counts)
    else:
        splits, roots = np.hstack([tests, _as_offsets(forest.children)]), _as_offsets(roots)
        small_trees = np.zeros((0, 0, IF_FALSE)), np.zeros((0, 0))
    return Parts(
        np.zeros((0, *forest.widths)),
        np.zeros(forest.link),
        encoding.numbers,
        np.array(encoding.lookups).reshape(-1, LOOKUP),
        np.concatenate([np.zeros(0, INT32), *encoding.tables]),
        np.zeros((0, encoding.words)),
        splits.ravel(),
        roots,
        encoding.terms.ravel(),
        *small_trees,
        np.array(forest.first_leaves),
        forest.values,
        np.array(forest.bias),
        *spans.encode(vector(forest.labels)),
    )


def _as_offsets(nodes: Array) -> Array:
    return np.where(nodes < 0, nodes, nodes * SPLIT)


def _by_tree(forest: Forest, tests: Array, leaf_counts: Array) -> tuple[Array, Array]:
    """The tests and their survivors. A test of zeros, which never holds, fills each tree up."""
    first = [0] * len(tests)  # the first leaf under each split

    def first_under(node: int) -> int:
        return ~node if node < 0 else first[node]

    children = forest.children.tolist()
    for split in reversed(range(len(tests))):
        first[split] = first_under(children[split][0])
    shape = len(leaf_counts), max(leaf_counts.max(initial=0) - 1, 0)
    is_split = np.arange(shape[1]) < leaf_counts[:, None] - 1
    by_tree, sides = np.zeros((*shape, IF_FALSE), INT32), np.zeros((*shape, 2), UINT64)
    starts = np.array([*map(first_under, forest.children.ravel().tolist())]).reshape(-1, 2)
    by_tree[is_split] = tests
    sides[is_split] = starts - np.repeat(forest.first_leaves, leaf_counts - 1)[:, None]
    return by_tree, ~((1 << sides[..., 1]) - (1 << sides[..., 0]))


class _Encoding:
    """The words of a row, and the test on them for each split."""

    def __init__(self, forest: Forest) -> None:
        self.tests = np.zeros((len(forest.conditions), IF_FALSE), INT32)
        self.lookups: list[tuple[int, ...]] = []
        self.tables: list[Array] = []
        higher, oblique = dict[int, Higher](), dict[int, Oblique]()
        contains: dict[Feature, dict[int, Contains]] = defaultdict(dict)
        for split, condition in enumerate(forest.conditions):
            if isinstance(condition, Higher):
                higher[split] = condition
            elif isinstance(condition, Contains):
                contains[condition.feature][split] = condition
            else:
                oblique[split] = condition
        self.numbers, self.terms = self._numbers(higher), self._terms(oblique)
        self.words, self._table_words = len(self.numbers), 0
        for feature, conditions in contains.items():
            self._add_lookup(feature, conditions)

    def _numbers(self, conditions: dict[int, Higher]) -> Array:
        wanted = [2 * x.feature.position + x.if_missing for x in conditions.values()]
        used, columns = np.unique(np.array(wanted, INT32), return_inverse=True)
        thresholds = np.array([x.threshold for x in conditions.values()], FLOAT32)
        # Nothing reaches a NaN, as nothing but a missing value passes infinity.
        limits = np.where(
            np.isnan(thresholds), _keys(np.full(1, np.inf, FLOAT32)), _keys(thresholds) - 1
        )
        self.tests[[*conditions]] = np.stack([columns, np.full_like(columns, -1), limits], 1)
        return np.stack([used // 2, np.where(used % 2, _HIGHEST, _LOWEST)], 1)

    def _terms(self, conditions: dict[int, Oblique]) -> Array:
        counts = np.array([len(x.terms) for x in conditions.values()], INT32)
        limits = np.array([x.threshold for x in conditions.values()], FLOAT32).view(INT32)
        self.tests[[*conditions]] = np.stack([~counts, np.cumsum(counts) - counts, limits], 1)
        terms = np.array([term for x in conditions.values() for term in x.terms]).reshape(-1, 3)
        return np.hstack([terms[:, :1].astype(INT32), terms[:, 1:].astype(FLOAT32).view(INT32)])

    def _add_lookup(self, feature: Feature, conditions: dict[int, Contains]) -> None:
        distinct = {x: n for n, x in enumerate(dict.fromkeys(conditions.values()))}
        rows = feature.categories + 1
        width = 1 if rows <= _BITS else -(-len(distinct) // _BITS)
        if self._table_words + rows * width > MOST_WORDS:
            raise ResourceExhaustedError(f"its categories need tables of over {MOST_WORDS} words")
        table = np.zeros((rows, width), INT32)
        if rows <= _BITS:
            table[:, 0] = 1 << np.arange(rows)
            places = [(0, np.bitwise_or.reduce(1 << _rows_of(x))) for x in distinct]
        else:
            places = [(n // _BITS, 1 << n % _BITS) for n in distinct.values()]
            for condition, (word, mask) in zip(distinct, places):
                table[_rows_of(condition), word] |= mask
        chosen = np.array(places)[[distinct[x] for x in conditions.values()]]
        self.tests[[*conditions], :THRESHOLD] = chosen + np.array([self.words, 0])
        self.lookups.append((*feature, self._table_words, width))
        self.tables.append(table.ravel())
        self.words, self._table_words = self.words + width, self._table_words + table.size


def _rows_of(condition: Contains) -> Array:
    """Those of its feature's table for which it holds."""
    feature, members, if_missing = condition
    if isinstance(members, bytes):
        bits = np.unpackbits(np.frombuffer(members, UINT8), bitorder="little")
        found = np.flatnonzero(bits[: feature.categories]) + 1
    else:
        found = np.array(members, np.int64) + 1
    return np.append(found, 0) if if_missing else found


def _keys(numbers: Array) -> Array:
    """As `routines.key_of` gives them."""
    bits = numbers.view(INT32).astype(np.int64)
    size = np.where(np.abs(numbers) < np.finfo(FLOAT32).tiny, 0, bits & _HIGHEST)
    return np.where(bits < 0, -size, size)
