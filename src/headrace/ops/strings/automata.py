"""Small automata, for the regular expressions that models mostly use.

A pattern may have literals, classes, groups, alternatives and repeats, and anchors at the ends of
its outermost alternatives. RE2 has checked its syntax. As in RE2, the leftmost match wins, and then
the earlier alternative.

An automaton reads *symbols*: one for each ASCII character, and one for each set of other characters
that the pattern treats alike.
"""

from __future__ import annotations

import bisect
import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from headrace.dtypes import Array
from headrace.ops.strings.character_sets import ODD_FORM, Bounds, compile_pattern, members

NO_CHARACTER, END, ACCEPTS, COLUMNS = range(255, 259)
"""A state has the next one for each symbol and for the end of the text, and then a flag."""
DEAD, AT_START, INSIDE = range(3)
MOST_STATES = 64
_MOST_NODES = 200

_TOKEN = re.compile(
    rb"(?P<set>\[\^?+\]?+(?:\[:\^?\w+:\]|\\.|[^\]\\])*+\]|\\[dswDSWafnrtv]|\."
    rb"|\\[pPx]\{\^?\w+\}|\\[pP]\w|\\x\w\w)"
    rb"|(?P<repeat>(?:[*+?]|\{(?:0|[1-9]\d?)(?:,(?:0|[1-9]\d?)?)?\})\??)"
    rb"|(?P<open>\((?:\?:|(?!\?)))|(?P<mark>[|)^$])"
    rb"|(?P<literal>\\[ -/:-@[-`{-~]|[\xc0-\xff][\x80-\xbf]+|[^\\[{(\x80-\xff])"
)
_COUNTS = {b"*": b"{0,}", b"+": b"{1,}", b"?": b"{0,1}"}


class Automaton(NamedTuple):
    table: Array
    starts: Array
    """Of the ranges of code points beyond ASCII."""
    symbols: Array
    """Of each range."""


class _Set(NamedTuple):
    bounds: Bounds

    def holds(self, code_point: int) -> bool:
        return bisect.bisect(self.bounds, code_point) % 2 == 1


class _NotSimple(Exception):
    pass


class _Choice(NamedTuple):
    options: list[list[_Term]]


class _Repeat(NamedTuple):
    term: _Term
    least: int
    most: int | None
    is_greedy: bool


_Term = _Set | _Choice | _Repeat
_START, _STOP = _Set((-2, -1)), _Set((-1, 0))


def _may_be_empty(term: _Term) -> bool:
    if isinstance(term, _Choice):
        return any(all(map(_may_be_empty, option)) for option in term.options)
    if isinstance(term, _Repeat):
        return term.least == 0
    return term in (_START, _STOP)


def _repeat(term: _Term, source: bytes) -> _Repeat:
    if _may_be_empty(term):
        raise _NotSimple
    is_lazy = len(source) > 1 and source.endswith(b"?")
    counts = source[: len(source) - is_lazy]
    bounds = _COUNTS.get(counts, counts)[1:-1].split(b",")
    return _Repeat(term, int(bounds[0]), int(bounds[-1]) if bounds[-1] else None, not is_lazy)


def _parse(pattern: bytes) -> _Choice:
    groups, at = [_Choice([[]])], 0
    while at < len(pattern):
        if not (token := _TOKEN.match(pattern, at)) or len(groups) > 10 or at > 4 * _MOST_NODES:
            raise _NotSimple
        source, at, terms = token[0], token.end(), groups[-1].options[-1]
        if _STOP in terms[-1:] and source != b"|":
            raise _NotSimple
        if token["set"]:
            terms.append(_Set(members(source)))
        elif token["literal"]:
            code_point = ord(source.removeprefix(b"\\").decode(errors="surrogatepass"))
            terms.append(_Set((code_point, code_point + 1)))
        elif token["repeat"]:
            terms.append(_repeat(terms.pop(), source))
        elif token["open"]:
            groups.append(group := _Choice([[]]))
            terms.append(group)
        elif source == b")":
            groups.pop()
        elif source == b"|":
            groups[-1].options.append([])
        elif len(groups) == 1 and (source == b"$" or not terms):
            terms.append(_STOP if source == b"$" else _START)
        else:
            raise _NotSimple
    return groups[0]


