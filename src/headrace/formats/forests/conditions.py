"""A forest's input features, and what its splits ask of them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from headrace.errors import DataLossError, UnimplementedError
from headrace.formats.forests.forest import Bank, Condition, Contains, Feature, Higher, Oblique
from headrace.formats.schema import Message

# By the number of a column's type. A discretised number, 9, is fed as it was before binning.
_BANKS = {1: Bank.NUMERICAL, 4: Bank.CATEGORICAL, 5: Bank.SETS, 7: Bank.BOOLEAN, 9: Bank.NUMERICAL}
_ONLY_TRUE = b"\x02"


def column_of(columns: Sequence[Message], number: int) -> Message:
    if not 0 <= number < len(columns):
        raise DataLossError(f"it names column {number}, but has {len(columns)}")
    return columns[number]


class Features:
    def __init__(self, columns: Sequence[Message], inputs: Iterable[int]) -> None:
        self._columns = columns
        self._by_column: dict[int, Feature] = {}
        self.widths = [0] * len(Bank)
        for number in inputs:
            column = column_of(columns, number)
            if (bank := _BANKS.get(column.type)) is None:
                problem = f"feature {column.name!r:.80} is of type {column.type}"
                raise UnimplementedError(f"{problem}, which the op has no input for")
            count = {Bank.NUMERICAL: 0, Bank.BOOLEAN: 2}.get(bank, column.categorical.count)
            if bank != Bank.NUMERICAL and count < 1:
                raise DataLossError(f"feature {column.name!r:.80} has no categories")
            self._by_column[number] = Feature(bank, self.widths[bank], count)
            self.widths[bank] += 1

    def condition(self, split: Message) -> Condition:
        test, if_missing = split.condition, split.if_missing
        if (kind := test.WhichOneof("kind")) == "oblique":
            return self._oblique(test.oblique)
        feature = self._feature(split.column)
        match kind, feature.bank:
            case "higher", Bank.NUMERICAL:
                return Higher(feature, test.higher.threshold, if_missing)
            case "in_bitmap", Bank.CATEGORICAL | Bank.SETS:
                return Contains(feature, test.in_bitmap.bits, if_missing)
            case "in_list", Bank.CATEGORICAL | Bank.SETS:
                members = tuple(test.in_list.elements)
                if members and not 0 <= min(members) <= max(members) < feature.categories:
                    raise DataLossError("a split names a category that its feature lacks")
                return Contains(feature, members, if_missing)
            case "from_bin", Bank.NUMERICAL:
                boundaries = self._columns[split.column].discretized.boundaries
                if not 0 < test.from_bin.number <= len(boundaries):
                    raise DataLossError("a split names a bin that its feature lacks")
                return Higher(feature, boundaries[test.from_bin.number - 1], if_missing)
            case "is_true", Bank.BOOLEAN:
                return Contains(feature, _ONLY_TRUE, if_missing)
            case "is_missing", Bank.NUMERICAL:
                return Higher(feature, math.nan, if_missing=True)
            case "is_missing", _:
                return Contains(feature, (), if_missing=True)
        raise DataLossError(f"a split on column {split.column} has no condition that suits it")

    def _feature(self, column: int) -> Feature:
        if column not in self._by_column:
            raise DataLossError(f"a split tests column {column}, which is not an input")
        return self._by_column[column]

    def _oblique(self, test: Message) -> Oblique:
        features = [*map(self._feature, test.columns)]
        # Older files leave the stand-ins out.
        stand_ins = test.stand_ins or [self._columns[i].numerical.mean for i in test.columns]
        if not len(features) == len(test.weights) == len(stand_ins) or any(
            x.bank != Bank.NUMERICAL for x in features
        ):
            raise DataLossError("an oblique split is not a weighted sum of numbers")
        positions = (x.position for x in features)
        return Oblique([*zip(positions, test.weights, stand_ins)], test.threshold)
