"""The tree of frames that Enter and Exit nodes make."""

from __future__ import annotations

from dataclasses import dataclass, field

from headrace.errors import InvalidArgumentError
from headrace.graph.components import strongly_connected_components
from headrace.graph.control_flow import (
    DATAFLOW_OPS,
    ENTER,
    EXIT,
    MERGE,
    NEXT_ITERATION,
    require_shallow,
)
from headrace.graph.model import Function, Node
from headrace.graph.passes.editing import validate
from headrace.graph.traversal import predecessors, topological_order


@dataclass(eq=False)
class Frame:
    name: str
    parent: Frame | None
    nodes: list[Node] = field(default_factory=list)
    """With its Enter and Exit nodes, and without the nodes of its children."""
    children: dict[str, Frame] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.depth: int = self.parent.depth + 1 if self.parent else 0
        require_shallow(self.depth)

    def all_nodes(self) -> list[Node]:
        frames = [self]
        for frame in frames:
            frames += frame.children.values()
        return [node for frame in frames for node in frame.nodes]


class FrameTree:
    def __init__(self, function: Function) -> None:
        self.root = Frame("", None)
        self.frames = [self.root]
        """Each comes after its parent."""
        self.owners: dict[str, Frame] = {}
        self._nodes = function.nodes
        order = topological_order(function)
        for node in order:
            if node.op in DATAFLOW_OPS:
                validate(node)
            self._place(node)
        for node in order:
            self._check(node)
        for port in function.results:
            if not self.is_outermost(port.node):
                frame = self._output_frame(port.node).name
                raise InvalidArgumentError(f"cannot fetch '{port}' from inside loop {frame!r}")

    def groups(self, frame: Frame) -> list[list[str | Frame]]:
        """The frame's nodes and children in topological order, those on a cycle together."""

        def seen_from_here(name: str) -> str | Frame:
            return name if self.owners[name] is frame else self.owners[name]

        def needs(vertex: str | Frame) -> list[str | Frame]:
            if isinstance(vertex, Frame):
                enters = (node for node in vertex.nodes if node.op in ENTER)
                return [seen_from_here(name) for node in enters for name in predecessors(node)]
            node = self._nodes[vertex]
            return [] if node.op in ENTER else list(map(seen_from_here, self._forward_edges(node)))

        roots: list[str | Frame] = [*(node.name for node in frame.nodes), *frame.children.values()]
        return strongly_connected_components(roots, needs)

    def is_outermost(self, name: str) -> bool:
        """Whether the node's outputs are outside every loop."""
        return self._output_frame(name) is self.root

    def feeds_itself(self, frame: Frame) -> bool:
        enters = (node for node in frame.nodes if node.op in ENTER)
        return any(self.owners[name] is frame for node in enters for name in predecessors(node))

    def _forward_edges(self, node: Node) -> list[str]:
        names = predecessors(node)
        if node.op in MERGE:
            return [name for name in names if self._nodes[name].op not in NEXT_ITERATION]
        return names

    def _output_frame(self, name: str) -> Frame:
        frame = self.owners[name]
        return (frame.parent or frame) if self._nodes[name].op in EXIT else frame

    def _place(self, node: Node) -> None:
        sources = self._forward_edges(node)
        frame = self._output_frame(sources[0]) if sources else self.root
        if node.op in ENTER:
            name = node.attrs["frame_name"]
            if name not in frame.children:
                frame.children[name] = Frame(name, frame)
                self.frames.append(frame.children[name])
            frame = frame.children[name]
        frame.nodes.append(node)
        self.owners[node.name] = frame

    def _check(self, node: Node) -> None:
        frames = dict.fromkeys(map(self._output_frame, predecessors(node)))
        if len(frames) > 1:
            names = " and ".join(repr(frame.name) for frame in frames)
            problem = f"its inputs come from different frames: {names}"
        elif self.owners[node.name] is self.root and node.op in EXIT | NEXT_ITERATION:
            problem = "it is outside any loop"
        else:
            return
        raise InvalidArgumentError(problem).at_node(node.name, node.op)
