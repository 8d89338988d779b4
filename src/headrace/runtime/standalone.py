"""A whole call as one program for fixed shapes, to be run by something other than the runtime."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from headrace import dtypes
from headrace.dtypes import Array
from headrace.errors import InvalidArgumentError, UnimplementedError
from headrace.graph.model import Port
from headrace.ir.core import Role
from headrace.lower.expectations import History, Miss, is_tensor
from headrace.lower.region import Region
from headrace.ops.resources import Variable, dereferenced
from headrace.runtime.call import Call
from headrace.runtime.whole_call import alive, failure_of, host_nodes, lower_whole


class Standalone:
    """Inputs are in the call's order. But for `fixed_inputs`, only the examples' types count."""

    def __init__(self, call: Call, examples: Sequence[Array]) -> None:
        self._call, function = call, call.plan.schedule.function
        positions = call.in_own_order(range(len(examples)))
        self._position = dict(zip(map(Port, function.arguments), positions))
        self._results = function.results
        with call.session.store.lock, call.session.compile_lock:
            self._region = region = _lower(call, self._values(examples))
        self.program = region.program
        self.fixed_inputs = {
            self._position[port]: node for port, (_, node) in region.expects.elements.items()
        }
        """The inputs whose values went into the program, each with the node that needed it."""
        self.written = [
            source
            for source, role in zip(region.sources, self.program.roles)
            if isinstance(source, Variable) and role is Role.STATE
        ]
        for result in self.results([np.zeros(())] * len(region.computed), examples):
            if not is_tensor(result):
                raise UnimplementedError("an output is a string, a resource or a dead tensor")

    def _values(self, inputs: Sequence[Any]) -> dict[Port, Any]:
        return alive({port: inputs[position] for port, position in self._position.items()})

    def serves(self, examples: Sequence[Array]) -> bool:
        expects = self._region.expects
        is_miss = isinstance(expects.match(self._values(examples)), Miss)
        return not is_miss and not expects.changed_variable()

    def arguments(self, inputs: Sequence[Any]) -> list[Any]:
        """For each of the program's parameters, an input or a variable."""
        values = self._values(inputs)
        return [x if isinstance(x, Variable) else values[x] for x in self._region.sources]

    def results(self, computed: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
        """The call's results, from the program's."""
        region = self._region
        values = self._values(inputs) | region.known | dict(zip(region.computed, computed))
        found = [values[region.forwarded.get(port, port)] for port in self._results]
        return [dereferenced(x) for x in found]


def _lower(call: Call, values: Mapping[Port, Any]) -> Region:
    if any(x is not None and x.dtype == dtypes.STRING for x in values.values()):
        raise UnimplementedError("it takes strings, which only host kernels work on")
    region = lower_whole(call.plan, values, History())
    if not region.remaining:
        return region
    if failure := failure_of(region):
        raise InvalidArgumentError(f"the call cannot succeed on such inputs: {failure}")
    raise UnimplementedError(f"it needs nodes that run on the host:\n{host_nodes(region)}")
