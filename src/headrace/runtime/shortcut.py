"""The microsecond between Python and a model that is one program, called as it was before."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from numpy import ndarray

from headrace.dtypes import Array
from headrace.errors import translated
from headrace.graph.model import Port
from headrace.runtime.call import Call
from headrace.runtime.feeds import Feed
from headrace.runtime.session import CallState
from headrace.runtime.tuples import picker
from headrace.runtime.variant import Variant
from headrace.runtime.variants import Variants

Shortcut = Callable[[Mapping[str, Any]], list[Array] | None]
"""Takes arrays by name. Gives None, with nothing done, for any call but its own."""

_MAX_SHORTCUTS = 512


def no_shortcut(inputs: Mapping[str, Any]) -> None:
    return None


class Route:
    """A call with its feeds. Try `shortcut` first: it is that of the latest shapes."""

    def __init__(self, call: Call, feeds: list[Feed]) -> None:
        self.call, self.feeds = call, feeds
        self.shortcut: Shortcut = no_shortcut
        self._labels = [feed.label for feed in feeds]
        self._by_shapes: dict[tuple[tuple[int, ...], ...], Shortcut] = {}
        first = call.plan.first
        is_plain = first and not first.host_nodes and not call.session.settings.timeout
        self._variants = first.variants if first and is_plain else None
        self._programs_added = 0

    def run(self, given: Any) -> list[Array]:
        """Takes a value for each feed."""
        arrays = [*map(Feed.convert, self.feeds, given)]
        if not self._variants:
            return self.call(arrays)
        inputs, shapes = dict(zip(self._labels, arrays)), tuple([x.shape for x in arrays])
        shortcut = self._by_shapes.get(shapes, no_shortcut)
        if (results := shortcut(inputs)) is None:
            results = self.call(arrays)
            if shortcut is not no_shortcut or shapes not in self._by_shapes:
                added = self._variants.added  # a new program may have pushed out an old one
                if added != self._programs_added or len(self._by_shapes) >= _MAX_SHORTCUTS:
                    self._by_shapes, self._programs_added = {}, added
                shortcut = self._by_shapes[shapes] = _shortcut(self.call, self._variants, inputs)
        self.shortcut = shortcut
        return results


def _shortcut(call: Call, variants: Variants, inputs: Mapping[str, Array]) -> Shortcut:
    """For inputs of these dtypes and shapes, which `call` has just taken in this order."""
    function = call.plan.record
    key_of = dict(zip(function.arguments, call.in_own_order(list(inputs))))
    if len(key_of) != len(inputs):
        return no_shortcut
    if any(x.dtype.hasobject for x in inputs.values()):  # their elements need looking at
        return no_shortcut
    chosen = variants.chosen_for({port: inputs[key] for port, key in key_of.items()})
    if not chosen or chosen[0].next:
        return no_shortcut
    variant, launch = chosen
    expected, count = [(key, x.dtype, x.shape) for key, x in inputs.items()], len(inputs)
    take, cancellation = picker([key_of[port] for port in variant.inputs]), CallState.cancellation

    def run(inputs: Mapping[str, Any]) -> list[Array] | None:
        if len(inputs) != count:
            return None
        for key, dtype, shape in expected:
            x = inputs.get(key)
            if type(x) is not ndarray or x.dtype != dtype or x.shape != shape:
                return None
        return variant.run(launch, take(inputs), cancellation)

    only_key, only_dtype, only_shape = expected[0] if expected else ("", None, None)

    def run_on_one(inputs: Mapping[str, Any]) -> list[Array] | None:
        x = inputs.get(only_key)
        if type(x) is not ndarray or x.dtype != only_dtype or x.shape != only_shape:
            return None
        return variant.run(launch, (x,), cancellation) if len(inputs) == 1 else None

    shortcut = run_on_one if count == len(variant.inputs) == 1 else run
    if variant.computed == list(function.results):
        return shortcut
    return _with_copies(shortcut, variant, function.results, key_of)


def _with_copies(
    run: Shortcut, variant: Variant, wanted: Sequence[Port], key_of: Mapping[Port, str]
) -> Shortcut:
    """Adds the results that are constants, inputs or repeats, each as an array of its own."""
    if not all(type(x) is ndarray for x in variant.known.values()):
        return no_shortcut
    sources = [variant.forwarded.get(port, port) for port in wanted]
    ports, known = [*variant.computed, *variant.known, *key_of], list(variant.known.values())
    pick, take = picker([*map(ports.index, sources)]), picker(list(key_of.values()))
    copied = [i for i, x in enumerate(sources) if x not in variant.computed or x in sources[:i]]

    def run_and_copy(inputs: Mapping[str, Any]) -> list[Array] | None:
        if (computed := run(inputs)) is None:
            return None
        results = [*pick([*computed, *known, *take(inputs)])]
        try:
            for i in copied:
                results[i] = results[i].copy()
        except MemoryError as problem:
            raise translated(problem) from None
        return results

    return run_and_copy
