"""Caches a model's packed weights, in one entry for each program that adds some."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping

from headrace.artifact.cache.entry import DamagedEntry, Entry, Slot, Writer
from headrace.artifact.cache.folder import Folder
from headrace.artifact.cache.keys import digest, environment
from headrace.dtypes import Array


class Packs:
    def __init__(self, folder: Folder, model: str) -> None:
        self.folder, self._prefix = folder, f"weights-{model}-"
        self._opened: set[str] = set()
        self._places: dict[str, tuple[str, Entry, Slot]] = {}

    def look_for_more(self) -> None:
        for name in self.folder.names(self._prefix):
            if name not in self._opened and (entry := self.folder.open(name)):
                self._opened.add(name)
                self._places |= {key: (name, entry, at) for key, at in entry.content().items()}

    def find(self, key: str) -> Array | None:
        if key not in self._places:
            return None
        name, entry, slot = self._places[key]
        try:
            return entry.array(slot)
        except DamagedEntry:
            self.folder.remove(name)
            self._opened.discard(name)
            self._places = {k: place for k, place in self._places.items() if place[0] != name}
            return None

    def add(self, makers: Mapping[str, Callable[[Writer], Slot]]) -> dict[str, Array]:
        """Let each maker write its weight. Gives them all mapped, or none if that fails."""
        name = self._prefix + digest(*sorted(makers))

        def fill(writer: Writer) -> None:
            writer.finish({key: make(writer) for key, make in makers.items()})

        if not self.folder.write(name, fill) or not (entry := self.folder.open(name)):
            return {}
        # Another process may have put its own in place since, in another order.
        return {key: entry.array(slot, verify=False) for key, slot in entry.content().items()}


def cached_array(folder: Folder, key: Hashable, make: Callable[[], Array]) -> Array:
    """One that belongs to no model, such as the table of a vocabulary file."""
    packs = Packs(folder, digest(environment(), key))
    packs.look_for_more()
    if (found := packs.find("array")) is not None:
        return found
    made = make()
    return packs.add({"array": lambda writer: writer.add(made)}).get("array", made)
