"""Heaps and a sort of scored items, for routines.

An entry is one integer: the score's rank above the item's number. Where TensorFlow breaks no ties,
their order decides which boxes a model gives, so these make the moves that libstdc++'s make.
"""

from __future__ import annotations

from collections.abc import Callable

from headrace.dtypes import INT64
from headrace.ir.routine import Vector, bits, float32

Order = Callable[[int, int], bool]
"""Whether the first entry comes before the second."""

_LOW_HALF = 0xFFFFFFFF
_SHORT = 16  # entries, which quicksort leaves to a stable sort


def entry(score: float32, item: int) -> int:
    magnitude = bits(score) & 0x7FFFFFFF
    rank = magnitude if score > 0 else -magnitude if score < 0 else 0
    return rank << 32 | _LOW_HALF - item


def item_of(entry: int) -> int:
    return ~entry & _LOW_HALF


def by_score(a: int, b: int) -> bool:
    return a >> 32 > b >> 32


def by_score_then_item(a: int, b: int) -> bool:
    return a > b


def _rise(heap: Vector[int], hole: int, new: int, precedes: Order) -> None:
    while hole > 0 and precedes(new, heap[(hole - 1) >> 1]):
        heap[hole] = heap[(hole - 1) >> 1]
        hole = (hole - 1) >> 1
    heap[hole] = new


def push(heap: Vector[int], new: int, precedes: Order) -> None:
    heap.append(new)
    _rise(heap, len(heap) - 1, new, precedes)


def pop(heap: Vector[int], precedes: Order) -> int:
    """The hole sinks to a leaf, and the last entry rises from there."""
    first, last = heap[0], heap.pop()
    hole, child = 0, 1
    while child < len(heap):
        if child + 1 < len(heap):
            child += int(not precedes(heap[child], heap[child + 1]))
        heap[hole] = heap[child]
        hole, child = child, 2 * child + 1
    if len(heap) > 0:
        _rise(heap, hole, last, precedes)
    return first


def _median(entries: Vector[int], i: int, j: int, k: int) -> int:
    a, b, c = entries[i], entries[j], entries[k]
    if by_score(a, b):
        return j if by_score(b, c) else k if by_score(a, c) else i
    return i if by_score(a, c) else k if by_score(b, c) else j


def _partition(entries: Vector[int], start: int, stop: int) -> int:
    """Returns where the worse part starts."""
    middle = _median(entries, start + 1, (start + stop) >> 1, stop - 1)
    entries[start], entries[middle] = entries[middle], entries[start]
    pivot, low, high = entries[start], start + 1, stop - 1
    while True:
        while by_score(entries[low], pivot):
            low += 1
        while by_score(pivot, entries[high]):
            high -= 1
        if low >= high:
            return low
        entries[low], entries[high] = entries[high], entries[low]
        low, high = low + 1, high - 1


def take_best(entries: Vector[int], count: int, items: Vector[int]) -> None:
    """Appends the items of the `count` best entries, in order. It shuffles `entries`."""
    pending: Vector[int] = Vector(INT64)  # for each part, its end and how often it may be split
    pending.append(len(entries))
    pending.append(0)
    while len(entries) >> pending[1] // 2 > 1:
        pending[1] += 2
    heap: Vector[int] = Vector(INT64)
    start = 0
    while start < count:
        splits, stop = pending.pop(), pending.pop()
        while stop - start > _SHORT and splits > 0:
            splits -= 1
            pending.append(stop)
            pending.append(splits)
            stop = _partition(entries, start, stop)
        for position in range(start, stop):
            push(heap, (entries[position] | _LOW_HALF) - position, by_score_then_item)
        for _ in range(start, min(stop, count)):
            items.append(item_of(entries[item_of(pop(heap, by_score_then_item))]))
        start = stop
