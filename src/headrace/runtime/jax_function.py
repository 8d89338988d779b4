"""A call as a function that JAX can transform."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from headrace import dtypes
from headrace.backends.xla import embedding
from headrace.backends.xla.backend import upload
from headrace.dtypes import Array
from headrace.errors import InvalidArgumentError, UnimplementedError
from headrace.runtime.call import Call
from headrace.runtime.differentiable import differentiable
from headrace.runtime.feeds import Feed
from headrace.runtime.standalone import Standalone
from headrace.state.resources import Variable

_MAX_PROGRAMS = 16


class JaxFunction:
    def __init__(self, name: str, call: Call) -> None:
        self._name, self._call, self._feeds = name, differentiable(call), call.feeds
        self._programs: list[tuple[Standalone, embedding.Embedded]] = []

    def __call__(self, given: Sequence[Any]) -> list[Any]:
        examples = list(map(_example, self._feeds, given))
        standalone, embedded = self._program_for(examples)
        for position, node in standalone.fixed_inputs.items():
            if embedding.is_traced(given[position]):
                raise InvalidArgumentError(
                    f"node {node!r} needs the value of input {self._feeds[position].label!r} to "
                    "compile, so JAX must not trace it: pass a NumPy array or a static argument"
                )
        inputs = [
            embedding.converted(x, example.dtype) if embedding.is_traced(x) else example
            for x, example in zip(given, examples)
        ]
        with self._call.session.store.lock:
            arguments = [
                x.on_device(upload) if isinstance(x, Variable) else x
                for x in standalone.arguments(inputs)
            ]
        return [embedding.converted(x, x.dtype) for x in embedded(arguments)]

    def _program_for(self, examples: Sequence[Array]) -> tuple[Standalone, embedding.Embedded]:
        for found in self._programs:
            if found[0].serves(examples):
                return found
        refusal = f"signature {self._name!r} cannot be a JAX function"
        try:
            standalone = Standalone(self._call, examples)
        except UnimplementedError as error:
            raise UnimplementedError(f"{refusal}, as {error}") from None
        if standalone.written:
            names = {repr(x.name) if x.name else "a random op's seed" for x in standalone.written}
            raise UnimplementedError(f"{refusal}, as it changes {', '.join(sorted(names))}")
        found = standalone, embedding.Embedded(standalone.program)
        self._programs = [found, *self._programs[: _MAX_PROGRAMS - 1]]
        return found


def _example(feed: Feed, value: Any) -> Array:
    """The input as the graph takes it. A traced one becomes zeros that take no memory."""
    if not embedding.is_traced(value):
        return feed.convert(value)
    # No value can be looked at, so only a conversion that keeps them all is made.
    may_round = dtypes.is_float(feed.dtype) and not dtypes.is_complex(value.dtype)
    if not (may_round or np.can_cast(value.dtype, feed.dtype)):
        raise feed.refusal(f"got a traced {value.dtype} array")
    return feed.convert(np.broadcast_to(np.zeros((), feed.dtype), value.shape))
