"""Replace frames by While nodes, from the inside out."""

from __future__ import annotations

from contextlib import suppress

from headrace.graph.control_flow import ENTER
from headrace.graph.model import Function, Library, Node, Port
from headrace.graph.passes.control_flow.common import (
    Constants,
    dependency,
    forwarding,
    is_loop_merge,
)
from headrace.graph.passes.control_flow.frames import Frame, FrameTree
from headrace.graph.passes.control_flow.inherited import settle_inherited_predicates
from headrace.graph.passes.control_flow.leftover import FrameCollapser
from headrace.graph.passes.control_flow.loop_form import Loop, NotALoopError, read_loop
from headrace.graph.passes.control_flow.scopes import ALWAYS, NEVER, Scopes
from headrace.graph.passes.editing import UniqueNames, distinct
from headrace.graph.traversal import pruned


def convert_loops(function: Function, library: Library) -> Function:
    """An acyclic function, in which each outermost frame is a While or else a FRAMES node.

    The `cond` and `body` attrs of the While nodes hold bare Functions, which may have
    conditionals.
    """
    return _Converter(pruned(settle_inherited_predicates(function)), library).run()


class _Converter:
    def __init__(self, function: Function, library: Library) -> None:
        self._function = function
        self._library = library
        self._tree = FrameTree(function)
        self._names = UniqueNames(function.nodes)
        self._constants = Constants(function.nodes)
        self._collapser = FrameCollapser(function, self._names, library)
        self._loops: dict[Frame, Loop] = {}

    def run(self) -> Function:
        # A target inside a frame has no place among the results of a While.
        targeted = {
            self._tree.owners[name]
            for name in self._function.control_results
            if not self._tree.is_outermost(name)
        }
        for frame in reversed(self._tree.frames[1:]):
            if frame not in targeted:
                self._read(frame)

        nodes: dict[str, Node] = {}
        scopes = Scopes()
        for group in self._tree.groups(self._tree.root):
            for node in self._convert(group, nodes, scopes) or self._collapser.collapse(group):
                nodes[node.name] = node
                scopes.add(node)
        return pruned(self._collapser.finished(nodes))

    def _read(self, frame: Frame) -> None:
        nodes: dict[str, Node] = {}
        scopes = Scopes()
        for group in self._tree.groups(frame):
            converted = self._convert(group, nodes, scopes)
            if converted is None:
                return
            for node in converted:
                nodes[node.name] = node
                if node.op in ENTER or is_loop_merge(node, self._function.nodes):
                    scopes.assume(node, ALWAYS)
                else:
                    scopes.add(node)
        with suppress(NotALoopError):
            self._loops[frame] = read_loop(
                frame.name, nodes, scopes, self._constants, self._names, self._library
            )

    def _convert(
        self, group: list[str | Frame], nodes: dict[str, Node], scopes: Scopes
    ) -> list[Node] | None:
        """The nodes for a group, given those before it. None if it has no acyclic form."""
        first, *others = group
        if others:
            return None
        if isinstance(first, str):
            return [self._collapser.redirected(self._function.nodes[first])]
        if first not in self._loops or self._tree.feeds_itself(first):
            return None
        loop = self._loops[first].with_enters(self._collapser.redirected)
        return self._while(first, loop, nodes) if _is_live_as_a_whole(loop, scopes) else None

    def _while(self, frame: Frame, loop: Loop, nodes: dict[str, Node]) -> list[Node]:
        added: list[Node] = []
        enters = [*loop.variables, *loop.constants]
        controls = [name for enter in (*enters, *loop.copied) for name in enter.controls]
        controls += [dependency(e.inputs[0], nodes, self._names, added) for e in loop.copied]
        attrs = {
            "cond": loop.cond,
            "body": loop.body,
            "T": [enter.attrs["T"] for enter in enters],
            "output_shapes": [],
            "parallel_iterations": enters[0].attrs["parallel_iterations"],
        }
        name = self._names.claim(f"{frame.name}/While")
        inputs = tuple(enter.inputs[0] for enter in enters)
        added.append(Node(name, "While", inputs, distinct(controls), attrs))
        return added + [forwarding(node, node.name, Port(name, at)) for node, at in loop.exits]


def _is_live_as_a_whole(loop: Loop, scopes: Scopes) -> bool:
    """A While is dead if any input is, whereas a frame runs whatever its live inputs allow."""
    enters = (*loop.variables, *loop.constants, *loop.copied)
    entering = {enter.name: scopes.of_inputs(enter) for enter in enters}
    narrowest = max(entering.values(), key=lambda scope: scope.depth)
    if NEVER in entering.values():
        narrowest = NEVER
    elif not all(scope.encloses(narrowest) for scope in entering.values()):
        return False
    return all(entering[enter.name] is narrowest for enter in loop.variables) or any(
        entering[name] is narrowest for name in loop.deciders
    )
