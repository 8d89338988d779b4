"""Small automata over bytes, for the regular expressions that models mostly use.

A pattern may have literals, classes that treat all that is not ASCII alike, groups, alternatives
and repeats, and anchors at the ends of its outermost alternatives. RE2 has checked its syntax, and
says what is in each class. As in RE2, the leftmost match wins, and then the earlier alternative.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from headrace.dtypes import Array
from headrace.errors import InvalidArgumentError

END, ACCEPTS, COLUMNS = 256, 257, 258
"""A state has the next one for each byte and for the end of the text, and then a flag."""
DEAD, AT_START, INSIDE = range(3)
MOST_STATES = 64
_MOST_NODES = 200

_TOKEN = re.compile(
    rb"(?P<set>\[\^?+\]?+(?:\[:\^?\w+:\]|\\[^pPx0-9\x80-\xff]|[^\]\\\x80-\xff])*+\]"
    rb"|\\[dswDSWafnrtv]|\.)"
    rb"|(?P<repeat>(?:[*+?]|\{(?:0|[1-9]\d?)(?:,(?:0|[1-9]\d?)?)?\})\??)"
    rb"|(?P<open>\((?:\?:|(?!\?)))|(?P<mark>[|)^$])"
    rb"|(?P<literal>\\[ -/:-@[-`{-~]|[\xc0-\xff][\x80-\xbf]+|[^\\[{(\x80-\xff])"
)
_COUNTS = {b"*": b"{0,}", b"+": b"{1,}", b"?": b"{0,1}"}
_TAIL = frozenset(range(0x80, 0xC0))
# Where any character will do, RE2 lets pass some forms that are too long or too high.
_BEYOND_ASCII = [
    [frozenset(range(low, high)), *[_TAIL] * count]
    for count, (low, high) in enumerate([(0xC2, 0xE0), (0xE0, 0xF0), (0xF0, 0xF5)], 1)
]


@functools.lru_cache(maxsize=128)
def compile_pattern(pattern: bytes) -> Any:
    import re2

    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        raise InvalidArgumentError(f"the pattern {pattern!r} is not valid: {error}") from None


class _NotSimple(Exception):
    pass


class _Choice(NamedTuple):
    options: list[list[_Term]]


class _Repeat(NamedTuple):
    term: _Term
    least: int
    most: int | None
    is_greedy: bool


_Term = frozenset[int] | _Choice | _Repeat
_START, _STOP = frozenset({-1}), frozenset({END})


def _may_be_empty(term: _Term) -> bool:
    if isinstance(term, _Choice):
        return any(all(map(_may_be_empty, option)) for option in term.options)
    if isinstance(term, _Repeat):
        return term.least == 0
    return term in (_START, _STOP)


def _class(source: bytes) -> _Choice:
    matches = compile_pattern(source).fullmatch
    members = frozenset(code for code in range(128) if matches(bytes([code])))
    options: list[Any] = [[members], *_BEYOND_ASCII] if matches("é".encode()) else [[members]]
    return _Choice(options)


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
            terms.append(_class(source))
        elif token["literal"]:
            terms.append(_Choice([[frozenset({x}) for x in source.removeprefix(b"\\")]]))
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
    """Thompson's construction. A node reads a symbol, or forks in order of preference."""

    MATCH = 0

    def __init__(self) -> None:
        self.nodes: list[tuple[frozenset[int] | None, list[int]]] = [(frozenset(), [])]

    def add(self, symbols: frozenset[int] | None, following: list[int]) -> int:
        if len(self.nodes) > _MOST_NODES:
            raise _NotSimple
        self.nodes.append((symbols, following))
        return len(self.nodes) - 1

    def sequence(self, terms: list[_Term], then: int) -> int:
        return functools.reduce(lambda rest, term: self._term(term, rest), terms[::-1], then)

    def _term(self, term: _Term, then: int) -> int:
        if isinstance(term, frozenset):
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

    def table(self, at_start: list[int], inside: list[int]) -> Array:
        """The subset construction."""
        states, rows = [(), self.closure(at_start), self.closure(inside)], []
        for state in states:
            ways: list[tuple[int, ...]] = [()] * ACCEPTS
            for symbols, following in map(self.nodes.__getitem__, state):
                for symbol in symbols or ():
                    ways[symbol] += (*following,)
            targets = {way: self.closure(way) for way in dict.fromkeys(ways)}
            states += [x for x in dict.fromkeys(targets.values()) if x not in states]
            if len(states) > MOST_STATES:
                raise _NotSimple
            rows.append([*(states.index(targets[way]) for way in ways), self.MATCH in state])
        return np.array(rows, np.uint8)


@functools.lru_cache(maxsize=128)
def automaton(pattern: bytes, *, is_whole: bool) -> Array | None:
    """A row for each state, or None if the pattern needs RE2.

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
        return nodes.table(at_start, inside)
    except _NotSimple:
        return None
