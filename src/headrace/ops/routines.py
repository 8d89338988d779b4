"""The inner loops of host kernels, as the native back end has them in generated code.

A kernel gets them in a keyword named `routines`, which is None on other back ends and until the
model is hot. Where one may give None, it does so for input that is unusual or wrong. The kernel
then takes its own way in NumPy, which raises the errors.
"""

from __future__ import annotations

from typing import Any, Protocol

from headrace.dtypes import Array


class Routines(Protocol):
    def look_up(
        self, rows: dict[Any, int], values: Array, keys: Array, default: Array
    ) -> Array | None:
        """`values[rows[key]]` for each key, or the scalar default. `values` is a vector."""

    def coordinates(self, lengths: Array) -> tuple[Array, int]:
        """The row and the column of each item in rows of these lengths, and the longest length."""
