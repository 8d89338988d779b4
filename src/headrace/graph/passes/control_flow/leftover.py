"""Collapse frames that are no loops into single nodes, which `runtime.frames` executes."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from headrace import dtypes
from headrace.graph.control_flow import FRAMES
from headrace.graph.model import ARGUMENT, Function, Library, Node, Port
from headrace.graph.passes.control_flow.common import constant
from headrace.graph.passes.control_flow.frames import Frame
from headrace.graph.passes.editing import UniqueNames, distinct, identity, rewired


class FrameCollapser:
    """A FRAMES node runs even if inputs are dead, and each output is dead or live by itself.

    So a control edge crosses its border as a token: a tensor that carries the deadness.
    """

    def __init__(self, function: Function, names: UniqueNames, library: Library) -> None:
        self._function = function
        self._names = names
        self._library = library
        self._targets = set(function.control_results)
        self._new_ports: dict[Port, Port] = {}
        self._new_controls: dict[str, str] = {}
        self._new_targets: dict[str, str] = {}
        # The function's caller is the reader with no name.
        self._readers: dict[str, list[tuple[str | None, Port]]] = defaultdict(list)
        self._followers: dict[str, list[str]] = defaultdict(list)
        for node in function.nodes.values():
            for port in node.inputs:
                self._readers[port.node].append((node.name, port))
            for name in node.controls:
                self._followers[name].append(node.name)
        for port in function.results:
            self._readers[port.node].append((None, port))

    def redirected(self, node: Node) -> Node:
        """The node, with its edges from collapsed nodes coming from their replacements."""
        inputs = (self._new_ports.get(port, port) for port in node.inputs)
        return rewired(node, inputs, (self._new_controls.get(name, name) for name in node.controls))

    def finished(self, nodes: dict[str, Node]) -> Function:
        results = tuple(self._new_ports.get(port, port) for port in self._function.results)
        targets = distinct(self._new_targets.get(n, n) for n in self._function.control_results)
        return replace(self._function, nodes=nodes, results=results, control_results=targets)

    def collapse(self, group: list[str | Frame]) -> list[Node]:
        """The FRAMES node for frames and the nodes between them, with its tokens, in order."""
        frames = [each for each in group if isinstance(each, Frame)]
        members = [node for frame in frames for node in frame.all_nodes()]
        members += [self._function.nodes[each] for each in group if isinstance(each, str)]
        inside = {node.name: self.redirected(node) for node in members}
        name = self._names.claim(f"{frames[0].name}/Frames")

        arguments: dict[Port, str] = {}
        tokens: dict[str, Node] = {}

        def argument(port: Port) -> str:
            if port not in arguments:
                arguments[port] = self._names.claim(f"{port.node}/entering")
            return arguments[port]

        def token_argument(source: str) -> str:
            if source not in tokens:
                tokens[source] = self._token(source)
            return argument(Port(tokens[source].name))

        nodes = {
            node.name: rewired(
                node,
                [port if port.node in inside else Port(argument(port)) for port in node.inputs],
                [each if each in inside else token_argument(each) for each in node.controls],
            )
            for node in inside.values()
        }
        nodes.update((each, Node(each, ARGUMENT)) for each in arguments.values())

        results: list[Port] = []
        after = []
        for member in inside:
            leaving = (port for reader, port in self._readers[member] if reader not in inside)
            for port in dict.fromkeys(leaving):
                self._new_ports[port] = Port(name, len(results))
                results.append(port)
            if any(follower not in inside for follower in self._followers[member]):
                token = self._token(member)
                nodes[token.name] = token
                after.append(identity(token.name, Port(name, len(results)), dtypes.BOOL))
                self._new_controls[member] = token.name
                results.append(Port(token.name))
        targets = tuple(member for member in inside if member in self._targets)
        self._new_targets.update(dict.fromkeys(targets, name))

        body = Function(name, nodes, tuple(arguments.values()), tuple(results), targets)
        attrs = {"body": self._library.define(body), "outputs": len(results)}
        return [*tokens.values(), Node(name, FRAMES, tuple(arguments), (), attrs), *after]

    def _token(self, source: str) -> Node:
        return constant(self._names.claim(f"{source}/token"), True, dtypes.BOOL, (source,))
