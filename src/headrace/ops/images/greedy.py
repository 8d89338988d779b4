"""The routines of non-maximum suppression: take the best box, drop those near it, and repeat."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from headrace.dtypes import FLOAT32, INT32, INT64
from headrace.ir.routine import Span, Vector, bits, exp, float32, float32_from_bits, int32, routine
from headrace.ops.images.ranking import (
    by_score,
    by_score_then_item,
    entry,
    item_of,
    pop,
    push,
    take_best,
)

T = TypeVar("T")

_UNUSED = 0xFFFFFFFF


class Box(NamedTuple):
    top: float32
    left: float32
    bottom: float32
    right: float32


class Chosen(NamedTuple):
    """Some of `boxes`, with a vector for each field so that a loop over them vectorises."""

    boxes: Span[float32]
    tops: Vector[float32]
    lefts: Vector[float32]
    bottoms: Vector[float32]
    rights: Vector[float32]


class Table(NamedTuple):
    """Overlaps that the model has worked out."""

    overlaps: Span[float32]
    width: int
    chosen: Vector[int]


class Rules(NamedTuple):
    limit: int
    most_overlap: float32
    least_score: float32
    sigma: float32
    """If it is positive, overlap lowers a box's score and does not drop it."""
    in_half: bool
    """The scores were float16, and must round as such."""


class Image(NamedTuple):
    boxes: Span[float32]
    """For each score, or shared by the classes."""
    scores: Span[float32]
    """[boxes, classes]"""
    classes: int


def _corners(boxes: Span[float32], index: int) -> Span[float32]:
    return boxes[4 * index : 4 * index + 4]


def _box(boxes: Span[float32], index: int) -> Box:
    """Its corners may come in either order."""
    corners = _corners(boxes, index)
    top, bottom = min(corners[0], corners[2]), max(corners[0], corners[2])
    left, right = min(corners[1], corners[3]), max(corners[1], corners[3])
    return Box(top, left, bottom, right)


def _area(box: Box) -> float32:
    return (box.bottom - box.top) * (box.right - box.left)


def _none_of(boxes: Span[float32]) -> Chosen:
    return Chosen(boxes, Vector(FLOAT32), Vector(FLOAT32), Vector(FLOAT32), Vector(FLOAT32))


def _choose_box(chosen: Chosen, index: int) -> None:
    box = _box(chosen.boxes, index)
    chosen.tops.append(box.top)
    chosen.lefts.append(box.left)
    chosen.bottoms.append(box.bottom)
    chosen.rights.append(box.right)


def _intersection_over_union(chosen: Chosen, index: int, other: int) -> float32:
    a, zero = _box(chosen.boxes, index), float32(0)
    b = Box(chosen.tops[other], chosen.lefts[other], chosen.bottoms[other], chosen.rights[other])
    height = max(min(a.bottom, b.bottom) - max(a.top, b.top), zero)
    width = max(min(a.right, b.right) - max(a.left, b.left), zero)
    ratio = height * width / (_area(a) + _area(b) - height * width)
    return zero if (_area(a) <= 0) | (_area(b) <= 0) else ratio


def _choose_column(table: Table, index: int) -> None:
    table.chosen.append(index)


def _looked_up(table: Table, index: int, other: int) -> float32:
    overlap = table.overlaps[index * table.width + table.chosen[other]]
    return -overlap if overlap == -math.inf else overlap  # TensorFlow drops a box for either


def _rounded(x: float32, rules: Rules) -> float32:
    if not rules.in_half:
        return x
    if abs(x) >= 65520:
        return x / 0
    # Beside this, a float32's last place is that of a float16 near x.
    large = max(float32_from_bits(bits(x) & 0x7F800000), float32(1 / 16384)) * 12288
    return x + large - large


def _lowered(score: float32, overlap: float32, rules: Rules) -> float32:
    if rules.sigma > 0:
        overlap, scale = _rounded(overlap, rules), _rounded(-0.5 / rules.sigma, rules)
        power = _rounded(_rounded(scale * overlap, rules) * overlap, rules)
        return _rounded(score * _rounded(float32(exp(float(power))), rules), rules)
    return rules.least_score if overlap > rules.most_overlap else score * 0  # it is NaN