class _Nodes:
    """Thompson's construction. A node reads a character, or forks in order of preference."""

    MATCH = 0

    def __init__(self) -> None:
        self.nodes: list[tuple[_Set | None, list[int]]] = [(_Set(()), [])]

    def add(self, symbols: _Set | None, following: list[int]) -> int:
        if len(self.nodes) > _MOST_NODES:
            raise _NotSimple
        self.nodes.append((symbols, following))
        return len(self.nodes) - 1

    def sequence(self, terms: list[_Term], then: int) -> int:
        return functools.reduce(lambda rest, term: self._term(term, rest), terms[::-1], then)

    def _term(self, term: _Term, then: int) -> int:
        if isinstance(term, _Set):
            return self.add(term, [then])
        if isinstance(term, _Choice):
            firsts = [self.sequence(option, then) for option in term.options]
            return firsts[0] if len(firsts) == 1 else self.add(None, firsts)
        order, rest = 1 if term.is_greedy else -1, then
        if term.most is None:
            rest = self.add(None, ways := list[int]())
            ways += [self._term(term.term, rest), then][::order]
        for _ in range((term.most or 0) - term.least):
            rest = self.add(None, [self._term(term.term, rest), then][::order])
        return self.sequence([term.term] * term.least, rest)

    def closure(self, starts: Iterable[int]) -> tuple[int, ...]:
        """The nodes that read next. Those that a match is preferred to are dropped."""
        seen, stack = dict[int, None](), [*starts][::-1]
        while stack and self.MATCH not in seen:
            if (node := stack.pop()) not in seen:
                seen[node] = None
                stack += self.nodes[node][1][::-1] if self.nodes[node][0] is None else []
        return tuple(node for node in seen if self.nodes[node][0] is not None)

    def _alphabet(self) -> tuple[dict[_Set, list[int]], Array, Array]:
        """The symbols in each set, and the last two fields of an `Automaton`."""
        sets = [*dict.fromkeys(x for x, _ in self.nodes if x is not None)]
        starts = sorted(
            {0x80, ODD_FORM, *(n for x in sets for n in x.bounds if 0x80 < n < ODD_FORM)}
        )
        kinds = [tuple(x.holds(start) for x in sets) for start in starts]
        examples = dict(zip(kinds, starts))
        # RE2 merges alternatives, and so may let odd forms pass where no one class does.
        picky = [i for i, holds in enumerate(kinds[-1]) if not holds]
        covers_all = all(any(kind[i] for i in picky) for kind in kinds[:-1])
        if covers_all or 0x80 + len(examples) > NO_CHARACTER:
            raise _NotSimple
        characters = [*range(0x80), *examples.values()]
        inside = {x: [i for i, code in enumerate(characters) if x.holds(code)] for x in sets}
        symbols = [characters.index(examples[kind]) for kind in kinds]
        return inside | {_STOP: [END]}, np.array(starts, np.int32), np.array(symbols, np.int32)

    def automaton(self, at_start: list[int], inside: list[int]) -> Automaton:
        """The subset construction."""
        symbols_in, starts, symbols = self._alphabet()
        states, rows = [(), self.closure(at_start), self.closure(inside)], []
        for state in states:
            ways: list[tuple[int, ...]] = [()] * ACCEPTS
            for wanted, following in map(self.nodes.__getitem__, state):
                for symbol in symbols_in[wanted] if wanted else ():
                    ways[symbol] += (*following,)
            targets = {way: self.closure(way) for way in dict.fromkeys(ways)}
            states += [x for x in dict.fromkeys(targets.values()) if x not in states]
            if len(states) > MOST_STATES:
                raise _NotSimple
            rows.append([*(states.index(targets[way]) for way in ways), self.MATCH in state])
        return Automaton(np.array(rows, np.uint8), starts, symbols)


@functools.lru_cache(maxsize=128)
def automaton(pattern: bytes, *, is_whole: bool) -> Automaton | None:
    """None if the pattern needs RE2.

    With `is_whole` it matches whole texts. Otherwise it must never match nothing.
    """
    compile_pattern(pattern)
    try:
        tree, nodes = _parse(pattern), _Nodes()
        if _may_be_empty(tree) and not is_whole:
            return None
        at_start, inside, stop = [], [], nodes.add(_STOP, [nodes.MATCH])
        for option in tree.options:
            terms = [term for term in option if term not in (_START, _STOP)]
            first = nodes.sequence(terms, stop if is_whole or _STOP in option else nodes.MATCH)
            at_start.append(first)
            inside += [] if is_whole or _START in option else [first]
        return nodes.automaton(at_start, inside)
    except (_NotSimple, UnicodeDecodeError):
        return None
