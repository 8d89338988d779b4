"""The data for the page: how each node was compiled, and each kernel's time."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from headrace.cli.output import short_name
from headrace.errors import Error
from headrace.graph.model import ARGUMENT, Node
from headrace.graph.traversal import called_functions, topological_order
from headrace.lower.weights import WeightNodes
from headrace.ops.schedule import Schedule
from headrace.runtime.call import Call
from headrace.runtime.log import Log
from headrace.runtime.profile import KernelTime


def content(title: str, call: Call, kernels: Sequence[KernelTime], note: str) -> dict[str, Any]:
    """Nodes are one list in topological order, and refer to each other by position."""
    functions, nodes = [], list[dict[str, Any]]()
    for index, (schedule, is_inside_program) in enumerate(_schedules(call)):
        function, weights = schedule.function, WeightNodes(schedule).names
        order = topological_order(function)
        position = {node.name: i for i, node in enumerate(order, len(nodes))}
        functions.append(function.name)
        for node in order:
            fate, reason = _fate(call.log, function.name, node, weights, is_inside_program)
            nodes.append(
                {
                    "function": index,
                    "name": node.name,
                    "op": "argument" if node.op == ARGUMENT else node.op,
                    "inputs": [position[port.node] for port in node.inputs],
                    "controls": [position[name] for name in node.controls],
                    "fate": fate,
                    "reason": reason,
                }
            )
    return {
        "title": title,
        "note": note,
        "functions": functions,
        "nodes": [node | {"name": short_name(node["name"])} for node in nodes],
        "kernels": _kernels(kernels, functions, nodes),
    }


def _schedules(call: Call) -> list[tuple[Schedule, bool]]:
    """The call and all that it calls, each with whether a compiled node runs it."""
    session, log = call.session, call.log
    found = {call.prepared.schedule: False}
    pending = list(found)
    for schedule in pending:
        name = schedule.function.name
        for step in schedule.steps:
            is_compiled = found[schedule] or (name, step.node.name) in log.compiled
            for reference in (
                () if step.is_pure else called_functions(step.node, session.graph.library)
            ):
                try:
                    callee = session.schedule(reference)
                except Error:  # it is reported if it ever runs
                    continue
                if callee not in found:
                    pending.append(callee)
                found[callee] = found.get(callee, False) or is_compiled
    return list(found.items())


def _fate(
    log: Log, function: str, node: Node, weights: set[str], is_inside_program: bool
) -> tuple[str, str]:
    if node.op == ARGUMENT:
        return "input", ""
    if (function, node.name) in log.on_host:
        return "host", log.on_host[function, node.name][1]
    if node.name in weights:
        return "folded", ""
    if is_inside_program or (function, node.name) in log.compiled:
        return "compiled", ""
    return "other", ""


def _kernels(
    kernels: Sequence[KernelTime], functions: list[str], nodes: list[dict[str, Any]]
) -> list[dict[str, Any]]:
    by_name = defaultdict(list)
    for position, node in enumerate(nodes):
        by_name[node["name"]].append(position)
    stems = [*map(_stem, functions)]

    def find(name: str, function: str) -> list[int]:
        """A kernel names its program's function, and its nodes may be in one that this calls."""
        running = [i for i in by_name[name] if nodes[i]["fate"] not in ("input", "folded")]
        own = [i for i in running if stems[nodes[i]["function"]] == _stem(function)]
        return own or running

    return [
        {
            "kind": kernel.kind,
            "seconds": kernel.seconds,
            "flops": kernel.flops,
            "nodes": [i for name in kernel.nodes for i in find(name, kernel.function)],
        }
        for kernel in sorted(kernels, key=lambda kernel: -kernel.seconds)
    ]


def _stem(function: str) -> str:
    """Timing compiles the call anew, which numbers the functions that passes make anew."""
    return re.sub(r"(_\d{1,2})+$", "", function)
