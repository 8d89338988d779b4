"""Reports, all at once, the ops that headrace cannot run."""

from __future__ import annotations

from collections.abc import Iterable

from headrace.errors import UnimplementedError
from headrace.graph.control_flow import FRAME_OPS, FRAMES, SWITCH
from headrace.graph.model import ARGUMENT, Function, Library, Node
from headrace.graph.traversal import descendants, reachable_nodes
from headrace.ops.kernel import unsupported
from headrace.ops.schedule import Schedule, Step

_BUILT_IN = FRAME_OPS | {ARGUMENT, FRAMES}
_PYTHON_CALLS = frozenset({"PyFunc", "PyFuncStateless", "EagerPyFunc"})


def certain_steps(schedule: Schedule) -> list[Step]:
    """Those that no `Switch` can keep from running."""
    nodes = (step.node for step in schedule.steps)
    conditional = descendants(nodes, lambda node: node.op in SWITCH)
    return [step for step in schedule.steps if step.node.name not in conditional]


def unsupported_nodes(nodes: Iterable[Node], library: Library) -> dict[str, list[str]]:
    """Node names, by op."""
    found: dict[str, list[str]] = {}
    for node in nodes:
        is_ordinary = node.op not in _BUILT_IN and node.op not in library
        is_custom = node.op in library.registered_ops
        if is_ordinary and not is_custom and (label := unsupported(node.op, node.attrs)):
            found.setdefault(label, []).append(node.name)
    return dict(sorted(found.items()))


def unsupported_in(function: Function, library: Library) -> dict[str, list[str]]:
    return unsupported_nodes((node for _, node in reachable_nodes(function, library)), library)


def unsupported_error(function: Function, library: Library) -> UnimplementedError | None:
    found = unsupported_in(function, library)
    if not found:
        return None
    lines = [f"this call needs {_counted(len(found), 'op')} that headrace cannot run:"]
    for op, names in found.items():
        more = f", and {len(names) - 1} more" if len(names) > 1 else ""
        why = " (it calls Python code, which a model does not store)" if op in _PYTHON_CALLS else ""
        lines.append(f"  {op}: node {names[0]!r}{more}{why}")
    lines.append("To add an op, use headrace.register_op before loading (in a command: --plugin).")
    lines.append("To start after these nodes, feed their outputs by name with model.run.")
    return UnimplementedError("\n".join(lines))


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' if count != 1 else ''}"
