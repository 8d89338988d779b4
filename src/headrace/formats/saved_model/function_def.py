"""Turn a FunctionDef, and values for its attrs, into a function with flat ports."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from functools import cached_property
from itertools import count
from typing import Any

from headrace.errors import Error, InvalidArgumentError, ResourceExhaustedError
from headrace.formats.saved_model.attrs import NodeAttrs
from headrace.formats.saved_model.op_list import decode_op_def
from headrace.formats.schema import Message
from headrace.graph.model import ARGUMENT, Function, Node, Port
from headrace.graph.opdef import OpDef

MAX_ARGUMENTS = 1 << 17
MAX_EDGES = 1 << 21
"""Lists are flattened, so without these limits a few bytes could stand for any number of ports."""


def decode_function(
    function: Message, attrs: Mapping[str, Any], find_op: Callable[[str], OpDef | None]
) -> Function:
    try:
        return _FunctionReader(function, attrs, find_op).read()
    except Error as error:
        error.args = (f"function {function.signature.name!r}: {error}",)
        raise


def unused_name(name: str, taken: Container[str]) -> str:
    if name not in taken:
        return name
    return next(candidate for n in count(1) if (candidate := f"{name}_{n}") not in taken)


def is_index(text: str) -> bool:
    return len(text) < 10 and text.isascii() and text.isdigit()


class _FunctionReader:
    def __init__(
        self, function: Message, attrs: Mapping[str, Any], find_op: Callable[[str], OpDef | None]
    ) -> None:
        self._function = function
        self._find_op = find_op
        self._signature = decode_op_def(function.signature)
        self._bindings = {**self._signature.defaults, **attrs}
        self._nodes: dict[str, Node] = {}
        self._arguments: dict[str, list[str]] = {}
        self._output_ranges: dict[str, Mapping[str, range]] = {}
        self._edge_count = 0

    def read(self) -> Function:
        # Edges come last: what a reference means depends on the attrs of the node it names.
        for stored in self._function.node_def:
            self._add_node(stored)
        self._add_arguments()
        for stored in self._function.node_def:
            self._connect(self._nodes[stored.name], stored.input[:])
        controls = self._function.control_ret
        return Function(
            name=self._signature.name,
            nodes=self._nodes,
            arguments=tuple(name for names in self._arguments.values() for name in names),
            results=tuple(self._results()),
            control_results=tuple(
                name for key in sorted(controls) for name in self._control_sources(controls[key])
            ),
        )

    def _add_node(self, stored: Message) -> None:
        name, op = stored.name, stored.op
        if name in self._nodes:
            raise InvalidArgumentError(f"two nodes are named {name!r}")
        if op == ARGUMENT:
            raise InvalidArgumentError(f"node {name!r} uses the reserved op {op}")
        self._nodes[name] = Node(
            name, op, attrs=NodeAttrs(stored, self._find_op(op), self._bindings)
        )

    def _add_arguments(self) -> None:
        if sum(arg.count(self._bindings) for arg in self._signature.inputs) > MAX_ARGUMENTS:
            raise ResourceExhaustedError(f"it has more than {MAX_ARGUMENTS} arguments")
        for arg in self._signature.inputs:
            if arg.name in self._arguments:
                raise InvalidArgumentError(f"two arguments are named {arg.name!r}")
            names = self._arguments[arg.name] = []
            for index in range(arg.count(self._bindings)):
                name = unused_name(f"{arg.name}_{index}" if arg.is_list else arg.name, self._nodes)
                self._nodes[name] = Node(name, ARGUMENT)
                names.append(name)

    def _connect(self, node: Node, references: list[str]) -> None:
        inputs: list[Port] = []
        controls: list[str] = []
        try:
            for reference in references:
                if reference.startswith("^"):
                    controls += self._control_sources(reference[1:])
                else:
                    inputs += self._resolve(reference)
        except Error as error:
            raise error.at_node(node.name, node.op) from None
        node.inputs, node.controls = tuple(inputs), tuple(controls)

    def _results(self) -> list[Port]:
        results: list[Port] = []
        for arg in self._signature.outputs:
            if arg.name not in self._function.ret:
                raise InvalidArgumentError(f"output {arg.name!r} has no value")
            ports = self._resolve(self._function.ret[arg.name])
            if len(ports) != (expected := arg.count(self._bindings)):
                raise InvalidArgumentError(
                    f"output {arg.name!r} takes {expected} tensors, but is given {len(ports)}"
                )
            results += ports
        return results

    def _is_body_node(self, name: str) -> bool:
        return name in self._nodes and self._nodes[name].op != ARGUMENT

    def _control_sources(self, name: str) -> list[str]:
        if self._is_body_node(name):
            return [name]
        if name in self._arguments:
            self._count_edges(len(self._arguments[name]))
            return self._arguments[name]
        raise InvalidArgumentError(f"a control edge comes from {name!r}, which does not exist")

    def _resolve(self, reference: str) -> list[Port]:
        """`arg`, `arg:i`, `node:output` or `node:output:i`. With no index, the whole list."""
        name, *parts = reference.split(":")
        pick = slice(None)
        if parts and is_index(parts[-1]):
            index = int(parts.pop())
            pick = slice(index, index + 1)
        if not parts and name in self._arguments:
            ports = [Port(argument) for argument in self._arguments[name][pick]]
        elif len(parts) == 1 and self._is_body_node(name) and parts[0] in self._outputs(name):
            ports = [Port(name, position) for position in self._outputs(name)[parts[0]][pick]]
        else:
            raise InvalidArgumentError(f"{reference!r} names no argument and no output of a node")
        if not ports and pick.start is not None:
            raise InvalidArgumentError(f"the index in {reference!r} is out of range")
        self._count_edges(len(ports))
        return ports

    def _count_edges(self, added: int) -> None:
        self._edge_count += added
        if self._edge_count > MAX_EDGES:
            raise ResourceExhaustedError(f"the body has more than {MAX_EDGES} edges")

    def _outputs(self, name: str) -> Mapping[str, range]:
        if name not in self._output_ranges:
            node = self._nodes[name]
            op_def = self._find_op(node.op)
            try:
                self._output_ranges[name] = (
                    op_def.output_ranges(node.attrs) if op_def else self._guess_outputs(name)
                )
            except Error as error:
                raise error.at_node(node.name, node.op) from None
        return self._output_ranges[name]

    def _guess_outputs(self, name: str) -> dict[str, range]:
        """For an op with no definition: the outputs that the body uses, in order of first use."""
        ranges = {}
        start = 0
        for output, length in self._used_outputs.get(name, {}).items():
            ranges[output] = range(start, start + length)
            start += length
        return ranges

    @cached_property
    def _used_outputs(self) -> dict[str, dict[str, int]]:
        """By node and output name, the least length that the references to it need."""
        returned = self._function.ret
        references = [reference for node in self._function.node_def for reference in node.input]
        references += [returned.get(arg.name, "") for arg in self._signature.outputs]
        used: dict[str, dict[str, int]] = {}
        for reference in references:
            name, _, rest = reference.partition(":")
            output, _, index = rest.partition(":")
            if output and not (is_index(index) and int(index) > MAX_EDGES):
                lengths = used.setdefault(name, {})
                length = int(index) + 1 if is_index(index) else 1
                lengths[output] = max(lengths.get(output, 0), length)
        return used
