"""What the leaves of each kind of forest hold, and how their sum becomes a prediction."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from headrace.errors import DataLossError, ResourceExhaustedError, UnimplementedError
from headrace.formats.forests.conditions import column_of
from headrace.formats.forests.forest import Link
from headrace.formats.forests.messages import unless_false
from headrace.formats.schema import Message

_CLASSIFICATION, _REGRESSION, _RANKING, _CATEGORICAL_UPLIFT, _NUMERICAL_UPLIFT = range(1, 6)
_MOST_CLASSES = 1 << 20

# By the loss's number. The rest are squared and absolute error, three for ranking, and Cox's.
_LINKS = {1: Link.LOGISTIC, 3: Link.SOFTMAX, 6: Link.LOGISTIC, 7: Link.POISSON}
_LINKS |= dict.fromkeys((2, 8, 4, 5, 9, 10), Link.IDENTITY)


class Output(NamedTuple):
    kind: str
    """The field of a node that a leaf has."""
    row: Callable[[Message, int], Sequence[float]]
    """From that field and the leaf's depth."""
    width: int
    bias: list[float]
    link: Link


def labels_of(model: Message, columns: Sequence[Message]) -> list[bytes]:
    if model.task != _CLASSIFICATION:
        return [b""]
    classes = column_of(columns, model.label_column).categorical
    if classes.count > _MOST_CLASSES:
        raise ResourceExhaustedError(f"it has over {_MOST_CLASSES} classes")
    numbers = range(1, classes.count)  # 0 is for what is out of the vocabulary
    if not numbers:
        raise DataLossError("its label has no classes")
    if len(numbers) == 2 and not unless_false(model, "outputs_probabilities"):
        return [b"logit"]
    if classes.is_integerized:
        return [b"%d" % number for number in numbers]
    names = {item.value.index: item.key for item in classes.items}
    return [names.get(number, b"NA(%d)" % number) for number in numbers]


def boosted(header: Message, task: int, columns: int) -> Output:
    if (link := _LINKS.get(header.loss)) is None:
        raise UnimplementedError(f"headrace does not know its loss, number {header.loss}")
    sums = columns if link == Link.SOFTMAX else 1
    if (task == _CLASSIFICATION) != (link in (Link.LOGISTIC, Link.SOFTMAX)) or columns > sums + 1:
        raise DataLossError("its loss does not suit its label")
    if len(header.initial) != sums or header.trees % sums:
        raise DataLossError(f"it needs initial predictions and trees in groups of {sums}")
    link = Link.IDENTITY if header.outputs_logits and task == _CLASSIFICATION else link
    return Output("regressor", lambda leaf, _: (leaf.value,), 1, [*header.initial], link)


def random_forest(header: Message, task: int, columns: int) -> Output:
    share = 1 / max(header.trees, 1)
    if task in (_REGRESSION, _RANKING):
        return Output("regressor", lambda leaf, _: (leaf.value * share,), 1, [0], Link.IDENTITY)
    if task in (_CATEGORICAL_UPLIFT, _NUMERICAL_UPLIFT):
        return Output("uplift", lambda x, _: [y * share for y in x.effects], 1, [0], Link.IDENTITY)
    if task != _CLASSIFICATION:
        raise UnimplementedError(f"headrace does not know its task, number {task}")
    first = 1 if columns > 2 else 2  # of two classes, the second tells all
    classes = range(first, max(columns, 2) + 1)

    def vote(leaf: Message, depth: int) -> list[float]:
        if not 0 < (top := leaf.top) <= classes[-1]:
            raise DataLossError(f"a leaf votes for class {top}, which the label lacks")
        return [share * (top == number) for number in classes]

    def shares(leaf: Message, depth: int) -> list[float]:
        total = leaf.distribution.sum or math.nan
        return [count / total * share for count in leaf.distribution.counts[first:]]

    row = vote if unless_false(header, "winner_takes_all") else shares
    return Output("classifier", row, len(classes), [0] * len(classes), Link.PROBABILITY)


def isolation(header: Message, task: int, columns: int) -> Output:
    usual = _path_length(header.examples) * header.trees

    def row(leaf: Message, depth: int) -> list[float]:
        return [(depth + _path_length(leaf.examples)) / usual if usual else math.inf]

    return Output("anomaly", row, 1, [0], Link.ISOLATION)


def _path_length(examples: int) -> float:
    """The mean depth at which a search of a random tree of so many fails."""
    if examples <= 2:
        return float(examples == 2)
    return 2 * (math.log(examples - 1) + 0.5772156649) - 2 * (examples - 1) / examples


OUTPUTS = {
    "GRADIENT_BOOSTED_TREES": boosted,
    "RANDOM_FOREST": random_forest,  # CART's one tree too
    "ISOLATION_FOREST": isolation,
}
