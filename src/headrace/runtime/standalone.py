"""A whole call as one program for fixed shapes, to be run by something other than the runtime."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from headrace import dtypes
from headrace.artifact.executable import Kind
from headrace.artifact.input_guards import ShapeProfile
from headrace.dtypes import Array
from headrace.errors import InvalidArgumentError, UnimplementedError
from headrace.ir.core import Role
from headrace.runtime.call import Call
from headrace.runtime.whole_call import failure_of, host_nodes, lower_whole
from headrace.state.resources import Variable


class Standalone:
    """Inputs are in the call's order. But for `fixed_inputs`, only the examples' types count."""

    def __init__(self, call: Call, examples: Sequence[Array]) -> None:
        if any(x.dtype == dtypes.STRING for x in examples):
            raise UnimplementedError("it takes strings")
        region = lower_whole(call, examples, ShapeProfile())
        if failure := region.remaining and failure_of(region):
            raise InvalidArgumentError(f"the call cannot succeed on such inputs: {failure}")
        if region.remaining:
            raise UnimplementedError(f"it needs nodes that run on the host:\n{host_nodes(region)}")
        self._ports, self._executable = call.compiled.record.arguments, region.executable
        if any(kind is not Kind.ARRAY for kind, _ in self._executable.results):
            raise UnimplementedError("an output is a string, a resource or a dead tensor")
        self.program = region.program
        self.fixed_inputs = {
            self._ports.index(port): node
            for port, (_, node) in self._executable.guards.elements.items()
        }
        """The inputs whose values went into the program, each with the node that needed it."""
        self.written = [
            source
            for source, role, _ in self._executable.parameters
            if isinstance(source, Variable) and role is Role.STATE
        ]

    def serves(self, examples: Sequence[Array]) -> bool:
        guards = self._executable.guards
        is_miss = not guards.accepts(dict(zip(self._ports, examples)))
        return not is_miss and not guards.changed_variable()

    def arguments(self, inputs: Sequence[Any]) -> list[Any]:
        """For each of the program's parameters, an input or a variable."""
        sources = (parameter.source for parameter in self._executable.parameters)
        return [x if isinstance(x, Variable) else inputs[x] for x in sources]
