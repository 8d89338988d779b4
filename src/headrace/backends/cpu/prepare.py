"""Computes a program's folded and packed weights, once for all the programs that need them."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from headrace.artifact.cache.entry import Slot, Writer, content_digest
from headrace.artifact.cache.keys import digest as digest_of
from headrace.artifact.cache.packs import Packs
from headrace.backends.cpu.memory import aligned_copy
from headrace.dtypes import Array
from headrace.ir.core import Value
from headrace.mapping import mapped_file, release
from headrace.subnormals import flushing

_NAMED_BY_CONTENT = 1 << 14  # bytes; smaller constants may be folded anew for each program


@dataclass(eq=False)
class Weight:
    """One array, as a program reads it."""

    array: Array
    sources: list[Array]
    """Kept alive, because their identities may be this weight's key."""


Cache = WeakValueDictionary[Hashable, Weight]


class WeightTransform:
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
        self._constants: dict[int, bytes] = {}

    def sources(self, parameters: Sequence[Array]) -> list[Array]:
        return [parameters[x] if isinstance(x, int) else x for x in self._sources]

    def _is_table(self, sources: list[Array]) -> bool:
        """A large table stays in its file mapping, where only the rows in use take memory."""
        if len(self._steps) > 1 or not sources:
            return False
        is_in_place = sources[0].nbytes > _NAMED_BY_CONTENT or mapped_file(sources[0]) is None
        return is_in_place and sources[0].flags.c_contiguous

    def weight(self, parameters: Sequence[Array], cache: Cache) -> Weight:
        """In memory, or where its table lies."""
        sources = self.sources(parameters)
        key = self._digest, *map(id, sources)
        if (weight := cache.get(key)) is None:
            if self._is_table(sources):
                weight = Weight(sources[0], sources)
            else:
                weight = Weight(aligned_copy(self.compute(sources)), sources)
                _release_all(sources)
            cache[key] = weight
        return weight

    def lasting_key(self, parameters: Sequence[Array]) -> str | None:
        """The same in every process. A table has none, nor a variable that has been written."""
        if self._is_table(self.sources(parameters)):
            return None
        origins: list[Hashable] = []
        for position, source in enumerate(self._sources):
            if isinstance(source, int):
                if (file := mapped_file(x := parameters[source])) is None or not file.digest:
                    return None
                origins.append((file.digest, file.offset_of(x), x.dtype.str, x.shape, x.strides))
            else:
                if position not in self._constants:
                    self._constants[position] = content_digest(source)
                origins.append(self._constants[position])
        return digest_of(self._digest, origins)

    @flushing
    def compute(self, sources: list[Array]) -> Array:
        """The result may be a view. Each array on the way is freed as soon as it can be."""
        from headrace.ir.evaluate import evaluate

        last_use = {x: i for i, (_, operands, _) in enumerate(self._steps) for x in operands}
        live: dict[int, Array] = {}
        with np.errstate(all="ignore"):
            for i, (op, operands, attrs) in enumerate(self._steps):
                if op == "source":
                    live[i] = sources[attrs["position"]]
                elif op == "copy":
                    live[i] = live[operands[0]]
                else:
                    live[i] = evaluate(op, [live[x] for x in operands], attrs)
                for x in {x for x in operands if last_use[x] == i}:
                    del live[x]
        return live[len(self._steps) - 1]


class Weights:
    """Those of one model. With `packs`, the ones that follow from its files are kept on disk."""

    def __init__(self, packs: Packs | None) -> None:
        self._packs = packs
        self._in_use = Cache()

    def prepare(
        self, transforms: Sequence[WeightTransform], parameters: Sequence[Array]
    ) -> Prepared:
        keys = [
            transform.lasting_key(parameters) if self._packs else None for transform in transforms
        ]
        found = {key: weight for key in keys if key and (weight := self._in_use.get(key))}
        wanted = {
            key: transform for key, transform in zip(keys, transforms) if key and key not in found
        }
        if self._packs and wanted:
            for key, array in _from_disk(self._packs, wanted, parameters).items():
                found[key] = self._in_use[key] = Weight(array, [])
        return Prepared(
            [
                found[key] if key in found else transform.weight(parameters, self._in_use)
                for key, transform in zip(keys, transforms)
            ]
        )


def _from_disk(
    packs: Packs, wanted: Mapping[str, WeightTransform], parameters: Sequence[Array]
) -> dict[str, Array]:
    packs.look_for_more()
    found = {key: array for key in wanted if (array := packs.find(key)) is not None}
    if new := {key: transform for key, transform in wanted.items() if key not in found}:
        makers = {key: partial(_write, x, x.sources(parameters)) for key, x in new.items()}
        found |= packs.add(makers)
    return found


def _write(transform: WeightTransform, sources: list[Array], writer: Writer) -> Slot:
    slot = writer.add(transform.compute(sources))
    _release_all(sources)
    return slot


def _release_all(arrays: list[Array]) -> None:
    for array in arrays:
        release(array)


class Prepared:
    """The table of pointers that an entry takes."""

    def __init__(self, weights: list[Weight]) -> None:
        self._weights = weights
        self.table = np.array([weight.array.ctypes.data for weight in weights], np.uint64)
