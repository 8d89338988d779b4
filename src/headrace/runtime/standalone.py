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
from headrace.lower.deadness import LIVENESS
from headrace.lower.expectations import History, Miss, is_tensor
from headrace.lower.region import Region, lower_region
from headrace.ops.resources import Reference, Variable
from headrace.runtime.call import Call

_MAX_LISTED = 10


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
        values = {port: inputs[position] for port, position in self._position.items()}
        return values | {Port(port.node, LIVENESS): None for port in self._position}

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
        return [x.variable.read() if isinstance(x, Reference) else x for x in found]


def _lower(call: Call, values: Mapping[Port, Any]) -> Region:
    plan = call.plan
    if any(x is not None and x.dtype == dtypes.STRING for x in values.values()):
        raise UnimplementedError("it takes strings, which only host kernels work on")
    steps = [step for step in plan.schedule.steps if step.node.name not in plan.weights.names]
    if not steps:
        raise UnimplementedError("it computes nothing: its outputs are its inputs")
    region = lower_region(plan.schedule, plan.weights, steps, values, History(), {})
    if not region.remaining:
        return region
    unexplained = {region.remaining[0].node.name: "it needs a size that depends on the data"}
    reasons = region.refused or unexplained
    lines = [
        f"  {name} ({plan.schedule.by_name[name].node.op}): {reason}"
        for name, reason in list(reasons.items())[:_MAX_LISTED]
    ]
    lines += [f"  and {len(reasons) - _MAX_LISTED} more"] * (len(reasons) > _MAX_LISTED)
    if all(reason.startswith("it fails: ") for reason in reasons.values()):
        raise InvalidArgumentError("\n".join(["the call cannot succeed on such inputs:", *lines]))
    raise UnimplementedError("\n".join(["it needs nodes that run on the host:", *lines]))
