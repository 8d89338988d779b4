"""What inference needs of a forest, whichever learner made it."""

from __future__ import annotations

import re
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from headrace.dtypes import Array

FILE_NAME = re.compile(r"(\w+_)?header\.pb|data_spec\.pb|nodes-\d{5}-of-\d{5}")
"""Of a forest's files, after the prefix that they share."""

MOST_WORDS = 1 << 28
"""In any one table of a forest."""


class Bank(IntEnum):
    """The input tensor that a feature comes in."""

    NUMERICAL, BOOLEAN, CATEGORICAL, SETS = range(4)


class Link(IntEnum):
    """What turns the sum of the leaves into a prediction."""

    IDENTITY, PROBABILITY, LOGISTIC, SOFTMAX, POISSON, ISOLATION = range(6)


class Feature(NamedTuple):
    bank: Bank
    position: int
    categories: int
    """0 for a number. A boolean has two: false and true."""


class Higher(NamedTuple):
    """Holds from the threshold on. With a threshold of NaN, it asks only for a missing value."""

    feature: Feature
    threshold: float
    if_missing: bool


class Contains(NamedTuple):
    """Holds for one of these categories, or for a set that has one of them."""

    feature: Feature
    members: bytes | tuple[int, ...]
    """A bitmap with the lowest bit first, or a list."""
    if_missing: bool


class Oblique(NamedTuple):
    """Holds if a weighted sum of numbers reaches the threshold."""

    terms: list[tuple[int, float, float]]
    """Each is a number's position, its weight, and what stands in for it if it is missing."""
    threshold: float


Condition = Higher | Contains | Oblique


@dataclass(frozen=True)
class Forest:
    """Splits and leaves are numbered through all trees, depth first, and the false side first.

    A *node* is the number of a split, or the complement `~n` of the number of a leaf.
    """

    widths: list[int]
    """How many features each bank has."""
    conditions: list[Condition]
    children: Array
    """For each split, the nodes where its condition fails and where it holds."""
    roots: list[int]
    first_leaves: list[int]
    values: Array
    """A row for each leaf."""
    bias: list[float]
    """What the sums start from. If it is longer than a leaf's row, the trees take turns."""
    link: Link
    labels: list[bytes]
    """One for each column of the predictions. A single sum `p` gives two as `1 - p` and `p`."""
