"""Computes a program's folded and packed weights, once for all the programs that need them."""

from __future__ import annotations

import ctypes
import hashlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from headrace.backends.native.memory import aligned_copy
from headrace.dtypes import Array
from headrace.ir.core import Value
from headrace.ir.evaluate import evaluate

_NAMED_BY_CONTENT = 1 << 14  # bytes; smaller constants may be folded anew for each program


@dataclass(eq=False)
class Weight:
    array: Array
    sources: list[Array]
    """Kept alive, because their identities are this weight's key."""


Cache = WeakValueDictionary[Hashable, Weight]


class Recipe:
    """How one weight follows from constants and weight parameters, free of the IR around it."""

    def __init__(self, value: Value, parameters: Mapping[Value, int]) -> None:
        self._steps: list[tuple[str, list[int], dict[str, Any]]] = []
        self._sources: list[Array | int] = []
        digest, positions = hashlib.blake2b(), dict[Value, int]()
        pending = [value]
        while pending:
            top = pending[-1]
            if missing := [x for x in top.operands if x not in positions]:
                pending += missing
            elif (top := pending.pop()) not in positions:
                positions[top] = len(self._steps)
                op, operands, attrs = top.op, [positions[x] for x in top.operands], top.attrs
                if op == "constant" and attrs["value"].nbytes <= _NAMED_BY_CONTENT:
                    digest.update(repr(top).encode() + attrs["value"].tobytes())
                elif op in ("constant", "parameter"):
                    self._sources.append(attrs["value"] if attrs else parameters[top])
                    op, attrs = "source", {"position": len(self._sources) - 1}
                digest.update(repr((op, operands, attrs if op != "constant" else ())).encode())
                self._steps.append((op, operands, attrs))
        self._digest = digest.digest()

    def weight(self, parameters: Sequence[Array], cache: Cache) -> Weight:
        sources = [parameters[x] if isinstance(x, int) else x for x in self._sources]
        key = self._digest, *map(id, sources)
        if (weight := cache.get(key)) is None:
            weight = cache[key] = Weight(self._compute(sources), sources)
        return weight

    def _compute(self, sources: list[Array]) -> Array:
        results: list[Array] = []
        with np.errstate(all="ignore"):
            for op, operands, attrs in self._steps:
                arrays = [results[i] for i in operands]
                if op == "source":
                    results.append(sources[attrs["position"]])
                else:
                    results.append(arrays[0] if op == "copy" else evaluate(op, arrays, attrs))
        # A large table stays in its file mapping, where only the rows in use take memory.
        is_table = len(results) == 1 and results[0].nbytes > _NAMED_BY_CONTENT
        return (
            results[0] if is_table and results[0].flags.c_contiguous else aligned_copy(results[-1])
        )


class Prepared:
    """The table of pointers that an entry takes."""

    def __init__(self, weights: list[Weight]) -> None:
        self._weights = weights
        self._table = np.array([weight.array.ctypes.data for weight in weights], np.uint64)
        self.pointer = ctypes.c_void_p(self._table.ctypes.data)