def _select(
    source: T,
    overlap_of: Callable[[T, int, int], float32],
    choose: Callable[[T, int], None],
    scores: Span[float32],
    rules: Rules,
    indices: Vector[int32],
    kept: Vector[float32],
) -> None:
    """A box meets the chosen ones only when it is the best. If they lower it, it waits again."""
    heap: Vector[int] = Vector(INT64)
    for box, score in enumerate(scores):
        if score > rules.least_score:
            push(heap, entry(score, box), by_score_then_item)
    latest: Vector[float32] = Vector(FLOAT32)
    latest.extend(scores)
    met: Vector[int32] = Vector(INT32)
    met.resize(len(scores))
    harmless = float32(0) if rules.sigma > 0 else rules.most_overlap
    while len(indices) < rules.limit and len(heap) > 0:
        box = item_of(pop(heap, by_score_then_item))
        score, first, last = latest[box], met[box], -1
        for other in range(first, len(indices)):  # with no exit, it vectorises
            last = max(last, -1 if overlap_of(source, box, other) <= harmless else other)
        while last >= first and score > rules.least_score:
            overlap = overlap_of(source, box, last)
            score = score if overlap <= harmless else _lowered(score, overlap, rules)
            last -= 1
        if score == latest[box]:
            choose(source, box)
            indices.append(box)
            kept.append(score)
        elif score > rules.least_score:
            latest[box], met[box] = score, len(indices)
            push(heap, entry(score, box), by_score_then_item)


@routine
def suppress(
    boxes: Span[float32],
    scores: Span[float32],
    limit: int,
    most_overlap: float32,
    least_score: float32,
    sigma: float32,
    in_half: bool,
    indices: Vector[int32],
    kept: Vector[float32],
) -> None:
    rules = Rules(limit, most_overlap, least_score, sigma, in_half)
    _select(_none_of(boxes), _intersection_over_union, _choose_box, scores, rules, indices, kept)


@routine
def suppress_by_table(
    overlaps: Span[float32],
    scores: Span[float32],
    limit: int,
    most_overlap: float32,
    least_score: float32,
    indices: Vector[int32],
) -> None:
    rules = Rules(limit, most_overlap, least_score, float32(0), False)
    table = Table(overlaps, len(scores), Vector(INT64))
    _select(table, _looked_up, _choose_column, scores, rules, indices, Vector(FLOAT32))


def _part(x: Span[float32], number: int, parts: int) -> Span[float32]:
    return x[len(x) // parts * number : len(x) // parts * (number + 1)]


def _box_at(image: Image, place: int) -> int:
    return place if len(image.boxes) == 4 * len(image.scores) else place // image.classes


def _select_in_class(image: Image, label: int, rules: Rules, entries: Vector[int]) -> None:
    heap: Vector[int] = Vector(INT64)
    for place in range(label, len(image.scores), image.classes):
        if image.scores[place] > rules.least_score:
            push(heap, entry(image.scores[place], place), by_score)
    chosen = _none_of(image.boxes)
    while len(chosen.tops) < rules.limit and len(heap) > 0:
        best = pop(heap, by_score)
        box, is_near = _box_at(image, item_of(best)), False
        for other in range(len(chosen.tops)):
            is_near |= bool(_intersection_over_union(chosen, box, other) > rules.most_overlap)
        if not is_near:
            _choose_box(chosen, box)
            entries.append(best)


@routine
def suppress_by_class(
    boxes: Span[float32],
    scores: Span[float32],
    shape: Span[int],
    per_class: int,
    total: int,
    most_overlap: float32,
    least_score: float32,
    best_boxes: Vector[float32],
    best_scores: Vector[float32],
    labels: Vector[float32],
    counts: Vector[int32],
) -> None:
    """`shape` is that of the scores. Each image's results are padded with zeros to `total`."""
    images, count, classes = shape[0], shape[1], shape[2]
    rules = Rules(min(per_class, count), most_overlap, least_score, float32(0), False)
    for number in range(images):
        image = Image(_part(boxes, number, images), _part(scores, number, images), classes)
        entries: Vector[int] = Vector(INT64)
        found = 0
        for label in range(classes):
            _select_in_class(image, label, rules, entries)
            found += len(entries) - label * rules.limit
            # TensorFlow sorts the unused places too, and gives them out before any lower score.
            entries.resize((label + 1) * rules.limit, entry(float32(-1), _UNUSED))
        places: Vector[int] = Vector(INT64)
        take_best(entries, min(found, total), places)
        counts.append(len(places))
        for place in places:
            if place == _UNUSED:
                best_boxes.resize(len(best_boxes) + 4)
            else:
                best_boxes.extend(_corners(image.boxes, _box_at(image, place)))
            best_scores.append(float32(-1) if place == _UNUSED else image.scores[place])
            labels.append(float32(-1 if place == _UNUSED else place % classes))
        best_boxes.resize((number + 1) * total * 4)
        best_scores.resize((number + 1) * total)
        labels.resize((number + 1) * total)
